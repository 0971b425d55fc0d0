"""The layer's steps as Triton launches. Gathers and activations run inside the GEMMs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering.layer import Columnwise, GemmOperands, Rowwise, Steps, Update, required, row_major
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.gemm import wgrad
from ep_ops.lowering.triton.gemm.launcher import describe, grouped_gemm
from ep_ops.lowering.triton.gemm.problem import Epilogue, Gemm
from ep_ops.lowering.triton.heuristics.config import FEW_ROWS, GemmConfig, GemmDesc, busy_groups, tile_height
from ep_ops.lowering.triton.launch import above, at_most, contiguous
from ep_ops.lowering.triton.routing import rows
from ep_ops.lowering.triton.schedule import Schedule, make_schedule
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Layer, Needs, Operand, Routes, SavedRows
from ep_ops.meta.sizes import cdiv, static

_Operands = GemmOperands[Operand, wgrad.Rows]


class RowRange(NamedTuple):
    """A range of row counts that share their tiles."""

    height: int
    busy_groups: int
    active: int  # 1, or a symbol that is 1 if the count is in this range and 0 if not
    most_rows: int


def activating_epilogue(layer: Layer, pre: Tensor | None) -> Epilogue:
    """The first GEMM's epilogue, still without the result that takes the activation."""
    return Epilogue(
        "activate",
        bias=layer.b_in,
        activation=layer.activation,
        pre=pre,
        zero_tail=pre is not None,
        captured=contiguous(layer.captured),
    )


def derivative_epilogue(layer: Layer, pre: Tensor) -> Epilogue:
    """The epilogue that differentiates the activation, still without its results."""
    return Epilogue(
        "differentiate",
        activation=layer.activation,
        pre=pre.contiguous(),
        topk_weights=layer.topk_weights.contiguous(),
        captured=contiguous(layer.captured),
    )


class TritonSteps(Steps[Rowwise, Columnwise]):
    """What the steps of every precision share: the schedules, and the way from a GEMM to its launches."""

    gather_sum_into = staticmethod(rows.sum_rows)
    group_sum = staticmethod(wgrad.group_sum)

    def __init__(self, offsets: Tensor, rows: int, *, check: bool, forward_only: bool = False) -> None:
        super().__init__(offsets, rows, check=check, forward_only=forward_only)
        self.groups, self.gpu = static(offsets.shape[0]), target_of(offsets.device)
        self._schedules: dict[tuple[int, str], Schedule] = {}

    def schedule(self, height: int, active: int = 1) -> Schedule:
        """All the launches with one height of tile share a schedule."""
        key = height, str(active)
        if key not in self._schedules:
            self._schedules[key] = make_schedule(self.offsets, self.rows, height, check=self.check, active=active)
        return self._schedules[key]

    def row_ranges(self, dtype: torch.dtype) -> list[RowRange]:
        """The range that the number of rows lies in.

        In inference, a symbolic number has two, for prefill and for decoding. The graph then holds the launches of
        both, and those of the wrong range have empty grids.
        """
        height = tile_height(dtype, self.rows, self.groups)
        if not self.forward_only or height == FEW_ROWS or torch.are_deterministic_algorithms_enabled():
            return [RowRange(height, busy_groups(height, self.rows, self.groups), 1, self.rows)]
        limit = (FEW_ROWS + 1) * self.groups - 1
        few = at_most(self.rows, limit)
        if isinstance(few, int):
            return [RowRange(height, 0, 1, self.rows)]
        return [RowRange(height, 0, above(self.rows, limit), self.rows), RowRange(FEW_ROWS, 1, few, limit)]

    def describe(self, gemm: Gemm, row_range: RowRange) -> GemmDesc:
        return describe(gemm, self.gpu, row_range.height, row_range.busy_groups)

    def run(self, gemm: Gemm, only: RowRange | None = None) -> None:
        """Launch ``gemm`` for each range of rows, or ``only`` for one, with the configuration that suits it."""
        for each in self.row_ranges(gemm.a.tensor.dtype) if only is None else [only]:
            tuning.with_config(self.gpu, self.describe(gemm, each), functools.partial(self.launch, gemm, each.active))

    def launch(self, gemm: Gemm, active: int, config: GemmConfig) -> None:
        grouped_gemm(gemm, self.gpu, config, self.schedule(config.m, active), active)

    def launch_derivative(
        self, gemm: Gemm, config: GemmConfig, needs: Needs, d_captured: Tensor | None
    ) -> Tensor | None:
        """Add the results whose shapes depend on the tile, and launch. Returns the epilogue's ``dots``."""
        schedule, column_tiles = self.schedule(config.m), cdiv(static(gemm.b.tensor.shape[2]), config.n)
        dots = self.offsets.new_empty((self.rows, column_tiles), dtype=torch.float32) if needs.topk_weights else None
        sums = None if d_captured is None else schedule.partial_sums(d_captured)
        epilogue = gemm.epilogue._replace(dots=dots, d_captured=sums)
        self.launch(gemm._replace(epilogue=epilogue), 1, config)
        if d_captured is not None and sums is not None:
            d_captured.copy_(sums.sum(0))
        return dots


class PlainSteps(TritonSteps[Operand, wgrad.Rows]):
    """For activations in bf16, fp16 or fp32. Their weights may be packed."""

    def _multiply(self, a: Tensor, b: Operand, routes: Routes | None, epilogue: Epilogue) -> Tensor:
        self.run(Gemm(Operand(row_major(a)), b, routes, epilogue))
        return required(epilogue.out)

    def gemm(
        self, a: Operand, b: Operand, out: Tensor, bias: Tensor | None, routes: Routes | None, zero_tail: bool
    ) -> Tensor:
        return self._multiply(a.tensor, b, routes, Epilogue("store", out, bias, zero_tail=zero_tail))

    def narrow(self, a: Tensor, factor: Tensor, scale: Tensor | float, routes: Routes | None) -> Tensor:
        out = a.new_empty(self.rows, factor.shape[2])
        return self._multiply(a, Operand(factor), routes, Epilogue("store", out, alpha=scale))

    def linear(
        self,
        a: Operand,
        b: Operand,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        routes: Routes | None = None,
        update: Update | None = None,
    ) -> Tensor:
        out = a.tensor.new_empty((self.rows, b.tensor.shape[2]), dtype=dtype)
        return self._multiply(a.tensor, b, routes, Epilogue("store", out, bias, lora=update))

    def columnwise(self, a: Operand, routes: Routes | None) -> wgrad.Rows:
        return wgrad.Rows(row_major(a.tensor), routes)

    def save_columnwise(self, columns: wgrad.Rows, width: int, fmt: Format | None) -> SavedRows:
        return SavedRows(columns.values)

    def load_columnwise(self, rows: SavedRows) -> wgrad.Rows:
        return wgrad.Rows(row_major(rows.values))

    def weight_gradient(self, a: wgrad.Rows, b: wgrad.Rows, out: Tensor, transposed: bool) -> Tensor:
        left, right = (b, a) if transposed else (a, b)
        return wgrad.weight_gradient(left, right, self.offsets, self.rows, out)

    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Operand:
        hidden = layer.x.tensor.new_empty(self.rows, layer.w_out.tensor.shape[2])
        epilogue = activating_epilogue(layer, pre)._replace(out=hidden, lora=update)
        return Operand(self._multiply(layer.x.tensor, layer.w_in.transposed(), layer.routes, epilogue))

    def activate_backward(
        self,
        layer: Layer,
        dy: Operand,
        pre: Tensor,
        needs: Needs,
        d_captured: Tensor | None,
        update: Update | None = None,
    ) -> tuple[_Operands, Callable[[], _Operands]]:
        grad = dy.tensor
        hidden = grad.new_empty(self.rows, layer.w_out.tensor.shape[2]) if needs.weighted_hidden() else None
        d_pre = grad.new_empty(self.rows, layer.w_in.tensor.shape[1])
        epilogue = derivative_epilogue(layer, pre)._replace(out=d_pre, scaled_hidden=hidden, lora=update)
        gemm, (row_range,) = Gemm(Operand(grad), layer.w_out, layer.routes, epilogue), self.row_ranges(grad.dtype)
        run = functools.partial(self.launch_derivative, gemm, needs=needs, d_captured=d_captured)
        dots = tuning.with_config(self.gpu, self.describe(gemm, row_range), run)
        return _operands(hidden, dots), lambda: _operands(d_pre, d_pre)

    def routing_gradient(self, layer: Layer, dy: Tensor, dots: Tensor) -> Tensor:
        if layer.b_out is not None:
            column = Operand(layer.b_out.to(dy.dtype)[:, :, None])
            dots = dots + self.linear(Operand(dy), column, dots.dtype, None, layer.routes)
        out, routes = layer.topk_weights.new_empty(layer.topk_weights.shape), layer.topk_weights.numel()
        per_route = rows.sum_rows(dots, None, layer.routes.row_of_route.reshape(routes, 1), out.new_empty(routes, 1))
        return out.copy_(per_route.view(out.shape))

    def weighted_group_sum(self, layer: Layer, dy: Tensor, dtype: torch.dtype) -> Tensor:
        out = dy.new_empty((self.groups, dy.shape[1]), dtype=dtype)
        return wgrad.sum_groups(dy, self.offsets, out, layer.routes, layer.topk_weights.contiguous())


def _operands(matrix: Tensor | None, aux: Tensor | None) -> _Operands:
    """One plain matrix serves as both the rowwise and the columnwise operand."""
    return GemmOperands(None, None, aux) if matrix is None else GemmOperands(Operand(matrix), wgrad.Rows(matrix), aux)
