"""Row movers. Eager calls avoid ``[R, D]`` temporaries; compiled, the pointwise form fuses with its neighbours."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering.cpu.pages import in_huge_pages
from ep_ops.lowering.cpu.products import Scratch
from ep_ops.lowering.inlining import inlined_as
from ep_ops.lowering.reference import rows as reference
from ep_ops.meta import fakes

_PIECE = 2**18  # elements: a megabyte of fp32 stays in the second-level cache


@inlined_as(reference.gather)
def gather(x: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    out = in_huge_pages(fakes.gather(x, row_of_route, route_of_row))
    if x.numel() == 0 or out.numel() == 0:
        return out.zero_()
    tokens = reference.token_of_row(row_of_route, route_of_row)
    torch.index_select(x, 0, tokens.clamp(min=0), out=out)
    out.view(torch.uint8).index_fill_(0, (tokens < 0).nonzero()[:, 0], 0)  # as bytes, because FP8 has no index_fill_
    return out


@inlined_as(reference.gather_sum)
def gather_sum(rows: Tensor, weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    out = in_huge_pages(fakes.gather_sum(rows, weights, row_of_route, route_of_row))
    return sum_rows(rows, weights, row_of_route, out=out)


def sum_rows(
    rows: Tensor, weights: Tensor | None, row_of_route: Tensor, *, out: Tensor, ties_to_even: bool = False
) -> Tensor:
    """``gather_sum`` into ``out``. With one bag of rows a token, ``embedding_bag`` is a weighted gather-sum in fp32.

    It rounds bf16 ties away from zero. ``ties_to_even`` avoids that, at several times the cost.
    """
    if rows.numel() == 0 or row_of_route.numel() == 0:
        return out.zero_()
    # embedding_bag wants weights in the rows' dtype. bf16 can hold them in parts; fp16 cannot, so its rows are widened.
    halved = rows.dtype == torch.bfloat16
    widen = not rows.is_contiguous() or (
        ties_to_even if halved else rows.dtype == torch.float16 and weights is not None
    )
    rows, routed = rows.detach(), row_of_route >= 0
    weights = None if weights is None else weights.detach().float()
    if weights is not None and halved and not widen:
        weights, routed = _in_bf16_parts(weights, routed)
        row_of_route = row_of_route.repeat_interleave(3, 1)
    index, scale = row_of_route[routed].long(), None if weights is None else weights[routed]
    bounds = F.pad(routed.sum(1).cumsum(0), (1, 0))
    scratch, tokens = Scratch(), out.shape[0]
    piece = _PIECE * tokens // max(index.shape[0], tokens) if widen else 4 * _PIECE
    step = max(piece * torch.get_num_threads() // rows.shape[1], 1)
    for first in range(0, tokens, step):
        bags = bounds[first : first + step + 1]
        start, end = int(bags[0]), int(bags[-1])
        source, chosen, factors = rows, index[start:end], None if scale is None else scale[start:end]
        if widen:
            source = scratch.select("rows", rows, chosen, torch.float32)
            chosen = torch.arange(end - start, device="cpu")
        out[first : first + step] = F.embedding_bag(
            chosen, source, bags - start, mode="sum", per_sample_weights=factors, include_last_offset=True
        )
    return out


def _in_bf16_parts(weights: Tensor, routed: Tensor) -> tuple[Tensor, Tensor]:
    """Three bf16 parts that add up to each fp32 weight exactly, ``[T, 3K]``, and which of them count."""
    parts = []
    for _ in range(3):
        parts.append((weights.view(torch.int32) & -(2**16)).view(torch.float32))
        weights = torch.where(weights == parts[-1], 0, weights - parts[-1])  # an infinity leaves no remainder
    stacked = torch.stack(parts, 2)
    counts = stacked != 0  # a zero remainder would turn an infinite row into NaN
    counts[:, :, 0] = True
    return stacked.flatten(1).bfloat16(), (counts & routed[:, :, None]).flatten(1)


@inlined_as(reference.weighted_put)
def weighted_put(
    dy: Tensor, rows: Tensor | None, weights: Tensor, row_of_route: Tensor, route_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = fakes.weighted_put(dy, rows, weights, row_of_route, route_of_row)
    in_huge_pages(d_rows)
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
