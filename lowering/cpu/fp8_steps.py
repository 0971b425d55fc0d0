"""The layer's steps for FP8 operands. The plain steps multiply them: the weights as bytes, the rest widened to fp32."""

import functools
from typing import Self

from torch import Tensor

from ep_ops.lowering import layer as algorithm
from ep_ops.lowering.cpu import kernels, plain_steps
from ep_ops.lowering.cpu.plain_steps import PlainSteps
from ep_ops.lowering.layer import Derivative, Derived, GemmOperands, Product, Update, required
from ep_ops.lowering.quantized_steps import Quantized, QuantizedSteps, Source
from ep_ops.lowering.reference import casts
from ep_ops.lowering.values import group_ranges
from ep_ops.meta import fakes
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Layer, Operand, Routes, SavedRows, packed, term_dtype

_Operands = GemmOperands[Quantized, list[Quantized]]


def _quantize(x: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    return (kernels.quantize if kernels.casts_rows(fmt) else casts.quantize)(x, fmt)


def _widened(rows: Quantized) -> Operand:
    return Operand(kernels.dequantize(*rows))


def _packed(weight: Quantized) -> Operand:
    return packed(weight.format, weight.data, weight.scale)


class Fp8Steps(QuantizedSteps[list[Quantized]]):
    """A columnwise operand is a list, with a matrix for each expert that has rows."""

    gather = staticmethod(kernels.gather)
    gather_sum = staticmethod(kernels.gather_sum)
    gather_sum_into = staticmethod(kernels.sum_rows)
    combine_backward = staticmethod(kernels.combine_backward)
    group_sum = staticmethod(plain_steps.group_sum)
    grouped_mm = staticmethod(functools.partial(algorithm.grouped_mm, PlainSteps))
    quantize = staticmethod(_quantize)

    @classmethod
    def of_plan(cls, routes: Routes, forward_only: bool = False) -> Self:
        steps = super().of_plan(routes, forward_only)
        # Without the counts, which the FP8 ops in stored programs do not have.
        steps._plain = PlainSteps(routes.offsets, steps.rows, check=False, plan=routes)
        return steps

    @functools.cached_property
    def _plain(self) -> PlainSteps:
        return PlainSteps(self.offsets, self.rows, check=self.check)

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

    def quantize_source(self, source: Source, fmt: Format, *, rows: bool, columns: bool, aux: bool) -> _Operands:
        assert source.kind == "rows"  # the GEMMs' epilogues compute the other kinds
        values = kernels.dequantize(*source.values) if isinstance(source.values, Quantized) else source.values
        if source.routes is not None:
            values = self.gather(values, source.routes.row_of_route, source.routes.route_of_row)
        down = fmt.transposed()
        return GemmOperands(
            Quantized(*self.quantize(values, fmt), fmt) if rows else None,
            [Quantized(*self.quantize(values[own], down), down) for own in self._busy.values()] if columns else None,
            None,
        )

    def quantized_gemm(self, a: Quantized, b: Quantized, product: Product, out: Tensor, zero_tail: bool) -> Tensor:
        return self._plain.gemm(product._replace(a=_widened(a), b=_packed(b).transposed()), out, zero_tail)

    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Quantized:
        x, w_in = _widened(self._quantized(layer.x)), _packed(self._quantized(layer.w_in, weight=True))
        hidden = self._plain.activate(layer._replace(x=x, w_in=w_in), pre, rounding=layer.x.tensor.dtype)
        return self._quantized(hidden._replace(format=layer.x.format))

    def activate_backward(self, step: Derivative) -> Derived[Quantized, list[Quantized]]:
        layer, dy, needs = step.layer, step.dy, step.needs

        def quantized(plain: Operand | None, fmt: Format | None, rows: bool, columns: bool) -> _Operands:
            if plain is None:
                return GemmOperands(None, None, None)
            # Padding rows are unwritten, and would take part in the scales of their group's columns.
            values = plain.tensor.masked_fill_((layer.routes.route_of_row < 0)[:, None], 0)
            return self._operands(Source("rows", values), fmt, rows=rows, columns=columns)

        w_out = _packed(self._quantized(layer.w_out.for_backward().transposed(), weight=True)).transposed()
        plain = step._replace(layer=layer._replace(w_out=w_out), dy=_widened(self._quantized(dy)))
        hidden, make_d_pre = self._plain.activate_backward(plain, rounding=term_dtype(dy.tensor.dtype))
        d_pre = make_d_pre()
        return (
            quantized(hidden.rowwise, layer.x.format, False, needs.w_out)._replace(aux=hidden.aux),
            lambda: quantized(d_pre.rowwise, dy.format, needs.x, needs.w_in)._replace(aux=d_pre.aux),
        )

    def save_columnwise(self, columns: list[Quantized], width: int, fmt: Format | None) -> SavedRows:
        kept = SavedRows(*fakes.column_form(self.offsets, self.rows, width, required(fmt)), fmt)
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
