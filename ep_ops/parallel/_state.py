"""Keeps every ``state_dict`` in logical expert order, and an optimizer's live state in its parameters' order.

An optimizer's state is in logical order until this module first meets it, and the order that it is left in is
recorded. So an optimizer may be made, loaded or stepped at any time, whether or not it was there for a placement.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ep_ops.lowering.placement import Order
from ep_ops.parallel import _shards
from ep_ops.parallel._layout import Sharded, layouts_by_parameter

_ORDERS: "weakref.WeakKeyDictionary[Optimizer, dict[Sharded, Order]]" = weakref.WeakKeyDictionary()


def watch_module(experts: nn.Module) -> None:
    """Give ``experts`` a ``state_dict`` in logical order."""
    experts.register_state_dict_post_hook(_save_module)
    experts.register_load_state_dict_pre_hook(_load_module)


@functools.cache
def watch_optimizers() -> None:
    """From now on, bring an optimizer's state into order before each step. Others' state is never touched."""
    register_optimizer_step_pre_hook(torch.compiler.disable(lambda optimizer, args, kwargs: follow(optimizer)))


def check_optimizer(optimizer: Optimizer, layouts: dict[int, Sharded]) -> None:
    """Raise unless all the state that ``optimizer`` has for these parameters can move."""
    for _, parameter, layout in _placed(optimizer, layouts):
        _slotted(optimizer, parameter, layout)


def follow(optimizer: Optimizer, *, in_place: bool = True) -> None:
    """Move ``optimizer``'s state to where its experts are now."""
    placed = list(_placed(optimizer, layouts_by_parameter()))
    if not placed:
        return
    if optimizer not in _ORDERS:
        _ORDERS[optimizer] = {}
        optimizer.register_state_dict_post_hook(_save_optimizer, prepend=True)
        optimizer.register_load_state_dict_post_hook(_load_optimizer, prepend=True)
    orders = _ORDERS[optimizer]
    stale = [(parameter, layout) for _, parameter, layout in placed if orders.get(layout) != layout.placement.slots]
    for parameter, layout, slotted in [(*pair, _slotted(optimizer, *pair)) for pair in stale]:  # check, then move
        for key, before in slotted.items():
            state, after = optimizer.state[parameter], layout.placement.slots
            if in_place and list(map(len, before)) == list(map(len, after)):
                _shards.reorder_(state[key], before, after, layout.mesh)
            else:
                state[key] = _shards.reordered(state[key], before, after, layout.mesh)
    orders.update({layout: layout.placement.slots for _, layout in stale})


def _placed(optimizer: Optimizer, layouts: dict[int, Sharded]) -> Iterator[tuple[int, Tensor, Sharded]]:
    """The expert parameters of ``optimizer``, each with its index in the ``state_dict`` and its layout."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"]) if layouts else ()
    return ((index, p, layouts[id(p)]) for index, p in enumerate(parameters) if id(p) in layouts)


def _slotted(optimizer: Optimizer, parameter: Tensor, layout: Sharded) -> dict[str, Order]:
    """The entries of a parameter's state that have a part for each expert, with the order that each is in."""
    found = {}
    for key, value in optimizer.state.get(parameter, {}).items():
        if _is_common(value):
            continue
        order = _ORDERS.get(optimizer, {}).get(layout)
        if order is None:  # either loaded, or made with the optimizer, as Adagrad's is
            made = isinstance(value, Tensor) and value.shape[0] == layout.num_slots
            order = layout.first_order if made else layout.logical_order
        _shards.check_movable(f"The state {key!r} of {type(optimizer).__name__}", value, order, layout.mesh)
        found[key] = order
    return found


def _is_common(value: object) -> bool:
    """Whether a piece of state is about all the experts at once, as a step count is."""
    if isinstance(value, Tensor):
        return value.numel() == 1 or (isinstance(value, DTensor) and value.shape[0] == 1)
    return value is None or isinstance(value, (int, float, str))


def _save_optimizer(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    for index, parameter, layout in _placed(optimizer, layouts_by_parameter()):
        for key, order in _slotted(optimizer, parameter, layout).items():
            if order != layout.logical_order:
                state = state_dict["state"][index]  # the live dict, so it is replaced and not written to
                logical = _shards.reordered(state[key], order, layout.logical_order, layout.mesh)
                state_dict["state"][index] = state | {key: logical}


def _load_optimizer(optimizer: Optimizer) -> None:
    _ORDERS[optimizer].clear()
    follow(optimizer, in_place=False)  # the state still shares memory with the caller's state_dict


def _save_module(experts: Any, state_dict: dict[str, Any], prefix: str, metadata: object) -> None:
    layout = experts._layout
    for key in _keys(layout, state_dict, prefix):
        state_dict[key] = _shards.reordered(state_dict[key], layout.placement.slots, layout.logical_order, layout.mesh)


def _load_module(experts: Any, state_dict: dict[str, Any], prefix: str, *rest: object) -> None:
    layout = experts._layout
    keys = _keys(layout, state_dict, prefix)
    for key in keys:
        _shards.check_movable(f"state_dict[{key!r}]", state_dict[key], layout.logical_order, layout.mesh)
    for key in keys:
        state_dict[key] = _shards.reordered(state_dict[key], layout.logical_order, layout.placement.slots, layout.mesh)


def _keys(layout: Sharded, state_dict: dict[str, Any], prefix: str) -> list[str]:
    return [] if layout.is_logical else [prefix + name for name in layout.parameters() if prefix + name in state_dict]
