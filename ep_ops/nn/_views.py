"""Reshapes a module's result without making it a view.

A write to a view, as in ``y += x``, takes the view's node out of the graph, and with it the hook by which FSDP gathers
the weights for backward.
"""

from typing import Any

import torch
from torch import Tensor

from ep_ops.lowering.torch_private import functorch


def reshaped(y: Tensor, shape: tuple[int, ...]) -> Tensor:
    """``y [T, n]`` as ``[..., n]``. It shares memory and version counter with ``y``, but autograd sees no view."""
    if y.dim() == len(shape):
        return y
    if not y.requires_grad or torch.compiler.is_compiling() or functorch.is_active() or functorch.has_tangent((y,)):
        return y.view(shape)
    result: Tensor = _Reshape.apply(y, shape)
    return result


class _Reshape(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.shape = y.shape
        return y.view(shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.reshape(ctx.shape), None
