"""Index arithmetic in plain PyTorch: the router's discrete steps, and a plan across ranks around a backend's sort."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ep_ops.lowering import values
from ep_ops.meta import sizes

Sort = Callable[[Tensor, int, int, bool, int], tuple[Tensor, Tensor, Tensor, Tensor]]

_tracker = ModuleTracker()


def stable_topk(keys: Tensor, k: int) -> Tensor:
    # Not topk: which of two equal keys that returns depends on the device, the shape and the release.
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :k].clone(memory_format=torch.contiguous_format)


def checked_replay(ids: Tensor, num_experts: int) -> Tensor:
    return values.valid_ids(ids, num_experts, "replay").clone(memory_format=torch.contiguous_format)


def unless_recomputing(counts: Tensor) -> Tensor:
    return counts.new_zeros(counts.shape) if _tracker.is_bw else counts.clone(memory_format=torch.contiguous_format)


def invert(index: Tensor, size: int) -> Tensor:
    """``out[index[i]] = i`` wherever ``index[i]`` is not -1, and -1 elsewhere."""
    inverse = index.new_full((size + 1,), -1)  # the extra element takes the writes of every -1
    positions = torch.arange(index.shape[0], dtype=index.dtype, device=index.device)
    return inverse.scatter_(0, torch.where(index < 0, size, index).long(), positions)[:size]


def plan_sends(
    sort_routes: Sort,
    ids: Tensor,
    num_experts: int,
    ranks: int,
    routes_per_rank: int | None,
    tokens_per_rank: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    ids = ids.long().contiguous()
    # A bad id must fail on every rank, so it travels in the report instead of failing here.
    bad = (ids < -1) | (ids >= num_experts)
    culprit = F.pad(ids.masked_fill(~bad, -1).flatten(), (0, 1), value=-1)
    culprit = torch.where(culprit.amin() < -1, culprit.amin(), culprit.amax())
    ids = ids.masked_fill(bad, -1)

    rank_of_route = ids // sizes.cdiv(num_experts, ranks)
    routes, ends, position, _ = sort_routes(rank_of_route, ranks, 1, False, ids.numel())
    dropped = routes.new_zeros(())
    if routes_per_rank is not None:
        over = _place_in_group(position, rank_of_route, ends - routes) >= routes_per_rank
        ids, rank_of_route = ids.masked_fill(over, -1), rank_of_route.masked_fill(over, -1)
        dropped, routes = (routes - routes_per_rank).clamp(min=0).sum(), routes.clamp(max=routes_per_rank)

    # A token goes to a rank once. Sorting its ranks finds the repeats, and fixes the order of the partial sums.
    destination = rank_of_route.int().sort(1).values
    destination = destination.masked_fill(destination == F.pad(destination, (1, 0), value=-1)[:, :-1], -1)
    packed = sizes.max_sends(ids.shape[0], sizes.static(ids.shape[1]), ranks, None)
    tokens, ends, send_of_token, token_of_send = sort_routes(destination, ranks, 1, False, packed)
    if tokens_per_rank is not None:
        place = _place_in_group(send_of_token, destination, ends - tokens)
        fits = (place >= 0) & (place < tokens_per_rank)  # T > max_tokens is an error, but only after the report
        send_of_token = torch.where(fits, destination * tokens_per_rank + place, -1).int()
        token_of_send = invert(send_of_token.flatten(), ranks * tokens_per_rank)
    report = torch.stack([tokens, routes, culprit.expand(ranks)], 1)
    return (ids + 1).int(), send_of_token, token_of_send, report, dropped


def _place_in_group(position: Tensor, group: Tensor, starts: Tensor) -> Tensor:
    """How many members of its group come before each element; -1 for an element of no group."""
    return torch.where(group >= 0, position - starts[group.clamp(min=0)], -1)


def plan_received(
    sort_routes: Sort,
    ids: Tensor,
    source_ends: Tensor,
    num_experts: int,
    rank: int,
    align: int,
    pad_empty: bool,
    rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    experts = num_experts // sizes.static(source_ends.shape[0])
    local = values.valid_ids(ids, num_experts) - rank * experts
    local = local.masked_fill((local < 0) | (local >= experts), -1)
    counts, offsets, row_of_route, route_of_row = sort_routes(local, experts, align, pad_empty, rows)

    # Rows ascend by (expert, route), with padding last in its group, so a search counts each source's rows.
    span = ids.numel() + 1
    expert_of_row = torch.searchsorted(offsets, torch.arange(rows, dtype=torch.int32, device=ids.device), right=True)
    keys = expert_of_row * span + torch.where(route_of_row < 0, span - 1, route_of_row)
    bounds = torch.arange(experts, device=ids.device)[:, None] * span + F.pad(source_ends, (1, 0)) * ids.shape[1]
    return counts, offsets, row_of_route, route_of_row, torch.searchsorted(keys, bounds).diff(dim=1)
