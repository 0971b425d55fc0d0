"""The weight cache: FP8 copies that last over the micro-batches of one optimizer step."""

import collections
import functools
import types
import weakref
from collections.abc import Callable
from typing import Protocol, TypeGuard

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer
from torch.utils.hooks import RemovableHandle

from ep_ops._arguments import is_dtensor
from ep_ops._backend import current_backend
from ep_ops._ops import gemm
from ep_ops._weights import writes
from ep_ops._weights.fp8 import Copies, QuantizedTensor
from ep_ops.lowering.torch_private import compat
from ep_ops.meta import fakes, formats, fp8_recipe
from ep_ops.meta.fp8_recipe import Recipe


class _Layer(Protocol):
    """What this file needs of ``nn.Experts``, which imports it."""

    fp8: Recipe | None

    def refresh_fp8_cache(self) -> None: ...


# By optimizer, and then by the id of the handle that cache_weights returned: the layers to refresh after a step.
_tied: "weakref.WeakKeyDictionary[Optimizer, dict[int, list[_Layer]]]" = weakref.WeakKeyDictionary()


class WeightCache:
    """The FP8 copies of one weight. Once the weight may have changed, they go unused until the next refresh."""

    is_current = compat.guarded_truth()

    def __init__(self) -> None:
        self.clear()

    def __bool__(self) -> bool:
        """Whether the copies are those of their weight as it is now."""
        return self.fresh and self.weight is not None and self.stamp == writes.stamp(self.weight)

    def clear(self) -> None:
        """Free the copies."""
        self.copies: Copies | None = None
        self.weight: Tensor | None = None
        self.recipe: Recipe | None = None
        self.stamp: tuple[object, ...] = ()
        self.fresh = False

    def refresh(self, name: str, weight: Tensor, recipe: Recipe) -> None:
        with torch.inference_mode(False), torch.no_grad():  # backward must be able to save the copies
            local = _local(name, weight)
            if isinstance(local, QuantizedTensor):
                return self.clear()
            fmt = fp8_recipe.weights(recipe)  # each direction's blocks run along its own inner dimension
            wanted = _empty_copies(local.to("meta"), fmt)
            # Copies that still fit are overwritten in place, because a CUDA graph holds their addresses.
            if self.copies is None or self.weight is not weight or not _fit(self.copies, wanted, local.device):
                self.copies = _empty_copies(local, fmt)
            data, scale, backward_data, backward_scale = self.copies
            outputs = data, scale, backward_data.mT, backward_scale.mT
            gemm.quantize_both_ways(local, formats.encode(fmt), *outputs, current_backend())
            torch.autograd.graph.increment_version(self.copies)
        writes.watch_parameter(weight)
        self.weight, self.recipe, self.stamp, self.fresh = weight, recipe, writes.stamp(weight), True

    def update(self, name: str, weight: Tensor) -> None:
        """After a write to ``weight``: refresh copies that are in use, and free any others."""
        if self.fresh and self.weight is weight and self.recipe is not None:
            self.refresh(name, weight, self.recipe)
        else:
            self.clear()

    def get(self, weight: Tensor, recipe: Recipe | None) -> Copies | None:
        """The copies, if they are those of ``weight`` as it is now."""
        if not self.fresh or self.weight is not weight or self.recipe != recipe or compat.is_exporting():
            return None
        return self.copies if self.is_current else None

    def __reduce__(self) -> tuple[type["WeightCache"], tuple[()]]:
        return WeightCache, ()  # a copy of a module starts with no cache


def _empty_copies(weight: Tensor, fmt: formats.Format) -> Copies:
    return Copies(*fakes.quantize(weight, fmt), *(part.mT for part in fakes.quantize(weight.mT, fmt)))


def _fit(copies: Copies, wanted: Copies, device: torch.device) -> bool:
    return all(part.shape == other.shape and part.device == device for part, other in zip(copies, wanted, strict=True))


def _local(name: str, weight: Tensor) -> Tensor:
    if not is_dtensor(weight):
        return weight.detach()
    if any(placement.is_shard() and not placement.is_shard(0) for placement in weight.placements):
        raise ValueError(
            f"{name} is placed as {weight.placements}, but the FP8 cache needs whole experts on each rank. Leave out "
            "refresh_fp8_cache(): each forward pass then quantizes its own slice."
        )
    return weight.to_local().detach()


@compat.never_traced
def _refresh_tied(optimizer: Optimizer, *_: object) -> None:
    for modules in _tied.get(optimizer, {}).values():
        for module in modules:
            module.refresh_fp8_cache()


def _refresh_after_step(wrapper: Optimizer) -> None:
    """Wrap the ``step`` of an optimizer that runs no hooks, such as accelerate's.

    A hook on the optimizer inside it would run too early, since the wrapper may write to the weights after that step.
    """
    inner: Callable[..., object] = wrapper.step
    # If step is the wrapper's own method, a copy of the wrapper must step the copy and not the original.
    method = inner.__func__ if isinstance(inner, types.MethodType) and inner.__self__ is wrapper else None
    wraps_optimizer = any(isinstance(value, Optimizer) for value in vars(wrapper).values())

    @functools.wraps(inner)
    def step(self: Optimizer, *args: object, **options: object) -> object:
        before = writes.all_steps
        result = inner(*args, **options) if method is None else method(self, *args, **options)
        # While gradients accumulate, accelerate's step does nothing.
        if writes.all_steps != before or not wraps_optimizer:
            _refresh_tied(self)
        return result

    vars(wrapper)["step"] = types.MethodType(step, wrapper)  # a proxy may pass setattr on to what it wraps


def _has_cache(module: nn.Module) -> TypeGuard[_Layer]:
    return any(isinstance(value, WeightCache) for value in vars(module).values())


def cache_weights(model: nn.Module, optimizer: Optimizer) -> RemovableHandle:
    """Call :meth:`ep_ops.nn.Experts.refresh_fp8_cache` throughout ``model``, now and after each step of ``optimizer``.

    ``optimizer`` may be a wrapper, such as accelerate's. Returns a handle whose ``remove()`` ends the refreshes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but it is a {type(model).__name__}.")
    if not all(hasattr(optimizer, name) for name in ("step", "param_groups", "__dict__", "__weakref__")):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, or a wrapper with step and param_groups, but it is a "
            f"{type(optimizer).__name__}."
        )
    modules = [module for module in model.modules() if _has_cache(module) and module.fp8 is not None]
    if not modules:
        raise ValueError("model has no ep_ops.nn.Experts with an FP8 recipe. Build its layers with fp8=.")
    for module in modules:
        module.refresh_fp8_cache()
    if optimizer not in _tied and compat.has_step_hooks(optimizer):
        writes.count_steps(optimizer)  # first, so that a refresh sees the versions that a step leaves
        Optimizer.register_step_post_hook(optimizer, _refresh_tied)
    elif optimizer not in _tied:
        _refresh_after_step(optimizer)
    ties = _tied.setdefault(optimizer, collections.OrderedDict())
    handle = RemovableHandle(ties)
    ties[handle.id] = modules
    return handle
