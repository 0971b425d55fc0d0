"""The layer's steps for FP8 operands, as Triton launches."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ep_ops.lowering import layer as algorithm
from ep_ops.lowering.layer import GemmOperands, Update
from ep_ops.lowering.quantized_steps import Quantized, QuantizedSteps, Source
from ep_ops.lowering.target import Method, method, native_elements
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.activation import activation_options
from ep_ops.lowering.triton.fp8 import quantize as fp8_quantize
from ep_ops.lowering.triton.fp8 import rows as fp8_rows
from ep_ops.lowering.triton.fp8.operands import Fp8Operands, empty_columnwise, empty_rowwise
from ep_ops.lowering.triton.gemm.fp8_wgrad import fp8_weight_gradient
from ep_ops.lowering.triton.gemm.problem import Epilogue, Gemm
from ep_ops.lowering.triton.heuristics import heuristics_for
from ep_ops.lowering.triton.heuristics.config import FEW_ROWS, GemmConfig, tile_height
from ep_ops.lowering.triton.routing import rows
from ep_ops.lowering.triton.steps import PlainSteps, RowRange, TritonSteps, activating_epilogue, derivative_epilogue
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.operands import Layer, Needs, Operand, Routes, SavedRows
from ep_ops.meta.sizes import COLUMN_TILE, static


class Fp8Steps(TritonSteps[Quantized, Quantized], QuantizedSteps[Quantized]):
    gather = staticmethod(rows.gather)
    gather_sum = staticmethod(rows.gather_sum)
    combine_backward = staticmethod(rows.combine_backward)
    grouped_mm = staticmethod(functools.partial(algorithm.grouped_mm, PlainSteps))
    quantize = staticmethod(fp8_quantize.quantize)

    def quantize_weight(self, weight: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        return fp8_quantize.quantize(weight, fmt, self.offsets.contiguous())

    def quantize_source(self, source: Source, fmt: Format, *, rows: bool, columns: bool, aux: bool) -> Fp8Operands:
        height = COLUMN_TILE if columns else tile_height(torch.uint8, self.rows, self.groups)
        return fp8_rows.quantize_source(source, self.schedule(height), fmt, rows, columns, aux)

    def save_columnwise(self, columns: Quantized, width: int, fmt: Format | None) -> SavedRows:
        return SavedRows(columns.data, columns.scale, columns.format)

    def load_columnwise(self, rows: SavedRows) -> Quantized:
        assert rows.scale is not None
        return Quantized(rows.values.contiguous(), rows.scale.contiguous(), self._settled(rows.format))

    def weight_gradient(self, a: Quantized, b: Quantized, out: Tensor, transposed: bool) -> Tensor:
        left, right = (b, a) if transposed else (a, b)
        return fp8_weight_gradient(left, right, self.schedule(COLUMN_TILE), out)

    def quantized_gemm(
        self, a: Quantized, b: Quantized, out: Tensor, bias: Tensor | None, routes: Routes | None, zero_tail: bool
    ) -> Tensor:
        self.run(self._gemm(a, b, routes, Epilogue("store", out, bias, zero_tail=zero_tail)))
        return out

    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Quantized:
        if not self._has_epilogue(layer):
            return super().activate(layer, pre)
        x, a, b = layer.x.tensor, self._quantized(layer.x), self._quantized(layer.w_in, weight=True)
        hidden = empty_rowwise(x, self.rows, static(layer.w_out.tensor.shape[2]), a.format)
        gemm = self._gemm(a, b, layer.routes, activating_epilogue(layer, pre)._replace(rowwise=hidden))

        def run(row_range: RowRange, config: GemmConfig) -> None:
            if not config.separate:
                return self.launch(gemm, row_range.active, config)
            out = x.new_empty(row_range.most_rows, b.data.shape[1]) if pre is None else pre
            self.run(gemm._replace(epilogue=Epilogue("store", out, layer.b_in, zero_tail=pre is not None)), row_range)
            source = Source("hidden", out, layer.routes, layer.activation, layer.captured)
            schedule = self.schedule(row_range.height, row_range.active)
            fp8_rows.fill(GemmOperands(hidden, None, None), source, schedule, row_range.active)

        for row_range in self.row_ranges(torch.uint8):
            tuning.with_config(self.gpu, self.describe(gemm, row_range), functools.partial(run, row_range))
        return hidden

    def activate_backward(
        self,
        layer: Layer,
        dy: Operand,
        pre: Tensor,
        needs: Needs,
        d_captured: Tensor | None,
        update: Update | None = None,
    ) -> tuple[Fp8Operands, Callable[[], Fp8Operands]]:
        fmt, features = self._settled(layer.x.format), static(layer.w_out.tensor.shape[2])
        gate = activation_options(layer.activation)["GATE"]
        mixes_gate_and_up = gate == "interleaved" or (gate == "stacked" and features % COLUMN_TILE)  # within a block
        if mixes_gate_and_up or needs.b_in or not self._has_epilogue(layer):
            return super().activate_backward(layer, dy, pre, needs, d_captured)
        a, b = self._quantized(dy), self._quantized(layer.w_out.for_backward().transposed(), weight=True)
        gemm = self._gemm(a, b, layer.routes, derivative_epilogue(layer, pre))
        (row_range,) = self.row_ranges(torch.uint8)

        def run(config: GemmConfig) -> tuple[Fp8Operands, Fp8Operands]:
            if config.separate:
                d_hidden = pre.new_empty(self.rows, features)
                self.run(gemm._replace(epilogue=Epilogue("store", d_hidden)))
                hidden, make_d_pre = self.differentiate(layer, d_hidden, dy.format, pre, needs, d_captured)
                return hidden, make_d_pre()
            schedule, width = self.schedule(config.m), static(pre.shape[1])
            epilogue = gemm.epilogue._replace(
                columnwise_hidden=empty_columnwise(schedule, features, fmt) if needs.w_out else None,
                rowwise=empty_rowwise(pre, self.rows, width, a.format) if needs.x else None,
                columnwise=empty_columnwise(schedule, width, a.format) if needs.w_in else None,
            )
            dots = self.launch_derivative(gemm._replace(epilogue=epilogue), config, needs, d_captured)
            hidden = GemmOperands(None, epilogue.columnwise_hidden, dots)
            return hidden, GemmOperands(epilogue.rowwise, epilogue.columnwise, None)

        hidden, d_pre = tuning.with_config(self.gpu, self.describe(gemm, row_range), run)
        return hidden, lambda: d_pre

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
