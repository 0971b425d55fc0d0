"""From scores to expert ids: top-k, its group-limited form, and the capacity of an expert."""

import torch
from torch import Tensor

from ep_ops._ops.choosing import best
from ep_ops._planning import make_plan


def choose(scores: Tensor, top_k: int, groups: int, top_groups: int, group_score: str) -> Tensor:
    """``[T, E] -> [T, K]``: distinct, valid ids whatever the scores hold, from each token's ``top_groups`` groups."""
    keys = _finite(scores)
    if top_groups < groups:
        grouped = keys.unflatten(1, (groups, -1))
        merit = grouped.amax(2) if group_score == "max" else grouped.topk(2, 2).values.sum(2)
        closed = torch.ones_like(merit, dtype=torch.bool).scatter(1, best(merit, top_groups), False)
        keys = grouped.masked_fill(closed[:, :, None], -torch.inf).flatten(1)
    ids: Tensor = best(keys, top_k)
    return ids


def over_capacity(ids: Tensor, scores: Tensor | None, num_experts: int, factor: float) -> Tensor:
    """Which routes ``[T, K]`` find their expert full. Higher ``scores`` go first; without them, earlier tokens do."""
    queue = ids.flatten()
    order = None if scores is None else best(_finite(scores).flatten(), queue.shape[0])
    if order is not None:
        queue = queue[order]
    plan = make_plan(queue[:, None], num_experts)
    ahead = plan._row_of_route[:, 0] - (plan.offsets - plan.counts)[queue.clamp(min=0)]
    # ahead >= ceil(factor * routes / E), on the device because a mask decides the number of routes.
    over = (queue >= 0) & (ahead.long() * num_experts >= factor * plan.counts.sum().double())
    return (over if order is None else over.scatter(0, order, over)).view(ids.shape)


def _finite(scores: Tensor) -> Tensor:
    """NaN ranks last, yet above the -inf of a closed group."""
    return scores.detach().nan_to_num(torch.finfo(scores.dtype).min)
