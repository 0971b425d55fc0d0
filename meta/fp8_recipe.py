"""FP8 recipes, and the format that each gives to activations, gradients and weights."""

import dataclasses
from typing import NamedTuple

import torch

from ep_ops.meta.formats import DEVICE_E4M3, DTYPES, ELEMENTS, WHOLE, Format, check_dtype


class _Scaling(NamedTuple):
    """Which values share a scale under a recipe."""

    inner: int  # the block along a GEMM's inner dimension, for every operand
    weight_rows: int  # a weight's block along its output features; other operands have a scale for each row
    pow2: bool = False


_SCALINGS = {"rowwise": _Scaling(WHOLE, 1), "blockwise": _Scaling(128, 128), "mxfp8": _Scaling(32, 1, pow2=True)}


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
        if not isinstance(self.name, str) or self.name not in _SCALINGS:
            *others, last = map(repr, _SCALINGS)
            raise ValueError(f"The FP8 recipe is {self.name!r}; use {', '.join(others)} or {last}.")
        if self.dtype is not None:
            check_dtype("dtype", self.dtype)
        if self.grad_dtype is not None:
            check_dtype("grad_dtype", self.grad_dtype)


def resolve(fp8: "str | Recipe | None") -> Recipe | None:
    """An ``fp8`` argument, with a name turned into its :class:`Recipe`."""
    if fp8 is None or isinstance(fp8, Recipe):
        return fp8
    if not isinstance(fp8, str):
        raise TypeError(f"fp8 must be {', '.join(map(repr, _SCALINGS))}, a Recipe or None, but it is {fp8!r}.")
    return Recipe(fp8)


def implied(weight: Format) -> Recipe:
    """The recipe for a weight ``[out, in]`` that comes quantized, when the caller names none."""
    matching = [name for name, scaling in _SCALINGS.items() if scaling.inner == weight.columns]
    name = matching[0] if matching else "blockwise"
    return Recipe(name, dtype=DTYPES[weight.element] if weight.element.startswith("e4m3") else None)


def activations(recipe: Recipe) -> Format:
    """The format of ``[rows, inner]``. Its transpose is the format of a weight gradient's operand."""
    return _format(recipe, recipe.dtype, 1)


def gradients(recipe: Recipe) -> Format:
    return _format(recipe, recipe.dtype if recipe.grad_dtype is None else recipe.grad_dtype, 1)


def weights(recipe: Recipe) -> Format:
    """The format of a weight ``[out, inner]``, for the forward GEMM and for the backward one alike."""
    return _format(recipe, recipe.dtype, _SCALINGS[recipe.name].weight_rows)


def _format(recipe: Recipe, dtype: torch.dtype | None, rows: int) -> Format:
    element, scaling = DEVICE_E4M3 if dtype is None else ELEMENTS[dtype], _SCALINGS[recipe.name]
    return Format(element, rows, scaling.inner, scaling.pow2)
