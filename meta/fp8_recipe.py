"""FP8 recipes, and the format that each gives to activations, gradients and weights."""

import dataclasses

import torch

from ep_ops.meta.formats import DEVICE_E4M3, DTYPES, ELEMENTS, WHOLE, Format, check_dtype

# Each recipe's format for a weight [out, inner]. Other operands have the same blocks along the inner dimension, and a
# scale for each row.
_WEIGHT_FORMATS = {
    "rowwise": Format(DEVICE_E4M3, 1, WHOLE, pow2=False),
    "blockwise": Format(DEVICE_E4M3, 128, 128, pow2=False),
    "mxfp8": Format(DEVICE_E4M3, 1, 32, pow2=True),
}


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
        if not isinstance(self.name, str) or self.name not in _WEIGHT_FORMATS:
            *others, last = map(repr, _WEIGHT_FORMATS)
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
        raise TypeError(f"fp8 must be {', '.join(map(repr, _WEIGHT_FORMATS))}, a Recipe or None, but it is {fp8!r}.")
    return Recipe(fp8)


def implied(weight: Format) -> Recipe:
    """The recipe for a weight ``[out, in]`` that comes quantized, when the caller names none."""
    matching = [name for name, fmt in _WEIGHT_FORMATS.items() if fmt.columns == weight.columns]
    name = matching[0] if matching else "blockwise"
    return Recipe(name, dtype=DTYPES[weight.element] if weight.element.startswith("e4m3") else None)


def activations(recipe: Recipe) -> Format:
    """The format of ``[rows, inner]``. Its transpose is the format of a weight gradient's operand."""
    return _format(recipe, recipe.dtype, 1)


def gradients(recipe: Recipe) -> Format:
    return _format(recipe, recipe.dtype if recipe.grad_dtype is None else recipe.grad_dtype, 1)


def weights(recipe: Recipe) -> Format:
    """The format of a weight ``[out, inner]``, for the forward GEMM and for the backward one alike."""
    return _format(recipe, recipe.dtype, _WEIGHT_FORMATS[recipe.name].rows)


def _format(recipe: Recipe, dtype: torch.dtype | None, rows: int) -> Format:
    element, fmt = DEVICE_E4M3 if dtype is None else ELEMENTS[dtype], _WEIGHT_FORMATS[recipe.name]
    return Format(element, rows, fmt.columns, fmt.pow2)
