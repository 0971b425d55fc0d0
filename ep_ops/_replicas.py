"""Work that is split over ranks which all hold the same tokens. Each function is the other's gradient."""

from typing import Any

import torch
from torch import Tensor

from ep_ops._ops.replicas import all_reduce


def share(value: Tensor, groups: tuple[str, ...]) -> Tensor:
    """``value``, which every rank of ``groups`` uses for its part of the work. Its gradient is summed over them."""
    for group in groups:
        value = _Share.apply(value, group)
    return value


def sum_parts(part: Tensor, groups: tuple[str, ...]) -> Tensor:
    """The sum of every rank's ``part``. Each part's gradient is the sum's."""
    for group in groups:
        part = all_reduce(part, group)
    return part


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: str) -> Tensor:
        ctx.group = group
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grad, ctx.group), None
