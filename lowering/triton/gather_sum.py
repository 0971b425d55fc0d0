"""Weighted gather-sum. One program owns a piece of a token and adds its rows in slot order, so it needs no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.inlining import inlined
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.tiles import mover_tile
from ep_ops.meta import fakes
from ep_ops.meta.sizes import cdiv, static


@triton.jit
def gather_sum_kernel(
    rows,
    weights,
    row_of_route,
    out,
    tokens,
    stride_r,
    stride_d,
    K: tl.constexpr,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    UNROLL: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)
    column = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)
    total = tl.zeros([BT, BD], tl.float32)
    for slot in tl.range(0, K, loop_unroll_factor=UNROLL):  # unrolled, several rows' loads are in flight at once
        row = tl.load(row_of_route + token * K + slot, mask=token < tokens, other=-1).to(tl.int64)
        source = rows + row[:, None] * stride_r + column[None, :] * stride_d
        values = tl.load(source, mask=(row >= 0)[:, None] & (column < D)[None, :], other=0.0).to(tl.float32)
        if weights is None:
            total += values
        else:
            weight = tl.load(weights + token * K + slot, mask=row >= 0, other=0.0).to(tl.float32)
            total = tl.fma(values, tl.broadcast_to(weight[:, None], [BT, BD]), total)
    tl.store(out + token[:, None] * D + column[None, :], total, mask=(token < tokens)[:, None] & (column < D)[None, :])


def sum_rows(rows: Tensor, weights: Tensor | None, row_of_route: Tensor, *, out: Tensor) -> Tensor:
    """``gather_sum`` into a contiguous ``out``."""
    tokens, width, top_k = out.shape[0], static(out.shape[1]), static(row_of_route.shape[1])
    height, columns = mover_tile(width, 1024)
    launch(
        gather_sum_kernel,
        (cdiv(tokens, height), cdiv(width, columns)),
        *(rows, None if weights is None else weights.contiguous(), row_of_route.contiguous(), out),
        *(tokens, *rows.stride()),
        K=top_k,
        D=width,
        BT=height,
        BD=columns,
        UNROLL=max(min(top_k, 8), 1),
        num_warps=128 // target_of(rows.device).warp_size,  # 16 bytes a thread, with AMD's wider warps too
    )
    return out


@inlined
def gather_sum(rows: Tensor, weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    return sum_rows(rows, weights, row_of_route, out=fakes.gather_sum(rows, weights, row_of_route, route_of_row))
