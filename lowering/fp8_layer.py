"""The FP8 ops as sequences of a backend's :class:`Steps`, so that every backend quantizes the same values."""

import abc
import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering.fp8_hardware import on_device
from ep_ops.lowering.inlining import Kernel
from ep_ops.meta import fp8_fakes
from ep_ops.meta.activation import Activation, decode
from ep_ops.meta.fp8_recipe import Cast
from ep_ops.meta.sizes import static


class Operand(NamedTuple):
    """Bytes ``[..., outer, inner]``, their scales, and what they mean."""

    data: Tensor
    scale: Tensor
    cast: Cast


class Routes(NamedTuple):
    row_of_route: Tensor
    route_of_row: Tensor


@dataclasses.dataclass(frozen=True)
class Source:
    """A matrix ``[R, C]`` that is computed as it is quantized. With ``routes``, its padding rows are zeros.

    - ``"rows"``: ``values`` itself or, with ``routes``, each row's token.
    - ``"hidden"``: the activation of ``values``, times each row's routing weight if ``weights`` are given.
    - ``"d_pre"``: the gradient of the pre-activation ``values``, from ``d_hidden`` times the routing weights.
    """

    kind: str
    values: Tensor | Operand
    routes: Routes | None = None
    activation: Activation | None = None
    weights: Tensor | None = None
    d_hidden: Tensor | None = None


class Quantized(NamedTuple):
    """The forms of a :class:`Source` that were asked for; the others are None."""

    rows: Any  # an Operand
    columns: Any  # an operand of a weight gradient, in whatever form the backend likes
    extra: Any  # for "hidden", <d_hidden, activation> [R, 1]; for "d_pre", its values


class Steps(abc.ABC):
    """A backend's kernels, over one set of groups. ``check`` asks for offsets that no plan has vouched for."""

    # The backend's own ops of these names.
    gather: Kernel
    gather_sum: Kernel
    group_sum: Kernel
    grouped_mm: Kernel
    weighted_put: Kernel

    def __init__(self, offsets: Tensor, rows: int, *, check: bool) -> None:
        self.offsets, self.rows, self.check = offsets, rows, check

    @abc.abstractmethod
    def quantize(self, x: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
        """As ``fp8_quantize``."""

    @abc.abstractmethod
    def quantize_source(self, source: Source, *, rows: Cast | None, columns: Cast | None, extra: bool) -> Quantized:
        """Quantize along rows, along each group's columns (``columns`` is the transpose's cast), or both."""

    @abc.abstractmethod
    def product(
        self, a: Operand, b: Operand, bias: Tensor | None, routes: Routes | None, *, out: Tensor, zero_tail: bool
    ) -> Tensor:
        """``a [R, K] @ b [e, N, K].mT`` by groups. With ``routes``, ``a`` holds tokens."""

    @abc.abstractmethod
    def weight_gradient(self, a: Any, b: Any, *, out: Tensor) -> Tensor:
        """Each group's ``a.T @ b``, from two ``Quantized.columns``, into a contiguous ``out``."""

    def operand(self, data: Tensor, scale: Tensor | None, cast: Cast) -> Operand:
        return Operand(*self.quantize(data, cast), cast) if scale is None else Operand(data, scale, cast)

    def columns(self, values: Tensor | Operand, routes: Routes | None, cast: Cast) -> Any:
        return self.quantize_source(Source("rows", values, routes), rows=None, columns=cast, extra=False).columns

    def linear(
        self, a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, routes: Routes | None = None
    ) -> Tensor:
        """A product whose rows past the last group nothing reads."""
        out = a.data.new_empty((self.rows, b.data.shape[1]), dtype=dtype)
        return self.product(a, b, bias, routes, out=out, zero_tail=False)


def grouped_mm(backend: type[Steps], *args: Any) -> Tensor:
    a, a_scale, b, b_scale, offsets, bias, casts, _ = args
    steps = backend(offsets, a.shape[0], check=True)
    a_cast, b_cast = on_device(casts, a.device)
    left, right = steps.operand(a, a_scale, a_cast), steps.operand(b, b_scale, b_cast)
    return steps.product(left, right, bias, None, out=fp8_fakes.fp8_grouped_mm(*args), zero_tail=True)


def grouped_wgrad(backend: type[Steps], *args: Any) -> Tensor:
    a, b, offsets, casts, _ = args
    steps = backend(offsets, a.shape[0], check=True)
    a_cast, b_cast = on_device(casts, a.device)
    left, right = steps.columns(a, None, a_cast), steps.columns(b, None, b_cast)
    return steps.weight_gradient(left, right, out=fp8_fakes.fp8_grouped_wgrad(*args))


def moe_forward(backend: type[Steps], *args: Any) -> tuple[Tensor, Tensor]:
    x, x_scale, weights, w_in, w_in_scale, w_out, w_out_scale, b_in, b_out, offsets = args[:10]
    routes, (casts, activation, dtype, keep_pre) = Routes(*args[10:12]), args[12:]
    steps = backend(offsets, routes.route_of_row.shape[0], check=False)
    cast, in_cast, out_cast = on_device(casts, x.device)
    pre = x.new_empty((steps.rows, w_in.shape[1]), dtype=dtype)
    tokens = Operand(x, x_scale, cast)
    steps.product(tokens, steps.operand(w_in, w_in_scale, in_cast), b_in, routes, out=pre, zero_tail=keep_pre)
    source = Source("hidden", pre, routes, decode(activation))
    hidden = steps.quantize_source(source, rows=cast, columns=None, extra=False).rows
    out = steps.linear(hidden, steps.operand(w_out, w_out_scale, out_cast), dtype, b_out)
    return steps.gather_sum(out, weights, *routes), pre if keep_pre else pre.new_empty(0)


def moe_backward(backend: type[Steps], *args: Any) -> tuple[Tensor, ...]:
    dy, pre, x, x_scale, weights, w_in, w_in_scale, back_in, back_in_scale, back_out, back_out_scale = args[:11]
    (b_in, b_out, offsets), routes = args[11:14], Routes(*args[14:16])
    casts, activation, needs, transposed = args[16:20]
    dx, d_weights, dw_in, dw_out, db_in, db_out = fp8_fakes.fp8_moe_backward(*args)
    needs_x, needs_weights, needs_w_in, needs_w_out, needs_b_in, needs_b_out = needs
    steps = backend(offsets, routes.route_of_row.shape[0], check=False)
    cast, grad_cast, in_cast, back_in_cast, back_out_cast = on_device(casts, x.device)

    def weight_gradient(grad: Any, rows: Any, flip: bool, out: Tensor) -> None:
        steps.weight_gradient(*((rows, grad) if flip else (grad, rows)), out=out)

    dy = dy.contiguous()  # the gradient of a sum has stride 0, which no load can vectorize
    tokens = Operand(x, x_scale, cast)
    if pre is None:
        pre = steps.linear(tokens, steps.operand(w_in, w_in_scale, in_cast), dy.dtype, b_in, routes)
    d_hidden = steps.linear(
        steps.operand(dy, None, grad_cast),
        steps.operand(back_out, back_out_scale, back_out_cast),
        dy.dtype,
        None,
        routes,
    )
    given = (pre, routes, decode(activation), weights, d_hidden)

    if needs_weights or needs_w_out:
        columns = cast if needs_w_out else None
        hidden = steps.quantize_source(Source("hidden", *given), rows=None, columns=columns, extra=needs_weights)
        if needs_weights:
            d_weights = _routing_gradient(steps, dy, hidden.extra, b_out, routes).to(weights.dtype)
        if needs_w_out:
            weight_gradient(steps.columns(dy, routes, grad_cast), hidden.columns, transposed[1], dw_out)
        del hidden
    if needs_b_out:
        db_out = steps.group_sum(steps.weighted_put(dy, None, weights, *routes)[0], offsets, b_out.dtype)
    if needs_x or needs_w_in or needs_b_in:
        rows, columns = (grad_cast if need else None for need in (needs_x, needs_w_in))
        d_pre = steps.quantize_source(Source("d_pre", *given), rows=rows, columns=columns, extra=needs_b_in)
        del given, d_hidden
        if needs_b_in:
            db_in = steps.group_sum(d_pre.extra, offsets, b_in.dtype)
        if needs_w_in:
            weight_gradient(d_pre.columns, steps.columns(tokens, routes, cast), transposed[0], dw_in)
        if needs_x:
            d_rows = steps.linear(d_pre.rows, steps.operand(back_in, back_in_scale, back_in_cast), dy.dtype)
            dx = steps.gather_sum(d_rows, None, *routes)
    return dx, d_weights, dw_in, dw_out, db_in, db_out


def _routing_gradient(steps: Steps, dy: Tensor, dots: Tensor, b_out: Tensor | None, routes: Routes) -> Tensor:
    """``[T, K]``: each route's entry of ``dots [R, 1]``, plus ``<dy, b_out>``."""
    if b_out is not None:
        column = b_out.to(dy.dtype)[:, :, None]
        dots = dots + steps.grouped_mm(steps.gather(dy, *routes), column, steps.offsets, None, torch.float32)
    tokens, top_k = routes.row_of_route.shape[0], static(routes.row_of_route.shape[1])
    per_route = steps.gather_sum(dots, None, routes.row_of_route.reshape(tokens * top_k, 1), routes.route_of_row)
    return per_route.view(tokens, top_k)
