"""The weight cache: FP8 copies that last over the micro-batches of one optimizer step."""

import collections
import warnings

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
        self.layout: tuple[object, ...] = ()  # what decides the shapes and the device of the copies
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
            layout = local.shape, local.device, fmt.rows, fmt.columns
            # Copies that still fit are overwritten in place, because a CUDA graph holds their addresses.
            if self.copies is None or self.weight is not weight or self.layout != layout:
                backward = [part.mT for part in fakes.quantize(local.mT, fmt)]
                self.copies, self.layout = Copies(*fakes.quantize(local, fmt), *backward), layout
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


def _local(name: str, weight: Tensor) -> Tensor:
    if not is_dtensor(weight):
        return weight.detach()
    if any(placement.is_shard() and not placement.is_shard(0) for placement in weight.placements):
        raise ValueError(
            f"{name} is placed as {weight.placements}, but the FP8 cache needs whole experts on each rank. Leave out "
            "refresh_fp8_cache(): each forward pass then quantizes its own slice."
        )
    return weight.to_local().detach()


def _last_to_write(optimizer: object) -> Optimizer | None:
    """The torch optimizer whose step hooks run once ``optimizer.step`` has made all its writes, if one is known.

    A wrapper's own ``step`` may write to the weights after the step of the optimizer inside it, and through ``.data``,
    which nothing records. accelerate's does not.
    """
    if isinstance(optimizer, Optimizer) and compat.has_step_hooks(optimizer):
        return optimizer
    if hasattr(type(optimizer), "step"):
        only_delegates = type(optimizer).__module__ == "accelerate.optimizer"
    else:
        only_delegates = "step" not in getattr(optimizer, "__dict__", ())
    return _last_to_write(optimizer.optimizer) if only_delegates and hasattr(optimizer, "optimizer") else None


def _caches(*modules: nn.Module) -> list[WeightCache]:
    return [value for module in modules for value in vars(module).values() if isinstance(value, WeightCache)]


def cache_weights(model: nn.Module, optimizer: Optimizer) -> RemovableHandle:
    """Call :meth:`ep_ops.nn.Experts.refresh_fp8_cache` throughout ``model``, now and after each step of ``optimizer``.

    ``optimizer`` may be accelerate's wrapper. For another wrapper with a ``step`` of its own, this warns and leaves the
    cache off. Returns a handle whose ``remove()`` ends the refreshes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but it is a {type(model).__name__}.")
    if not hasattr(optimizer, "step") or not hasattr(optimizer, "param_groups"):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, or a wrapper with step and param_groups, but it is a "
            f"{type(optimizer).__name__}."
        )
    # nn.Experts imports this file, so its instances are recognized by their caches.
    modules = [module for module in model.modules() if _caches(module) and module.fp8 is not None]
    if not modules:
        raise ValueError("model has no ep_ops.nn.Experts with an FP8 recipe. Build its layers with fp8=.")
    hooked = _last_to_write(optimizer)
    if hooked is None:
        warnings.warn(
            f"{type(optimizer).__name__}.step runs no hooks, so the FP8 cache stays off, and each pass quantizes the "
            "weights. Call refresh_fp8_cache() after each step instead, or pass the torch optimizer inside it if "
            "nothing writes to the weights after that one's step.",
            stacklevel=2,
        )
        for cache in _caches(*modules):
            cache.clear()
        return RemovableHandle(collections.OrderedDict())

    @compat.never_traced
    def refresh(*_: object) -> None:
        for module in modules:
            module.refresh_fp8_cache()  # type: ignore[operator]

    refresh()
    writes.count_steps(hooked)  # first, so that a refresh sees the versions that a step leaves
    return Optimizer.register_step_post_hook(hooked, refresh)
