"""Moves the experts of live modules."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from ep_ops.lowering.compat import is_under_fsdp
from ep_ops.nn import Experts
from ep_ops.parallel import _shards, _solver, _state
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._load import ExpertLoad, find_experts, measure_load
from ep_ops.parallel._placement import ExpertPlacement

Optimizers = Optimizer | Iterable[Optimizer]


def rebalance(
    model: nn.Module, optimizers: Optimizers = (), *, group: Any = None, min_gain: float = 0.02
) -> dict[str, ExpertLoad]:
    """Measure each layer's load, move its experts so as to even that out, and reset the counts.

    Call it between steps, on every rank of ``group``, which is as in :func:`measure_load`. ``optimizers`` is as in
    :func:`place_experts`. Returns the loads that were measured.

    Args:
        min_gain: a layer stays as it is unless its busiest rank would lose more than this fraction of its load.
    """
    if not 0 <= min_gain < 1:
        raise ValueError(f"min_gain is {min_gain}; it must be at least 0 and less than 1.")
    layers, loads, placements = _sharded_layers(model), measure_load(model, group=group), {}
    for name in layers:
        load, old = loads[name].by_expert, loads[name].placement
        new = ExpertPlacement.balanced(load, len(old.slots), len(old.slots[0]))
        worthwhile = new.imbalance(load) < (1 - min_gain) * old.imbalance(load)
        placements[name] = ExpertPlacement(_solver.closest(new.slots, old.slots)) if worthwhile else old
    place_experts(model, placements, optimizers)
    return loads


def place_experts(
    model: nn.Module, placements: ExpertPlacement | Mapping[str, ExpertPlacement], optimizers: Optimizers = ()
) -> None:
    """Move experts, with their gradients and optimizer state, and reset their counts. Nothing recompiles.

    Call it between steps, on every rank that holds them, with the same placements. If it raises, nothing has moved.

    Args:
        placements: one for each ``Experts`` to move, by its name in ``model``; or one for all of them.
        optimizers: their state is checked first, and moves now. Any other optimizer's moves before its next step.
    """
    layers = _sharded_layers(model)
    placements = _by_name(placements, layers)
    optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizers must hold torch optimizers, but one is a {type(optimizer).__name__}.")
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    for name, placement in placements.items():
        _check(name, *layers[name], placement, optimizers)
    for name, placement in placements.items():
        _move(*layers[name], placement)
    for optimizer in optimizers:
        _state.follow(optimizer)


def _sharded_layers(model: nn.Module) -> dict[str, tuple[Experts, Sharded]]:
    layers = {name: (e, e._layout) for name, e in find_experts(model).items() if isinstance(e._layout, Sharded)}
    if not layers:
        raise ValueError("model's experts are all on this rank. Apply ExpertParallel first.")
    return layers


def _by_name(placements: Any, layers: Mapping[str, object]) -> dict[str, ExpertPlacement]:
    given = placements if isinstance(placements, Mapping) else dict.fromkeys(layers, placements)
    for name, placement in given.items():
        if name not in layers:
            raise ValueError(f"placements names {name!r}, but model's expert-parallel layers are {list(layers)}.")
        if not isinstance(placement, ExpertPlacement):
            raise TypeError(f"placements must be ExpertPlacement objects, but one is a {type(placement).__name__}.")
    return {name: given[name] for name in layers if name in given}  # in the model's order, which all ranks share


def _check(name: str, experts: Any, layout: Sharded, placement: ExpertPlacement, optimizers: list[Optimizer]) -> None:
    layer, old = f"the layer {name!r}" if name else "the layer", layout.placement
    mesh = experts.w_in.device_mesh
    if is_under_fsdp(experts) and mesh.ndim == layout.mesh_dims:
        raise ValueError(f"FSDP has gathered {layer}. Pass the model that holds its FSDP unit, or reshard() that.")
    seen = {placement}
    for dim in range(mesh.ndim):
        answers: list[Any] = [None] * mesh.size(dim)
        dist.all_gather_object(answers, seen, group=mesh.get_group(dim))
        seen = seen.union(*answers)
    if len(seen) > 1:
        raise ValueError(f"The ranks gave {len(seen)} different placements for {layer}; all must give the same.")
    if _sizes(placement) != _sizes(old):
        raise ValueError(
            f"The placement has {_sizes(placement)}, but {layer} has {_sizes(old)}. "
            "ExpertParallel(slots_per_rank=...) sets the slots."
        )
    for key, parameter in layout.parameters().items():
        _shards.check_movable(f"{key} of {layer}", parameter, old.slots, layout.mesh)
        if parameter.grad is not None:
            _shards.check_movable(f"{key}.grad of {layer}", parameter.grad, old.slots, layout.mesh)
    for optimizer in optimizers:
        _state.check_optimizer(optimizer, {id(parameter): layout for parameter in layout.parameters().values()})


def _sizes(placement: ExpertPlacement) -> str:
    return f"{placement.num_experts} experts on {len(placement.slots)} ranks of {len(placement.slots[0])} slots"


@torch.no_grad()
def _move(experts: Experts, layout: Sharded, placement: ExpertPlacement) -> None:
    if placement != layout.placement:
        _state.watch_optimizers()
        for parameter in layout.parameters().values():
            for tensor in (parameter, parameter.grad):
                if tensor is not None:
                    _shards.reorder_(tensor, layout.placement.slots, placement.slots, layout.mesh)
        layout.adopt(placement)
        experts._weights_changed()
    experts.reset_counts()
