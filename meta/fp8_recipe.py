"""FP8 recipes, and the format that each gives to activations, gradients and weights."""

import dataclasses

import torch

from ep_ops.meta.formats import DEVICE_E4M3, DTYPES, ELEMENTS, WHOLE, Format, check_dtype

# The block along a GEMM's inner dimension, and a weight's block along its output features.
_BLOCKS = {"rowwise": (WHOLE, 1), "blockwise": (128, 128), "mxfp8": (32, 1)}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a layer's GEMMs are quantized.

    Args:
        name: ``"rowwise"``, one scale a row; ``"blockwise"``, 1x128 blocks, and 128x128 for weights; or ``"mxfp8"``,
            1x32 with power-of-two scales.
        dtype: of activations and weights; by default e4m3fn, or e4m3fnuz on gfx942.
        grad_dtype: of gradients; by default ``dtype``.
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


def implied(weight: Format) -> Recipe:
    """The recipe for a weight ``[out, in]`` that comes quantized, when the caller names none."""
    name = "rowwise" if weight.columns == WHOLE else "mxfp8" if weight.columns == 32 else "blockwise"
    return Recipe(name, dtype=DTYPES[weight.element] if weight.element.startswith("e4m3") else None)


def activations(recipe: Recipe) -> Format:
    """The format of ``[rows, inner]``. Its transpose is the format of a weight gradient's operand."""
    return _format(recipe, recipe.dtype, 1)


def gradients(recipe: Recipe) -> Format:
    return _format(recipe, recipe.dtype if recipe.grad_dtype is None else recipe.grad_dtype, 1)


def weights(recipe: Recipe) -> Format:
    """The format of ``[out, inner]``, in either direction."""
    return _format(recipe, recipe.dtype, _BLOCKS[recipe.name][1])


def _format(recipe: Recipe, dtype: torch.dtype | None, rows: int) -> Format:
    name = DEVICE_E4M3 if dtype is None else ELEMENTS[dtype]
    return Format(name, rows, _BLOCKS[recipe.name][0], recipe.name == "mxfp8")
