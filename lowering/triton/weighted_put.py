"""The backward of the weighted gather-sum. It goes by token, so ``dy`` is read once rather than K times."""

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.inlining import inlined
from ep_ops.lowering.triton.launch import launch, strides
from ep_ops.lowering.triton.tiles import mover_tile
from ep_ops.meta import fakes
from ep_ops.meta.sizes import cdiv, static


@triton.jit
def weighted_put_kernel(
    dy,
    rows,
    weights,
    row_of_route,
    d_rows,
    d_weights,
    stride_dy_t,
    stride_dy_d,
    stride_r,
    stride_d,
    K: tl.constexpr,
    D: tl.constexpr,
    BK: tl.constexpr,
    BD: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.program_id(1) * BK + tl.arange(0, BK)
    row = tl.load(row_of_route + token * K + slot, mask=slot < K, other=-1).to(tl.int64)
    weight = tl.load(weights + token * K + slot, mask=row >= 0, other=0.0).to(tl.float32)
    dots = tl.zeros([BK, BD], tl.float32)
    for first in range(0, D, BD):
        column = (first + tl.arange(0, BD)).to(tl.int64)[None, :]
        routed = (row >= 0)[:, None] & (column < D)
        grad = tl.load(dy + token * stride_dy_t + column * stride_dy_d, mask=column < D, other=0.0).to(tl.float32)
        if rows is not None:
            values = tl.load(rows + row[:, None] * stride_r + column * stride_d, mask=routed, other=0.0)
            dots = tl.fma(values.to(tl.float32), tl.broadcast_to(grad, [BK, BD]), dots)
        tl.store(d_rows + row[:, None] * D + column, grad * weight[:, None], mask=routed)
    if rows is not None:
        tl.store(d_weights + token * K + slot, tl.where(row >= 0, tl.sum(dots, 1), 0.0), mask=slot < K)


@triton.jit
def zero_padding_kernel(route_of_row, out, rows, width, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    padding = tl.load(route_of_row + row, mask=row < rows, other=0) < 0
    if tl.sum(padding.to(tl.int32), 0) > 0:
        for first in range(0, width, BD):  # D again, but not a constant, which LLVM would unroll in full
            column = (first + tl.arange(0, BD))[None, :]
            tl.store(out + row[:, None] * D + column, 0.0, mask=padding[:, None] & (column < D))


@inlined
def weighted_put(
    dy: Tensor, rows: Tensor | None, weights: Tensor, row_of_route: Tensor, route_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = fakes.weighted_put(dy, rows, weights, row_of_route, route_of_row)
    height, width, top_k = d_rows.shape[0], static(dy.shape[1]), static(row_of_route.shape[1])
    slots = min(triton.next_power_of_2(max(top_k, 1)), 8)
    columns = min(mover_tile(width, 4096)[1], 4096 // slots)
    launch(
        weighted_put_kernel,
        (dy.shape[0], cdiv(top_k, slots)),
        *(dy, rows, weights.contiguous(), row_of_route.contiguous(), d_rows, None if rows is None else d_weights),
        *(*dy.stride(), *strides(rows, 2)),
        K=top_k,
        D=width,
        BK=slots,
        BD=columns,
    )
    launch(
        zero_padding_kernel,
        (cdiv(height, 32),),
        route_of_row.contiguous(),
        d_rows,
        height,
        width,
        D=width,
        BR=32,
        BD=128,
    )
    return d_rows, d_weights
