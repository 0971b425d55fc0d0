"""The layer's steps for plain activations. Each is one call of a C++ kernel, and what lies between them is in fp32.

No kernel reads a padding row, so the matrices between the steps leave those unwritten.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.cpu import activation, kernels, waves
from ep_ops.lowering.cpu.library import Argument, call, fields
from ep_ops.lowering.cpu.weights import weight_fields
from ep_ops.lowering.steps import Derivative, Derived, GemmOperands, Product, Steps, Update, Wave, row_major
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Layer, Operand, Routes, SavedRows
from ep_ops.meta.sizes import cdiv

_STRIP = 128  # `kStrip` in csrc/product.h
_constant_fields = functools.cache(fields)


class Rows(NamedTuple):
    """``Rows`` in ``csrc/routes.h``: the groups' rows or, if ``by_token``, tokens that the kernel gathers."""

    values: Tensor
    by_token: bool


@functools.cache
def has_amx() -> bool:
    """Whether torch's bf16 GEMM runs on AMX, which has several times the peak of the vector units."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16")) and torch.backends.mkldnn.is_available()


def _policy(dtype: torch.dtype, out_dtype: torch.dtype) -> bytes:
    """``Policy`` in ``csrc/multiply.h``, for operands that may be rounded to ``dtype``, and sums to ``out_dtype``."""
    invariant, in_bf16 = torch.are_deterministic_algorithms_enabled(), dtype is out_dtype is torch.bfloat16
    torch_gemm = in_bf16 and not invariant and has_amx() and bool(torch.backends.mkldnn.enabled)
    return _constant_fields((invariant, dtype, torch_gemm))


class PlainSteps(Steps[Operand, Rows]):
    def __init__(self, offsets: Tensor, rows: int, plan: Routes | None = None, forward_only: bool = False) -> None:
        super().__init__(offsets, rows, plan, forward_only)
        # `Grouping` in csrc/routes.h. It holds addresses, which `self.offsets` and `self.plan` keep valid.
        routes = (None, None, 0, 0) if plan is None else (plan.counts, plan.route_of_row, *plan.row_of_route.shape)
        self._grouping = fields((offsets, *routes, rows))
        self._explain = functools.partial(values.group_ranges, offsets, rows) if plan is None else None
        # A layer's waves share this. It holds what they hand on to the last one, which takes it out again.
        self._carried: dict[str, list[Tensor]] = {}
        self._is_last_wave = True

    def waves(self, layer: Layer, width: int, results: Iterable[Tensor]) -> Iterable[Wave[Operand, Rows]]:
        return (Wave(self, layer),) if self.rows * width <= waves.WAVE_VALUES else self._cut(layer, width, results)

    def _cut(self, layer: Layer, width: int, results: Iterable[Tensor]) -> Iterator[Wave[Operand, Rows]]:
        for result in results:  # a kernel sees only its wave's part, whose ends would get small pages
            call("prefer_huge_pages", result)
        layer = layer._replace(x=Operand(row_major(layer.x.tensor)))  # so that no wave copies it again
        for experts, rows in waves.cut(self.offsets, width):
            part = waves.part_of(layer, experts, rows)
            steps = self.of_plan(part.routes)
            steps._carried, steps._is_last_wave = self._carried, experts.stop == len(self.offsets)
            # The last wave also gets the rows of pre that lie past every group, and sets them to zero.
            yield Wave(steps, part, experts, slice(rows.start, None) if steps._is_last_wave else rows)

    def gemm(self, product: Product[Operand], out: Tensor, zero_tail: bool = False) -> Tensor:
        gemm = self._gemm(product, out.dtype)
        call("grouped_mm", *gemm, 1.0, product.bias, out, zero_tail, explain=self._explain)
        return out

    def narrow(self, a: Tensor, factor: Tensor, scale: Tensor | float, routes: Routes | None) -> Tensor:
        out = self._matrix(factor.shape[2])
        gemm = self._gemm(Product(Operand(a), Operand(factor), routes, dtype=factor.dtype), factor.dtype)
        call("grouped_mm", *gemm, float(scale), None, out, False)
        return out

    def combine(
        self,
        product: Product[Operand],
        dtype: torch.dtype,
        routes: Routes,
        weights: Tensor | None,
        transposed: bool = False,
    ) -> Callable[[], Tensor]:
        """The GEMM adds straight into each token's total. Only the last wave rounds that to ``dtype``."""
        shape = routes.row_of_route.shape[0], product.b.tensor.shape[1 if transposed else 2]
        earlier = self._carried.pop("totals", None)
        totals = self.offsets.new_empty(*shape, dtype=torch.float32) if earlier is None else earlier[0]
        if not self._is_last_wave:
            self._carried["totals"] = [totals]
        out = totals.new_empty(*shape, dtype=dtype) if self._is_last_wave and dtype is not torch.float32 else None
        gemm = self._gemm(product, dtype, transposed)
        call("combine_mm", *gemm, product.bias, weights, totals, earlier is None, out)
        return lambda: totals if out is None else out

    def columnwise(self, a: Operand, routes: Routes | None) -> Rows:
        return Rows(row_major(a.tensor), routes is not None)

    def save_columnwise(self, columns: Rows, width: int, fmt: Format | None) -> SavedRows:
        return SavedRows(columns.values)

    def load_columnwise(self, rows: SavedRows) -> Rows:
        return Rows(row_major(rows.values), False)

    def weight_gradient(self, a: Rows, b: Rows, out: Tensor, add: float | None = None) -> None:
        dtype = min(a.values.dtype, b.values.dtype, key=lambda each: each.itemsize)  # that of the tokens, if any is
        result = out, add is not None, 1.0 if add is None else add
        call("grouped_wgrad", _policy(dtype, out.dtype), self._grouping, *a, *b, *result, explain=self._explain)

    def activate(
        self, layer: Layer, pre: Tensor | None, update: Update | None = None, *, rounding: torch.dtype | None = None
    ) -> Operand:
        """The pre-activation is rounded to the tokens' dtype, or to ``rounding``, whether or not it is kept."""
        x, width = layer.x.tensor, layer.w_out.tensor.shape[2]
        hidden = self._matrix(width)
        gemm = self._gemm(Product(layer.x, layer.w_in, layer.routes, None, update), x.dtype, transposed=True)
        function = activation.fields(layer.activation, width), layer.captured
        call("activate_mm", *gemm, *function, rounding or x.dtype, layer.b_in, pre, hidden)
        return Operand(hidden)

    def activate_backward(self, step: Derivative, rounding: torch.dtype = torch.float32) -> Derived[Operand, Rows]:
        """``d_hidden`` is never stored, but it is rounded to ``rounding``."""
        layer, dy, pre, needs, d_captured, update = step
        dtype, width = dy.tensor.dtype, layer.w_out.tensor.shape[2]
        d_pre, dots = self._matrix(pre.shape[1]), self._matrix(cdiv(width, _STRIP))
        hidden = self._matrix(width) if needs.weighted_hidden() else None
        terms = None if d_captured is None else self._matrix(d_captured.numel())
        gemm = self._gemm(Product(dy, layer.w_out, layer.routes, None, update), dtype)
        function = activation.fields(layer.activation, width), layer.captured
        call("differentiate_mm", *gemm, *function, rounding, pre, layer.topk_weights, d_pre, dots, hidden, terms)
        if d_captured is not None and terms is not None:
            by_expert = self._of_all_waves("d_captured", self.group_sum(terms, self.offsets, torch.float32))
            if by_expert is not None:
                torch.sum(by_expert, 0, out=d_captured.view(-1))
        weighted: GemmOperands[Operand, Rows] = GemmOperands(None, None, dots)
        if hidden is not None:
            weighted = GemmOperands(Operand(hidden), Rows(hidden, False), dots)
        return weighted, lambda: GemmOperands(Operand(d_pre), Rows(d_pre, False), d_pre)

    def routing_gradient(self, layer: Layer, dy: Tensor, dots: Tensor) -> Tensor:
        if layer.b_out is not None:
            column = Operand(layer.b_out[:, :, None])
            dots = dots + self.linear(Product(Operand(dy), column, layer.routes), dots.dtype)
        out = layer.topk_weights.new_empty(layer.topk_weights.shape)
        if (all_dots := self._of_all_waves("dots", dots)) is not None:
            kernels.sum_rows(all_dots, None, layer.routes.row_of_route.reshape(-1, 1), out.view(-1, 1))
        return out

    def group_sum(self, rows: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
        return self._sum_groups(Rows(row_major(rows), False), None, dtype)

    def weighted_group_sum(self, layer: Layer, dy: Tensor, dtype: torch.dtype) -> Tensor:
        return self._sum_groups(Rows(dy, True), layer.topk_weights, dtype)

    def _sum_groups(self, rows: Rows, topk_weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        out = rows.values.new_empty(len(self.offsets), rows.values.shape[1], dtype=dtype)
        call("group_sum", self._grouping, *rows, topk_weights, out, explain=self._explain)
        return out

    def _of_all_waves(self, name: str, part: Tensor) -> Tensor | None:
        """In the last wave, every wave's ``part``, one after another."""
        if self._is_last_wave:
            return torch.cat([*self._carried.pop(name), part]) if name in self._carried else part
        self._carried.setdefault(name, []).append(part)
        return None

    def _matrix(self, width: int) -> Tensor:
        return self.offsets.new_empty(self.rows, width, dtype=torch.float32)

    def _gemm(
        self, product: Product[Operand], out_dtype: torch.dtype, transposed: bool = False
    ) -> tuple[Argument, ...]:
        """``GroupedGemm`` in ``csrc/grouped_mm.h``. The options are those of ``_policy`` and of ``combine``."""
        rows, update = (row_major(product.a.tensor), product.routes is not None), product.update or (None, None)
        policy = _policy(product.dtype or product.a.tensor.dtype, out_dtype)
        return policy, self._grouping, *rows, *weight_fields(product.b), transposed, *update


def group_sum(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    """The op, whose offsets are the user's."""
    return PlainSteps(offsets, len(rows)).group_sum(rows, offsets, out_dtype)
