"""How a quantized operand is stored: its elements, the blocks that share a scale, and which views keep them whole.

Inside ops, quantized values are bytes (uint8) and a :class:`Format` says what they mean. So no traced dtype depends on
the device, and a GPU that cannot load an FP8 dtype still moves the bytes.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ep_ops.meta import sizes

Block = tuple[int, int]

DTYPES = {
    "e4m3fn": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}
ELEMENTS = {dtype: name for name, dtype in DTYPES.items()}
DEVICE_E4M3 = "e4m3"  # e4m3fn or e4m3fnuz, whichever the device multiplies; it is settled when a kernel runs
WHOLE = -1  # as the size of a block: the whole dimension
MIN_AMAX = 1e-12  # a block of zeros is scaled as if this were its largest magnitude


class Format(NamedTuple):
    """Values of type ``element``, with a scale for each block of ``rows`` x ``columns``.

    ``element`` is a key of ``DTYPES`` or of ``packing.ELEMENTS``, or ``DEVICE_E4M3``. With ``pow2``, the scales are
    powers of two.
    """

    element: str
    rows: int
    columns: int
    pow2: bool

    def transposed(self) -> "Format":
        return Format(self.element, self.columns, self.rows, self.pow2)


def encode(fmt: Format | None) -> str:
    """A format as an op argument, such as ``"e4m3fn 1x32 pow2"``. Exported programs store these."""
    if fmt is None:
        return ""
    # operator.index: under dynamic shapes a block may be traced as a symbol, and the text needs its value.
    return f"{fmt.element} {operator.index(fmt.rows)}x{operator.index(fmt.columns)}{' pow2' if fmt.pow2 else ''}"


@functools.cache
def decode(text: str) -> Format:
    element, block, *pow2 = text.split()
    rows, columns = block.split("x")
    return Format(element, int(rows), int(columns), bool(pow2))


def check_dtype(name: str, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in ELEMENTS:
        raise ValueError(f"{name} is {dtype}; use torch.float8_e4m3fn, _e4m3fnuz, _e5m2 or _e5m2fnuz.")


def checked(block: Sequence[int]) -> Block:
    """A ``block`` argument as a pair of ints."""
    pair = isinstance(block, (tuple, list)) and len(block) == 2
    if not pair or any(isinstance(size, bool) or not isinstance(size, (int, torch.SymInt)) for size in block):
        raise TypeError(f"block must be two ints, such as (1, 128), but it is {block!r}.")
    rows, columns = [operator.index(size) for size in block]
    if not all(size == WHOLE or 0 < size <= sizes.MAX_ROWS for size in (rows, columns)):
        raise ValueError(f"block is ({rows}, {columns}); each size must be positive, or -1 for the whole dimension.")
    return rows, columns


def count(size: int, block: int) -> int:
    """The number of blocks along a dimension. The last may be short."""
    return 1 if block == WHOLE else sizes.cdiv(size, block)


def extent(size: int, block: int) -> int:
    """The length of a block along a dimension."""
    return torch.sym_max(size, 1) if block == WHOLE else block


def per_dim(block: Block, dims: int) -> tuple[int, ...]:
    """The block's size along each of ``dims`` dimensions. A vector is one row."""
    return (*[1] * dims, *block)[-dims:]


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    return tuple([count(size, along) for size, along in zip(shape, per_dim(block, len(shape)), strict=True)])


def after_view(old: Sequence[int], new: Sequence[int], block: Block) -> Block | None:
    """The block once shape ``old`` is viewed as ``new`` and the scales keep their order, or None if no block fits."""
    if len(new) == 0:
        return None
    (*_, old_rows, old_columns), (*_, new_rows, new_columns) = (1, *old), (1, *new)  # a vector is one row
    if (old_rows, old_columns) == (new_rows, new_columns):
        return block
    block_rows, block_columns = block
    rows, columns = extent(old_rows, block_rows), extent(old_columns, block_columns)
    if old_columns == new_columns and old_rows % rows == 0 and new_rows % rows == 0:
        return rows, block_columns
    if (rows == 1 or old_rows == 1) and old_columns % columns == 0 and new_columns % columns == 0:
        return 1, columns
    return None
