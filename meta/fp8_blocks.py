"""The geometry of blocks: how many scales a tensor has, and which views leave every block whole."""

import operator
from collections.abc import Sequence

import torch

from ep_ops.meta import sizes
from ep_ops.meta.fp8_recipe import WHOLE

Block = tuple[int, int]


def checked(block: Sequence[int]) -> Block:
    """A ``block`` argument as a pair of ints."""
    pair = isinstance(block, (tuple, list)) and len(block) == 2
    if not pair or any(isinstance(size, bool) or not isinstance(size, (int, torch.SymInt)) for size in block):
        raise TypeError(f"block must be two ints, such as (1, 128), but it is {block!r}.")
    rows, columns = operator.index(block[0]), operator.index(block[1])
    if not all(size == WHOLE or 0 < size <= sizes.MAX_ROWS for size in (rows, columns)):
        raise ValueError(f"block is ({rows}, {columns}); each size must be positive, or -1 for the whole dimension.")
    return rows, columns


def count(size: int, block: int) -> int:
    """The blocks along a dimension. The last may be short."""
    return 1 if block == WHOLE else sizes.cdiv(size, block)


def extent(size: int, block: int) -> int:
    """The length of a block along a dimension."""
    return torch.sym_max(size, 1) if block == WHOLE else block


def per_dim(block: Block, dims: int) -> tuple[int, ...]:
    """The block's size along each of ``dims`` dimensions. A vector is one row."""
    return (*[1] * dims, *block)[-dims:]


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    return tuple([count(size, along) for size, along in zip(shape, per_dim(block, len(shape)), strict=True)])


def after_view(old: Sequence[int], new: Sequence[int], block: Block) -> Block:
    """The block of a tensor of shape ``old`` when it is viewed as ``new``. Its scales keep their order."""
    (old_rows, old_columns), (new_rows, new_columns) = (1, 1, *old)[-2:], (1, 1, *new)[-2:]
    if len(new) and (old_rows, old_columns) == (new_rows, new_columns):
        return block
    rows, columns = extent(old_rows, block[0]), extent(old_columns, block[1])
    if len(new) and old_columns == new_columns and old_rows % rows == 0 and new_rows % rows == 0:
        return rows, block[1]
    if len(new) and (rows == 1 or old_rows == 1) and old_columns % columns == 0 and new_columns % columns == 0:
        return 1, columns
    raise cut(f"Viewing shape {tuple(old)} as {tuple(new)}", block)


def after_slice(size: int, start: int, end: int, step: int, block: int) -> slice | None:
    """The scales of ``[start:end:step]`` along a dimension, or None if that would cut a block."""
    if block == 1:
        return slice(start, end, step)
    if step == 1 and start == 0 and end == size:
        return slice(None)
    if block == WHOLE or step != 1 or start % block != 0 or (end % block != 0 and end != size):
        return None
    return slice(start // block, start // block + count(end - start, block))


def after_join(lengths: Sequence[int], block: int) -> int | None:
    """The block along a dimension once pieces of ``lengths`` are joined along it, or None if no block fits."""
    if len(lengths) == 1:
        return block
    along = extent(lengths[0], block)
    if block == WHOLE:
        return along if all(length == along for length in lengths) else None
    return block if all(length % block == 0 for length in lengths[:-1]) else None


def cut(action: str, block: Block) -> ValueError:
    return ValueError(
        f"{action} would cut the blocks of a QuantizedTensor with block {block}. Keep to multiples of the block in "
        "the last two dimensions, or call dequantize() first."
    )
