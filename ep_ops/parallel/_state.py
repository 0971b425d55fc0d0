"""Keeps a module's ``state_dict`` in logical expert order."""

from typing import Any

from ep_ops._arguments import is_dtensor
from ep_ops.lowering.placement import Order
from ep_ops.parallel import _shards
from ep_ops.parallel._held import Held, held_by
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._move import reordered
from ep_ops.parallel._optimizers import Watched, watch_optimizers


def watch_module(experts: Any) -> None:
    """Give ``experts`` a ``state_dict`` in logical order."""
    experts.register_state_dict_post_hook(_save_module)
    experts.register_load_state_dict_pre_hook(_load_module)
    experts.register_forward_pre_hook(_check_held)
    experts._held, experts._watched, experts._origin.is_sharded = Held(), Watched(), True
    watch_optimizers()


def _check_held(experts: Any, args: object) -> None:
    experts._held.check()


def _save_module(experts: Any, state_dict: dict[str, Any], prefix: str, metadata: object) -> None:
    layout, held = experts._layout, held_by(experts)
    held.check()
    names = _names(layout, state_dict, prefix)
    if layout.is_logical:
        held.add_aliases(state_dict[prefix + name] for name in names)
    else:
        _reorder(state_dict, [prefix + name for name in names], layout.placement.slots, layout.logical_order, layout)
        held.add_copies({name: state_dict[prefix + name] for name in names})


def _load_module(experts: Any, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object) -> None:
    layout, held = experts._layout, held_by(experts)
    names = _names(layout, state_dict, prefix)
    keys = [prefix + name for name in names]
    if layout.num_slots > layout.num_experts and any(state_dict[prefix + n] is getattr(experts, n) for n in names):
        raise ValueError(
            "load_state_dict got the experts' own parameters, which are by slot, not by expert. torch's "
            "broadcast_from_rank0=True writes to those and passes them, so it cannot load into spare slots. Load again "
            "with full_state_dict=True alone, or from a sharded checkpoint."
        )
    if not layout.is_logical:
        for key in keys:
            _shards.check_movable(f"state_dict[{key!r}]", state_dict[key], layout.logical_order, layout.mesh)
        _reorder(state_dict, keys, layout.logical_order, layout.placement.slots, layout)
    elif metadata.get("assign_to_params_buffers"):
        held.add_aliases(state_dict[key] for key in keys if is_dtensor(state_dict[key]))
    held.loaded(names)


def _names(layout: Sharded, state_dict: dict[str, Any], prefix: str) -> list[str]:
    return [name for name in layout.parameters() if prefix + name in state_dict]


def _reorder(state_dict: dict[str, Any], keys: list[str], before: Order, after: Order, layout: Sharded) -> None:
    state_dict.update(zip(keys, reordered([state_dict[key] for key in keys], before, after, layout.mesh), strict=True))
