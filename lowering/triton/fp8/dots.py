"""One step of an FP8 GEMM by each ``Method``, for the grouped GEMM and the weight gradient alike."""

import torch
import triton
import triton.language as tl

from ep_ops.lowering.target import Target, inner_step, method
from ep_ops.lowering.triton.fp8.numbers import block_constant, from_bytes
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc
from ep_ops.lowering.triton.launch import Arguments
from ep_ops.meta.formats import WHOLE, Format


@triton.jit
def unscaled_dot(left, right, acc, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, METHOD: tl.constexpr):
    """``acc + left @ right``, for values that share their scales."""
    if METHOD == "native":
        # Hopper's FP8 instructions accumulate in about 14 bits, so each step's sum is promoted to fp32.
        result = tl.dot(left, right, acc, max_num_imprecise_acc=left.shape[1])
    else:
        result = tl.dot(from_bytes(left, A_FORMAT), from_bytes(right, B_FORMAT), acc)
    return result


@triton.jit
def block_dot(left, by_a, right, by_b, acc, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, METHOD: tl.constexpr):
    """``acc + left @ right``, given the scale of each row of ``left``, and of each column of ``right`` or of all."""
    if METHOD == "native":
        partial = tl.dot(left, right)
    else:
        partial = tl.dot(from_bytes(left, A_FORMAT), from_bytes(right, B_FORMAT))
    if by_b.shape[0] == 1:
        by_a *= by_b
    else:  # the scales' outer product would take as many registers as the accumulator
        partial *= by_b[None, :]
    return tl.fma(partial, tl.broadcast_to(by_a[:, None], acc.shape), acc)


@triton.jit
def scaled_dot(left, a_scale, right, b_scale, acc, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr):
    """The hardware applies ``a_scale [BM, BK / 32]`` and ``b_scale [BN, BK / 32]``, given as their exponents."""
    a_exponent = (a_scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    b_exponent = (b_scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    A: tl.constexpr = "e4m3" if A_FORMAT == "e4m3fn" else "e5m2"
    B: tl.constexpr = "e4m3" if B_FORMAT == "e4m3fn" else "e5m2"
    return tl.dot_scaled(left, a_exponent, A, right, b_exponent, B, acc)


def describe_fp8(gemm: GemmDesc, a: Format, b: Format, gpu: Target) -> GemmDesc:
    """``gemm``, for operands of these formats. The columns of both run along the dimension that is summed."""
    block = 0 if a.columns == b.columns == WHOLE else inner_step(a, b) or 0
    return gemm._replace(dtype=torch.uint8, method=method(a, b, gpu), block=block)


def dot_options(a: Format, b: Format, gpu: Target, config: GemmConfig) -> Arguments:
    return {
        "A_FORMAT": a.element,
        "B_FORMAT": b.element,
        "METHOD": method(a, b, gpu).value,
        "A_INNER": block_constant(a.columns),
        "B_INNER": block_constant(b.columns),
        "STAGES": config.stages,
    }
