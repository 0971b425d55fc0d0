"""The layer's steps as Triton launches, for plain and FP8 operands. Gathers and activations run inside the GEMMs."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ep_ops.lowering.layer import grouped_mm
from ep_ops.lowering.quantized_steps import Quantized, QuantizedSteps, Source
from ep_ops.lowering.steps import (
    Columnwise,
    Derivative,
    Derived,
    GemmOperands,
    Product,
    Rowwise,
    Steps,
    Update,
    required,
    row_major,
)
from ep_ops.lowering.target import Method, method, native_elements, target_of
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.activation import activation_options
from ep_ops.lowering.triton.fp8.quantize import quantize
from ep_ops.lowering.triton.fp8.rows import Fp8Operands, fill, source_width
from ep_ops.lowering.triton.gemm import wgrad
from ep_ops.lowering.triton.gemm.launcher import Epilogue, Gemm, describe, grouped_gemm
from ep_ops.lowering.triton.gemm.rounding import rounded
from ep_ops.lowering.triton.heuristics import heuristics_for
from ep_ops.lowering.triton.heuristics.config import FEW_ROWS, GemmConfig, busy_groups, tile_height
from ep_ops.lowering.triton.launch import above, at_most, contiguous
from ep_ops.lowering.triton.routing import rows
from ep_ops.lowering.triton.schedule import Schedule, make_schedule
from ep_ops.meta import fakes
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.operands import Layer, Operand, Routes, SavedRows, term_dtype
from ep_ops.meta.sizes import COLUMN_TILE, cdiv, static

_Result = TypeVar("_Result")


class RowRange(NamedTuple):
    """A range of row counts that share their tiles."""

    height: int
    busy_groups: int
    active: int  # 1, or a symbol that is 1 if the count is in this range and 0 if not
    most_rows: int


def _epilogue(kind: str, layer: Layer, pre: Tensor | None) -> Epilogue:
    """The epilogue that applies the layer's activation or differentiates it, still without its results."""
    epilogue = Epilogue(kind, activation=layer.activation, pre=contiguous(pre), captured=contiguous(layer.captured))
    if kind == "activate":
        return epilogue._replace(bias=layer.b_in, zero_tail=pre is not None)
    return epilogue._replace(topk_weights=layer.topk_weights.contiguous())


class TritonSteps(Steps[Rowwise, Columnwise]):
    """What the steps of every precision share: the schedules, and the way from a GEMM to its launches."""

    gather_sum_into = staticmethod(rows.sum_rows)
    group_sum = staticmethod(wgrad.group_sum)

    def __init__(self, offsets: Tensor, rows: int, plan: Routes | None = None, forward_only: bool = False) -> None:
        super().__init__(offsets, rows, plan, forward_only)
        self.groups, self.gpu = static(offsets.shape[0]), target_of(offsets.device)
        self._schedules: dict[tuple[int, str], Schedule] = {}

    def schedule(self, height: int, active: int = 1) -> Schedule:
        """All the launches with one height of tile share a schedule."""
        key = height, str(active)
        if key not in self._schedules:
            self._schedules[key] = make_schedule(
                self.offsets, self.rows, height, check=self.plan is None, active=active
            )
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

    def tuned(self, gemm: Gemm, row_range: RowRange, run: Callable[[GemmConfig], _Result]) -> _Result:
        """Call ``run`` with the configuration that suits ``gemm``."""
        return tuning.with_config(self.gpu, describe(gemm, self.gpu, row_range.height, row_range.busy_groups), run)

    def run(self, gemm: Gemm, only: RowRange | None = None) -> None:
        """Launch ``gemm`` for each range of rows, or ``only`` for one."""
        for each in self.row_ranges(gemm.a.tensor.dtype) if only is None else [only]:
            self.tuned(gemm, each, functools.partial(self.launch, gemm, each.active))

    def launch(self, gemm: Gemm, active: int, config: GemmConfig) -> None:
        grouped_gemm(gemm, self.gpu, config, self.schedule(config.m, active), active)

    def launch_derivative(self, gemm: Gemm, step: Derivative, config: GemmConfig) -> Tensor | None:
        """Add the results whose shapes depend on the tile, and launch. Returns the epilogue's ``dots``."""
        schedule, column_tiles = self.schedule(config.m), cdiv(static(gemm.b.tensor.shape[2]), config.n)
        needs, d_captured = step.needs, step.d_captured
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
        self.run(Gemm(Operand(row_major(a)), rounded(b, a.dtype, self.offsets), routes, epilogue))
        return required(epilogue.out)

    def gemm(self, product: Product[Operand], out: Tensor, zero_tail: bool = False) -> Tensor:
        epilogue = Epilogue("store", out, product.bias, lora=product.update, zero_tail=zero_tail)
        return self._multiply(product.a.tensor, product.b, product.routes, epilogue)

    def narrow(self, a: Tensor, factor: Tensor, scale: Tensor | float, routes: Routes | None) -> Tensor:
        out = a.new_empty(self.rows, factor.shape[2])
        return self._multiply(a, Operand(factor), routes, Epilogue("store", out, alpha=scale))

    def columnwise(self, a: Operand, routes: Routes | None) -> wgrad.Rows:
        return wgrad.Rows(row_major(a.tensor), routes)

    def save_columnwise(self, columns: wgrad.Rows, width: int, fmt: Format | None) -> SavedRows:
        return SavedRows(columns.data)

    def load_columnwise(self, rows: SavedRows) -> wgrad.Rows:
        return wgrad.Rows(row_major(rows.values))

    def weight_gradient(self, a: wgrad.Rows, b: wgrad.Rows, out: Tensor, add: float | None = None) -> None:
        wgrad.weight_gradient(a, b, self.offsets, self.rows, out, add)

    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Operand:
        hidden = layer.x.tensor.new_empty(self.rows, layer.w_out.tensor.shape[2])
        epilogue = _epilogue("activate", layer, pre)._replace(out=hidden, lora=update)
        return Operand(self._multiply(layer.x.tensor, layer.w_in.transposed(), layer.routes, epilogue))

    def activate_backward(self, step: Derivative) -> Derived[Operand, wgrad.Rows]:
        layer, grad = step.layer, step.dy.tensor
        hidden = grad.new_empty(self.rows, layer.w_out.tensor.shape[2]) if step.needs.weighted_hidden() else None
        d_pre = grad.new_empty(self.rows, layer.w_in.tensor.shape[1])
        epilogue = _epilogue("differentiate", layer, step.pre)._replace(
            out=d_pre, scaled_hidden=hidden, lora=step.update
        )
        gemm = Gemm(Operand(grad), rounded(layer.w_out, grad.dtype, self.offsets), layer.routes, epilogue)
        (row_range,) = self.row_ranges(grad.dtype)
        dots = self.tuned(gemm, row_range, functools.partial(self.launch_derivative, gemm, step))
        return _operands(hidden, dots), lambda: _operands(d_pre, d_pre)

    def routing_gradient(self, layer: Layer, dy: Tensor, dots: Tensor) -> Tensor:
        if layer.b_out is not None:
            column = Operand(layer.b_out.to(dy.dtype)[:, :, None])
            dots = dots + self.linear(Product(Operand(dy), column, layer.routes), dots.dtype)
        out, routes = layer.topk_weights.new_empty(layer.topk_weights.shape), layer.topk_weights.numel()
        per_route = rows.sum_rows(dots, None, layer.routes.row_of_route.reshape(routes, 1), out.new_empty(routes, 1))
        return out.copy_(per_route.view(out.shape))

    def weighted_group_sum(self, layer: Layer, dy: Tensor, dtype: torch.dtype) -> Tensor:
        out = dy.new_empty((self.groups, dy.shape[1]), dtype=dtype)
        return wgrad.sum_groups(dy, self.offsets, out, layer.routes, layer.topk_weights.contiguous())


def _operands(matrix: Tensor | None, aux: Tensor | None) -> GemmOperands[Operand, wgrad.Rows]:
    """One plain matrix serves as both the rowwise and the columnwise operand."""
    return GemmOperands(None, None, aux) if matrix is None else GemmOperands(Operand(matrix), wgrad.Rows(matrix), aux)


def _hidden(layer: Layer, pre: Tensor) -> Source:
    return Source("hidden", pre, layer.routes, layer.activation, layer.captured)


class Fp8Steps(TritonSteps[Quantized, Quantized], QuantizedSteps[Quantized]):
    combine_backward = staticmethod(rows.combine_backward)
    quantize = staticmethod(quantize)

    def quantize_weight(self, weight: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        return quantize(weight, fmt, self.offsets.contiguous())

    def quantize_source(
        self, source: Source, fmt: Format | None, *, rows: bool = False, columns: bool = False, aux: bool = False
    ) -> Fp8Operands:
        """The rowwise operand, the columnwise one, or both. ``aux`` is as in ``Steps.activate_backward``."""
        if not (rows or columns or aux) and source.d_captured is None:
            return GemmOperands(None, None, None)
        fmt = self._settled(fmt)
        height = COLUMN_TILE if columns else tile_height(torch.uint8, self.rows, self.groups)
        schedule, width = self.schedule(height), source_width(source)
        aux_width = max(cdiv(width, COLUMN_TILE), 1) if source.kind == "hidden" else width
        results = GemmOperands(
            self._empty_rowwise(width, fmt) if rows else None,
            self._empty_columnwise(width, fmt) if columns else None,
            self.offsets.new_empty((self.rows, aux_width), dtype=torch.float32) if aux else None,
        )
        fill(results, source, schedule)
        return results

    def columnwise(self, a: Operand, routes: Routes | None) -> Quantized:
        source = Source("rows", a.tensor if a.data is None else self._quantized(a), routes)
        return required(self.quantize_source(source, a.format, columns=True).columnwise)

    def save_columnwise(self, columns: Quantized, width: int, fmt: Format | None) -> SavedRows:
        return SavedRows(columns.data, columns.scale, columns.format)

    def load_columnwise(self, rows: SavedRows) -> Quantized:
        assert rows.scale is not None
        return Quantized(rows.values.contiguous(), rows.scale.contiguous(), self._settled(rows.format))

    def weight_gradient(self, a: Quantized, b: Quantized, out: Tensor, add: float | None = None) -> None:
        wgrad.weight_gradient(a, b, self.offsets, self.rows, out, add, self.schedule(COLUMN_TILE).totals)

    def gemm(self, product: Product[Quantized], out: Tensor, zero_tail: bool = False) -> Tensor:
        a, b = self._sides(product)
        self.run(self._gemm(a, b, product.routes, Epilogue("store", out, product.bias, zero_tail=zero_tail)))
        return out

    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Quantized:
        if not self._has_epilogue(layer):
            out = layer.x.tensor.new_empty(self.rows, layer.w_in.tensor.shape[1]) if pre is None else pre
            self.gemm(Product(layer.x, layer.w_in.transposed(), layer.routes, layer.b_in), out, pre is not None)
            return required(self.quantize_source(_hidden(layer, out), layer.x.format, rows=True).rowwise)
        x, a, b = layer.x.tensor, self._quantized(layer.x), self._quantized(layer.w_in, weight=True)
        hidden = self._empty_rowwise(static(layer.w_out.tensor.shape[2]), a.format)
        gemm = self._gemm(a, b, layer.routes, _epilogue("activate", layer, pre)._replace(rowwise=hidden))

        def run(row_range: RowRange, config: GemmConfig) -> None:
            if not config.separate:
                return self.launch(gemm, row_range.active, config)
            out = x.new_empty(row_range.most_rows, b.data.shape[1]) if pre is None else pre
            self.run(gemm._replace(epilogue=Epilogue("store", out, layer.b_in, zero_tail=pre is not None)), row_range)
            schedule = self.schedule(row_range.height, row_range.active)
            fill(GemmOperands(hidden, None, None), _hidden(layer, out), schedule, row_range.active)

        for row_range in self.row_ranges(torch.uint8):
            self.tuned(gemm, row_range, functools.partial(run, row_range))
        return hidden

    def activate_backward(self, step: Derivative) -> Derived[Quantized, Quantized]:
        layer, pre, needs = step.layer, step.pre, step.needs
        fmt, features = self._settled(layer.x.format), static(layer.w_out.tensor.shape[2])
        gate = activation_options(layer.activation)["GATE"]
        mixes_gate_and_up = gate == "interleaved" or (gate == "stacked" and features % COLUMN_TILE)  # within a block
        if mixes_gate_and_up or needs.b_in or not self._has_epilogue(layer):
            product: Product[Quantized] = Product(step.dy, layer.w_out.for_backward(), layer.routes)
            return self._differentiate(step, self.linear(product, term_dtype(step.dy.tensor.dtype)))
        a, b = self._quantized(step.dy), self._quantized(layer.w_out.for_backward().transposed(), weight=True)
        gemm = self._gemm(a, b, layer.routes, _epilogue("differentiate", layer, pre))
        (row_range,) = self.row_ranges(torch.uint8)

        def run(config: GemmConfig) -> tuple[Fp8Operands, Fp8Operands]:
            if config.separate:
                d_hidden = pre.new_empty(self.rows, features)
                self.run(gemm._replace(epilogue=Epilogue("store", d_hidden)))
                hidden, make_d_pre = self._differentiate(step, d_hidden)
                return hidden, make_d_pre()
            assert config.m == COLUMN_TILE
            width = static(pre.shape[1])
            epilogue = gemm.epilogue._replace(
                columnwise_hidden=self._empty_columnwise(features, fmt) if needs.w_out else None,
                rowwise=self._empty_rowwise(width, a.format) if needs.x else None,
                columnwise=self._empty_columnwise(width, a.format) if needs.w_in else None,
            )
            dots = self.launch_derivative(gemm._replace(epilogue=epilogue), step, config)
            hidden = GemmOperands(None, epilogue.columnwise_hidden, dots)
            return hidden, GemmOperands(epilogue.rowwise, epilogue.columnwise, None)

        hidden, d_pre = self.tuned(gemm, row_range, run)
        return hidden, lambda: d_pre

    def routing_gradient(self, layer: Layer, dy: Tensor, dots: Tensor) -> Tensor:
        row_of_route, route_of_row = layer.routes.row_of_route, layer.routes.route_of_row
        if layer.b_out is not None:
            by_row, column = rows.gather(dy, row_of_route, route_of_row), layer.b_out.to(dy.dtype)[:, :, None]
            dots = dots + grouped_mm(PlainSteps, Operand(by_row), Operand(column), self.offsets, None, torch.float32)
        tokens, top_k = row_of_route.shape[0], static(row_of_route.shape[1])
        per_route = rows.gather_sum(dots, None, row_of_route.reshape(tokens * top_k, 1), route_of_row)
        return per_route.view(tokens, top_k).to(layer.topk_weights.dtype)

    def _differentiate(self, step: Derivative, d_hidden: Tensor) -> Derived[Quantized, Quantized]:
        """The rest of ``activate_backward``, where the GEMM has only stored ``d_hidden``."""
        layer, needs, fmt = step.layer, step.needs, step.dy.format
        hidden = _hidden(layer, step.pre)._replace(topk_weights=layer.topk_weights, d_hidden=d_hidden)
        d_pre = hidden._replace(kind="d_pre", d_captured=step.d_captured)
        return (
            self.quantize_source(hidden, layer.x.format, columns=needs.w_out, aux=needs.topk_weights),
            lambda: self.quantize_source(d_pre, fmt, rows=needs.x, columns=needs.w_in, aux=needs.b_in),
        )

    def _empty_rowwise(self, width: int, fmt: Format) -> Quantized:
        return Quantized(*fakes.quantize(self.offsets, fmt, (self.rows, width)), fmt)

    def _empty_columnwise(self, width: int, fmt: Format) -> Quantized:
        return Quantized(*fakes.column_form(self.offsets, self.rows, width, fmt), fmt)

    def _has_epilogue(self, layer: Layer) -> bool:
        """Whether a GEMM can quantize each of its tiles alone. A scale for a whole row depends on all of its tiles."""
        fmt = self._settled(layer.x.format)
        return (
            fmt.columns != WHOLE and fmt.element in native_elements(self.gpu) and layer.x.tensor.dtype == torch.bfloat16
        )

    def _gemm(self, a: Quantized, b: Quantized, routes: Routes | None, epilogue: Epilogue) -> Gemm:
        """``a @ b.mT``. Where the MMAs cannot transpose, one copy of ``b`` beats transposing it for every tile."""
        data = b.data
        if heuristics_for(self.gpu).fp8_needs_k_contiguous and method(a.format, b.format, self.gpu) is Method.NATIVE:
            many = tile_height(torch.uint8, self.rows, self.groups) > FEW_ROWS
            data = data.contiguous() if many and data.stride(2) != 1 else data
        left, right = Operand(a.data, a.format, a.data, a.scale), Operand(data, b.format, data, b.scale)
        return Gemm(left, right.transposed(), routes, epilogue)
