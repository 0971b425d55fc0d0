"""Sums over each group's rows, for the gradients of weights and biases. One program owns a tile, so no atomics."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.target import Target, target_of
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.descriptors import describe_output, describe_rows, suits_output, suits_rows
from ep_ops.lowering.triton.epilogues import store_tile, stored_columns
from ep_ops.lowering.triton.gemm import Gather
from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.schedule import banded_tile, group_range, program_rank
from ep_ops.lowering.triton.tiles import Site, Tile, depth_class, dot_precision
from ep_ops.meta import fakes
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
):
    TILES_M: tl.constexpr = (M + BM - 1) // BM
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    SLICE: tl.constexpr = stored_columns(BN, out.dtype.element_ty.primitive_bitwidth, OUT_TMA)
    program = program_rank(CHIPLETS)
    group, finishing = program // TEAM, program % TEAM
    start, end, _ = group_range(offsets, group, E, rows)
    out += group.to(tl.int64) * M * N
    steps = tl.cdiv(end - start, BK)
    if steps == 0:
        for first in range(finishing.to(tl.int64) * 4096, M * N, TEAM * 4096):
            place = first + tl.arange(0, 4096)
            tl.store(out + place, 0.0, mask=place < M * N)
    else:
        tl.assume(steps > 0)  # or a flattened loop waits for each step's MMAs, to choose between their sum and zero
        # The descriptors end with the group, so the hardware fills the rest of its last step with zeros.
        a_blocks = describe_rows(a + start.to(tl.int64) * stride_a_r, end - start, stride_a_r, M, BK, BM, A_TMA)
        b_blocks = describe_rows(b + start.to(tl.int64) * stride_b_r, end - start, stride_b_r, N, BK, BN, B_TMA)
        result = describe_output(out, M, N, N, BM, SLICE, OUT_TMA)
        # Routes are loaded a step ahead. Triton does not pipeline a load whose address waits for another in its step.
        lane = tl.arange(0, BK)
        route = None if route_of_row is None else _load_routes(route_of_row, start + lane, end)
        for index in tl.range(finishing, TILES_M * TILES_N, TEAM, flatten=FLATTEN, warp_specialize=SPECIALIZE):
            tile_m, tile_n = banded_tile(index, TILES_M, TILES_N, 8)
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
            if FLATTEN:  # as in grouped_gemm_kernel
                tile_m, tile_n = banded_tile(finishing, TILES_M, TILES_N, 8)
            finishing += TEAM
            store_tile(result, acc, tile_m * BM, M, tile_n * BN, N, N, SLICE)


def team_size(gpu: Target, tile: Tile, groups: int, height: int, width: int) -> int:
    """The programs that share a group's tiles.

    Groups differ in length, so the hardware's scheduler balances them better than a persistent grid would. A program
    that has to build descriptors still takes up to eight tiles, as long as that leaves eight rounds to balance with.
    """
    tiles = cdiv(height, tile.m) * cdiv(width, tile.n)
    each = min(groups * tiles // (8 * gpu.processors * tile.per_processor), 8) if tile.tma else 1
    return cdiv(tiles, max(each, 1))


class Side(NamedTuple):
    values: Tensor
    gathered: Gather | None = None


def weight_gradient(left: Side, right: Side, offsets: Tensor, rows: int, out: Tensor) -> Tensor:
    """Each group's ``left.T @ right``, written to ``out``'s memory as a contiguous ``[e, M, N]``."""
    a, b, gpu = left.values, right.values, target_of(out.device)
    route_of_row, top_k = left.gathered or right.gathered or (None, 1)
    groups, height, width = static(offsets.shape[0]), static(a.shape[1]), static(b.shape[1])
    gathered = "left" if left.gathered else "right" if right.gathered else ""

    def run(tile: Tile) -> None:
        team = team_size(gpu, tile, groups, height, width)
        a_tma, b_tma = (tile.tma and side.gathered is None and suits_rows(side.values) for side in (left, right))
        launch(
            grouped_wgrad_kernel,
            (groups * team,),
            *(a, b, out, offsets.contiguous(), route_of_row, rows, *a.stride(), *b.stride()),
            E=groups,
            M=height,
            N=width,
            GATHERED=gathered,
            TOP_K=max(top_k, 1),
            PRECISION=dot_precision(a),
            TEAM=team,
            CHIPLETS=tile.chiplets,
            A_TMA=a_tma,
            B_TMA=b_tma,
            OUT_TMA=tile.tma_store and suits_output(out, width),
            FLATTEN=tile.flatten,
            SPECIALIZE=tile.specialize and a_tma and b_tma,
            **tile.options(),
        )

    tuning.with_tile(gpu, Site("wgrad", a.dtype, height, width, depth_class(rows, groups), gathered), run)
    return out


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
    values: Tensor, offsets: Tensor, out: Tensor, gathered: Gather | None = None, topk_weights: Tensor | None = None
) -> Tensor:
    """Sum rows into ``out [e, N]``; or ``gathered`` tokens, times the contiguous ``topk_weights [T, K]``."""
    (groups, width), (route_of_row, top_k) = map(static, out.shape), gathered or (None, 1)
    rows = values.shape[0] if route_of_row is None else route_of_row.shape[0]
    launch(
        group_sum_kernel,
        (groups, cdiv(width, 128)),
        *(values, out, offsets.contiguous(), route_of_row, topk_weights, rows, *values.stride()),
        E=groups,
        N=width,
        TOP_K=max(top_k, 1),
        BR=32,
        BN=128,
    )
    return out


def group_sum(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    return sum_groups(rows, offsets, fakes.group_sum(rows, offsets, out_dtype))
