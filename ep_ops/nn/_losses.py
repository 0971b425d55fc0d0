"""The balance loss and the z loss, over tokens that may lie on several ranks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops import _replicas


class Spread(NamedTuple):
    """The process groups, by name, that hold the other tokens of one loss."""

    sequence: tuple[str, ...] = ()  # these divide each sequence of a DTensor
    batch: tuple[str, ...] = ()  # these divide its other dimensions
    replicas: str | None = None  # data-parallel ranks, whose gradients are averaged afterwards
    num_replicas: int = 1

    def total(self, part: Tensor, *, sequence: bool = True) -> Tensor:
        """``part`` summed over all the groups, or over all but those that divide a sequence."""
        part = _replicas.sum_parts(part, (*self.sequence, *self.batch) if sequence else self.batch)
        if self.replicas is None:
            return part
        # Each rank differentiates its own part, W times over, so that the mean of their gradients is the total's.
        return _replicas.sum_parts(part.detach(), (self.replicas,)) + self.num_replicas * (part - part.detach())


def count_routes(ids: Tensor, num_experts: int) -> Tensor:
    """``[n, routes] -> [n, E]``, leaving out -1. Unlike ``bincount``, this reads nothing on the host."""
    return ids.new_zeros(ids.shape[0], num_experts + 1).scatter_add(1, ids + 1, torch.ones_like(ids))[:, 1:]


def balance_loss(shares: Tensor, ids: Tensor, real: Tensor, per_sequence: bool, spread: Spread) -> Tensor:
    """``E * sum_e (e's fraction of the routes) * (e's mean share)``, which is 1 for an even load.

    Args:
        shares: ``[..., S, E]``, each token's scores, summing to 1.
        ids: ``[..., S, K]``.
        real: ``[..., S]``, 0 for a padding token and otherwise 1.
    """
    experts, split = shares.shape[-1], real.dim() - 1 if per_sequence else 0
    sequences, length = math.prod(real.shape[:split]), math.prod(real.shape[split:])
    real = real.reshape(sequences, length, 1)
    mass = (shares.reshape(sequences, length, experts) * real).sum(1)
    load = count_routes(ids.reshape(sequences, length * ids.shape[-1]), experts)
    sums = torch.cat([mass, load.to(mass.dtype), real.sum(1)], 1)
    sums = _replicas.sum_parts(sums, spread.sequence) if per_sequence else spread.total(sums)
    mass, routes, tokens = sums[:, :experts], sums[:, experts:-1].detach(), sums[:, -1].detach()
    losses = experts * (routes * mass).sum(1) / (routes.sum(1) * tokens).clamp(min=1)
    if not per_sequence:
        return losses[0]
    return _ratio(spread.total(torch.stack([losses.sum(), tokens.sign().sum()]), sequence=False))


def z_loss(logits: Tensor, real: Tensor, spread: Spread) -> Tensor:
    """The mean over real tokens of ``logsumexp(logits) ** 2``."""
    return _ratio(spread.total(torch.stack([(logits.logsumexp(-1).square() * real).sum(), real.sum()])))


def _ratio(sum_and_count: Tensor) -> Tensor:
    return sum_and_count[0] / sum_and_count[1].detach().clamp(min=1)
