"""Keeps a module's ``state_dict`` in logical expert order."""

from typing import Any

from ep_ops.lowering.placement import Order
from ep_ops.parallel import _shards
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._move import reordered
from ep_ops.parallel._optimizers import Watched, watch_optimizers

__all__ = ["watch_module", "watch_optimizers"]


def watch_module(experts: Any) -> None:
    """Give ``experts`` a ``state_dict`` in logical order."""
    experts.register_state_dict_post_hook(_save_module)
    experts.register_load_state_dict_pre_hook(_load_module)
    experts._watched = Watched(experts._layout)


def _save_module(experts: Any, state_dict: dict[str, Any], prefix: str, metadata: object) -> None:
    layout = experts._layout
    _reorder(state_dict, _keys(layout, state_dict, prefix), layout.placement.slots, layout.logical_order, layout)


def _load_module(experts: Any, state_dict: dict[str, Any], prefix: str, *rest: object) -> None:
    layout = experts._layout
    keys = _keys(layout, state_dict, prefix)
    for key in keys:
        _shards.check_movable(f"state_dict[{key!r}]", state_dict[key], layout.logical_order, layout.mesh)
    _reorder(state_dict, keys, layout.logical_order, layout.placement.slots, layout)


def _keys(layout: Sharded, state_dict: dict[str, Any], prefix: str) -> list[str]:
    return [] if layout.is_logical else [prefix + name for name in layout.parameters() if prefix + name in state_dict]


def _reorder(state_dict: dict[str, Any], keys: list[str], before: Order, after: Order, layout: Sharded) -> None:
    state_dict.update(zip(keys, reordered([state_dict[key] for key in keys], before, after, layout.mesh), strict=True))
