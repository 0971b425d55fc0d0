"""The aten ops that a ``PackedTensor`` supports. Each keeps the experts whole, so it acts on all parts alike."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_ops._weights.base import Flattened, handles, map_parts, parts_of
from ep_ops._weights.packed import PackedTensor
from ep_ops.lowering.transport import groups

aten = torch.ops.aten
_handles = functools.partial(handles, PackedTensor._HANDLERS)


def _require(whole: bool, op: Any, q: PackedTensor) -> None:
    if not whole:
        raise ValueError(
            f"{op} would cut or reshape the experts of {q}. A PackedTensor is divided only along its first dimension, "
            "which is by expert. Call dequantize() first."
        )


def _along_experts(op: Any, q: PackedTensor, dim: int) -> None:
    _require(q.dim() == 3 and dim % 3 == 0, op, q)


def _check_alike(action: str, tensors: Sequence[Any]) -> None:
    def kind(q: Any) -> str:
        if not isinstance(q, PackedTensor):
            return "a plain tensor"
        parts = ", ".join(f"{name} in {getattr(q, name).dtype}" for name in q.__tensor_flatten__()[0][1:])
        return f"{q.format} with block {q.block}{', transposed' * q.transposed} ({parts})"

    kinds = list(dict.fromkeys(map(kind, tensors)))
    if len(kinds) > 1:
        raise ValueError(f"{action} needs PackedTensors of one format, but got {' and '.join(kinds)}.")


@_handles("copy_")
def _copy(op: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, PackedTensor):
        raise ValueError(
            "A plain tensor cannot be copied into a PackedTensor. Pack it with quant.quantize, or load the weights "
            "before quant.quantize_experts."
        )
    if not isinstance(target, PackedTensor):
        return target.copy_(source.dequantize(), non_blocking)
    _check_alike("Copying", [target, source])
    if target.shape != source.shape:
        raise ValueError(f"Copying {source} into {target} needs one shape.")
    for to, part in zip(parts_of(target), parts_of(source), strict=True):
        to.copy_(part, non_blocking)
    return target


@_handles("zero_")
def _zero(op: Any, q: PackedTensor) -> Tensor:
    for part in parts_of(q):
        part.zero_()
    return q


@_handles("t", "transpose.int", "permute")
def _permute(op: Any, q: PackedTensor, *args: Any) -> Tensor:
    order = list(range(q.dim()))
    if op is aten.permute.default:
        order = [dim % q.dim() for dim in args[0]]
    else:
        first, second = args or (0, -1)
        order[first], order[second] = order[second], order[first]
    _require(q.dim() == 2 or order[0] == 0, op, q)
    turns = order[-1] != q.dim() - 1
    # The very same parts: Dynamo guards on ``weight.mT.qdata``, and would take two fresh views for one tensor.
    return q._with_parts(parts_of(q), transposed=q.transposed != turns)


@_handles("view", "_unsafe_view")
def _view(op: Any, q: PackedTensor, size: Sequence[int]) -> Tensor:
    if list(size) == [-1]:
        return Flattened(q)
    _require(len(size) == q.dim() and all(new in (old, -1) for new, old in zip(size, q.shape, strict=True)), op, q)
    return map_parts(aten.alias.default, q)


@_handles("as_strided")
def _as_gathered(op: Any, q: PackedTensor, size: Sequence[int], *rest: Any) -> Tensor:
    """For FSDP, and for the views that a compiled function returns. Strides tell nothing here, so the size must."""
    if q.shape[-1] != q.shape[-2] and tuple(size) == (*q.shape[:-2], q.shape[-1], q.shape[-2]):
        return q._with_parts(parts_of(q), transposed=not q.transposed)
    if not q._is_gathered or tuple(size) != q.shape:
        raise NotImplementedError(
            "A PackedTensor does not support as_strided, so a compiled function cannot return a view of one that it "
            "was given. Take the view outside, or clone() it."
        )
    return map_parts(aten.alias.default, q)


@_handles("select.int", "index_select")
def _select(op: Any, q: PackedTensor, dim: int, index: Any) -> Tensor:
    _along_experts(op, q, dim)
    return map_parts(lambda part: op(part, 0, index), q)


@_handles("index.Tensor")
def _index(op: Any, q: PackedTensor, indices: list[Tensor | None]) -> Tensor:
    _require(q.dim() == 3 and len(indices) == 1 and indices[0] is not None and indices[0].dim() <= 1, op, q)
    return map_parts(lambda part: op(part, indices), q)


@_handles("slice.Tensor")
def _slice(op: Any, q: PackedTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    if not start and (end is None or end >= q.shape[dim]) and step == 1:
        return map_parts(aten.alias.default, q)
    _along_experts(op, q, dim)
    return map_parts(lambda part: op(part, 0, start, end, step), q)


@_handles("split.Tensor", "split_with_sizes", "unbind.int")
def _split(op: Any, q: PackedTensor, *args: Any) -> list[Tensor]:
    dims = args if op is aten.unbind.int else args[1:]
    _along_experts(op, q, dims[0] if dims else 0)
    return [q._with_parts(parts) for parts in zip(*(op(part, *args) for part in parts_of(q)), strict=True)]


@_handles("cat", "stack")
def _join(op: Any, tensors: list[PackedTensor], dim: int = 0) -> Tensor:
    _check_alike("Joining", tensors)
    _require(tensors[0].dim() == (3 if op is aten.cat.default else 2) and dim % 3 == 0, op, tensors[0])
    return tensors[0]._with_parts([op(list(same)) for same in zip(*map(parts_of, tensors), strict=True)])


@_handles("new_empty", "new_zeros")
def _new(op: Any, q: PackedTensor, size: Sequence[int], *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    _require(len(size) == q.dim() == 3 and tuple(size[1:]) == q.shape[1:], op, q)
    return q._with_parts([op(part, (size[0], *part.shape[1:]), **options) for part in parts_of(q)], dtype)


@_handles("constant_pad_nd")
def _pad(op: Any, q: PackedTensor, pad: Sequence[int], value: float = 0) -> Tensor:
    """DTensor pads shards that are uneven."""
    _require(q.dim() == 3 and not any(pad[:4]) and value == 0, op, q)
    return map_parts(lambda part: op(part, pad), q)


@_handles("_c10d_functional::all_gather_into_tensor")
def _all_gather(op: Any, q: PackedTensor, ranks: int, group: str) -> Tensor:
    _along_experts(op, q, 0)
    gather = functools.partial(groups.functional_collective, "all_gather_into_tensor")
    return map_parts(lambda part: gather(part.contiguous(), ranks, group), q)
