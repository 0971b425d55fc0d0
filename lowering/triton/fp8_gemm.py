"""The grouped FP8 GEMM: persistent, with a left operand whose bytes and scales may be gathered as they are loaded."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.quantized_steps import Quantized
from ep_ops.lowering.target import Method, Target, inner_step, method, target_of
from ep_ops.lowering.triton.epilogues import store_tile
from ep_ops.lowering.triton.fp8_numbers import from_bytes, typed
from ep_ops.lowering.triton.gemm import Gather, banded_tile
from ep_ops.lowering.triton.launch import launch, strides
from ep_ops.lowering.triton.schedule import Schedule
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.sizes import cdiv, static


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
def block_dot(left, right, scale, acc, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, METHOD: tl.constexpr):
    """``acc + scale * (left @ right)``."""
    if METHOD == "native":
        partial = tl.dot(left, right)
    else:
        partial = tl.dot(from_bytes(left, A_FORMAT), from_bytes(right, B_FORMAT))
    return tl.fma(partial, tl.broadcast_to(scale, acc.shape), acc)


@triton.jit
def scaled_dot(left, a_scale, right, b_scale, acc, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr):
    """The hardware applies ``a_scale [BM, BK / 32]`` and ``b_scale [BN, BK / 32]``, given as their exponents."""
    a_exponent = (a_scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    b_exponent = (b_scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    A: tl.constexpr = "e4m3" if A_FORMAT == "e4m3fn" else "e5m2"
    B: tl.constexpr = "e4m3" if B_FORMAT == "e4m3fn" else "e5m2"
    return tl.dot_scaled(left, a_exponent, A, right, b_exponent, B, acc)


def dot_options(a: Format, b: Format, gpu: Target, m: int, n: int) -> dict[str, Any]:
    """The constants of a GEMM whose tiles have ``m`` rows and whose result has ``n`` columns."""
    how = method(a, b, gpu)
    k = 128 if how is Method.SCALED else inner_step(a, b) or 32
    # Promotion holds a second accumulator, which rules out 256 columns. Widening holds both operands in registers.
    widest = 64 if m == 16 or how is Method.DEQUANTIZED else 128
    k = min(k, 64) if how is Method.WIDENED else k
    n = widest if how is Method.SCALED else max(min(triton.next_power_of_2(n), widest), 32)
    stages = max(min(4 if k > 32 else 6, (gpu.shared_memory - 2 * m * n) // ((m + n) * k)), 2)
    stages = 2 if gpu.is_amd else stages
    return {
        "A_FORMAT": a.element,
        "B_FORMAT": b.element,
        "METHOD": how.value,
        "A_INNER": 0 if a.columns == WHOLE else a.columns,
        "B_INNER": 0 if b.columns == WHOLE else b.columns,
        "BM": m,
        "BN": n,
        "BK": k,
        "STAGES": stages,
        "num_warps": 8 if m == 128 else 4,
        "num_stages": stages,
    }


@triton.jit
def block_of(index, BLOCK: tl.constexpr):
    """The block that holds ``index``. A ``BLOCK`` of 0 is the whole dimension."""
    return index * 0 if BLOCK == 0 else index // BLOCK


@triton.jit
def fp8_gemm_kernel(
    a,
    a_scales,
    b,
    b_scales,
    bias,
    out,
    tiles,
    totals,
    route_of_row,
    stride_a_m,
    stride_a_k,
    stride_as_m,
    stride_as_k,
    stride_b_e,
    stride_b_n,
    stride_b_k,
    stride_bs_e,
    stride_bs_n,
    stride_bs_k,
    stride_bias_e,
    stride_bias_n,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    ZERO_TAIL: tl.constexpr,
    A_OUTER: tl.constexpr,
    B_OUTER: tl.constexpr,
    A_FORMAT: tl.constexpr,
    B_FORMAT: tl.constexpr,
    METHOD: tl.constexpr,
    A_INNER: tl.constexpr,
    B_INNER: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
):
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    ONE_B_SCALE: tl.constexpr = B_OUTER % BN == 0 and METHOD != "scaled"  # for all the columns of a tile
    a_values, b_values = typed(a, A_FORMAT, METHOD), typed(b, B_FORMAT, METHOD)
    tiles_m = tl.load(totals + ZERO_TAIL)
    for index in range(tl.program_id(0), tiles_m * TILES_N, tl.num_programs(0)):
        tile_m, tile_n = banded_tile(index, tiles_m, TILES_N, 8)
        group = tl.load(tiles + tile_m * 3).to(tl.int64)
        row = tl.load(tiles + tile_m * 3 + 1) + tl.arange(0, BM)
        in_group = row < tl.load(tiles + tile_m * 3 + 2)
        row, live = row.to(tl.int64), group < E  # the tail reads nothing, and its tiles stay zero
        if route_of_row is None:
            source, routed = row, in_group & live
        else:
            route = tl.load(route_of_row + row, mask=in_group & live, other=-1)
            source, routed = (route // TOP_K).to(tl.int64), route >= 0
        column = (tile_n * BN + tl.arange(0, BN)).to(tl.int64)
        exists, inner = column < N, tl.arange(0, BK)

        a_tile = a_values + source[:, None] * stride_a_m + inner.to(tl.int64)[None, :] * stride_a_k
        b_tile = b_values + group * stride_b_e + inner.to(tl.int64)[:, None] * stride_b_k + column[None, :] * stride_b_n
        a_scale = a_scales + block_of(source, A_OUTER) * stride_as_m
        scaled_column = (tile_n * BN + tl.arange(0, 1)).to(tl.int64) if ONE_B_SCALE else column
        b_scale = b_scales + group * stride_bs_e + block_of(scaled_column, B_OUTER) * stride_bs_n
        has_scale = (scaled_column < N) & live
        acc = tl.zeros([BM, BN], tl.float32)
        for k in tl.range(0, tl.where(live, K, 0), BK, num_stages=STAGES):  # named here, the scales are prefetched too
            a_mask, b_mask = routed[:, None], exists[None, :]
            if K % BK != 0:
                a_mask, b_mask = a_mask & (inner < K - k)[None, :], b_mask & (inner < K - k)[:, None]
            step = tl.cast(k, tl.int64)
            left = tl.load(a_tile + step * stride_a_k, mask=a_mask, other=0.0)
            right = tl.load(b_tile + step * stride_b_k, mask=b_mask, other=0.0)
            if METHOD == "scaled":
                block = (step // 32 + tl.arange(0, BK // 32))[None, :]
                by_a = tl.load(a_scale[:, None] + block * stride_as_k, routed[:, None] & (block * 32 < K), other=1.0)
                by_b = tl.load(b_scale[:, None] + block * stride_bs_k, exists[:, None] & (block * 32 < K), other=1.0)
                acc = scaled_dot(left, by_a, right, by_b, acc, A_FORMAT, B_FORMAT)
            elif METHOD == "dequantized":
                place = tl.minimum(step + inner, K - 1)
                a_block = block_of(step if A_INNER % BK == 0 else place[None, :], A_INNER)
                b_block = block_of(step if B_INNER % BK == 0 else place[:, None], B_INNER)
                by_a = tl.load(a_scale[:, None] + a_block * stride_as_k, mask=routed[:, None], other=0.0)
                by_b = tl.load(b_scale[None, :] + b_block * stride_bs_k, mask=has_scale[None, :], other=0.0)
                wide_a = from_bytes(left, A_FORMAT).to(tl.float32) * by_a
                wide_b = from_bytes(right, B_FORMAT).to(tl.float32) * by_b
                if out.dtype.element_ty == tl.float32:
                    acc = tl.dot(wide_a, wide_b, acc, input_precision="ieee")
                else:
                    acc = tl.dot(wide_a.to(tl.bfloat16), wide_b.to(tl.bfloat16), acc)
            elif A_INNER == 0 and B_INNER == 0:
                acc = unscaled_dot(left, right, acc, A_FORMAT, B_FORMAT, METHOD)
            else:
                by_a = tl.load(a_scale + block_of(step, A_INNER) * stride_as_k, mask=routed, other=0.0)
                by_b = tl.load(b_scale + block_of(step, B_INNER) * stride_bs_k, mask=has_scale, other=0.0)
                acc = block_dot(left, right, by_a[:, None] * by_b[None, :], acc, A_FORMAT, B_FORMAT, METHOD)

        if A_INNER == 0 and B_INNER == 0:
            acc *= tl.load(a_scale, mask=routed, other=0.0)[:, None] * tl.load(b_scale, has_scale, other=0.0)[None, :]
        if bias is not None:
            shift = tl.load(bias + group * stride_bias_e + column * stride_bias_n, mask=exists & live, other=0.0)
            acc += shift.to(tl.float32)[None, :]
        store_tile(out, acc, row, in_group, tile_n * BN, N, N)


def fp8_gemm(
    a: Quantized,
    b: Quantized,
    schedule: Schedule,
    bias: Tensor | None,
    gathered: Gather | None,
    out: Tensor,
    zero_tail: bool,
) -> Tensor:
    """See ``QuantizedSteps.quantized_gemm``."""
    route_of_row, top_k = gathered or (None, 1)
    groups, width, depth = map(static, b.data.shape)
    gpu = target_of(out.device)
    options = dot_options(a.format, b.format, gpu, schedule.height, width)
    resident = gpu.processors * (1 if schedule.height == 128 else 2)
    launch(
        fp8_gemm_kernel,
        (torch.sym_min(schedule.tiles.shape[0] * cdiv(width, options["BN"]), resident),),
        *(a.data, a.scale, b.data, b.scale, bias, out, schedule.tiles, schedule.totals, route_of_row),
        *(*a.data.stride(), *a.scale.stride(), *b.data.stride(), *b.scale.stride(), *strides(bias, 2)),
        E=groups,
        N=width,
        K=depth,
        TOP_K=max(top_k, 1),
        ZERO_TAIL=int(zero_tail),
        A_OUTER=0 if a.format.rows == WHOLE else a.format.rows,
        B_OUTER=0 if b.format.rows == WHOLE else b.format.rows,
        **options,
    )
    return out
