"""Row movers as pointwise expressions over gathers, which Inductor fuses with their neighbours.

They never write ``[:, ...]``: that is a slice, which the Inductor of torch 2.11 cannot take of a data-dependent size.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ep_ops.meta import fakes
from ep_ops.meta.wire import PeerRows


def widen(tensor: Tensor) -> Tensor:
    """``tensor`` in the dtype that sums run in: fp32, or fp64 for fp64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def batch_invariant(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """``function(rows)``. In deterministic mode it goes row by row: torch's kernels round by shape and by alignment."""
    if not torch.are_deterministic_algorithms_enabled() or rows.shape[0] == 0:
        return function(rows)
    return torch.cat([function(row.clone(memory_format=torch.contiguous_format)) for row in rows.split(1)])


def take(source: Tensor, index: Tensor) -> Tensor:
    """``source[index]`` for a 2-D source, with zeros where ``index`` is -1."""
    if guard_or_false(source.shape[0] == 0):
        return source.new_zeros(*index.shape, source.shape[1])
    return torch.where((index >= 0)[..., None], source[index.clamp(min=0)], source.new_zeros(())).contiguous()


def gather(x: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    return take(x, route_of_row // max(row_of_route.shape[1], 1))


def gather_into(x: Tensor, route_of_row: Tensor, top_k: int, out: Tensor) -> Tensor:
    return out.copy_(take(x, route_of_row // top_k))


def gather_sum(rows: Tensor, topk_weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    total = widen(fakes.gather_sum(rows, topk_weights, row_of_route, route_of_row).zero_())
    for choice in range(row_of_route.shape[1]):
        index = row_of_route[..., choice]
        term = widen(take(rows, index))
        if topk_weights is not None:
            term = term * torch.where(index >= 0, topk_weights[..., choice], 0)[..., None]
        total = total + term
    return total.to(rows.dtype)


def gather_sum_into(rows: Tensor, topk_weights: Tensor | None, row_of_route: Tensor, out: Tensor) -> Tensor:
    return out.copy_(gather_sum(rows, topk_weights, row_of_route, row_of_route))


def _peer_rows(peers: PeerRows, like: Tensor) -> list[Tensor]:
    """Views of each peer's rows of the part ``like``."""
    size = like.element_size()
    return [
        like.new_empty(0).set_(
            peers.storage, (place + peers.column) // size, (count, like.shape[1]), (peers.pitch // size, 1)
        )
        for place, count in zip(peers.places, peers.counts, strict=True)
    ]


def put_rows(x: Tensor, token_of_send: Tensor, top_k: int, peers: PeerRows) -> None:
    for rows, routes in zip(_peer_rows(peers, x), token_of_send[: sum(peers.counts)].split(peers.counts), strict=True):
        tokens = routes[routes >= 0] // top_k  # the real sends come first
        rows[: tokens.shape[0]] = x[tokens]


def get_rows(out: Tensor, send_of_token: Tensor, peers: PeerRows) -> None:
    rows = torch.cat(_peer_rows(peers, out))
    if send_of_token.shape[1] == 1:  # nothing to add, so this serves any dtype, bit for bit
        out.copy_(take(rows, send_of_token[:, 0]))
    else:
        gather_sum_into(rows, None, send_of_token, out)


def combine_backward(
    dy: Tensor, rows: Tensor | None, topk_weights: Tensor, row_of_route: Tensor, route_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    by_row = widen(gather(dy, row_of_route, route_of_row))
    d_rows = (by_row * take(topk_weights.reshape(-1, 1), route_of_row)).to(dy.dtype)
    if rows is None:
        return d_rows, topk_weights.new_empty(0)
    dots = (widen(take(rows, row_of_route)) * widen(dy).unsqueeze(1)).sum(-1)
    return d_rows, torch.where(row_of_route >= 0, dots, 0).to(topk_weights.dtype).contiguous()
