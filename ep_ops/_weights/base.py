"""The base of ``QuantizedTensor`` and ``PackedTensor``: tensors whose values are stored in several plain ones."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_any_only, tree_map_only

from ep_ops._arguments import is_dtensor
from ep_ops.lowering.torch_private import functorch
from ep_ops.lowering.torch_private.versions import counting_writes
from ep_ops.meta import checks
from ep_ops.meta.sizes import round_up

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Op = torch._ops.OpOverload
Handler = TypeVar("Handler", bound=Callable[..., object])
Loader = Callable[[int, dict[str, object]], Tensor]
Layout = tuple[Sequence[int], Sequence[int]]  # size and stride
Subclass = TypeVar("Subclass", bound=Tensor)
Parted = TypeVar("Parted", bound="PartedTensor")

INDIVISIBLE = 0  # the block along a dimension that can be neither cut nor joined
UNDER_TRANSFORMS = "Under torch.func it must be captured, and be no input or result of the function."
_WRITES = ("aten::copy_", "aten::zero_")
_FORMAT_VERSION = 1  # of what _state returns
_ALIGN = 16  # bytes; each part of FSDP's record is viewed in its own dtype, and kernels load it by vectors
_handlers: dict[tuple[type, str], Callable[..., object]] = {}  # by class, and by the name of the op


class PartedTensor(Tensor):
    """A tensor that is stored in *parts*: the quantized values ``qdata``, their ``scale``, and perhaps more.

    Every part has as many dimensions as the tensor. A subclass sets the class variables, and writes the methods that
    raise ``NotImplementedError`` here. In return it gets the ops of ``aten.py``, pickling and FSDP's hooks.
    """

    qdata: Tensor
    scale: Tensor
    _is_gathered = False  # whether FSDP has just made it

    _PARTS: ClassVar[tuple[str, ...]]  # the attributes that may hold a part, `qdata` first
    _assemble: ClassVar[Callable[..., Self]]  # makes an instance, unchecked, from the parts and _options by name
    _load: ClassVar[Loader]
    # For error messages:
    _TAKEN_BY: ClassVar[str]  # the functions that multiply it
    _HOW_TO_MAKE: ClassVar[str]  # a sentence on how a plain tensor becomes one
    _ALIKE_IN: ClassVar[str]  # what _kind compares

    def __init__(self, *args: object, **options: object) -> None:
        pass

    def _options(self) -> dict[str, object]:
        """All that describes this tensor besides its parts."""
        raise NotImplementedError

    def _blocks(self) -> list[int]:
        """For each dimension, how many adjacent values must stay together, or ``WHOLE``, or ``INDIVISIBLE``."""
        raise NotImplementedError

    def _cut_error(self, action: str) -> ValueError:
        """The error for an ``action``, such as "Indexing dimension 1", that would separate such values."""
        raise NotImplementedError

    def _kind(self) -> str:
        """What tensors must have in common to be joined, or copied into each other."""
        raise NotImplementedError

    def _state(self) -> dict[str, object]:
        """What a file stores: only plain tensors and values, so that it depends on nothing private."""
        raise NotImplementedError

    def __tensor_flatten__(self) -> tuple[list[str], dict[str, object]]:
        return [name for name in self._PARTS if getattr(self, name) is not None], self._options()

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], options: dict[str, object], size: Sequence[int], stride: Sequence[int]
    ) -> Self:
        return cls._assemble(**parts, **options, layout=(size, stride))

    def _with_parts(self, parts: Sequence[Tensor], **changes: object) -> Self:
        """A tensor like this one, from parts in the order of :func:`parts_of`, with ``changes`` to its options."""
        names, options = self.__tensor_flatten__()
        return type(self)._assemble(**dict(zip(names, parts, strict=True)), **options | changes)

    def __reduce_ex__(self, protocol: object) -> tuple[Loader, tuple[int, dict[str, object]]]:
        return type(self)._load, (_FORMAT_VERSION, self._state() | {"parameter": isinstance(self, nn.Parameter)})

    def _stable_hash_for_caching(self) -> str:
        """What AOTAutograd's cache key holds of this tensor."""
        layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in (self, *parts_of(self))]
        return repr((type(self).__name__, self.__tensor_flatten__(), self.requires_grad, layouts))

    def fsdp_pre_all_gather(
        self, mesh: "DeviceMesh", size: Sequence[int], stride: Sequence[int], module: nn.Module, policy: object
    ) -> tuple[tuple[Tensor], None]:
        """FSDP gathers one tensor of bytes, in which a row is the record of all the parts of one expert."""
        if size[0] % mesh.size():
            raise ValueError(
                f"FSDP divides quantized weights by expert, and {mesh.size()} ranks do not divide {size[0]}."
            )
        records = self.qdata.new_empty(len(self.qdata), sum(_record_widths(self)), dtype=torch.uint8)
        for place, part in zip(_parts_in(records, self), parts_of(self), strict=True):
            place.copy_(part)
        return (records,), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], metadata: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Self, tuple[()]] | None:
        if out is not None:  # its parts are views of FSDP's own buffer, so a later gather has already filled them
            return None
        (records,) = gathered
        whole = self._with_parts(_parts_in(records, self), dtype=dtype)
        whole._is_gathered = True
        return whole, ()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: Sequence[type], args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # a DTensor unwraps first
        if handler := _handlers.get((cls, op.name())) or _handlers.get((PartedTensor, op.name())):
            return _run_handler(cls, handler, op, args, kwargs or {})
        result = op.decompose(*args, **kwargs or {})  # in inference mode, ops such as reshape arrive undecomposed
        if result is NotImplemented:
            raise NotImplementedError(
                f"A {cls.__name__} does not support {op}. Call dequantize() first, or pass it to {cls._TAKEN_BY}. "
                f"{UNDER_TRANSFORMS}"
            )
        return result


def handles(*names: str, kind: type = PartedTensor) -> Callable[[Handler], Handler]:
    """A decorator that has ``handler(op, *args, **kwargs)`` run these ops, on both subclasses or only on ``kind``."""

    def register(handler: Handler) -> Handler:
        _handlers.update({(kind, name if "::" in name else f"aten::{name}"): handler for name in names})
        return handler

    return register


def _run_handler(
    kind: type, handler: Callable[..., object], op: Op, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    first = args[0]
    # A backward pass saves the parts, so their version counters must show a write to any view of a weight.
    aliases = (op.is_view or op.name() in _WRITES) and isinstance(first, PartedTensor) and type(first.qdata) is Tensor
    try:
        with counting_writes() if aliases else contextlib.nullcontext():
            result = handler(op, *args, **kwargs)
    except RuntimeError as error:
        if tree_any_only(PartedTensor, lambda q: functorch.is_transformed(q.qdata), args):
            raise NotImplementedError(
                f"A {kind.__name__} that a transformed function makes does not support {op}. {UNDER_TRANSFORMS}"
            ) from error
        raise
    if not op.is_view or not isinstance(result, (PartedTensor, list)):  # a FlatView shares no storage
        return result
    if torch.is_inference_mode_enabled() and isinstance(first, Tensor) and not first.is_inference():
        with torch.inference_mode(False):  # a view of a normal tensor is a normal tensor, even in inference mode
            result = tree_map_only(PartedTensor, lambda q: q._with_parts(parts_of(q)), result)
    return return_and_correct_aliasing(op, args, kwargs, result)


def _record_widths(q: PartedTensor) -> list[int]:
    return [round_up(math.prod(part.shape[1:]) * part.element_size(), _ALIGN) for part in parts_of(q)]


def _parts_in(records: Tensor, like: PartedTensor) -> list[Tensor]:
    """Views of ``records``, each with the dtype and the shape per expert of one part of ``like``."""
    widths = _record_widths(like)
    return [
        columns.view(part.dtype)[:, : math.prod(part.shape[1:])].unflatten(1, part.shape[1:])
        for columns, part in zip(records.view(-1, sum(widths)).split(widths, 1), parts_of(like), strict=True)
    ]


def make_loader(kind: type[Parted], from_state: Callable[..., Parted], module: str) -> Loader:
    """The function that stored files name as ``<module>._load``. ``from_state`` takes the items of ``_state``."""

    def _load(version: int, state: dict[str, object]) -> Tensor:
        if version != _FORMAT_VERSION:
            raise ValueError(
                f"This {kind.__name__} is stored in format {version}, but this ep_ops reads format "
                f"{_FORMAT_VERSION}. Upgrade ep_ops."
            )
        tensor = from_state(**{name: value for name, value in state.items() if name != "parameter"})
        return nn.Parameter(tensor, requires_grad=False) if state["parameter"] else tensor

    _load.__module__, _load.__qualname__ = module, "_load"
    torch.serialization.add_safe_globals([_load])  # for torch.load(weights_only=True)
    return _load


def parts_of(tensor: PartedTensor) -> list[Tensor]:
    names, _ = tensor.__tensor_flatten__()
    return [getattr(tensor, name) for name in names]


def map_parts(function: Callable[[Tensor], Tensor], tensor: Parted) -> Parted:
    return tensor._with_parts([function(part) for part in parts_of(tensor)])


def unguarded(tensor: Subclass) -> Subclass:
    """``tensor``, in a form whose parts Dynamo can read even if it is a view such as ``weight.mT``.

    Otherwise Dynamo guards on ``weight.mT.scale``. Each check of that guard makes the view afresh, and the check that
    no two inputs are one tensor can then mistake two such short-lived views for one.
    """
    return tensor.detach() if torch.compiler.is_dynamo_compiling() else tensor  # type: ignore[return-value]


def plain_parts(kind: str, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """The arguments of the constructor of the class ``kind``, detached, if they are local tensors on one device."""
    first = next(iter(parts))
    for name, part in parts.items():
        if not isinstance(part, Tensor):
            raise TypeError(f"{name} must be a tensor, but it is a {type(part).__name__}.")
        if is_dtensor(part):
            raise ValueError(f"{name} is a DTensor. Build the local {kind}, then use DTensor.from_local.")
        checks.same_device(name, part, first, parts[first])
    return {name: part.detach() if part.requires_grad else part for name, part in parts.items()}
