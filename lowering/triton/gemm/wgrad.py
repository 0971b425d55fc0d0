"""Sums over each group's rows, for the gradients of weights and biases. They need no atomics."""

from typing import NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.quantized_steps import Quantized
from ep_ops.lowering.target import target_of
from ep_ops.lowering.torch_private import patches
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.fp8.numbers import fp8_pointer, trait
from ep_ops.lowering.triton.gemm.launcher import describe_fp8, dot_arguments
from ep_ops.lowering.triton.gemm.loops import block_dot, scaled_dot, unscaled_dot
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc, wgrad_depth
from ep_ops.lowering.triton.launch import dot_precision, launch, named_strides
from ep_ops.lowering.triton.schedule import banded_tile, gather_arguments, group_range, program_rank
from ep_ops.lowering.triton.tiles import (
    describe_output,
    describe_rows,
    store_tile,
    stored_columns,
    suits_output,
    suits_rows,
)
from ep_ops.meta import fakes
from ep_ops.meta.operands import Routes
from ep_ops.meta.sizes import cdiv, static


@triton.jit
def _row_starts(route, row, end, stride, TOP_K: tl.constexpr):
    """Where an operand's rows start, and which exist: its own rows or, given each one's ``route``, their tokens."""
    if route is None:
        source, wanted = row, row < end
    else:
        source, wanted = route.to(tl.uint32) // TOP_K, route >= 0
    return source.to(tl.int64) * stride, wanted


@triton.jit
def _load_routes(route_of_row, row, end):
    return tl.load(route_of_row + row, mask=row < end, other=-1)


@triton.jit
def _load_rows(columns, exists, route, row, end, stride, TOP_K: tl.constexpr):
    """``[rows, columns]`` of an operand. Zeros past ``end``."""
    starts, wanted = _row_starts(route, row, end, stride, TOP_K)
    return tl.load(columns[None, :] + starts[:, None], mask=wanted[:, None] & exists[None, :], other=0.0)


@triton.jit(do_not_specialize=["rows"])
def grouped_wgrad_kernel(
    a,
    b,
    out,
    offsets,
    route_of_row,
    rows,
    stride_a_r,
    stride_a_m,
    stride_b_r,
    stride_b_n,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TEAM: tl.constexpr,
    GATHERED: tl.constexpr = "",
    TOP_K: tl.constexpr = 1,
    PRECISION: tl.constexpr = "ieee",
    CHIPLETS: tl.constexpr = 1,
    A_TMA: tl.constexpr = False,
    B_TMA: tl.constexpr = False,
    OUT_TMA: tl.constexpr = False,
    FLATTEN: tl.constexpr = False,
    SPECIALIZE: tl.constexpr = False,
    ADD: tl.constexpr = None,
):
    """Each group's ``a.T @ b``. A TEAM of programs shares the group's tiles, and one program sums each tile."""
    TILES_M: tl.constexpr = (M + BM - 1) // BM
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    SLICE: tl.constexpr = stored_columns(BN, out.dtype.element_ty.primitive_bitwidth, OUT_TMA or ADD is not None)
    program = program_rank(CHIPLETS)
    group, epilogue_index = program // TEAM, program % TEAM
    start, end, _ = group_range(offsets, group, E, rows)
    out += group.to(tl.int64) * M * N
    steps = tl.cdiv(end - start, BK)
    if steps == 0:
        for first in range(epilogue_index.to(tl.int64) * 4096, M * N if ADD is None else 0, TEAM * 4096):
            place = first + tl.arange(0, 4096)
            tl.store(out + place, 0.0, mask=place < M * N)
    else:
        # Without this, a flattened loop would wait for each step's MMAs, to choose between their sum and zero.
        tl.assume(steps > 0)
        # The descriptors end with the group, so the hardware fills the rest of its last step with zeros.
        a_blocks = describe_rows(a + start.to(tl.int64) * stride_a_r, end - start, stride_a_r, M, BK, BM, A_TMA)
        b_blocks = describe_rows(b + start.to(tl.int64) * stride_b_r, end - start, stride_b_r, N, BK, BN, B_TMA)
        result = describe_output(out, M, N, N, BM, SLICE, OUT_TMA)
        # Routes are loaded a step ahead. Triton does not pipeline a load whose address waits for another in its step.
        lane = tl.arange(0, BK)
        route = None if route_of_row is None else _load_routes(route_of_row, start + lane, end)
        for index in tl.range(epilogue_index, TILES_M * TILES_N, TEAM, flatten=FLATTEN, warp_specialize=SPECIALIZE):
            tile_m, tile_n = banded_tile(index, TILES_M, TILES_N)
            m = (tile_m * BM + tl.arange(0, BM)).to(tl.int64)
            n = (tile_n * BN + tl.arange(0, BN)).to(tl.int64)
            acc = tl.zeros([BM, BN], tl.float32)
            for step in range(steps):
                row = start + step * BK + lane
                if A_TMA:
                    left = tl.trans(a_blocks.load([step * BK, tile_m * BM]))
                else:
                    # Loaded as its transpose: before sm_90, Triton pipelines no load that passes through tl.trans.
                    starts, wanted = _row_starts(route if GATHERED == "left" else None, row, end, stride_a_r, TOP_K)
                    mask = wanted[None, :] if M % BM == 0 else (m < M)[:, None] & wanted[None, :]
                    left = tl.load(a + m[:, None] * stride_a_m + starts[None, :], mask=mask, other=0.0)
                if B_TMA:
                    right = b_blocks.load([step * BK, tile_n * BN])
                else:
                    own, exists = route if GATHERED == "right" else None, (n < N) | (N % BN == 0)
                    right = _load_rows(b + n * stride_b_n, exists, own, row, end, stride_b_r, TOP_K)
                if route_of_row is not None:
                    following = tl.where(step + 1 < steps, step + 1, 0)  # the next tile starts over
                    route = _load_routes(route_of_row, start + following * BK + lane, end)
                acc = tl.dot(left, right, acc, input_precision=PRECISION)
            if FLATTEN:  # the epilogue counts its own tiles: see grouped_gemm_kernel
                tile_m, tile_n = banded_tile(epilogue_index, TILES_M, TILES_N)
            epilogue_index += TEAM
            store_tile(result, acc, tile_m * BM, M, tile_n * BN, N, N, SLICE, ADD)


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
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    TEAM: tl.constexpr,
    CHIPLETS: tl.constexpr = 1,
    TMA: tl.constexpr = False,
    ADD: tl.constexpr = None,
):
    """Each group's ``a.T @ b``, from two columnwise operands. ``fp8/rows.py`` describes their layout."""
    BLOCK: tl.constexpr = trait(A_FORMAT, "columns")
    tl.static_assert(trait(B_FORMAT, "columns") == BLOCK)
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

    for index in range(program % TEAM, TILES_M * TILES_N * (1 if ADD is None else tl.minimum(count, 1)), TEAM):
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
            elif BLOCK == 0:
                acc = unscaled_dot(left, right, acc, A_FORMAT, B_FORMAT, METHOD)
            else:
                block = (first + tile) * (128 // BLOCK) + inside // BLOCK
                by_a = tl.load(a_scales + block * M + m, mask=m < M, other=0.0)
                by_b = tl.load(b_scales + block * N + n, mask=n < N, other=0.0)
                acc = block_dot(left, by_a, right, by_b, acc, A_FORMAT, B_FORMAT, METHOD)
        if BLOCK == 0:
            of_a = tl.load(a_scales + first * M + m, mask=(m < M) & (count > 0), other=0.0)
            of_b = tl.load(b_scales + first * N + n, mask=(n < N) & (count > 0), other=0.0)
            acc *= of_a[:, None] * of_b[None, :]
        store_tile(out + group.to(tl.int64) * M * N, acc, tile_m * BM, M, tile_n * BN, N, N, SLICE, ADD)


class Rows(NamedTuple):
    """A plain operand of a weight gradient. With ``routes``, it holds tokens, which are gathered as they load."""

    data: Tensor
    routes: Routes | None = None


Side = TypeVar("Side", Rows, Quantized)


def weight_gradient(
    left: Side, right: Side, offsets: Tensor, rows: int, out: Tensor, add: float | None, totals: Tensor | None = None
) -> None:
    """As ``Steps.weight_gradient``. For FP8 operands, ``totals`` is that of the schedule that laid them out."""
    a, b, groups, gpu = left.data, right.data, static(offsets.shape[0]), target_of(out.device)
    gemm = GemmDesc("wgrad", a.dtype, static(a.shape[1]), static(b.shape[1]), wgrad_depth(rows, groups))
    if isinstance(left, Quantized):
        gemm = describe_fp8(gemm, left.format, right.format, gpu)
    else:
        gemm = gemm._replace(gathered="left" if left.routes else "right" if right.routes else "")

    def run(config: GemmConfig) -> None:
        if isinstance(left, Quantized):
            kernel, tma = fp8_wgrad_kernel, config.tma and patches.provide_scratch()
            arguments = dot_arguments(left.format, right.format, gpu, config)
            arguments |= {"a_scales": left.scale, "b_scales": right.scale, "totals": totals, "TMA": tma}
        else:
            kernel = grouped_wgrad_kernel
            a_tma, b_tma = (config.tma and side.routes is None and suits_rows(side.data) for side in (left, right))
            arguments = {
                **named_strides(a, "stride_a_r", "stride_a_m"),
                **named_strides(b, "stride_b_r", "stride_b_n"),
                **gather_arguments(left.routes or right.routes),
                "GATHERED": gemm.gathered,
                "PRECISION": dot_precision(a),
                "A_TMA": a_tma,
                "B_TMA": b_tma,
                "OUT_TMA": config.tma_store and add is None and suits_output(out, gemm.n),
                "FLATTEN": config.flatten,
                "SPECIALIZE": config.specialize and a_tma and b_tma,
            }
        # Groups differ in length, so the hardware's scheduler balances them better than a persistent grid would. A
        # program that has to build descriptors still takes up to eight tiles, if that leaves eight rounds to balance.
        tiles = cdiv(gemm.m, config.m) * cdiv(gemm.n, config.n)
        each = min(groups * tiles // (8 * gpu.processors * config.per_processor), 8) if config.tma else 1
        team = cdiv(tiles, max(each, 1))
        arguments |= {"rows": rows, "E": groups, "M": gemm.m, "N": gemm.n, "TEAM": team, "ADD": add, **config.options()}
        launch(kernel, (groups * team,), a=a, b=b, out=out, offsets=offsets.contiguous(), **arguments)

    tuning.with_config(gpu, gemm, run)


@triton.jit
def group_sum_kernel(
    values,
    out,
    offsets,
    route_of_row,
    topk_weights,
    rows,
    stride_r,
    stride_n,
    E: tl.constexpr,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    BR: tl.constexpr,
    BN: tl.constexpr,
):
    group = tl.program_id(0)
    start, end, _ = group_range(offsets, group, E, rows)
    column = (tl.program_id(1) * BN + tl.arange(0, BN)).to(tl.int64)
    total = tl.zeros([BR, BN], tl.float32)
    for first in range(start, end, BR):
        row = first + tl.arange(0, BR)
        route = None if route_of_row is None else _load_routes(route_of_row, row, end)
        piece = _load_rows(values + column * stride_n, column < N, route, row, end, stride_r, TOP_K)
        if topk_weights is None:
            total += piece.to(tl.float32)
        elif route is not None:
            weight = tl.load(topk_weights + route, mask=route >= 0, other=0.0).to(tl.float32)
            total = tl.fma(piece.to(tl.float32), tl.broadcast_to(weight[:, None], [BR, BN]), total)
    tl.store(out + group.to(tl.int64) * N + column, tl.sum(total, 0), mask=column < N)


def sum_groups(
    values: Tensor, offsets: Tensor, out: Tensor, routes: Routes | None = None, topk_weights: Tensor | None = None
) -> Tensor:
    """Sum each group's rows into ``out [e, N]``. With ``routes``, sum tokens times the contiguous ``topk_weights``."""
    groups, width = map(static, out.shape)
    launch(
        group_sum_kernel,
        (groups, cdiv(width, 128)),
        *(values, out, offsets.contiguous()),
        topk_weights=topk_weights,
        rows=values.shape[0] if routes is None else routes.route_of_row.shape[0],
        **named_strides(values, "stride_r", "stride_n"),
        **gather_arguments(routes),
        E=groups,
        N=width,
        BR=32,
        BN=128,
    )
    return out


def group_sum(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    return sum_groups(rows, offsets, fakes.group_sum(rows, offsets, out_dtype))
