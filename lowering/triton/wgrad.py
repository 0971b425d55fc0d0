"""Sums over each group's rows, for the gradients of weights and biases. One program owns a tile, so no atomics."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.epilogues import store_tile
from ep_ops.lowering.triton.gemm import Gather, banded_tile
from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.schedule import group_range
from ep_ops.lowering.triton.tiles import Tile, dot_precision, wgrad_tile
from ep_ops.meta import fakes
from ep_ops.meta.sizes import cdiv, static


@triton.jit
def _row_starts(route_of_row, row, end, stride, TOP_K: tl.constexpr):
    """Where an operand's rows start, and which exist: its own rows or, with ``route_of_row``, their tokens."""
    if route_of_row is None:
        source, wanted = row, row < end
    else:
        route = tl.load(route_of_row + row, mask=row < end, other=-1)
        source, wanted = route // TOP_K, (row < end) & (route >= 0)
    return source.to(tl.int64) * stride, wanted


@triton.jit
def load_rows(columns, exists, route_of_row, row, end, stride, TOP_K: tl.constexpr):
    """``[rows, columns]`` of an operand, gathered if ``route_of_row`` is given. Zeros past ``end``."""
    starts, wanted = _row_starts(route_of_row, row, end, stride, TOP_K)
    return tl.load(columns[None, :] + starts[:, None], mask=wanted[:, None] & exists[None, :], other=0.0)


@triton.jit
def grouped_wgrad_kernel(
    a,
    b,
    out,
    offsets,
    a_routes,
    b_routes,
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
    TOP_K: tl.constexpr = 1,
    PRECISION: tl.constexpr = "ieee",
):
    # Groups differ in length, so the hardware's own scheduler balances them better than a persistent loop would.
    TILES_M: tl.constexpr = (M + BM - 1) // BM
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    group = tl.program_id(0) // (TILES_M * TILES_N)
    tile_m, tile_n = banded_tile(tl.program_id(0) % (TILES_M * TILES_N), TILES_M, TILES_N, 8)
    start, end, _ = group_range(offsets, group, E, rows)
    m = (tile_m * BM + tl.arange(0, BM)).to(tl.int64)
    n = (tile_n * BN + tl.arange(0, BN)).to(tl.int64)
    acc = tl.zeros([BM, BN], tl.float32)
    for first in range(start, end, BK):
        row = first + tl.arange(0, BK)
        # Loaded as its transpose: before sm_90, Triton does not pipeline a load that passes through tl.trans.
        starts, wanted = _row_starts(a_routes, row, end, stride_a_r, TOP_K)
        left = tl.load(a + m[:, None] * stride_a_m + starts[None, :], (m < M)[:, None] & wanted[None, :], other=0.0)
        right = load_rows(b + n * stride_b_n, n < N, b_routes, row, end, stride_b_r, TOP_K)
        acc = tl.dot(left, right, acc, input_precision=PRECISION)
    store_tile(out, acc, group.to(tl.int64) * M + m, m < M, tile_n * BN, N, N)


class Side(NamedTuple):
    values: Tensor
    gathered: Gather | None = None


def weight_gradient(left: Side, right: Side, offsets: Tensor, rows: int, out: Tensor) -> Tensor:
    """Each group's ``left.T @ right``, written to ``out``'s memory as a contiguous ``[e, M, N]``."""
    a, b = left.values, right.values
    (a_routes, a_top_k), (b_routes, b_top_k) = left.gathered or (None, 1), right.gathered or (None, 1)
    groups, height, width = static(offsets.shape[0]), static(a.shape[1]), static(b.shape[1])
    # Triton shares the stages out between the load of the routes and the load that depends on it.
    chained = (a_routes is not None or b_routes is not None) and not target_of(a.device).is_amd

    def run(tile: Tile) -> None:
        launch(
            grouped_wgrad_kernel,
            (groups * cdiv(height, tile.m) * cdiv(width, tile.n),),
            *(a, b, out, offsets.contiguous(), a_routes, b_routes, rows, *a.stride(), *b.stride()),
            E=groups,
            M=height,
            N=width,
            TOP_K=max(a_top_k, b_top_k, 1),
            PRECISION=dot_precision(a),
            **tile.options() | {"num_stages": 2 * tile.stages - 1 if chained else tile.stages},
        )

    site = f"wgrad {height}x{width}"
    tile = tuning.winner(site) or wgrad_tile(a, height, width, rows, groups)
    tuning.offer(site, a, tile, run)
    run(tile)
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
        piece = load_rows(values + column * stride_n, column < N, route_of_row, row, end, stride_r, TOP_K)
        if topk_weights is None:
            total += piece.to(tl.float32)
        else:
            route = tl.load(route_of_row + row, mask=row < end, other=-1)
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
