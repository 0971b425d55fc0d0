"""Keeps a module's ``state_dict`` in expert order. Pickled modules store the names of the three hooks."""

from collections.abc import Mapping
from typing import cast

from torch.distributed.tensor import DTensor

from ep_ops._arguments import is_dtensor
from ep_ops.lowering.placement import Order
from ep_ops.nn import Experts
from ep_ops.parallel import _shards
from ep_ops.parallel._held import Held, held_by
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._move import reordered


def watch_module(experts: Experts) -> None:
    """Give ``experts``, which has just been sharded, a ``state_dict`` in expert order."""
    experts.register_state_dict_post_hook(_save_module)
    experts.register_load_state_dict_pre_hook(_load_module)
    experts.register_forward_pre_hook(_check_held)
    experts._origin.is_sharded = True
    held_by(experts)  # made now, because compiled code cannot make it


def _check_held(experts: Experts, args: object) -> None:
    cast(Held, experts._held).check()


def _save_module(experts: Experts, state_dict: dict[str, DTensor], prefix: str, metadata: object) -> None:
    held, (layout, keys) = held_by(experts), _layout_and_keys(experts, state_dict, prefix)
    held.check()
    if layout.is_logical:
        held.add_aliases(state_dict[key] for key in keys.values())
    else:
        _reorder(state_dict, list(keys.values()), layout.placement.slots, layout.logical_order, layout)
        held.add_copies({name: state_dict[key] for name, key in keys.items()})


def _load_module(
    experts: Experts, state_dict: dict[str, DTensor], prefix: str, metadata: Mapping[str, object], *_: object
) -> None:
    held, (layout, keys) = held_by(experts), _layout_and_keys(experts, state_dict, prefix)
    has_spare_slots = layout.num_slots > layout.num_experts
    if has_spare_slots and any(state_dict[key] is getattr(experts, name) for name, key in keys.items()):
        raise ValueError(
            "load_state_dict got the experts' own parameters, which are by slot, not by expert. torch's "
            "broadcast_from_rank0=True writes to those and passes them, so it cannot load into spare slots. Load again "
            "with full_state_dict=True alone, or from a sharded checkpoint."
        )
    if not layout.is_logical:
        for key in keys.values():
            _shards.check_movable(f"state_dict[{key!r}]", state_dict[key], layout.logical_order, layout.mesh)
        _reorder(state_dict, list(keys.values()), layout.logical_order, layout.placement.slots, layout)
    elif metadata.get("assign_to_params_buffers"):
        held.add_aliases(state_dict[key] for key in keys.values() if is_dtensor(state_dict[key]))
    held.loaded(list(keys))


def _layout_and_keys(experts: Experts, state_dict: dict[str, DTensor], prefix: str) -> tuple[Sharded, dict[str, str]]:
    """The keys are those of the layer's parameters in ``state_dict``, by the parameter's name."""
    layout = experts._layout
    assert isinstance(layout, Sharded)
    return layout, {name: prefix + name for name in layout.parameters() if prefix + name in state_dict}


def _reorder(state_dict: dict[str, DTensor], keys: list[str], before: Order, after: Order, layout: Sharded) -> None:
    state_dict.update(zip(keys, reordered([state_dict[key] for key in keys], before, after, layout.mesh), strict=True))
