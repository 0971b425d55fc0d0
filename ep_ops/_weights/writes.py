"""Makes writes to a tensor visible to autograd, and to whatever else was derived from that tensor.

Autograd notices a write by the version counter of the tensor that it saved. Two things get past that. A DTensor and its
local tensor have a counter each, and a write increments only that of the tensor that it was given. And an optimizer's
fused step increments no counter, nor does its foreach step on a DTensor.

So the first ep_ops parameter installs one global hook, which runs before each optimizer's step and looks only at that
optimizer's parameters. It recognizes those of ep_ops by an attribute, which counts their steps. If there are any, the
optimizer gets a hook of its own that increments their counters after the step. Other optimizers are left as they are.
"""

import functools
import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ep_ops._arguments import is_dtensor
from ep_ops.lowering.torch_private import compat, versions

_STEPS = "_ep_ops_steps"  # an attribute, because a weak reference to a parameter would break swap_tensors
_first_watch = threading.Lock()
_counted: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
before_sharded_step: Callable[[Optimizer], None] | None = None  # set by ep_ops.parallel, for optimizers of DTensors


def stamp(weight: Tensor) -> tuple[object, ...]:
    """A value that changes when ``weight`` is written to or stepped, or is given other memory."""
    layers = versions.unwrapped(weight)
    local = layers[-1]
    # The storage itself, because the allocator may give the next one the same address.
    memory = weakref.ref(local.untyped_storage()), local.storage_offset(), local.stride(), local.shape
    return *map(versions.version, layers), getattr(weight, _STEPS, 0), *memory


def watch_dtensors(result: Tensor, *operands: object) -> Tensor:
    """``result``, whose backward pass fails if it saved the local tensor of a DTensor that was written to since."""
    if torch.compiler.is_compiling() or not result.requires_grad:
        return result
    for operand in operands:
        if type(operand) is nn.Parameter:  # a loader may have put it into a module without register_parameter
            watch_parameter(operand)
        if is_dtensor(operand) and isinstance(operand, Tensor) and versions.has_versions(operand):
            base = versions.view_base(operand)  # a view has the counter of its base, but not that of the local tensor
            if isinstance(base, nn.Parameter):
                watch_parameter(base)
            layers = (versions.unwrapped(base)[1:] if base is not operand else []) + versions.unwrapped(operand)
            counters = [versions.version_counter(layer) for layer in layers]
            _before_backward(result, functools.partial(_forward_write, counters, list(map(versions.version, counters))))
    return result


def _forward_write(counters: list[Tensor], before: list[int], _: object) -> None:
    """Increment the last counter if only another has changed. Autograd then raises exactly if it saved that tensor."""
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


def _before_backward(result: Tensor, hook: Callable[[object], None]) -> None:
    node = versions.view_base(result).grad_fn or result.grad_fn  # a write to a view takes its node out of the graph
    if node is not None:
        node.register_prehook(hook)


def watch_parameter(parameter: Tensor) -> None:
    """From now on, any optimizer's step counts as a write to ``parameter``."""
    vars(parameter).setdefault(_STEPS, 0)
    watch_optimizers()


def watch_optimizers() -> None:
    """Install the global hook, once."""
    if _first_watch.acquire(blocking=False):  # it is never released, so only one thread ever gets here
        register_optimizer_step_pre_hook(_before_step)


def count_steps(optimizer: Optimizer) -> None:
    """Have the steps of ``optimizer`` count as writes, before any hook that it gets from now on runs."""
    if optimizer not in _counted:
        _counted.add(optimizer)
        Optimizer.register_step_post_hook(optimizer, _after_step)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@compat.never_traced
def _before_step(optimizer: Optimizer, *_: object) -> None:
    parameters = parameters_of(optimizer)
    if before_sharded_step is not None and any(map(is_dtensor, parameters)):
        before_sharded_step(optimizer)
    ours = _count_step(parameters)  # before the step as well as after it, because a step can fail halfway
    if ours:
        count_steps(optimizer)
    unseen = any(hasattr(each, "main_grad") and each.requires_grad and each.grad is None for each in ours)
    if unseen and type(optimizer).__module__.startswith("torch.optim"):  # another's optimizer may read main_grad
        raise RuntimeError(
            f"{type(optimizer).__name__} would skip the experts, whose gradients are in main_grad. Set "
            "weight.grad = weight.main_grad, and clear it with zero_grad(set_to_none=False)."
        )


@compat.never_traced
def _after_step(optimizer: Optimizer, *_: object) -> None:
    stepped = _count_step(parameters_of(optimizer))
    increment_version([versions.unwrapped(parameter)[-1] for parameter in stepped if parameter.grad is not None])


def _count_step(parameters: list[Tensor]) -> list[Tensor]:
    """Count a step for those of ``parameters`` that belong to ep_ops, and return them."""
    ours = [parameter for parameter in parameters if hasattr(parameter, _STEPS)]
    for parameter in ours:
        vars(parameter)[_STEPS] += 1
    return ours
