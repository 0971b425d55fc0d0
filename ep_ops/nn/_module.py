"""The base of the modules here, which keeps their state right however they are built, loaded, cast or moved."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from ep_ops import _migrations
from ep_ops._weights import writes
from ep_ops.lowering.torch_private import versions

_modules: "weakref.WeakValueDictionary[int, StatefulModule]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclasses.dataclass(eq=False)
class Origin:
    """Records which modules are deep copies of each other, so that ``place_experts`` can move them together.

    The copies of a sharded module, such as a moving average, share its record. A copy that is made before sharding gets
    a record of its own, because many models build their layers by copying one.
    """

    copied_from: object = None  # the key of the original's record
    key: object = dataclasses.field(default_factory=object)
    is_sharded: bool = False
    is_placed: bool = False  # whether place_experts has ever been given a model that holds the module

    def __deepcopy__(self, memo: object) -> "Origin":
        return self if self.is_sharded else Origin(self.key)


class StatefulModule(nn.Module):
    """A module that tracks writes to its parameters, and whose buffers are running sums or settings.

    A buffer in ``_BUFFER_DTYPES`` keeps its dtype through every cast, and its values through every move, ``to_empty``
    included. It has its initial value when it leaves the meta device, and can be updated in any grad mode.
    """

    _BUFFER_DTYPES: ClassVar[dict[str, torch.dtype]] = {}

    def __init__(self) -> None:
        super().__init__()
        self._origin = Origin()
        _modules[next(_numbers)] = self

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        _migrations.upgrade_module(self, Origin)
        self._tensors_replaced()
        _modules[next(_numbers)] = self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        _watch([self._parameters[name]])

    def _save_to_state_dict(self, destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A distributed checkpoint loads by writing to the local tensors of these entries.
        for name in self._parameters:
            versions.share_version(destination.get(prefix + name))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object, **named: object) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **named)
        self._tensors_replaced()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._repair_buffers()
        names = {id(self._buffers.get(name)): name for name in self._BUFFER_DTYPES}

        def moved(tensor: Tensor) -> Tensor:
            result, name = fn(tensor), names.get(id(tensor))
            if name is None:
                return result
            return tensor if result.device == tensor.device else self._copy(name, result.device)

        super()._apply(moved, recurse)
        self._tensors_replaced()
        return self

    def _tensors_replaced(self) -> None:
        _watch(self._parameters.values())
        self._repair_buffers()

    def _repair_buffers(self, device: torch.device | None = None) -> None:
        """Give the buffers their dtypes, and memory if the parameters have some: on ``device``, if that is given.

        A forward pass calls this too, because loaders such as accelerate's replace tensors without telling the module.
        """
        devices = [p.device for p in self._parameters.values() if p is not None and not p.is_meta]
        for name, dtype in self._BUFFER_DTYPES.items():
            buffer = self._buffers.get(name)
            if buffer is None:
                continue
            target = buffer.device if device is None or device.type == "meta" else device
            target = devices[0] if target.type == "meta" and devices else target
            read_only = not torch.compiler.is_compiling() and buffer.is_inference()
            if read_only or buffer.device != target or buffer.dtype != dtype:
                setattr(self, name, self._copy(name, target))

    def _copy(self, name: str, device: torch.device) -> Tensor:
        buffer, dtype = getattr(self, name), self._BUFFER_DTYPES[name]
        # AOTAutograd cannot trace a change of inference mode.
        with contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
            if buffer.is_meta:
                return torch.full_like(buffer, self._initial_value(name), device=device, dtype=dtype)
            return buffer.to(device, dtype, copy=True)

    def _initial_value(self, name: str) -> float:
        return 0


def live_modules() -> list[StatefulModule]:
    """Every :class:`StatefulModule` in this process, oldest first."""
    references = _modules.valuerefs()  # a snapshot, because another thread may add one
    return [module for each in references if (module := each()) is not None]


def _watch(parameters: Iterable[Tensor | None]) -> None:
    for parameter in parameters:
        if parameter is not None and not torch.compiler.is_compiling():
            writes.watch_parameter(parameter)
            versions.share_version(parameter)
