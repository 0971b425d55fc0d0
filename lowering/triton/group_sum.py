"""The sum of each group's rows, which is a bias's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.inlining import inlined
from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.schedule import group_range
from ep_ops.lowering.triton.wgrad import load_rows
from ep_ops.meta import fakes
from ep_ops.meta.sizes import cdiv, static


@triton.jit
def group_sum_kernel(
    values,
    out,
    offsets,
    route_of_row,
    weights,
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
        if weights is None:
            total += piece.to(tl.float32)
        else:
            route = tl.load(route_of_row + row, mask=row < end, other=-1)
            weight = tl.load(weights + route, mask=route >= 0, other=0.0).to(tl.float32)
            total = tl.fma(piece.to(tl.float32), tl.broadcast_to(weight[:, None], [BR, BN]), total)
    tl.store(out + group.to(tl.int64) * N + column, tl.sum(total, 0), mask=column < N)


def sum_groups(
    values: Tensor, offsets: Tensor, *, out: Tensor, route_of_row: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """Sum rows into ``out [e, N]``; with ``route_of_row``, sum their tokens times the contiguous ``weights [T, K]``."""
    groups, width = map(static, out.shape)
    rows = values.shape[0] if route_of_row is None else route_of_row.shape[0]
    launch(
        group_sum_kernel,
        (groups, cdiv(width, 128)),
        *(values, out, offsets.contiguous(), route_of_row, weights, rows, *values.stride()),
        E=groups,
        N=width,
        TOP_K=1 if weights is None else max(static(weights.shape[1]), 1),
        BR=32,
        BN=128,
    )
    return out


@inlined
def group_sum(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    return sum_groups(rows, offsets, out=fakes.group_sum(rows, offsets, out_dtype))
