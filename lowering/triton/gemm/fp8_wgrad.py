"""The grouped FP8 weight gradient, from two columnwise operands. ``fp8/operands.py`` describes their layout."""

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.quantized_steps import Quantized
from ep_ops.lowering.target import target_of
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.triton.fp8.dots import block_dot, describe_fp8, dot_options, scaled_dot, unscaled_dot
from ep_ops.lowering.triton.fp8.numbers import fp8_pointer
from ep_ops.lowering.triton.gemm.epilogues import store_tile, stored_columns
from ep_ops.lowering.triton.gemm.wgrad import launch_wgrad
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc, wgrad_depth
from ep_ops.lowering.triton.launch import Arguments
from ep_ops.lowering.triton.schedule import Schedule, banded_tile, group_range, program_rank
from ep_ops.meta.sizes import static


@triton.jit
def first_row_tile(offsets, group, E: tl.constexpr, rows):
    """How many tiles of 128 rows the groups before ``group`` take."""
    counts = tl.zeros([256], tl.int32)
    for first in range(0, group, 256):
        other = first + tl.arange(0, 256)
        start, end, _ = group_range(offsets, other, E, rows)
        counts += tl.where(other < group, tl.cdiv(end - start, 128), 0)
    return tl.sum(counts, 0)


@triton.jit(do_not_specialize=["rows"])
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
    TEAM: tl.constexpr,
    CHIPLETS: tl.constexpr = 1,
    TMA: tl.constexpr = False,
):
    tl.static_assert(A_INNER == B_INNER)
    TILES_M: tl.constexpr = (M + BM - 1) // BM
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    SLICE: tl.constexpr = stored_columns(BN, out.dtype.element_ty.primitive_bitwidth, False)
    program = program_rank(CHIPLETS)
    group = program // TEAM
    start, end, _ = group_range(offsets, group, E, rows)
    count = tl.where(tl.load(totals) > 0, end - start, 0)  # from bad offsets, the schedule makes no tiles
    first = first_row_tile(offsets, group, E, rows).to(tl.int64)
    a_values = fp8_pointer(a, A_FORMAT, METHOD) + first * M * 128
    b_values = fp8_pointer(b, B_FORMAT, METHOD) + first * N * 128
    if TMA:
        depth = tl.maximum(tl.cdiv(count, 128), 1)
        a_blocks = tl.make_tensor_descriptor(a_values, [depth, M, 128], [M * 128, 128, 1], [1, BM, BK])
        b_blocks = tl.make_tensor_descriptor(b_values, [depth, N, 128], [N * 128, 128, 1], [1, BN, BK])

    for index in range(program % TEAM, TILES_M * TILES_N, TEAM):
        tile_m, tile_n = banded_tile(index, TILES_M, TILES_N)
        m = (tile_m * BM + tl.arange(0, BM)).to(tl.int64)
        n = (tile_n * BN + tl.arange(0, BN)).to(tl.int64)
        acc = tl.zeros([BM, BN], tl.float32)
        # A group's last tile is filled with zeros, so rows need no mask.
        for step in tl.range(0, tl.cdiv(count, BK), num_stages=STAGES):
            tile, inside = step // (128 // BK), step % (128 // BK) * BK
            if TMA:
                left = tl.reshape(a_blocks.load([tile, tile_m * BM, inside]), [BM, BK])
                right = tl.trans(tl.reshape(b_blocks.load([tile, tile_n * BN, inside]), [BN, BK]))
            else:
                lane, earlier = inside + tl.arange(0, BK), tl.cast(tile, tl.int64) * 128
                left = tl.load(a_values + earlier * M + m[:, None] * 128 + lane[None, :], (m < M)[:, None], other=0.0)
                right = tl.load(b_values + earlier * N + n[None, :] * 128 + lane[:, None], (n < N)[None, :], other=0.0)
            if METHOD == "scaled":
                block = ((first + tile) * 4 + tl.arange(0, 4))[None, :]
                by_a = tl.load(a_scales + block * M + m[:, None], mask=(m < M)[:, None], other=1.0)
                by_b = tl.load(b_scales + block * N + n[:, None], mask=(n < N)[:, None], other=1.0)
                acc = scaled_dot(left, by_a, right, by_b, acc, A_FORMAT, B_FORMAT)
            elif A_INNER == 0:
                acc = unscaled_dot(left, right, acc, A_FORMAT, B_FORMAT, METHOD)
            else:
                block = (first + tile) * (128 // A_INNER) + inside // A_INNER
                by_a = tl.load(a_scales + block * M + m, mask=m < M, other=0.0)
                by_b = tl.load(b_scales + block * N + n, mask=n < N, other=0.0)
                acc = block_dot(left, by_a, right, by_b, acc, A_FORMAT, B_FORMAT, METHOD)
        if A_INNER == 0:
            of_a = tl.load(a_scales + first * M + m, mask=(m < M) & (count > 0), other=0.0)
            of_b = tl.load(b_scales + first * N + n, mask=(n < N) & (count > 0), other=0.0)
            acc *= of_a[:, None] * of_b[None, :]
        store_tile(out + group.to(tl.int64) * M * N, acc, tile_m * BM, M, tile_n * BN, N, N, SLICE)


def fp8_weight_gradient(a: Quantized, b: Quantized, schedule: Schedule, out: Tensor) -> Tensor:
    """Written to ``out``'s memory as a contiguous ``[e, M, N]``. ``schedule`` is the one that laid out both sides."""
    groups, gpu = static(out.shape[0]), target_of(out.device)
    height, width = static(a.data.shape[1]), static(b.data.shape[1])
    gemm = GemmDesc("wgrad", a.data.dtype, height, width, wgrad_depth(schedule.rows, groups))

    def arguments(config: GemmConfig) -> Arguments:
        operands = {"a": a.data, "a_scales": a.scale, "b": b.data, "b_scales": b.scale, "out": out}
        layout = {"offsets": schedule.offsets.contiguous(), "totals": schedule.totals, "rows": schedule.rows}
        tma = config.tma and compat.provide_scratch()
        return {**operands, **layout, "TMA": tma, **dot_options(a.format, b.format, gpu, config)}

    launch_wgrad(fp8_wgrad_kernel, gpu, groups, describe_fp8(gemm, a.format, b.format, gpu), arguments)
    return out
