"""FP8 recipes, and the casts that they stand for.

Inside ops, FP8 values are bytes (uint8) and a :class:`Cast` says what they mean. So no traced dtype depends on the
device, and a GPU that cannot load an FP8 dtype still moves the bytes.
"""

import dataclasses
import functools
import operator
from typing import NamedTuple

import torch

FORMATS = {
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2: "e5m2",
    torch.float8_e5m2fnuz: "e5m2fnuz",
}
DTYPES = {name: dtype for dtype, name in FORMATS.items()}
DEVICE_FORMAT = "e4m3"  # whichever of the two e4m3 formats the device multiplies; the kernel decides

WHOLE = -1
MIN_AMAX = 1e-12

# The block along a product's inner dimension, and a weight's block along its output features.
_BLOCKS = {"rowwise": (WHOLE, 1), "blockwise": (128, 128), "mxfp8": (32, 1)}


class Cast(NamedTuple):
    """How one operand is quantized: a scale for each block of ``rows`` x ``columns``."""

    format: str
    rows: int
    columns: int
    pow2: bool

    def transposed(self) -> "Cast":
        return Cast(self.format, self.columns, self.rows, self.pow2)


def encode(*casts: Cast) -> str:
    """Spell casts as one op argument, such as ``"e4m3 1x128, e4m3fn 1x32 pow2"``."""
    # operator.index: under dynamic shapes a block may be traced as a symbol, which has no spelling.
    return ", ".join(
        [f"{c.format} {operator.index(c.rows)}x{operator.index(c.columns)}{' pow2' if c.pow2 else ''}" for c in casts]
    )


@functools.cache
def decode(text: str) -> tuple[Cast, ...]:
    """The inverse of :func:`encode`."""

    def cast(name: str, block: str, pow2: str = "") -> Cast:
        rows, columns = block.split("x")
        return Cast(name, int(rows), int(columns), bool(pow2))

    return tuple(cast(*part.split()) for part in text.split(", "))


def check_dtype(name: str, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in FORMATS:
        raise ValueError(f"{name} is {dtype}; use torch.float8_e4m3fn, _e4m3fnuz, _e5m2 or _e5m2fnuz.")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How the three products of a layer are quantized.

    Args:
        name: ``"rowwise"``, ``"blockwise"`` or ``"mxfp8"``.
        dtype: of activations and weights. None follows the device: e4m3fnuz on gfx942, and e4m3fn elsewhere.
        grad_dtype: of gradients, such as ``torch.float8_e5m2``. None is the same as ``dtype``.
    """

    name: str = "blockwise"
    _: dataclasses.KW_ONLY
    dtype: torch.dtype | None = None
    grad_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in _BLOCKS:
            raise ValueError(f"The FP8 recipe is {self.name!r}; use 'rowwise', 'blockwise' or 'mxfp8'.")
        if self.dtype is not None:
            check_dtype("dtype", self.dtype)
        if self.grad_dtype is not None:
            check_dtype("grad_dtype", self.grad_dtype)


def resolve(fp8: "str | Recipe | None") -> Recipe | None:
    """An ``fp8`` argument, with a name turned into its :class:`Recipe`."""
    if fp8 is None or isinstance(fp8, Recipe):
        return fp8
    if not isinstance(fp8, str):
        raise TypeError(f"fp8 must be 'rowwise', 'blockwise', 'mxfp8', a Recipe or None, but it is {fp8!r}.")
    return Recipe(fp8)


def implied(weight: Cast) -> Recipe:
    """The recipe for a weight ``[out, in]`` that comes quantized, when the caller names none."""
    name = "rowwise" if weight.columns == WHOLE else "mxfp8" if weight.columns == 32 else "blockwise"
    return Recipe(name, dtype=DTYPES[weight.format] if weight.format.startswith("e4m3") else None)


def activations(recipe: Recipe) -> Cast:
    """The cast of ``[rows, inner]``. Its transpose is the cast of a weight gradient's operand."""
    return _cast(recipe, recipe.dtype, 1)


def gradients(recipe: Recipe) -> Cast:
    return _cast(recipe, recipe.dtype if recipe.grad_dtype is None else recipe.grad_dtype, 1)


def weights(recipe: Recipe) -> Cast:
    """The cast of ``[out, inner]``, in either direction."""
    return _cast(recipe, recipe.dtype, _BLOCKS[recipe.name][1])


def _cast(recipe: Recipe, dtype: torch.dtype | None, rows: int) -> Cast:
    name = DEVICE_FORMAT if dtype is None else FORMATS[dtype]
    return Cast(name, rows, _BLOCKS[recipe.name][0], recipe.name == "mxfp8")
