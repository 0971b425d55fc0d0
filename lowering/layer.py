"""The GEMM ops and the expert layer, written once over a backend's :class:`Steps`, for plain and quantized operands."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ep_ops.lowering.registry import Kernel, Test
from ep_ops.meta import fakes
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Layer, Needs, Operand, Routes, SavedRows, term_dtype


class GemmOperands(NamedTuple):
    """A matrix ``[R, C]`` that the layer computes, in whichever forms were asked for. Their types are the backend's."""

    rowwise: Any  # the left side of a GEMM
    columnwise: Any  # a side of a weight gradient
    aux: Any  # a plain tensor: see ``Steps.activate_backward``


class Update(NamedTuple):
    """LoRA's term of a GEMM, which is added to its sums: ``narrow [R, r] @ factor [e, r, N]``."""

    narrow: Tensor
    factor: Tensor


class Steps(abc.ABC):
    """A backend's kernels, over one set of groups.

    ``check`` asks for offsets that no plan has vouched for. ``forward_only`` says that this may be decoding.
    Steps for plain activations also take packed weights, and an ``update``.
    """

    # The backend's own ops of these names.
    gather_sum_into: Callable[..., Tensor]
    group_sum: Callable[..., Tensor]

    def __init__(self, offsets: Tensor, rows: int, *, check: bool, forward_only: bool = False) -> None:
        self.offsets, self.rows, self.check, self.forward_only = offsets, rows, check, forward_only

    @abc.abstractmethod
    def gemm(
        self, a: Any, b: Operand, out: Tensor, bias: Tensor | None, routes: Routes | None, zero_tail: bool
    ) -> Tensor:
        """``a [R, K] @ b [e, K, N]`` by groups. ``a`` is an operand or a rowwise one; with ``routes``, of tokens."""

    @abc.abstractmethod
    def columnwise(self, a: Operand, routes: Routes | None) -> Any:
        """``a`` as a ``GemmOperands.columnwise``. With ``routes``, it holds tokens."""

    @abc.abstractmethod
    def save_columnwise(self, columns: Any, width: int, fmt: Format | None) -> SavedRows:
        """A ``GemmOperands.columnwise`` as tensors that an op can return."""

    @abc.abstractmethod
    def load_columnwise(self, rows: SavedRows) -> Any:
        """The inverse of :meth:`save_columnwise`."""

    @abc.abstractmethod
    def weight_gradient(self, a: Any, b: Any, out: Tensor, transposed: bool) -> Tensor:
        """Each group's ``a.T @ b``, from two ``GemmOperands.columnwise``. ``out`` is contiguous, or ``out.mT`` is."""

    @abc.abstractmethod
    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Any:
        """The first GEMM's activation, as a ``GemmOperands.rowwise``. If ``pre`` is given, all of it is written too."""

    @abc.abstractmethod
    def activate_backward(
        self,
        layer: Layer,
        dy: Operand,
        pre: Tensor,
        needs: Needs,
        d_captured: Tensor | None,
        update: Update | None = None,
    ) -> tuple[GemmOperands, Callable[[], GemmOperands]]:
        """From ``d_hidden = dy @ w_out``, two matrices. The second comes as a function, so the first can be freed.

        1. The activation times the routing weights. Its ``aux [R, n]`` sums along n to ``<d_hidden, activation>``.
        2. The gradient of ``pre``. Its ``aux`` is its values. By then ``d_captured``, if given, is written too.
        """

    @abc.abstractmethod
    def routing_gradient(self, layer: Layer, dy: Tensor, dots: Tensor) -> Tensor:
        """``[T, K]``: each route's entry of ``dots [R, 1]``, plus ``<dy, b_out>``."""

    @abc.abstractmethod
    def weighted_group_sum(self, layer: Layer, dy: Tensor, dtype: torch.dtype) -> Tensor:
        """``[e, D]``: the sum of ``dy`` times the routing weight, over each group's routes."""

    def linear(
        self,
        a: Any,
        b: Operand,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        routes: Routes | None = None,
        update: Update | None = None,
    ) -> Tensor:
        """A GEMM whose rows past the last group nothing reads."""
        assert update is None
        return self.gemm(a, b, self.offsets.new_empty((self.rows, b.tensor.shape[2]), dtype=dtype), bias, routes, False)

    def narrow(self, a: Tensor, factor: Tensor, scale: Tensor | float, routes: Routes | None) -> Tensor:
        """``scale * a @ factor [e, K, r]``, as :meth:`linear`."""
        raise NotImplementedError


def _update(steps: Steps, layer: Layer, a: Any, side: str, routes: Routes | None, back: bool = False) -> Update | None:
    """Of the GEMM of the operand ``a`` by ``w_in`` or ``w_out``, if that has factors."""
    first, second = layer.lora[:2] if side == "in" else layer.lora[2:4]
    if first is None or second is None:
        return None
    first, second = (second, first) if back else (first.mT, second.mT)
    return Update(steps.narrow(a.tensor, first, layer.lora_scale(), routes), second)


def _factor_gradient(steps: Steps, update: Update | None, columns: Any, factor: Tensor | None, up: bool) -> Tensor:
    """``update.narrow.T @ columns``: the gradient of a factor ``a``, or of the transpose of a factor ``b``."""
    assert update is not None and factor is not None
    out = fakes.gradient(factor, up)
    steps.weight_gradient(steps.columnwise(Operand(update.narrow), None), columns, out, False)
    return out


def row_major(rows: Tensor) -> Tensor:
    """``rows``, copied if its columns are strided. The gradient of a sum has stride 0, which no load can vectorize."""
    return rows if statically_known_true(rows.stride(1) == 1) else rows.contiguous()


def grouped_mm(
    backend: type[Steps], rows: Operand, weight: Operand, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    out = fakes.grouped_mm(rows, weight, offsets, bias, out_dtype)
    return backend(offsets, out.shape[0], check=True).gemm(rows, weight, out, bias, None, True)


def grouped_wgrad(backend: type[Steps], a: Operand, b: Operand, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    steps = backend(offsets, a.tensor.shape[0], check=True)
    left, right = steps.columnwise(a, None), steps.columnwise(b, None)
    return steps.weight_gradient(left, right, fakes.grouped_wgrad(a, b, offsets, out_dtype), False)


def _planned(backend: type[Steps], routes: Routes, forward_only: bool = False) -> Steps:
    return backend(routes.offsets, routes.route_of_row.shape[0], check=False, forward_only=forward_only)


def gather_mm(
    backend: type[Steps], rows: Operand, weight: Operand, bias: Tensor | None, routes: Routes, out_dtype: torch.dtype
) -> Tensor:
    out = fakes.gather_mm(rows, weight, bias, routes, out_dtype)
    return _planned(backend, routes).gemm(rows, weight, out, bias, routes, True)


def combine_mm(
    backend: type[Steps],
    rows: Operand,
    weight: Operand,
    bias: Tensor | None,
    routes: Routes,
    out_dtype: torch.dtype,
    topk_weights: Tensor | None,
) -> Tensor:
    steps, y = _planned(backend, routes), fakes.combine_mm(rows, weight, bias, routes, out_dtype, topk_weights)
    out = steps.linear(rows, weight, term_dtype(out_dtype), bias)
    return steps.gather_sum_into(out, topk_weights, routes.row_of_route, y)


def gather_wgrad(
    backend: type[Steps], tokens: Operand, rows: Operand, routes: Routes, out_dtype: torch.dtype, transposed: bool
) -> Tensor:
    steps, out = _planned(backend, routes), fakes.gather_wgrad(tokens, rows, routes, out_dtype, transposed)
    return steps.weight_gradient(steps.columnwise(tokens, routes), steps.columnwise(rows, None), out, transposed)


def moe_forward(backend: type[Steps], layer: Layer, keep_pre: bool) -> tuple[Tensor, Tensor]:
    x, routes = layer.x.tensor, layer.routes
    steps = _planned(backend, routes, forward_only=not keep_pre)
    pre = x.new_empty((steps.rows, layer.w_in.tensor.shape[1]) if keep_pre else (0,))
    # Contiguous rows and a sum afterwards beat a scatter from the epilogue, and they need no atomics.
    hidden = steps.activate(layer, pre if keep_pre else None, _update(steps, layer, layer.x, "in", routes))
    update = _update(steps, layer, hidden, "out", None)
    out = steps.linear(hidden, layer.w_out.transposed(), term_dtype(x.dtype), layer.b_out, None, update)
    del hidden
    return steps.gather_sum_into(out, layer.topk_weights, routes.row_of_route, x.new_empty(x.shape)), pre


def moe_backward(
    backend: type[Steps], layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, transposed: list[bool]
) -> tuple[Tensor, ...]:
    steps, dy, (in_transposed, out_transposed) = _planned(backend, layer.routes), row_major(dy), transposed
    grads = {}
    if needs.w_in:
        grads["w_in"] = fakes.gradient(layer.w_in.tensor, in_transposed)
    if needs.w_out:
        grads["w_out"] = fakes.gradient(layer.w_out.tensor, out_transposed)

    def with_hidden(columns: Any) -> None:
        tokens = steps.columnwise(Operand(dy, layer.grad_format), layer.routes)
        steps.weight_gradient(tokens, columns, grads["w_out"], out_transposed)

    def with_d_pre(columns: Any) -> None:
        steps.weight_gradient(columns, steps.columnwise(layer.x, layer.routes), grads["w_in"], in_transposed)

    grads |= _backward(steps, layer, dy, pre, needs, with_hidden, with_d_pre)
    names = Needs._fields[: len(layer.differentiable())]
    return tuple(grads[name] if name in grads else dy.new_empty(0) for name in names)


def moe_backward_rows(
    backend: type[Steps], layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, rows_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    assert layer.x.format is not None or rows_dtype == dy.dtype
    steps, kept = _planned(backend, layer.routes), {}

    def with_hidden(columns: Any) -> None:
        kept["w_out"] = steps.save_columnwise(columns, layer.w_out.tensor.shape[2], layer.x.format)

    def with_d_pre(columns: Any) -> None:
        kept["w_in"] = steps.save_columnwise(columns, layer.w_in.tensor.shape[1], layer.grad_format)

    grads = _backward(steps, layer, row_major(dy), pre, needs, with_hidden, with_d_pre)
    results = [grads.get(name) for name in Needs._fields]
    for name in ("w_in", "w_out"):
        results += kept[name][:2] if name in kept else (None, None)
    return tuple(dy.new_empty(0) if result is None else result for result in results)


def moe_backward_weight(
    backend: type[Steps],
    tokens: Operand,
    rows: SavedRows,
    routes: Routes,
    out_dtype: torch.dtype,
    rows_first: bool,
    transposed: bool,
) -> Tensor:
    steps = _planned(backend, routes)
    out = fakes.moe_backward_weight(tokens, rows, routes, out_dtype, rows_first, transposed)
    by_token, by_row = steps.columnwise(tokens, routes), steps.load_columnwise(rows)
    left, right = (by_row, by_token) if rows_first else (by_token, by_row)
    return steps.weight_gradient(left, right, out, transposed)


def _backward(
    steps: Steps,
    layer: Layer,
    dy: Tensor,
    pre: Tensor | None,
    needs: Needs,
    with_hidden: Callable[[Any], None],
    with_d_pre: Callable[[Any], None],
) -> dict[str, Tensor]:
    """All gradients but those of w_out and w_in. If these are needed, the two functions get their operand."""
    routes, grad, grads = layer.routes, Operand(dy, layer.grad_format), {}
    # LoRA's narrow rows are computed again, so that forward need not save them.
    first = _update(steps, layer, layer.x, "in", routes) if pre is None or needs.lora_b_in else None
    second_back = _update(steps, layer, grad, "out", routes, back=True)
    if pre is None:
        pre = steps.linear(layer.x, layer.w_in.transposed(), dy.dtype, layer.b_in, routes, first)

    if needs.captured and layer.captured is not None:
        grads["captured"] = fakes.gradient(layer.captured, False)
    hidden, make_d_pre = steps.activate_backward(layer, grad, pre, needs, grads.get("captured"), second_back)
    if needs.topk_weights:
        grads["topk_weights"] = steps.routing_gradient(layer, dy, hidden.aux.sum(1, keepdim=True))
    if needs.w_out:
        with_hidden(hidden.columnwise)
    if needs.lora_a_out:
        grads["lora_a_out"] = _factor_gradient(steps, second_back, hidden.columnwise, layer.lora.a_out, False)
    if needs.lora_b_out:
        second = _update(steps, layer, hidden.rowwise, "out", None)
        grads["lora_b_out"] = _factor_gradient(steps, second, steps.columnwise(grad, routes), layer.lora.b_out, True)
    del hidden
    d_pre = make_d_pre()
    del make_d_pre  # it holds d_hidden
    if needs.w_in:
        with_d_pre(d_pre.columnwise)
    first_back = _update(steps, layer, d_pre.rowwise, "in", None, back=True) if needs.x or needs.lora_a_in else None
    if needs.lora_a_in:
        grads["lora_a_in"] = _factor_gradient(
            steps, first_back, steps.columnwise(layer.x, routes), layer.lora.a_in, False
        )
    if needs.lora_b_in:
        grads["lora_b_in"] = _factor_gradient(steps, first, d_pre.columnwise, layer.lora.b_in, True)
    if needs.b_in and layer.b_in is not None:
        grads["b_in"] = steps.group_sum(d_pre.aux, routes.offsets, layer.b_in.dtype)
    if needs.b_out and layer.b_out is not None:
        grads["b_out"] = steps.weighted_group_sum(layer, dy, layer.b_out.dtype)
    if needs.x:
        d_rows = steps.linear(d_pre.rowwise, layer.w_in.for_backward(), term_dtype(dy.dtype), None, None, first_back)
        grads["x"] = steps.gather_sum_into(d_rows, None, routes.row_of_route, dy.new_empty(dy.shape))
    return grads


def kernels(backend: type[Steps], supports: tuple[Test, ...], *, inline: bool = False) -> list[Kernel]:
    """The ops above, on ``backend``'s steps."""
    gemms = (grouped_mm, grouped_wgrad, gather_mm, combine_mm, gather_wgrad)
    ops = (*gemms, moe_forward, moe_backward, moe_backward_rows, moe_backward_weight)
    return [Kernel(op.__name__, functools.partial(op, backend), supports, inline) for op in ops]
