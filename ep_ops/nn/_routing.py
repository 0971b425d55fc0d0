"""The router's arithmetic: top-k and capacity, and the losses over tokens that may lie on several ranks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops._backend import current_backend
from ep_ops._distributed import collectives
from ep_ops._ops.library import call
from ep_ops._ops.plan import stable_topk
from ep_ops._ops.transforms import one_rank_only
from ep_ops._planning import make_plan


def choose(scores: Tensor, top_k: int, groups: int, top_groups: int, group_score: str) -> Tensor:
    """``[T, E] -> [T, K]``: distinct, valid ids whatever the scores hold, from each token's ``top_groups`` groups."""
    keys = scores
    if top_groups < groups:
        grouped = _finite(scores).unflatten(1, (groups, -1))
        group_keys = grouped.amax(2) if group_score == "max" else grouped.topk(2, 2).values.sum(2)
        excluded = torch.ones_like(group_keys, dtype=torch.bool).scatter(1, _best(group_keys, top_groups), False)
        keys = grouped.masked_fill(excluded[:, :, None], -torch.inf).flatten(1)
    return _best(keys, top_k)


def _best(keys: Tensor, count: int) -> Tensor:
    return call(stable_topk, keys.detach() if keys.requires_grad else keys, count, current_backend())


def over_capacity(ids: Tensor, scores: Tensor | None, num_experts: int, factor: float) -> Tensor:
    """Which routes ``[T, K]`` find their expert full. Higher ``scores`` go first; without them, earlier tokens do."""
    queue = ids.flatten()
    order = None if scores is None else _best(scores.flatten(), queue.shape[0])
    if order is not None:
        queue = queue[order]
    plan = make_plan(queue[:, None], num_experts)
    ahead = plan._row_of_route[:, 0] - (plan.offsets - plan.counts)[queue.clamp(min=0)]
    # This tests ahead >= ceil(factor * routes / E) on the device, because a mask decides the number of routes.
    over = (queue >= 0) & (ahead.long() * num_experts >= factor * plan.counts.sum().double())
    return (over if order is None else over.scatter(0, order, over)).view(ids.shape)


def _finite(scores: Tensor) -> Tensor:
    """Keys in which NaN ranks last, but still above the -inf that marks the experts of an excluded group."""
    return scores.detach().nan_to_num(torch.finfo(scores.dtype).min)


class TokenGroups(NamedTuple):
    """The process groups, by name, that hold the other tokens of one loss."""

    data_parallel: str | None  # ranks whose gradients are averaged afterwards
    data_parallel_size: int
    sequence: tuple[str, ...] = ()  # these shard the sequence dimension of a DTensor
    batch: tuple[str, ...] = ()  # these shard its other dimensions

    def total(self, part: Tensor, *, sequence: bool = True) -> Tensor:
        """``part`` summed over all the groups, or over all but those that shard a sequence."""
        part = collectives.sum_over_groups(part, (*self.sequence, *self.batch) if sequence else self.batch)
        if self.data_parallel is None:
            return part
        one_rank_only(part)  # in forward mode, this would give W times this rank's part of the tangent
        total = collectives.sum_over_groups(part.detach(), (self.data_parallel,))
        # The second term is zero, and has W times the gradient of this rank's part. The mean of the W ranks' gradients
        # is then the gradient of the total.
        return total + self.data_parallel_size * (part - part.detach())


def count_routes(ids: Tensor, num_experts: int) -> Tensor:
    """``[n, routes] -> [n, E]``, leaving out -1. Unlike ``bincount``, this reads nothing on the host."""
    return ids.new_zeros(ids.shape[0], num_experts + 1).scatter_add(1, ids + 1, torch.ones_like(ids))[:, 1:]


def balance_loss(probabilities: Tensor, ids: Tensor, real: Tensor, per_sequence: bool, groups: TokenGroups) -> Tensor:
    """``E * sum_e (e's fraction of the routes) * (e's mean probability)``, which is 1 for an even load.

    Args:
        probabilities: ``[..., S, E]``, each token's scores, summing to 1.
        ids: ``[..., S, K]``.
        real: ``[..., S]``, 0 for a padding token and otherwise 1.
    """
    experts, split = probabilities.shape[-1], real.dim() - 1 if per_sequence else 0
    sequences, length = math.prod(real.shape[:split]), math.prod(real.shape[split:])
    real = real.reshape(sequences, length, 1)
    mass = (probabilities.reshape(sequences, length, experts) * real).sum(1)
    load = count_routes(ids.reshape(sequences, length * ids.shape[-1]), experts)
    sums = torch.cat([mass, load.to(mass.dtype), real.sum(1)], 1)  # joined, so that one collective sums all three
    sums = collectives.sum_over_groups(sums, groups.sequence) if per_sequence else groups.total(sums)
    mass, routes, tokens = sums[:, :experts], sums[:, experts:-1].detach(), sums[:, -1].detach()
    losses = experts * (routes * mass).sum(1) / (routes.sum(1) * tokens).clamp(min=1)
    if not per_sequence:
        return losses[0]
    return _ratio(groups.total(torch.stack([losses.sum(), tokens.sign().sum()]), sequence=False))


def z_loss(logits: Tensor, real: Tensor, groups: TokenGroups) -> Tensor:
    """The mean over real tokens of ``logsumexp(logits) ** 2``."""
    return _ratio(groups.total(torch.stack([(logits.logsumexp(-1).square() * real).sum(), real.sum()])))


def _ratio(sum_and_count: Tensor) -> Tensor:
    return sum_and_count[0] / sum_and_count[1].detach().clamp(min=1)
