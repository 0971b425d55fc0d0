"""Row gather: ``out[r] = x[index[r] // K]``, and zeros where the index is -1."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.inlining import inlined
from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.tiles import mover_tile
from ep_ops.meta import fakes
from ep_ops.meta.sizes import cdiv, static


@triton.jit
def gather_kernel(
    x, route_of_row, out, rows, stride_t, stride_d, K: tl.constexpr, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)  # row * D passes 2**31 at 512k rows of 4096
    column = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)
    route = tl.load(route_of_row + row, mask=row < rows, other=-1)
    source = x + (route // K).to(tl.int64)[:, None] * stride_t + column[None, :] * stride_d
    values = tl.load(source, mask=(route >= 0)[:, None] & (column < D)[None, :], other=0.0)
    tl.store(out + row[:, None] * D + column[None, :], values, mask=(row < rows)[:, None] & (column < D)[None, :])


@inlined
def gather(x: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    if x.is_floating_point() and x.element_size() == 1:  # as bytes: not every GPU has every FP8 type
        return gather(x.view(torch.uint8), row_of_route, route_of_row).view(x.dtype)
    out = fakes.gather(x, row_of_route, route_of_row)
    rows, width = out.shape[0], static(out.shape[1])
    height, columns = mover_tile(width, 4096)
    launch(
        gather_kernel,
        (cdiv(rows, height), cdiv(width, columns)),
        *(x, route_of_row.contiguous(), out, rows, *x.stride()),
        K=max(static(row_of_route.shape[1]), 1),
        D=width,
        BR=height,
        BD=columns,
    )
    return out
