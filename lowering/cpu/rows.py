"""Row movers. Eager calls avoid ``[R, D]`` temporaries; compiled, the pointwise form fuses with its neighbours."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering.cpu.products import Scratch
from ep_ops.lowering.inlining import inlined_as
from ep_ops.lowering.reference import rows as reference
from ep_ops.meta import fakes

_PIECE = 2**18  # elements: a megabyte of fp32 stays in the second-level cache


@inlined_as(reference.gather)
def gather(x: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    out = fakes.gather(x, row_of_route, route_of_row)
    if x.shape[0] == 0:
        return out.zero_()
    tokens = reference.token_of_row(row_of_route, route_of_row)
    torch.index_select(x, 0, tokens.clamp(min=0), out=out)
    return out.index_fill_(0, (tokens < 0).nonzero()[:, 0], 0)


@inlined_as(reference.gather_sum)
def gather_sum(rows: Tensor, weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    if rows.numel() == 0 or row_of_route.numel() == 0:
        return fakes.gather_sum(rows, weights, row_of_route, route_of_row).zero_()
    # One bag of rows a token: embedding_bag is a weighted gather-sum in fp32, in one pass.
    routed = row_of_route >= 0
    index = row_of_route[routed].long()
    bounds = F.pad(routed.sum(1).cumsum(0), (1, 0))
    scale = None if weights is None else weights.detach()[routed].float()
    if rows.is_contiguous() and (scale is None or rows.dtype == torch.float32):
        return F.embedding_bag(index, rows.detach(), bounds[:-1], mode="sum", per_sample_weights=scale)

    # embedding_bag wants the weights in the rows' dtype. Widen the rows piece by piece instead of rounding the weights.
    out = fakes.gather_sum(rows, weights, row_of_route, route_of_row)
    scratch = Scratch()
    step = max(_PIECE // (rows.shape[1] * row_of_route.shape[1]), 1)
    positions = torch.arange(step * row_of_route.shape[1], device="cpu")
    for first in range(0, out.shape[0], step):
        bags = bounds[first : first + step + 1]
        start, end = int(bags[0]), int(bags[-1])
        piece = scratch.select("rows", rows, index[start:end], torch.float32)
        factors = None if scale is None else scale[start:end]
        out[first : first + step] = F.embedding_bag(
            positions[: end - start], piece, bags[:-1] - start, mode="sum", per_sample_weights=factors
        )
    return out


@inlined_as(reference.weighted_put)
def weighted_put(
    dy: Tensor, rows: Tensor | None, weights: Tensor, row_of_route: Tensor, route_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = fakes.weighted_put(dy, rows, weights, row_of_route, route_of_row)
    if dy.numel() == 0:
        return d_rows.zero_(), d_weights.zero_()
    tokens = reference.token_of_row(row_of_route, route_of_row).clamp(min=0)
    scale = reference.weight_of_row(weights, route_of_row).float()
    dots = torch.empty_like(scale)
    scratch = Scratch()
    step = max(_PIECE // dy.shape[1], 1)
    for start in range(0, d_rows.shape[0], step):
        piece = slice(start, start + step)
        grad = scratch.select("dy", dy, tokens[piece], torch.float32)
        torch.mul(grad, scale[piece], out=d_rows[piece])
        if rows is not None:
            torch.sum(grad.mul_(rows[piece]), 1, keepdim=True, out=dots[piece])
    d_rows.index_fill_(0, (route_of_row < 0).nonzero()[:, 0], 0)
    if rows is not None:
        d_weights.copy_(reference.take(dots, row_of_route)[..., 0])
    return d_rows, d_weights
