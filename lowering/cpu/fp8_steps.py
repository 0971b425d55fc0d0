"""The layer's steps for FP8 operands. The plain steps multiply them: the weights as bytes, the rest widened to fp32."""

import functools

import torch
from torch import Tensor

from ep_ops.lowering.cpu import kernels, plain_steps
from ep_ops.lowering.cpu.library import call
from ep_ops.lowering.quantized_steps import Quantized, QuantizedSteps
from ep_ops.lowering.reference import casts
from ep_ops.lowering.reference.gemm import busy_groups
from ep_ops.lowering.steps import Derivative, Derived, GemmOperands, Product, Update, required
from ep_ops.meta import fakes
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Layer, Operand, Routes, SavedRows, packed, term_dtype

_FEW_ROWS = 8  # the most that `kFewPackedRows` in csrc/few_packed_rows.h is on any processor


def _widened(rows: Quantized) -> Operand:
    return Operand(kernels.dequantize(*rows))


def _packed(weight: Quantized) -> Operand:
    return packed(weight.format, weight.data, weight.scale)


class Fp8Steps(QuantizedSteps[list[Quantized]]):
    """A columnwise operand is a list, with a matrix for each expert that has rows."""

    gather_sum_into = staticmethod(kernels.sum_rows)
    combine_backward = staticmethod(kernels.combine_backward)
    group_sum = staticmethod(plain_steps.group_sum)
    quantize = staticmethod(kernels.quantize)

    @functools.cached_property
    def _plain(self) -> plain_steps.PlainSteps:
        return plain_steps.PlainSteps(self.offsets, self.rows, self.plan)

    @functools.cached_property
    def _busy(self) -> dict[int, slice]:
        return busy_groups(self.offsets, self.rows)

    def quantize_weight(self, weight: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        if weight.stride(1) == 1 and weight.stride(2) != 1:
            data, scale = self.quantize_weight(weight.mT, fmt.transposed())
            if all(own.stop - own.start > _FEW_ROWS for own in self._busy.values()):
                return data.mT, scale.mT
            # The order of the bytes decides how a few rows are summed, so it must be that of a cached weight.
            turned = data.new_empty(weight.shape)
            for expert in self._busy:
                turned[expert] = data[expert].T
            return turned, scale.mT.contiguous()
        data, scale = fakes.quantize(weight, fmt)
        call("prefer_huge_pages", data)
        for expert in self._busy:
            kernels.quantize_into(weight[expert], fmt, data[expert], scale[expert])
        return data, scale

    def gemm(self, product: Product[Quantized], out: Tensor, zero_tail: bool = False) -> Tensor:
        a, b = self._sides(product)
        plain: Product[Operand] = Product(_widened(a), _packed(b).transposed(), product.routes, product.bias)
        return self._plain.gemm(plain, out, zero_tail)

    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Quantized:
        x, w_in = _widened(self._quantized(layer.x)), _packed(self._quantized(layer.w_in, weight=True))
        hidden = self._plain.activate(layer._replace(x=x, w_in=w_in), pre, rounding=layer.x.tensor.dtype)
        return self._quantized(hidden._replace(format=layer.x.format))

    def activate_backward(self, step: Derivative) -> Derived[Quantized, list[Quantized]]:
        layer, dy, needs = step.layer, step.dy, step.needs
        w_out = _packed(self._quantized(layer.w_out.for_backward().transposed(), weight=True)).transposed()
        plain = step._replace(layer=layer._replace(w_out=w_out), dy=_widened(self._quantized(dy)))
        hidden, make_d_pre = self._plain.activate_backward(plain, rounding=term_dtype(dy.tensor.dtype))
        return (
            self._operands(hidden, layer.x.format, rows=False, columns=needs.w_out),
            lambda: self._operands(make_d_pre(), dy.format, rows=needs.x, columns=needs.w_in),
        )

    def _operands(
        self, plain: GemmOperands[Operand, plain_steps.Rows], fmt: Format | None, *, rows: bool, columns: bool
    ) -> GemmOperands[Quantized, list[Quantized]]:
        if plain.rowwise is None:
            return GemmOperands(None, None, plain.aux)
        # Padding rows are unwritten, and would take part in the scales of their group's columns.
        matrix = Operand(plain.rowwise.tensor.masked_fill_((required(self.plan).route_of_row < 0)[:, None], 0), fmt)
        rowwise = self._quantized(matrix) if rows else None
        return GemmOperands(rowwise, self.columnwise(matrix, None) if columns else None, plain.aux)

    def routing_gradient(self, layer: Layer, dy: Tensor, dots: Tensor) -> Tensor:
        return self._plain.routing_gradient(layer, dy, dots)

    def columnwise(self, a: Operand, routes: Routes | None) -> list[Quantized]:
        values = a.tensor if a.data is None else kernels.dequantize(*self._quantized(a))
        if routes is not None:
            values = kernels.gather(values, routes.row_of_route, routes.route_of_row)
        down = self._settled(a.format).transposed()
        return [Quantized(*self.quantize(values[own], down), down) for own in self._busy.values()]

    def save_columnwise(self, columns: list[Quantized], width: int, fmt: Format | None) -> SavedRows:
        kept = SavedRows(*fakes.column_form(self.offsets, self.rows, width, required(fmt)), fmt)
        casts.store_columns([(group.data.T, group.scale.T) for group in columns], kept)
        return kept

    def load_columnwise(self, rows: SavedRows) -> list[Quantized]:
        down = self._settled(rows.format).transposed()
        groups = casts.load_columns(rows, self._busy.values())
        return [Quantized(data.T.contiguous(), scale.T.contiguous(), down) for data, scale in groups]

    def weight_gradient(self, a: list[Quantized], b: list[Quantized], out: Tensor, add: float | None = None) -> None:
        self._plain.weight_gradient(self._rows(a, out.shape[1]), self._rows(b, out.shape[2]), out, add)

    def _rows(self, columns: list[Quantized], width: int) -> plain_steps.Rows:
        values = self.offsets.new_empty(self.rows, width, dtype=torch.float32)
        for own, group in zip(self._busy.values(), columns, strict=True):
            kernels.dequantize(*group, values[own])
        return plain_steps.Rows(values, False)
