"""The aten ops that both tensor subclasses support. Each runs on the parts, and refuses to cut a block of values."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ep_ops._weights.base import INDIVISIBLE, Op, Parted, PartedTensor, handles, map_parts, parts_of
from ep_ops._weights.flat import FlatView, wait
from ep_ops.lowering.torch_private.versions import counting_writes
from ep_ops.lowering.transport import groups
from ep_ops.meta import checks, formats
from ep_ops.meta.formats import WHOLE


def _as_bytes(part: Tensor) -> Tensor:
    """Few kernels take an FP8 dtype, and none of gloo's collectives."""
    return part.view(torch.uint8) if part.dtype in formats.ELEMENTS else part


def _combine_parts(function: Callable[..., Tensor], tensors: Sequence[Parted], **changes: object) -> Parted:
    """A tensor whose every part is ``function`` of that part of each of ``tensors``. It gets FP8 values as bytes."""
    parts = []
    for same in zip(*map(parts_of, tensors), strict=True):
        part, dtype = function(*map(_as_bytes, same)), same[0].dtype
        parts.append(part if part.dtype == dtype else part.view(dtype))
    return tensors[0]._with_parts(parts, **changes)


def hollow(q: PartedTensor) -> Tensor:
    """A plain tensor of this shape, with no memory. A view of it lets torch check the arguments and find the shape."""
    return q.scale.new_empty(()).expand(q.shape)


def _kinds(tensors: Sequence[Tensor]) -> list[str]:
    return list(dict.fromkeys(q._kind() if isinstance(q, PartedTensor) else "a plain tensor" for q in tensors))


def check_alike(action: str, tensors: Sequence[Tensor]) -> None:
    if len(kinds := _kinds(tensors)) > 1:
        kind = next(type(q) for q in tensors if isinstance(q, PartedTensor))
        raise ValueError(f"{action} needs {kind.__name__}s of one {kind._ALIKE_IN}, but got {' and '.join(kinds)}.")


# Copies and conversions


@handles("detach", "alias", "clone", "_pin_memory")
def _on_each_part(op: Op, q: PartedTensor, *args: object, **options: object) -> Tensor:
    return map_parts(lambda part: op(part, *args, **options), q)


@handles("zero_")
def _zero(op: Op, q: PartedTensor) -> Tensor:
    for part in parts_of(q):
        part.zero_()
    return q


@handles("_to_copy", "empty_like", "zeros_like")
def _convert(op: Op, q: PartedTensor, *, dtype: torch.dtype | None = None, **options: object) -> Tensor:
    """The dtype is only a label, so the parts keep theirs."""
    checks.float_dtype(f"A {type(q).__name__}", dtype or q.dtype)
    return q._with_parts([op(part, **options) for part in parts_of(q)], dtype=dtype or q.dtype)


@handles("new_empty", "new_zeros")
def _new(op: Op, q: PartedTensor, size: list[int], *, dtype: torch.dtype | None = None, **options: object) -> Tensor:
    """Only the number of experts may differ, as it does when FSDP makes a shard."""
    if q._blocks()[0] != 1 or len(size) != q.dim() or tuple(size[1:]) != q.shape[1:]:
        raise q._cut_error(f"Making shape {tuple(size)} from {tuple(q.shape)}")
    return q._with_parts(
        [op(part, (size[0], *part.shape[1:]), **options) for part in parts_of(q)], dtype=dtype or q.dtype
    )


@handles("copy_")
def copy(op: Op, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, PartedTensor):
        assert isinstance(target, PartedTensor)
        raise ValueError(f"A plain tensor cannot be copied into a {type(target).__name__}. {target._HOW_TO_MAKE}")
    if not isinstance(target, PartedTensor):
        return target.copy_(source.dequantize(), non_blocking)
    check_alike("Copying", [target, source])
    if target.shape != source.shape:
        raise ValueError(f"Copying {source} into {target} needs one shape.")
    for target_part, part in zip(parts_of(target), parts_of(source), strict=True):
        target_part.copy_(part, non_blocking)
    return target


@handles("is_pinned")
def _ask_qdata(op: Op, q: PartedTensor, *args: object) -> object:
    return op(q.qdata, *args)


@handles("_has_compatible_shallow_copy_type")
def _never_shallow(op: Op, *tensors: Tensor) -> bool:
    return False  # `parameter.data = moved` would keep the old parts, so Module.to must replace the parameter


# Views and indexing


def dimension_order(q: Tensor, first: int | Sequence[int] = 0, second: int = -1) -> list[int]:
    """The order in which ``t``, ``transpose`` or ``permute``, with these arguments, leaves the dimensions."""
    if isinstance(first, Sequence):
        return [dim % q.dim() for dim in first]
    order = list(range(q.dim()))
    order[first], order[second] = order[second], order[first]
    return order


@handles("as_strided")
def as_strided(op: Op, q: PartedTensor, size: Sequence[int], *layout: object) -> Tensor:
    """FSDP calls it on what it has gathered, to keep the whole. No other call can be followed in the parts."""
    if not q._is_gathered or tuple(size) != q.shape:
        raise NotImplementedError(
            f"A {type(q).__name__} does not support as_strided, so a compiled function cannot return a view of one "
            "that it was given. Take the view outside, or clone() it."
        )
    return map_parts(torch.ops.aten.alias.default, q)


@handles("select.int")
def _select(op: Op, q: PartedTensor, dim: int, index: int) -> Tensor:
    blocks = q._blocks()
    if blocks.pop(dim) != 1 or not blocks:
        raise q._cut_error(f"Indexing dimension {dim}")
    return q._with_parts([part.select(dim, index) for part in parts_of(q)], blocks=blocks)


@handles("index_select")
def _index_select(op: Op, q: PartedTensor, dim: int, index: Tensor) -> Tensor:
    if q._blocks()[dim] != 1:
        raise q._cut_error(f"Indexing dimension {dim}")
    return _combine_parts(lambda part: op(part, dim, index), [q])


@handles("index.Tensor")
def _index(op: Op, q: PartedTensor, indices: list[Tensor | None]) -> Tensor:
    if any(index is not None and index.dim() > 1 for index in indices):
        raise q._cut_error("An index with several dimensions")
    if len(indices) == q.dim() or q._blocks()[len(indices) - 1] != 1:
        raise q._cut_error(f"Indexing dimension {len(indices) - 1}")
    return _combine_parts(lambda part: op(part, indices), [q])


@handles("slice.Tensor")
def _slice(
    op: Op, q: PartedTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    take, size, block = torch.ops.aten.slice.Tensor, q.shape[dim], q._blocks()[dim]
    if block == 1:
        return map_parts(lambda part: take(part, dim, start, end, step), q)
    if step == 1 and (not start or start <= -size) and (end is None or end >= size):
        return map_parts(torch.ops.aten.alias.default, q)
    start, end, _ = slice(start, end).indices(size)
    length = max(end - start, 0)
    if block in (WHOLE, INDIVISIBLE) or step != 1 or start % block or (length % block and end != size):
        raise q._cut_error(f"Slicing [{start}:{end}:{step}] from dimension {dim}")
    qdata, *per_block = parts_of(q)
    first_block, end_block = start // block, start // block + formats.count(length, block)
    return q._with_parts([take(qdata, dim, start, end), *(take(p, dim, first_block, end_block) for p in per_block)])


@handles("split.Tensor", "split_with_sizes")
def _split(op: Op, q: PartedTensor, lengths: int | list[int], dim: int = 0) -> list[Tensor]:
    pieces, start = [], 0
    for piece in op(hollow(q), lengths, dim):
        pieces.append(_slice(op, q, dim, start, start + piece.shape[dim]))
        start += piece.shape[dim]
    return pieces


@handles("unbind.int")
def _unbind(op: Op, q: PartedTensor, dim: int = 0) -> list[Tensor]:
    return [_select(op, q, dim, index) for index in range(q.shape[dim])]


# Joining, and collectives


def _joined_blocks(q: PartedTensor, lengths: list[int], dim: int) -> list[int]:
    """The blocks of tensors like ``q`` once pieces of these ``lengths`` are joined along ``dim``."""
    blocks = q._blocks()
    if blocks[dim] == WHOLE and len(lengths) > 1:  # each piece becomes one block
        blocks[dim] = formats.extent(lengths[0], WHOLE)
        fits = all(length == blocks[dim] for length in lengths)
    else:  # only the last block may be short
        fits = blocks[dim] != INDIVISIBLE and all(length % blocks[dim] == 0 for length in lengths[:-1])
    if not fits:
        raise q._cut_error(f"Joining lengths {lengths} along dimension {dim}")
    return blocks


@handles("cat")
def cat(op: Op, tensors: Sequence[PartedTensor], dim: int = 0) -> Tensor:
    if all(q.dim() == 1 for q in tensors) and len(_kinds(tensors)) > 1:  # DDP joins all of a model's parameters
        return FlatView(*tensors)
    check_alike("Joining", tensors)
    blocks = _joined_blocks(tensors[0], [q.shape[dim] for q in tensors], dim)
    return _combine_parts(lambda *parts: op(list(parts), dim), tensors, blocks=blocks)


@handles("stack")
def _stack(op: Op, tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([q.unsqueeze(dim) for q in tensors], dim)


@handles("constant_pad_nd")
def _pad(op: Op, q: PartedTensor, pad: list[int], value: float = 0) -> Tensor:
    """DTensor pads uneven shards with experts of zeros. ``pad`` has two numbers for each dimension, last first."""
    if q._blocks()[0] != 1 or any(pad[: 2 * (q.dim() - 1)]) or value != 0:
        raise q._cut_error(f"Padding by {tuple(pad)} with {value}")
    return _combine_parts(lambda part: op(part, pad), [q])


@handles("_c10d_functional::all_gather_into_tensor")
def _all_gather(op: Op, q: PartedTensor, ranks: int, group: str) -> Tensor:
    blocks = _joined_blocks(q, [q.shape[0]] * ranks, 0)
    return _combine_parts(
        lambda part: groups.functional_collective("all_gather_into_tensor", part, ranks, group), [q], blocks=blocks
    )


@handles("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
def _already_arrived(op: Op, q: PartedTensor) -> Tensor:
    """The gather above waits for each part itself."""
    return q._with_parts(parts_of(q))


@handles("c10d::broadcast_", "c10d::scatter_")
def _distribute(op: Op, outputs: list[PartedTensor], *args: object) -> tuple[list[PartedTensor], object]:
    """``distribute_tensor`` calls these. Each part is one collective, which finishes before the next starts."""

    def part_of(value: object, index: int) -> object:
        if isinstance(value, list):
            return [part_of(item, index) for item in value]
        return _as_bytes(parts_of(value)[index]).contiguous() if isinstance(value, PartedTensor) else value

    for index in range(len(parts_of(outputs[0]))):
        arrived, work = op(*[part_of(argument, index) for argument in (outputs, *args)])
        wait(work)
        for q, values in zip(outputs, arrived, strict=True):
            with counting_writes():
                _as_bytes(parts_of(q)[index]).copy_(values)
    return outputs, work
