"""The base of ``QuantizedTensor`` and ``PackedTensor``: tensors whose values are stored in several plain ones."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_any_only, tree_map_only

from ep_ops._arguments import is_dtensor
from ep_ops.lowering.torch_private import functorch
from ep_ops.lowering.torch_private.versions import counting_writes
from ep_ops.meta import checks

UNDER_TRANSFORMS = "Under torch.func it must be captured, and be no input or result of the function."
Handler = Callable[..., Any]
Subclass = TypeVar("Subclass", bound=Tensor)
Parted = TypeVar("Parted", bound="PartedTensor")


class PartedTensor(Tensor):
    """It supports the aten ops that have a handler. Its first part is ``qdata``, the quantized values."""

    qdata: Tensor
    _HANDLERS: ClassVar[dict[str, Handler]]  # by aten op
    _TAKEN_BY: ClassVar[str]  # the functions that multiply it

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        raise NotImplementedError

    def _with_parts(self: Parted, parts: Sequence[Tensor], dtype: torch.dtype | None = None) -> Parted:
        """A tensor of this format, from parts in the order of :func:`parts_of`."""
        raise NotImplementedError

    def _stable_hash_for_caching(self) -> str:
        """Its part of AOTAutograd's cache key."""
        layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in (self, *parts_of(self))]
        return repr((type(self).__name__, self.__tensor_flatten__(), self.requires_grad, layouts))

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # a DTensor unwraps first
        if op.name() in cls._HANDLERS:
            return _run(cls, op, args, kwargs or {})
        result = op.decompose(*args, **kwargs or {})  # in inference mode, ops such as reshape arrive whole
        if result is NotImplemented:
            raise NotImplementedError(
                f"A {cls.__name__} does not support {op}. Call dequantize() first, or pass it to {cls._TAKEN_BY}. "
                f"{UNDER_TRANSFORMS}"
            )
        return result


class Flattened(Tensor):
    """Tensors end to end, of which some are quantized and so have no flat view. It supports only what DDP needs.

    DDP flattens and joins a model's parameters, broadcasts the result, and cuts it apart again. FSDP keeps a flat view
    of each shard, and asks it only for its size, dtype and device.
    """

    pieces: list[Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, *pieces: Tensor) -> "Flattened":
        self = wrapper(cls, (sum(piece.numel() for piece in pieces),), None, None, pieces[0].dtype, pieces[0])
        self.pieces = [each for piece in pieces for each in getattr(piece, "pieces", [piece])]
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, flat = op.name(), args[0]
        if name == "aten::cat":
            return cls(*flat)
        if name == "c10d::broadcast_":
            for piece in flat[0].pieces:
                _, work = op([piece], *args[1:])
                _wait(work)
            return flat, work
        if name == "aten::slice.Tensor":
            ends = itertools.accumulate(piece.numel() for piece in flat.pieces)
            for piece, end in zip(flat.pieces, ends, strict=True):
                if args[2:] == (end - piece.numel(), end):
                    return cls(piece)
        if name == "aten::view" and len(flat.pieces) == 1:
            return op(flat.pieces[0], args[1])
        raise NotImplementedError(f"A flat view of quantized values does not support {op}. Call dequantize() first.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Flattened({self.pieces})"


def parts_of(tensor: PartedTensor) -> list[Tensor]:
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def unguarded(tensor: Subclass) -> Subclass:
    """``tensor``, whose parts Dynamo can read even if it is ``weight.mT``.

    It would guard on ``weight.mT.scale``, and take such views, which each check makes afresh, for one tensor.
    """
    return tensor.detach() if torch.compiler.is_dynamo_compiling() else tensor  # type: ignore[return-value]


def map_parts(function: Callable[[Tensor], Tensor], tensor: Parted) -> Parted:
    return tensor._with_parts([function(part) for part in parts_of(tensor)])


def check_part(kind: str, name: str, part: object) -> None:
    if not isinstance(part, Tensor):
        raise TypeError(f"{name} must be a tensor, but it is a {type(part).__name__}.")
    if is_dtensor(part):
        raise ValueError(f"{name} is a DTensor. Build the local {kind}, then use DTensor.from_local.")


def wrapper(kind: type[Subclass], size: Any, stride: Any, offset: Any, dtype: torch.dtype, like: Tensor) -> Subclass:
    """A tensor with no parts yet."""
    return Tensor._make_wrapper_subclass(
        kind, size, strides=stride, storage_offset=offset, dtype=dtype, device=like.device
    )


def _run(kind: type[PartedTensor], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # A backward pass saves the parts, so a write to any view of a weight must show on those.
    writes = op in (torch.ops.aten.copy_.default, torch.ops.aten.zero_.default)
    aliases = (op.is_view or writes) and type(getattr(args[0], "qdata", None)) is Tensor
    try:
        with counting_writes() if aliases else contextlib.nullcontext():
            result = kind._HANDLERS[op.name()](op, *args, **kwargs)
    except RuntimeError as error:
        if tree_any_only(PartedTensor, lambda q: functorch.is_transformed(q.qdata), args):
            raise NotImplementedError(
                f"A {kind.__name__} that a transformed function makes does not support {op}. {UNDER_TRANSFORMS}"
            ) from error
        raise
    if not op.is_view or isinstance(result, Flattened):
        return result
    if torch.is_inference_mode_enabled() and not args[0].is_inference():
        with torch.inference_mode(False):  # a view of a normal tensor is a normal tensor, even in inference mode
            result = tree_map_only(PartedTensor, lambda q: _rewrapped(op, q), result)
    return return_and_correct_aliasing(op, args, kwargs, result)


def handles(handlers: dict[str, Handler], *names: str) -> Callable[[Handler], Handler]:
    """A decorator for ``handler(op, *args, **kwargs)``."""

    def register(handler: Handler) -> Handler:
        handlers.update({name if "::" in name else f"aten::{name}": handler for name in names})
        return handler

    return register


COMMON_HANDLERS: dict[str, Handler] = {}
_handles = functools.partial(handles, COMMON_HANDLERS)


@_handles("detach", "alias", "clone", "_pin_memory")
def _each_part(op: Any, q: PartedTensor, *args: Any, **options: Any) -> Tensor:
    return map_parts(lambda part: op(part, *args, **options), q)


@_handles("_to_copy", "empty_like", "zeros_like")
def _converted(op: Any, q: PartedTensor, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    checks.float_dtype(f"A {type(q).__name__}", dtype or q.dtype)
    return q._with_parts([op(part, **options) for part in parts_of(q)], dtype)


@_handles("is_pinned")
def _ask_bytes(op: Any, q: PartedTensor, *args: Any) -> Any:
    return op(q.qdata, *args)


@_handles("_has_compatible_shallow_copy_type")
def _never_shallow(op: Any, *tensors: Tensor) -> bool:
    return False  # ``parameter.data = moved`` would keep the old parts, so Module.to must replace the parameter


@_handles("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
def _rewrapped(op: Any, q: PartedTensor) -> Tensor:
    return q._with_parts(parts_of(q))


@_handles("c10d::broadcast_", "c10d::scatter_")
def _distribute(op: Any, outputs: list[PartedTensor], *args: Any) -> Any:
    """What ``distribute_tensor`` calls. Each part has arrived by the time that the next sets out."""

    def part(q: PartedTensor, index: int) -> Tensor:
        chosen = parts_of(q)[index]
        return chosen.view(torch.uint8) if chosen.element_size() == 1 else chosen  # gloo takes no FP8 dtype

    def parts(value: Any, index: int) -> Any:
        if isinstance(value, list):
            return [parts(item, index) for item in value]
        return part(value, index).contiguous() if isinstance(value, PartedTensor) else value

    for index in range(len(parts_of(outputs[0]))):
        arrived, work = op(*parts([outputs, *args], index))
        _wait(work)
        for q, values in zip(outputs, arrived, strict=True):
            with counting_writes():
                part(q, index).copy_(values)
    return outputs, work


def _wait(work: torch.ScriptObject | None) -> None:
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
