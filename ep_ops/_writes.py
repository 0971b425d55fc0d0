"""Makes writes to a tensor visible to autograd, and to whatever else was derived from that tensor.

Autograd notices a write by the version counter of the tensor that it saved. Two things get past that. A DTensor and its
local tensor have a counter each, and a write moves only that of the tensor that it was given. And an optimizer's fused
step moves no counter, nor does its foreach step on a DTensor.

Backward still misses a fused step on a plain tensor that is no parameter of an ``ep_ops.nn`` module. Compiled, it also
misses an in-place op on a DTensor that is no such parameter, and ``place_experts`` where it holds copies of the
weights, as under autocast.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ep_ops._arguments import is_dtensor
from ep_ops.lowering import compat, versions

_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def stamp(weight: Tensor) -> tuple[Any, ...]:
    """A value that changes when ``weight`` is written to, or is given other memory."""
    layers = versions.unwrapped(weight)
    local = layers[-1]
    # The storage itself, because the allocator may give the next one the same address.
    memory = weakref.ref(local.untyped_storage()), local.storage_offset(), local.stride(), local.shape
    return *map(versions.version, layers), *memory


def watch_dtensors(result: Tensor, *operands: object) -> Tensor:
    """``result``, whose backward pass fails if it saved the local tensor of a DTensor that was written to since."""
    if torch.compiler.is_compiling() or not result.requires_grad:
        return result
    for operand in operands:
        if is_dtensor(operand) and isinstance(operand, Tensor) and versions.has_versions(operand):
            base = versions.view_base(operand)  # a view has the counter of its base, but not that of the local tensor
            layers = (versions.unwrapped(base)[1:] if base is not operand else []) + versions.unwrapped(operand)
            counters = [versions.version_counter(layer) for layer in layers]
            _before_backward(result, functools.partial(_pass_on, counters, list(map(versions.version, counters))))
    return result


def _pass_on(counters: list[Tensor], before: list[int], _: object) -> None:
    """Move the last counter if only another has moved. Autograd then raises exactly if it saved that tensor."""
    now = list(map(versions.version, counters))
    if now != before and now[-1] == before[-1]:
        increment_version(counters[-1])


def forbid_writes(result: Tensor, tensor: Tensor, message: str) -> None:
    """Have the backward pass of ``result`` raise ``message`` if ``tensor`` is written to before it."""
    if torch.compiler.is_compiling() or not result.requires_grad:
        return
    version = versions.version(tensor)

    def check(_: object) -> None:
        if versions.version(tensor) != version:
            raise RuntimeError(message)

    _before_backward(result, check)


def _before_backward(result: Tensor, hook: Any) -> None:
    node = versions.view_base(result).grad_fn or result.grad_fn  # a write to a view takes its node out of the graph
    if node is not None:
        node.register_prehook(hook)


def watch_module(module: nn.Module) -> None:
    """From now on, any optimizer's step counts as a write to the parameters of ``module``."""
    _modules.add(module)
    watch_optimizers()


@functools.cache
def watch_optimizers() -> None:
    """From now on, any optimizer's step counts as a write to the local tensors of its DTensors."""
    register_optimizer_step_post_hook(compat.never_traced(_count_step))


def watched_parameters() -> list[Tensor]:
    """Those of every module of ep_ops in this process."""
    return [parameter for module in _modules for parameter in module.parameters(recurse=False)]


def _count_step(optimizer: Optimizer, *_: Any) -> None:
    ours = set(map(id, watched_parameters()))
    stepped = (p for group in optimizer.param_groups for p in group["params"] if id(p) in ours or is_dtensor(p))
    increment_version([versions.unwrapped(parameter)[-1] for parameter in stepped if parameter.grad is not None])
