"""The grouped FP8 weight gradient, from two operands in the column form. It reads the groups' sizes on the device."""

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.quantized_steps import Quantized
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton.epilogues import store_tile
from ep_ops.lowering.triton.fp8_gemm import block_dot, dot_options, scaled_dot, unscaled_dot
from ep_ops.lowering.triton.fp8_numbers import typed
from ep_ops.lowering.triton.gemm import banded_tile
from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.schedule import Schedule, group_range
from ep_ops.meta.sizes import cdiv, static


@triton.jit
def first_row_tile(offsets, group, E: tl.constexpr, rows):
    """How many tiles of 128 rows the groups before ``group`` take."""
    counts = tl.zeros([256], tl.int32)
    for first in range(0, group, 256):
        other = first + tl.arange(0, 256)
        start, end, _ = group_range(offsets, other, E, rows)
        counts += tl.where(other < group, tl.cdiv(end - start, 128), 0)
    return tl.sum(counts, 0)


@triton.jit
def fp8_wgrad_kernel(
    a,
    a_scales,
    b,
    b_scales,
    out,
    offsets,
    totals,
    rows,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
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
    tl.static_assert(A_INNER == B_INNER)
    TILES_M: tl.constexpr = (M + BM - 1) // BM
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    group = tl.program_id(0) // (TILES_M * TILES_N)
    tile_m, tile_n = banded_tile(tl.program_id(0) % (TILES_M * TILES_N), TILES_M, TILES_N, 8)
    start, end, _ = group_range(offsets, group, E, rows)
    count = tl.where(tl.load(totals) > 0, end - start, 0)  # from bad offsets, the schedule makes no tiles
    first = first_row_tile(offsets, group, E, rows).to(tl.int64)
    m = (tile_m * BM + tl.arange(0, BM)).to(tl.int64)
    n = (tile_n * BN + tl.arange(0, BN)).to(tl.int64)
    a_tile = typed(a, A_FORMAT, METHOD) + m[:, None] * 128 + tl.arange(0, BK)[None, :]
    b_tile = typed(b, B_FORMAT, METHOD) + n[None, :] * 128 + tl.arange(0, BK)[:, None]

    acc = tl.zeros([BM, BN], tl.float32)
    # A group's last tile is filled with zeros, so rows need no mask.
    for step in tl.range(0, tl.cdiv(count, BK), num_stages=STAGES):
        tile, inside = first + step // (128 // BK), step % (128 // BK) * BK
        left = tl.load(a_tile + (tile * M * 128 + inside), mask=(m < M)[:, None], other=0.0)
        right = tl.load(b_tile + (tile * N * 128 + inside), mask=(n < N)[None, :], other=0.0)
        if METHOD == "scaled":
            block = (tile * 4 + tl.arange(0, 4))[None, :]
            by_a = tl.load(a_scales + block * M + m[:, None], mask=(m < M)[:, None], other=1.0)
            by_b = tl.load(b_scales + block * N + n[:, None], mask=(n < N)[:, None], other=1.0)
            acc = scaled_dot(left, by_a, right, by_b, acc, A_FORMAT, B_FORMAT)
        elif A_INNER == 0:
            acc = unscaled_dot(left, right, acc, A_FORMAT, B_FORMAT, METHOD)
        else:
            block = tile * (128 // A_INNER) + inside // A_INNER
            by_a = tl.load(a_scales + block * M + m, mask=m < M, other=0.0)
            by_b = tl.load(b_scales + block * N + n, mask=n < N, other=0.0)
            acc = block_dot(left, right, by_a[:, None] * by_b[None, :], acc, A_FORMAT, B_FORMAT, METHOD)
    if A_INNER == 0:
        of_a = tl.load(a_scales + first * M + m, mask=(m < M) & (count > 0), other=0.0)
        of_b = tl.load(b_scales + first * N + n, mask=(n < N) & (count > 0), other=0.0)
        acc *= of_a[:, None] * of_b[None, :]
    store_tile(out, acc, group.to(tl.int64) * M + m, m < M, tile_n * BN, N, N)


def fp8_weight_gradient(a: Quantized, b: Quantized, offsets: Tensor, schedule: Schedule, out: Tensor) -> Tensor:
    """Written to ``out``'s memory as a contiguous ``[e, M, N]``. ``schedule`` is the one that laid out both sides."""
    groups, height, width = static(out.shape[0]), static(a.data.shape[1]), static(b.data.shape[1])
    options = dot_options(a.format, b.format, target_of(out.device), 128, width)
    launch(
        fp8_wgrad_kernel,
        (groups * cdiv(height, options["BM"]) * cdiv(width, options["BN"]),),
        *(a.data, a.scale, b.data, b.scale, out, offsets.contiguous(), schedule.totals, schedule.rows),
        E=groups,
        M=height,
        N=width,
        **options,
    )
    return out
