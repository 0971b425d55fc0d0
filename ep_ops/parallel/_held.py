"""The tensors of a layer that a user holds in a ``state_dict``, the module's or an optimizer's.

While the experts are in logical order, those share the layer's memory. A move writes to that memory, because compiled
code, FSDP and CUDA graphs hold on to it, so it gives them memory of their own. In any other order they are copies, and
a write to one, as by ``dcp.load``, would be lost without ``load_state_dict``.
"""

import weakref
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ep_ops.lowering.torch_private import compat, versions


class _Copy:
    """Notices a write to ``entry``, without keeping it alive."""

    def __init__(self, name: str, entry: Tensor) -> None:
        self.name, self.entry, self._differs = name, weakref.ref(entry), False
        layers = versions.unwrapped(entry)
        self._counters = list(map(versions.version_counter, layers)) if versions.has_versions(entry) else []
        self._versions = list(map(versions.version, self._counters))
        if type(layers[-1]) is Tensor and layers[-1].is_cpu:  # there, a foreach op on a DTensor moves no version
            data = layers[-1].detach().flatten().view(torch.uint8).numpy().data
            weakref.finalize(entry, self._compare, data, zlib.crc32(data)).atexit = False

    def _compare(self, data: memoryview, checksum: int) -> None:
        self._differs = zlib.crc32(data) != checksum

    def is_written(self) -> bool:
        return self._differs or self._versions != list(map(versions.version, self._counters))


class Held:
    """What one layer has handed out. It keeps none of that alive."""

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
        self._aliases = list(map(weakref.ref, [*self.aliases(), *tensors]))

    def aliases(self) -> list[Tensor]:
        alive = {id(tensor): tensor for each in self._aliases if (tensor := each()) is not None}
        return [tensor for tensor in alive.values() if not isinstance(tensor, nn.Parameter)]  # as keep_vars gives

    def forget_aliases(self) -> None:
        self._aliases = []

    def add_copies(self, entries: dict[str, Tensor]) -> None:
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
    held: Held = vars(experts).setdefault("_held", Held())  # an older pickle has none
    return held
