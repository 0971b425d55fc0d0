"""The reference's FP8 steps, with the CPU's GEMM and row movers, and a faster way to widen bytes."""

import functools

import torch
from torch import Tensor

from ep_ops.lowering import fp8_layer
from ep_ops.lowering.cpu import gemm
from ep_ops.lowering.cpu import rows as movers
from ep_ops.lowering.reference import fp8_casts
from ep_ops.lowering.reference.fp8_steps import ReferenceSteps
from ep_ops.meta.fp8_recipe import Cast


def _look_up(data: Tensor, dtype: torch.dtype) -> Tensor:
    # torch converts from FP8 one element at a time, with branches. A table is several times faster.
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()
    return table.index_select(0, data.reshape(-1).int()).view(data.shape)


def _matmul(rows: Tensor, matrix: Tensor) -> Tensor:
    return gemm.grouped_mm(rows, matrix[None], torch.tensor([rows.shape[0]], device="cpu"), None, rows.dtype)


class CpuSteps(ReferenceSteps):
    matmul = staticmethod(_matmul)
    gather = staticmethod(movers.gather)
    gather_sum = staticmethod(movers.gather_sum)
    weighted_put = staticmethod(movers.weighted_put)

    def dequantize(self, data: Tensor, scale: Tensor, cast: Cast) -> Tensor:
        return fp8_casts.dequantize(data, scale, cast, _look_up)


fp8_grouped_mm = functools.partial(fp8_layer.grouped_mm, CpuSteps)
fp8_grouped_wgrad = functools.partial(fp8_layer.grouped_wgrad, CpuSteps)
fp8_moe_forward = functools.partial(fp8_layer.moe_forward, CpuSteps)
fp8_moe_backward = functools.partial(fp8_layer.moe_backward, CpuSteps)
