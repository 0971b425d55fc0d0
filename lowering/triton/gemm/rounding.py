"""Rounds an fp32 weight to 16 bits for one GEMM.

Rounding inside the GEMM would halve the stages that fit in shared memory, and repeat for each tile of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.triton.launch import launch, named_strides
from ep_ops.meta.operands import Operand
from ep_ops.meta.sizes import cdiv, static

_BLOCK = 4096


@triton.jit
def round_weight_kernel(
    weight, out, offsets, stride_e, stride_m, stride_n, M: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr
):
    PIECES: tl.constexpr = (M * N + BLOCK - 1) // BLOCK
    group, piece = (tl.program_id(0) // PIECES).to(tl.int64), (tl.program_id(0) % PIECES).to(tl.int64)
    if tl.load(offsets + group) != tl.load(offsets + group - 1, mask=group > 0, other=0):
        place = piece * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(weight + group * stride_e + place // N * stride_m + place % N * stride_n, place < M * N)
        tl.store(out + group * M * N + place, values.to(out.dtype.element_ty), place < M * N)


def rounded(weight: Operand, dtype: torch.dtype, offsets: Tensor) -> Operand:
    """A plain ``weight`` in ``dtype``, in its own memory order. An expert with no rows is neither read nor written."""
    if weight.format is not None or weight.tensor.dtype == dtype:
        return weight
    transposed = weight.tensor.stride(1) == 1
    source = weight.tensor.mT if transposed else weight.tensor
    groups, height, width = map(static, source.shape)
    out = source.new_empty(source.shape, dtype=dtype)
    strides = named_strides(source, "stride_e", "stride_m", "stride_n")
    grid = (groups * cdiv(height * width, _BLOCK),)
    launch(round_weight_kernel, grid, source, out, offsets.contiguous(), **strides, M=height, N=width, BLOCK=_BLOCK)
    return Operand(out.mT if transposed else out)
