"""Work that is split over ranks which all hold the same tokens. Each function is the other's gradient."""

from typing import Any

import torch
from torch import Tensor


def share(value: Tensor, groups: tuple[str, ...]) -> Tensor:
    """``value``, which every rank of ``groups`` uses for its part of the work. Its gradient is summed over them."""
    for group in groups:
        value = _Share.apply(value, group)
    return value


def sum_parts(part: Tensor, groups: tuple[str, ...]) -> Tensor:
    """The sum of every rank's ``part``. Each part's gradient is the sum's."""
    for group in groups:
        part = _SumParts.apply(part, group)
    return part


def _all_reduce(value: Tensor, group: str) -> Tensor:
    collectives = torch.ops._c10d_functional
    wide = value.to(torch.promote_types(value.dtype, torch.float32)).contiguous()
    total: Tensor = collectives.wait_tensor(collectives.all_reduce(wide, "sum", group))
    return total.to(value.dtype)


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: str) -> Tensor:
        ctx.group = group
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _all_reduce(grad, ctx.group), None


class _SumParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: str) -> Tensor:
        return _all_reduce(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None
