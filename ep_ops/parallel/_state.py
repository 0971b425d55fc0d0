"""Keeps a module's ``state_dict`` in expert order, and its entries right for as long as the user holds them.

While the experts are in their original order, the entries are aliases of the layer's memory. A move must write to that
memory, because compiled code, FSDP and CUDA graphs keep its address, so it gives the entries memory of their own. It
does the same for those of an optimizer's ``state_dict``.

In any other order the entries are copies. A write to one, as by ``dcp.load``, does not reach the layer until
``load_state_dict`` is called, so the layer raises if it is used before then.

Pickled modules store the names of :class:`Held` and of the three hooks.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ep_ops._arguments import is_dtensor
from ep_ops.lowering.torch_private import compat, versions
from ep_ops.nn import Experts
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._move import check_movable, reordered


class _Copy:
    """Notices a write to ``entry``, without keeping it alive."""

    def __init__(self, name: str, entry: Tensor) -> None:
        self.name, self.entry, self._differs = name, weakref.ref(entry), False
        layers = versions.unwrapped(entry)
        self._counters = list(map(versions.version_counter, layers)) if versions.has_versions(entry) else []
        self._versions = list(map(versions.version, self._counters))
        # On the CPU, a foreach op on a DTensor changes no version counter, so the bytes are compared when it is freed.
        if type(layers[-1]) is Tensor and layers[-1].is_cpu:
            data = layers[-1].detach().flatten().view(torch.uint8).numpy().data
            weakref.finalize(entry, self._compare, data, zlib.crc32(data)).atexit = False

    def _compare(self, data: memoryview, checksum: int) -> None:
        self._differs = zlib.crc32(data) != checksum

    def is_written(self) -> bool:
        return self._differs or self._versions != list(map(versions.version, self._counters))


class Held:
    """The entries that one layer has handed out. It keeps none of them alive."""

    # This is bool(self), as a property that compiled code evaluates again before each call.
    is_written = compat.guarded_truth()

    def __init__(self) -> None:
        self._aliases: list[weakref.ref[Tensor]] = []
        self._copies: list[_Copy] = []

    def __bool__(self) -> bool:
        """Whether a copy has been written to, and not loaded since."""
        return any(each.is_written() for each in self._copies)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Held, ()

    def add_aliases(self, tensors: Iterable[Tensor]) -> None:
        self._aliases = list(map(weakref.ref, [*self._live_aliases(), *tensors]))

    def prepare_own_memory(self) -> Callable[[], None]:
        """Clone the aliases before a move. Returns the function that puts the clones in, once the move is done."""
        clones = []
        for alias in self._live_aliases():
            local = versions.unwrapped(alias)[-1]
            with torch.inference_mode(local.is_inference()), torch.no_grad():
                clones.append((alias, local.clone()))

        def hand_over() -> None:
            for alias, clone in clones:
                versions.replace_local(alias, clone)
            self._aliases = []

        return hand_over

    def _live_aliases(self) -> list[Tensor]:
        alive = {id(tensor): tensor for each in self._aliases if (tensor := each()) is not None}
        # With keep_vars=True, a state_dict holds the parameters themselves, and those must keep their memory.
        return [tensor for tensor in alive.values() if not isinstance(tensor, nn.Parameter)]

    def add_copies(self, entries: Mapping[str, Tensor]) -> None:
        alive = [each for each in self._copies if each.entry() is not None]
        self._copies = alive + [_Copy(name, entry) for name, entry in entries.items()]

    def loaded(self, names: list[str]) -> None:
        """The parameters ``names`` have been loaded, so no earlier write to their copies is lost."""
        again = [
            _Copy(old.name, entry) for old in self._copies if old.name in names and (entry := old.entry()) is not None
        ]
        self._copies = again + [each for each in self._copies if each.name not in names]

    def check(self) -> None:
        if self.is_written:
            self._copies = []  # once only, so that the model can still be saved
            raise RuntimeError(
                "An entry of these experts' state_dict() was written to, but the weights have not changed: with spare "
                "slots or after a move, the entries are copies. Pass the dict to load_state_dict(), or write to "
                "parameters(). To change only the dict, clone it first."
            )


def held_by(experts: nn.Module) -> Held:
    """The layer's :class:`Held`, which the first call makes."""
    return vars(experts).setdefault("_held", Held())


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
    held, (layout, entries) = held_by(experts), _layout_and_entries(experts, state_dict, prefix)
    held.check()
    if layout.is_logical:
        held.add_aliases(entries.values())
    else:
        copies = reordered(entries, layout.placement.slots, layout.logical_order, layout.mesh)
        state_dict.update({prefix + name: copy for name, copy in copies.items()})
        held.add_copies(copies)


def _load_module(
    experts: Experts, state_dict: dict[str, DTensor], prefix: str, metadata: Mapping[str, object], *_: object
) -> None:
    held, (layout, entries) = held_by(experts), _layout_and_entries(experts, state_dict, prefix)
    has_spare_slots = layout.num_slots > layout.num_experts
    if has_spare_slots and any(entry is getattr(experts, name) for name, entry in entries.items()):
        raise ValueError(
            "load_state_dict got the experts' own parameters, which are by slot, not by expert. torch's "
            "broadcast_from_rank0=True writes to those and passes them, so it cannot load into spare slots. Load again "
            "with full_state_dict=True alone, or from a sharded checkpoint."
        )
    if not layout.is_logical:
        for name, entry in entries.items():
            check_movable(f"state_dict[{prefix + name!r}]", entry, layout.logical_order, layout.mesh)
        copies = reordered(entries, layout.logical_order, layout.placement.slots, layout.mesh)
        state_dict.update({prefix + name: copy for name, copy in copies.items()})
    elif metadata.get("assign_to_params_buffers"):
        held.add_aliases(filter(is_dtensor, entries.values()))
    held.loaded(list(entries))


def _layout_and_entries(
    experts: Experts, state_dict: dict[str, DTensor], prefix: str
) -> tuple[Sharded, dict[str, DTensor]]:
    """The entries are those of the layer's parameters in ``state_dict``, by the parameter's name."""
    layout = experts._layout
    assert isinstance(layout, Sharded)
    return layout, {name: state_dict[prefix + name] for name in layout.parameters() if prefix + name in state_dict}
