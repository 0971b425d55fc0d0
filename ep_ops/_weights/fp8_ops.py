"""The aten ops that a ``QuantizedTensor`` supports: each acts on the bytes and on the scales alike."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_ops._weights.base import Flattened, handles
from ep_ops._weights.fp8 import QuantizedTensor, assemble
from ep_ops.lowering.transport import groups
from ep_ops.meta import formats

aten = torch.ops.aten
_handles = functools.partial(handles, QuantizedTensor._HANDLERS)


def _like(q: QuantizedTensor, qdata: Tensor, scale: Tensor, block: Sequence[int] | None = None) -> QuantizedTensor:
    rows, columns = (1, *(q.block if block is None else block))[-2:]
    return assemble(qdata, scale, (int(rows), int(columns)), q.dtype, q.pow2_scale)


def _bytes(q: QuantizedTensor) -> Tensor:
    """Few kernels, and no collective of gloo, take an FP8 dtype."""
    return q.qdata.view(torch.uint8)


def _blocks(q: QuantizedTensor) -> list[int]:
    return list(formats.per_dim(q.block, q.dim()))


@_handles("copy_")
def _copy(op: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, QuantizedTensor):
        raise ValueError("A plain tensor cannot be copied into a QuantizedTensor. Quantize it with fp8.quantize first.")
    if not isinstance(target, QuantizedTensor):
        return target.copy_(source.dequantize(), non_blocking)
    if (source.block, target.block) == ((1, source.shape[-1]), (1, formats.WHOLE)):  # a flat view spells the row out
        source = _like(source, source.qdata, source.scale, target.block)
    _check_alike("Copying", [target, source])
    if target.shape != source.shape or (target.pow2_scale and not source.pow2_scale):
        raise ValueError(f"Copying {source} into {target} needs one shape, and pow2_scale if the target has it.")
    target.qdata.copy_(source.qdata, non_blocking)
    target.scale.copy_(source.scale, non_blocking)
    return target


def _kind(q: Tensor) -> object:
    return (q.block, q.qdata.dtype) if isinstance(q, QuantizedTensor) else "a plain tensor"


def _check_alike(action: str, tensors: Sequence[Tensor]) -> None:
    kinds = list(map(_kind, tensors))
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError(f"{action} needs QuantizedTensors of one block and FP8 dtype, but got {kinds}.")


def _reshaped(q: QuantizedTensor, qdata: Tensor) -> Tensor:
    block = formats.after_view(q.shape, qdata.shape, q.block)
    return _like(q, qdata, q.scale.reshape(formats.scale_shape(qdata.shape, block)), block)


@_handles("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def _view(op: Any, q: QuantizedTensor, *args: Any) -> Tensor:
    try:
        return _reshaped(q, op(q.qdata, *args))
    except ValueError:
        if op is aten.view.default and list(args[0]) == [-1]:
            return Flattened(q)
        raise


@_handles("t", "transpose.int", "permute")
def _permute(op: Any, q: QuantizedTensor, *args: Any) -> Tensor:
    qdata, order = op(q.qdata, *args), list(range(q.dim()))
    if op is aten.permute.default:
        order = list(args[0])
    else:
        first, second = args or (0, -1)
        order[first], order[second] = order[second], order[first]
    blocks = [_blocks(q)[dim] for dim in order]
    if any(block != 1 for block in blocks[:-2]):
        raise formats.cut(f"Ordering the dimensions as {tuple(order)}", q.block)
    return _like(q, qdata, op(q.scale, *args), blocks)


@_handles("select.int")
def _select(op: Any, q: QuantizedTensor, dim: int, index: int) -> Tensor:
    blocks = _blocks(q)
    if blocks.pop(dim) != 1 or not blocks:
        raise formats.cut(f"Indexing dimension {dim}", q.block)
    return _like(q, op(q.qdata, dim, index), op(q.scale, dim, index), blocks)


@_handles("slice.Tensor")
def _slice(op: Any, q: QuantizedTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    qdata, block = op(q.qdata, dim, start, end, step), _blocks(q)[dim]
    if block == 1:
        return _like(q, qdata, op(q.scale, dim, start, end, step))
    start, end, _ = slice(start, end).indices(q.shape[dim])
    scales = formats.after_slice(q.shape[dim], start, max(start, end), step, block)
    if scales is None:
        raise formats.cut(f"Slicing [{start}:{end}:{step}] from dimension {dim}", q.block)
    return _like(q, qdata, op(q.scale, dim, scales.start, scales.stop))


@_handles("split.Tensor", "split_with_sizes")
def _split(op: Any, q: QuantizedTensor, lengths: Any, dim: int = 0) -> list[Tensor]:
    pieces, start = [], 0
    for piece in op(q.qdata, lengths, dim):
        pieces.append(_slice(aten.slice.Tensor, q, dim, start, start + piece.shape[dim]))
        start += piece.shape[dim]
    return pieces


@_handles("unbind.int")
def _unbind(op: Any, q: QuantizedTensor, dim: int = 0) -> list[Tensor]:
    return [_select(aten.select.int, q, dim, index) for index in range(q.shape[dim])]


@_handles("index_select")
def _index_select(op: Any, q: QuantizedTensor, dim: int, index: Tensor) -> Tensor:
    if _blocks(q)[dim] != 1:
        raise formats.cut(f"Indexing dimension {dim}", q.block)
    return _like(q, op(_bytes(q), dim, index).view(q.qdata.dtype), op(q.scale, dim, index))


@_handles("index.Tensor")
def _index(op: Any, q: QuantizedTensor, indices: list[Tensor | None]) -> Tensor:
    if len(indices) > q.dim() - 2 and (len(indices) == q.dim() or _blocks(q)[-2] != 1):
        raise formats.cut(f"Indexing dimension {len(indices) - 1}", q.block)
    return _like(q, op(_bytes(q), indices).view(q.qdata.dtype), op(q.scale, indices))


def _joined(q: QuantizedTensor, lengths: list[int], dim: int) -> list[int]:
    blocks = _blocks(q)
    along = formats.after_join(lengths, blocks[dim])
    if along is None:
        raise formats.cut(f"Joining lengths {lengths} along dimension {dim}", q.block)
    blocks[dim] = along
    return blocks


@_handles("cat")
def _cat(op: Any, tensors: list[QuantizedTensor], dim: int = 0) -> Tensor:
    if tensors[0].dim() == 1 and len(set(map(_kind, tensors))) > 1:
        return Flattened(*tensors)
    _check_alike("Joining", tensors)
    first = tensors[0]
    blocks = _joined(first, [q.shape[dim] for q in tensors], dim)
    qdata = op([_bytes(q) for q in tensors], dim).view(first.qdata.dtype)
    joined = _like(first, qdata, op([q.scale for q in tensors], dim), blocks)
    joined.pow2_scale = all(q.pow2_scale for q in tensors)
    return joined


@_handles("stack")
def _stack(op: Any, tensors: list[QuantizedTensor], dim: int = 0) -> Tensor:
    return torch.cat([q.unsqueeze(dim) for q in tensors], dim)


@_handles("_c10d_functional::all_gather_into_tensor")
def _all_gather(op: Any, q: QuantizedTensor, ranks: int, group: str) -> Tensor:
    blocks = _joined(q, [q.shape[0]] * ranks, 0)
    data, scale = (
        groups.functional_collective("all_gather_into_tensor", part, ranks, group) for part in (_bytes(q), q.scale)
    )
    return _like(q, data.view(q.qdata.dtype), scale, blocks)
