"""The layer's steps for quantized operands: the C++ kernels read the weights' bytes, and the rest widened to fp32."""

import functools

import torch
from torch import Tensor

from ep_ops.lowering.cpu import kernels
from ep_ops.lowering.layer import GemmOperands
from ep_ops.lowering.quantized_steps import Quantized, QuantizedSteps, Source
from ep_ops.lowering.reference import casts
from ep_ops.lowering.values import group_ranges
from ep_ops.meta import fakes
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Operand, Routes, SavedRows, packed


def _quantize(x: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    return (kernels.quantize if kernels.casts_rows(fmt) else casts.quantize)(x, fmt)


class CpuSteps(QuantizedSteps):
    gather = staticmethod(kernels.gather)
    gather_sum = staticmethod(kernels.gather_sum)
    gather_sum_into = staticmethod(kernels.sum_rows)
    combine_backward = staticmethod(kernels.combine_backward)
    group_sum = staticmethod(kernels.group_sum)
    grouped_mm = staticmethod(kernels.grouped_mm)
    quantize = staticmethod(_quantize)

    @functools.cached_property
    def _busy(self) -> dict[int, slice]:
        """The rows of each expert that has any."""
        ranges = enumerate(group_ranges(self.offsets, self.rows))
        return {expert: slice(start, end) for expert, (start, end) in ranges if end > start}

    def quantize_weight(self, weight: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        data, scale = fakes.quantize(weight, fmt)
        for expert in self._busy:
            data[expert], scale[expert] = self.quantize(weight[expert], fmt)
        return data, scale

    def quantize_source(self, source: Source, fmt: Format, *, rows: bool, columns: bool, aux: bool) -> GemmOperands:
        values, more = self._evaluate(source)
        down = fmt.transposed()
        return GemmOperands(
            Quantized(*self.quantize(values, fmt), fmt) if rows else None,
            [Quantized(*self.quantize(values[own], down), down) for own in self._busy.values()] if columns else None,
            more if aux else None,
        )

    def quantized_gemm(
        self, a: Quantized, b: Quantized, out: Tensor, bias: Tensor | None, routes: Routes | None, zero_tail: bool
    ) -> Tensor:
        weight = packed(b.format, b.data, b.scale).transposed()
        left = Operand(self._rows(a, routes))
        return out.copy_(self.grouped_mm(left, weight, self.offsets, bias, torch.float32))

    def save_columnwise(self, columns: list[Quantized], width: int, fmt: Format | None) -> SavedRows:
        assert fmt is not None
        kept = SavedRows(*fakes.column_form(self.offsets, self.rows, width, fmt), fmt)
        casts.store_columns([(group.data.T, group.scale.T) for group in columns], kept)
        return kept

    def load_columnwise(self, rows: SavedRows) -> list[Quantized]:
        down = self._settled(rows.format).transposed()
        groups = casts.load_columns(rows, [own.stop - own.start for own in self._busy.values()])
        return [Quantized(data.T.contiguous(), scale.T.contiguous(), down) for data, scale in groups]

    def weight_gradient(self, a: list[Quantized], b: list[Quantized], out: Tensor, transposed: bool) -> Tensor:
        out.zero_()
        for expert, left, right in zip(self._busy, a, b, strict=True):
            out[expert] = kernels.dequantize(*left).T @ kernels.dequantize(*right)
        return out

    def _rows(self, values: Tensor | Quantized, routes: Routes | None) -> Tensor:
        wide = kernels.dequantize(*values) if isinstance(values, Quantized) else values.float()
        return wide if routes is None else self.gather(wide, routes.row_of_route, routes.route_of_row)

    def _evaluate(self, source: Source) -> tuple[Tensor, Tensor | None]:
        """A source's values, and its ``aux``."""
        if source.kind == "rows":
            return self._rows(source.values, source.routes), None
        assert source.routes is not None and source.activation is not None and isinstance(source.values, Tensor)
        routes, padding = source.routes, (source.routes.route_of_row < 0)[:, None]
        function = (source.values, source.activation, source.captured)
        if source.topk_weights is None or source.d_hidden is None:
            return kernels.activate(*function)[0].masked_fill_(padding, 0), None
        per_route, d_hidden = source.topk_weights.float().reshape(-1, 1), source.d_hidden.float()
        weight = self.gather(per_route, routes.row_of_route.reshape(-1, 1), routes.route_of_row)
        terms = None if source.d_captured is None else weight.new_empty(self.rows, source.d_captured.numel())
        hidden, d_pre = kernels.activate(*function, d_hidden * weight if source.kind == "d_pre" else None, terms)
        if source.d_captured is not None and terms is not None:
            torch.sum(terms.masked_fill_(padding, 0), 0, out=source.d_captured.view(-1))
        if d_pre is None:
            return (hidden * weight).masked_fill_(padding, 0), (d_hidden * hidden).sum(1, keepdim=True)
        return d_pre.masked_fill_(padding, 0), d_pre
