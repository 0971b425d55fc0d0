"""Differentiable sums over ranks, for the parts of a layer that several ranks compute together."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops._ops.collectives import all_reduce
from ep_ops._ops.transforms import one_rank_only
from ep_ops.meta.exchange import SumGroup

Groups = tuple[str | SumGroup, ...]  # process groups, by name


def on_gradient(value: Tensor, function: Callable[..., Tensor | None], *arguments: object) -> Tensor:
    """``value``, whose gradient becomes ``function(gradient, *arguments)``."""
    return _OnGradient.apply(value, function, arguments)


def copy_to_groups(value: Tensor, groups: Groups, layer: Tensor | None = None) -> Tensor:
    """``value``, which every rank of ``groups`` uses for its part of the work. Its gradient is summed over them."""
    for group in groups:
        one_rank_only(value)
        value = on_gradient(value, all_reduce, *_with_identity(group), True, layer)
    return value


def scale_gradient(value: Tensor, factor: float) -> Tensor:
    """``value``, whose gradient is multiplied by ``factor``."""
    return value if factor == 1 else on_gradient(value, torch.mul, factor)


def sum_over_groups(part: Tensor, groups: Groups, layer: Tensor | None = None) -> Tensor:
    """The sum of every rank's ``part``. Each part's gradient is the sum's."""
    for group in groups:
        part = all_reduce(part, *_with_identity(group), False, layer)
    return part


def _with_identity(group: str | SumGroup) -> SumGroup:
    return SumGroup(group) if isinstance(group, str) else group


class _OnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, function: Callable[..., Tensor], arguments: tuple[object, ...]) -> Tensor:
        ctx.function, ctx.arguments = function, arguments
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.function(grad, *ctx.arguments), None, None
