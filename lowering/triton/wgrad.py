"""The grouped weight gradient, ``a.T @ b`` over each group's rows. One program owns a tile, so it needs no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.inlining import inlined
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.epilogues import store_tile
from ep_ops.lowering.triton.gemm import banded_tile
from ep_ops.lowering.triton.launch import launch, row_major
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


def weight_gradient(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    rows: int,
    *,
    out: Tensor,
    transposed: bool = False,
    a_routes: Tensor | None = None,
    b_routes: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    """``out [e, M, N]``, contiguous or, if ``transposed``, stored as ``[e, N, M]``.

    An operand that comes with ``route_of_row`` holds tokens, and is gathered as it is loaded.
    """
    if transposed:
        a, b, a_routes, b_routes = b, a, b_routes, a_routes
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
            TOP_K=max(top_k, 1),
            PRECISION=dot_precision(a),
            **tile.options() | {"num_stages": 2 * tile.stages - 1 if chained else tile.stages},
        )

    site = f"wgrad {height}x{width}"
    tile = tuning.winner(site) or wgrad_tile(a, height, width, rows, groups)
    tuning.offer(site, a, tile, run)
    run(tile)
    return out


@inlined
def grouped_wgrad(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return weight_gradient(row_major(a), row_major(b), offsets, a.shape[0], out=fakes.grouped_wgrad(a, b, offsets))
