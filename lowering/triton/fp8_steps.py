"""The layer's steps for FP8 operands, as Triton launches."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ep_ops.lowering import layer as algorithm
from ep_ops.lowering.layer import GemmOperands, Update
from ep_ops.lowering.quantized_steps import Quantized, QuantizedSteps, Source
from ep_ops.lowering.target import Method, method, native_elements
from ep_ops.lowering.triton import fp8_quantize, fp8_rows, fp8_wgrad, rows, tuning
from ep_ops.lowering.triton.activation import activation_options
from ep_ops.lowering.triton.fp8_dots import quantized_site
from ep_ops.lowering.triton.fp8_forms import empty_columns, empty_rows
from ep_ops.lowering.triton.fp8_gemm import Epilogue, fp8_gemm
from ep_ops.lowering.triton.steps import Batch, PlainSteps, Scheduled, captured_of, gather_of, site_of
from ep_ops.lowering.triton.tiles import EDGE, FEW_ROWS, Site, Tile, row_class
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.operands import Layer, Needs, Operand, Routes, SavedRows
from ep_ops.meta.sizes import cdiv, static


class Fp8Steps(Scheduled, QuantizedSteps):
    gather = staticmethod(rows.gather)
    gather_sum = staticmethod(rows.gather_sum)
    combine_backward = staticmethod(rows.combine_backward)
    grouped_mm = staticmethod(functools.partial(algorithm.grouped_mm, PlainSteps))
    quantize = staticmethod(fp8_quantize.quantize)

    def quantize_weight(self, weight: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        return fp8_quantize.quantize(weight, fmt, self.offsets.contiguous())

    def quantize_source(self, source: Source, fmt: Format, *, rows: bool, columns: bool, aux: bool) -> GemmOperands:
        height = EDGE if columns else row_class(torch.uint8, self.rows, self.groups)
        return fp8_rows.quantize_source(source, self.schedule(height), fmt, rows, columns, aux)

    def save_columnwise(self, columns: Quantized, width: int, fmt: Format | None) -> SavedRows:
        return SavedRows(*columns)

    def load_columnwise(self, rows: SavedRows) -> Quantized:
        assert rows.scale is not None
        return Quantized(rows.values.contiguous(), rows.scale.contiguous(), self._settled(rows.format))

    def weight_gradient(self, a: Quantized, b: Quantized, out: Tensor, transposed: bool) -> Tensor:
        return fp8_wgrad.fp8_weight_gradient(*((b, a) if transposed else (a, b)), self.schedule(EDGE), out)

    def quantized_gemm(
        self, a: Quantized, b: Quantized, out: Tensor, bias: Tensor | None, routes: Routes | None, zero_tail: bool
    ) -> Tensor:
        b = self._inner_contiguous(a, b)
        for batch in self.batches(torch.uint8):
            self._store(a, b, out, bias, routes, zero_tail, batch)
        return out

    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Quantized:
        fmt, x, keep = self._settled(layer.x.format), layer.x.tensor, pre is not None
        if not self._has_epilogue(layer):
            return super().activate(layer, pre)
        a = self._quantized(layer.x)
        b = self._inner_contiguous(a, self._quantized(layer.w_in, weight=True))
        hidden = empty_rows(x, self.rows, static(layer.w_out.tensor.shape[2]), fmt)

        def run(batch: Batch, tile: Tile) -> None:
            if tile.separate:
                out = x.new_empty(batch.most_rows, b.data.shape[1]) if pre is None else pre
                self._store(a, b, out, layer.b_in, layer.routes, keep, batch)
                source = Source("hidden", out, layer.routes, layer.activation, layer.captured)
                fp8_rows.fill(
                    GemmOperands(hidden, None, None), source, self.schedule(batch.height, batch.active), batch.active
                )
            else:
                epilogue = Epilogue("activate", layer.activation, captured=captured_of(layer), rows=hidden)
                schedule = self.schedule(tile.m, batch.active)
                fp8_gemm(a, b, layer.b_in, pre, schedule, tile, gather_of(layer.routes), epilogue, keep, batch.active)

        for batch in self.batches(torch.uint8):
            tuning.with_tile(self.gpu, self._site("activate", a, b, batch, layer.routes), functools.partial(run, batch))
        return hidden

    def activate_backward(
        self,
        layer: Layer,
        dy: Operand,
        pre: Tensor,
        needs: Needs,
        d_captured: Tensor | None,
        update: Update | None = None,
    ) -> tuple[GemmOperands, Callable[[], GemmOperands]]:
        fmt, features = self._settled(layer.x.format), static(layer.w_out.tensor.shape[2])
        gate = activation_options(layer.activation)["GATE"]
        mixed = gate == "interleaved" or (gate == "stacked" and features % EDGE)  # a block has gate and up columns
        if mixed or needs.b_in or not self._has_epilogue(layer):
            return super().activate_backward(layer, dy, pre, needs, d_captured)
        a, (batch,) = self._quantized(dy), self.batches(torch.uint8)
        b = self._inner_contiguous(a, self._quantized(layer.w_out.for_backward().transposed(), weight=True))

        def run(tile: Tile) -> tuple[GemmOperands, GemmOperands]:
            if tile.separate:
                d_hidden = pre.new_empty(self.rows, features)
                self._store(a, b, d_hidden, None, layer.routes, False, batch)
                hidden, make_d_pre = self.differentiate(layer, d_hidden, dy.format, pre, needs, d_captured)
                return hidden, make_d_pre()
            schedule, width = self.schedule(tile.m), static(pre.shape[1])
            dots = (
                pre.new_empty((self.rows, cdiv(features, tile.n)), dtype=torch.float32) if needs.topk_weights else None
            )
            hidden = GemmOperands(None, empty_columns(schedule, features, fmt) if needs.w_out else None, dots)
            d_pre = GemmOperands(
                empty_rows(pre, self.rows, width, a.format) if needs.x else None,
                empty_columns(schedule, width, a.format) if needs.w_in else None,
                None,
            )
            sums = None if d_captured is None else schedule.partial_sums(d_captured)
            given = (layer.activation, pre.contiguous(), layer.topk_weights.contiguous(), captured_of(layer))
            epilogue = Epilogue("differentiate", *given, sums, dots, d_pre.rowwise, d_pre.columnwise, hidden.columnwise)
            fp8_gemm(a, b, None, None, schedule, tile, gather_of(layer.routes), epilogue, False)
            if d_captured is not None and sums is not None:
                d_captured.copy_(sums.sum(0))
            return hidden, d_pre

        hidden, d_pre = tuning.with_tile(self.gpu, self._site("differentiate", a, b, batch, layer.routes), run)
        return hidden, lambda: d_pre

    def _has_epilogue(self, layer: Layer) -> bool:
        """Whether a tile can be quantized by itself. A whole row's scale waits for all of its tiles."""
        fmt = self._settled(layer.x.format)
        return (
            fmt.columns != WHOLE and fmt.element in native_elements(self.gpu) and layer.x.tensor.dtype == torch.bfloat16
        )

    def _inner_contiguous(self, a: Quantized, b: Quantized) -> Quantized:
        """Hopper's FP8 instructions cannot transpose. One copy of the bytes beats transposing them for every tile."""
        many = row_class(torch.uint8, self.rows, self.groups) > FEW_ROWS
        on_hopper = self.gpu.capability == 90 and method(a.format, b.format, self.gpu) is Method.NATIVE
        return b._replace(data=b.data.contiguous()) if many and on_hopper and b.data.stride(2) != 1 else b

    def _site(self, kind: str, a: Quantized, b: Quantized, batch: Batch, routes: Routes | None) -> Site:
        return quantized_site(site_of(kind, b.data.mT, batch, routes), a.format, b.format, self.gpu)

    def _store(
        self,
        a: Quantized,
        b: Quantized,
        out: Tensor,
        bias: Tensor | None,
        routes: Routes | None,
        zero_tail: bool,
        batch: Batch,
    ) -> None:
        def run(tile: Tile) -> None:
            schedule = self.schedule(tile.m, batch.active)
            fp8_gemm(a, b, bias, out, schedule, tile, gather_of(routes), Epilogue(), zero_tail, batch.active)

        tuning.with_tile(self.gpu, self._site("store", a, b, batch, routes), run)
