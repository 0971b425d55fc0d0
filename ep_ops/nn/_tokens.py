"""The modules compute on plain local tensors of shape ``[T, n]``. These convert their arguments and results."""

import math
from typing import Any

import torch
from torch import Tensor

from ep_ops._arguments import is_dtensor
from ep_ops.lowering.torch_private import functorch
from ep_ops.meta import checks


def local_part(name: str, value: Tensor, x: Tensor, *trailing: int) -> Tensor:
    """This rank's tokens of ``value``, an integer or bool tensor with the leading dimensions of ``x [..., D]``."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but it is a {type(value).__name__}.")
    shape = (*x.shape[:-1], *trailing)
    if tuple(value.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but x of shape {tuple(x.shape)} needs {shape}.")
    if value.is_floating_point() or value.is_complex() or (trailing and value.dtype == torch.bool):
        raise ValueError(f"{name} has dtype {value.dtype}; use an integer dtype{'' if trailing else ' or bool'}.")
    checks.same_device(name, value, "x", x)
    if not is_dtensor(x):
        if is_dtensor(value):
            raise ValueError(f"{name} is a DTensor, but x is a plain tensor. Make both one or the other.")
        return value
    from torch.distributed.tensor import DTensor, Replicate

    mesh = x.device_mesh
    placed = value if isinstance(value, DTensor) else DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
    return placed.redistribute(mesh, x.placements).to_local()


def without_padding(values: Tensor, mask: Tensor | None) -> Tensor:
    """``values [T, n]`` with zeros for the padding tokens, which may have held anything, NaN included."""
    return values if mask is None else torch.where(mask.reshape(-1, 1).bool(), values, 0)


def local_replica(name: str, parameter: Tensor, over: tuple[str, ...]) -> Tensor:
    """A replicated parameter as a plain tensor, its gradient summed ``over`` the groups that divide the tokens."""
    if not over and not is_dtensor(parameter):
        return parameter
    from ep_ops._distributed import dtensor

    return dtensor.whole_parameter(name, parameter, over)


def flat(values: Tensor) -> Tensor:
    """``[..., n] -> [T, n]``"""
    return values if values.dim() == 2 else values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def reshaped(y: Tensor, shape: tuple[int, ...]) -> Tensor:
    """``y [T, n]`` as ``[..., n]``. It shares memory and version counter with ``y``, but autograd sees no view.

    A write to a view, as in ``y += x``, takes the view's node out of the graph, and with it the hook by which FSDP
    gathers the weights for backward.
    """
    if y.dim() == len(shape):
        return y
    if not y.requires_grad or torch.compiler.is_compiling() or functorch.is_active() or functorch.has_tangent((y,)):
        return y.view(shape)
    return _Reshape.apply(y, shape)


class _Reshape(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.shape = y.shape
        return y.view(shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.reshape(ctx.shape), None
