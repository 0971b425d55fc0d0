"""The FP8 layer's steps in plain PyTorch: the same quantized values, multiplied in fp32, one group at a time."""

import functools

import torch
from torch import Tensor

from ep_ops.lowering import fp8_layer
from ep_ops.lowering.fp8_layer import Operand, Quantized, Routes, Source, Steps
from ep_ops.lowering.reference import fp8_casts, gemm
from ep_ops.lowering.reference import rows as movers
from ep_ops.lowering.reference.activation import activate, activate_backward
from ep_ops.lowering.values import group_ranges
from ep_ops.meta.fp8_recipe import Cast


class ReferenceSteps(Steps):
    gather = staticmethod(movers.gather)
    gather_sum = staticmethod(movers.gather_sum)
    group_sum = staticmethod(gemm.group_sum)
    grouped_mm = staticmethod(gemm.grouped_mm)
    matmul = staticmethod(gemm.matmul)
    weighted_put = staticmethod(movers.weighted_put)

    @functools.cached_property
    def _ranges(self) -> list[tuple[int, int]]:
        return group_ranges(self.offsets, self.rows)

    def quantize(self, x: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
        return fp8_casts.quantize(x, cast)

    def dequantize(self, data: Tensor, scale: Tensor, cast: Cast) -> Tensor:
        return fp8_casts.dequantize(data, scale, cast)

    def quantize_source(self, source: Source, *, rows: Cast | None, columns: Cast | None, extra: bool) -> Quantized:
        values, more = self._evaluate(source)
        by_columns = None
        if columns is not None:
            down = columns.transposed()
            by_columns = [Operand(*self.quantize(values[start:end], down), down) for start, end in self._ranges]
        return Quantized(
            None if rows is None else self.operand(values, None, rows), by_columns, more if extra else None
        )

    def product(
        self, a: Operand, b: Operand, bias: Tensor | None, routes: Routes | None, *, out: Tensor, zero_tail: bool
    ) -> Tensor:
        left = self._rows(a, routes)
        out.zero_()
        for group, (start, end) in enumerate(self._ranges):
            if end > start:
                product = self.matmul(left[start:end], self.dequantize(b.data[group], b.scale[group], b.cast).T)
                out[start:end] = product if bias is None else product + bias[group]
        return out

    def weight_gradient(self, a: list[Operand], b: list[Operand], *, out: Tensor) -> Tensor:
        for group, (left, right) in enumerate(zip(a, b, strict=True)):
            out[group] = self.dequantize(*left).T @ self.dequantize(*right)
        return out

    def _rows(self, values: Tensor | Operand, routes: Routes | None) -> Tensor:
        wide = self.dequantize(*values) if isinstance(values, Operand) else values.float()
        return wide if routes is None else self.gather(wide, *routes)

    def _evaluate(self, source: Source) -> tuple[Tensor, Tensor | None]:
        if source.kind == "rows":
            return self._rows(source.values, source.routes), None
        assert source.routes is not None and source.activation is not None
        pre, route_of_row = self._rows(source.values, None), source.routes.route_of_row
        padding = (route_of_row < 0)[:, None]
        if source.weights is None or source.d_hidden is None:
            hidden = movers.batch_invariant(functools.partial(activate, activation=source.activation), pre)
            return hidden.masked_fill_(padding, 0), None
        weight, d_hidden = movers.weight_of_row(source.weights, route_of_row).float(), source.d_hidden.float()
        if source.kind == "hidden":
            hidden = activate(pre, source.activation)
            return (hidden * weight).masked_fill_(padding, 0), (d_hidden * hidden).sum(1, keepdim=True)
        d_pre = torch.empty_like(pre)
        activate_backward(d_hidden * weight, pre, source.activation, d_pre=d_pre)
        return d_pre.masked_fill_(padding, 0), d_pre


fp8_grouped_mm = functools.partial(fp8_layer.grouped_mm, ReferenceSteps)
fp8_grouped_wgrad = functools.partial(fp8_layer.grouped_wgrad, ReferenceSteps)
fp8_moe_forward = functools.partial(fp8_layer.moe_forward, ReferenceSteps)
fp8_moe_backward = functools.partial(fp8_layer.moe_backward, ReferenceSteps)
