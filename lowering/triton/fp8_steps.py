"""The FP8 layer's steps as Triton launches."""

import functools

import torch
from torch import Tensor

from ep_ops.lowering import fp8_layer
from ep_ops.lowering.fp8_hardware import Method, method
from ep_ops.lowering.fp8_layer import Operand, Quantized, Routes, Source, Steps
from ep_ops.lowering.inlining import inlined
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton.fp8_gemm import fp8_gemm
from ep_ops.lowering.triton.fp8_quantize import quantize
from ep_ops.lowering.triton.fp8_rows import EDGE, Columns, quantize_source
from ep_ops.lowering.triton.fp8_wgrad import fp8_weight_gradient
from ep_ops.lowering.triton.gather import gather
from ep_ops.lowering.triton.gather_sum import gather_sum
from ep_ops.lowering.triton.gemm import grouped_mm
from ep_ops.lowering.triton.group_sum import group_sum
from ep_ops.lowering.triton.schedule import Schedule, make_schedule
from ep_ops.lowering.triton.tiles import row_tile
from ep_ops.lowering.triton.weighted_put import weighted_put
from ep_ops.meta.fp8_recipe import Cast
from ep_ops.meta.sizes import static


class TritonSteps(Steps):
    gather = staticmethod(gather)
    gather_sum = staticmethod(gather_sum)
    group_sum = staticmethod(group_sum)
    grouped_mm = staticmethod(grouped_mm)
    weighted_put = staticmethod(weighted_put)

    def __init__(self, offsets: Tensor, rows: int, *, check: bool) -> None:
        super().__init__(offsets, rows, check=check)
        self._groups = static(offsets.shape[0])
        self._schedules: dict[int, Schedule] = {}
        self._height = row_tile(torch.uint8, rows, self._groups)

    def _schedule(self, height: int) -> Schedule:
        if height not in self._schedules:
            like = self.offsets.new_empty(0, dtype=torch.uint8)
            self._schedules[height] = make_schedule(like, self.offsets, self.rows, check=self.check, height=height)
        return self._schedules[height]

    def quantize(self, x: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
        return quantize(x, cast)

    def quantize_source(self, source: Source, *, rows: Cast | None, columns: Cast | None, extra: bool) -> Quantized:
        schedule = self._schedule(self._height if columns is None else EDGE)
        return quantize_source(source, schedule, self._groups, rows, columns, extra)

    def product(
        self, a: Operand, b: Operand, bias: Tensor | None, routes: Routes | None, *, out: Tensor, zero_tail: bool
    ) -> Tensor:
        gpu = target_of(out.device)
        how = method(a.cast, b.cast, gpu)
        height = 128 if how is Method.SCALED else self._height  # the scaled dot has 128 rows
        if how is Method.NATIVE and gpu.capability == 90 and height >= 64 and b.data.stride(2) != 1:
            # Hopper's FP8 instructions cannot transpose. One copy of the bytes beats transposing them for every tile.
            b = Operand(b.data.contiguous(), b.scale, b.cast)
        return fp8_gemm(a, b, self._schedule(height), bias, routes, out, zero_tail)

    def weight_gradient(self, a: Columns, b: Columns, *, out: Tensor) -> Tensor:
        return fp8_weight_gradient(a, b, self.offsets, self._schedule(EDGE), out)


fp8_grouped_mm = inlined(functools.partial(fp8_layer.grouped_mm, TritonSteps))
fp8_grouped_wgrad = inlined(functools.partial(fp8_layer.grouped_wgrad, TritonSteps))
fp8_moe_forward = inlined(functools.partial(fp8_layer.moe_forward, TritonSteps))
fp8_moe_backward = inlined(functools.partial(fp8_layer.moe_backward, TritonSteps))
