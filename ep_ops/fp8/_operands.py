"""Weights and tokens, in the forms that the FP8 products take."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops._backend import current_backend
from ep_ops._exchange import is_dtensor
from ep_ops._ops import fp8 as ops
from ep_ops.fp8._tensor import QuantizedTensor, cast_of
from ep_ops.meta import checks, fp8_recipe
from ep_ops.meta.fp8_recipe import Cast, Recipe


class Copies(NamedTuple):
    """A weight ``[e, out, in]`` as bytes and scales, and its transpose likewise, for the input gradient."""

    data: Tensor
    scale: Tensor
    back: Tensor
    back_scale: Tensor


class Weight(NamedTuple):
    """``master`` gets the gradient. Without ``copies``, each product quantizes it."""

    master: Tensor | None
    copies: Copies | None
    cast: Cast
    back_cast: Cast


class Tokens(NamedTuple):
    """Quantized tokens. ``source`` has their shape and dtype, and gets their gradient."""

    source: Tensor
    data: Tensor
    scale: Tensor


def recipe_for(fp8: str | Recipe | None, *weights: Tensor) -> Recipe | None:
    """The recipe that was asked for, or else the one that a quantized weight ``[e, out, in]`` implies."""
    recipe = fp8_recipe.resolve(fp8)
    for weight in weights:
        if recipe is None and isinstance(weight, QuantizedTensor):
            recipe = fp8_recipe.implied(cast_of(weight))
    return recipe


def as_weight(weight: Tensor, recipe: Recipe, cached: Copies | None = None) -> Weight:
    if not isinstance(weight, QuantizedTensor):
        return Weight(weight, cached, fp8_recipe.weights(recipe), fp8_recipe.weights(recipe))
    data, scale, cast = weight.qdata.view(torch.uint8), weight.scale, cast_of(weight)
    return Weight(None, Copies(data, scale, data.mT, scale.mT), cast, cast.transposed())


def make_copies(weight: Tensor, recipe: Recipe) -> Copies:
    """What the two directions would each compute for themselves."""
    cast, backend = fp8_recipe.encode(fp8_recipe.weights(recipe)), current_backend()
    return Copies(*ops.quantize(weight, cast, backend), *ops.quantize(weight.mT, cast, backend))


def as_tokens(x: Tensor, recipe: Recipe) -> Tokens:
    data, scale = ops.quantize(x.detach(), fp8_recipe.encode(fp8_recipe.activations(recipe)), current_backend())
    return Tokens(x, data, scale)


def for_checks(name: str, weight: Tensor, like: Tensor) -> Tensor:
    """``weight``'s shape and device in ``like``'s dtype. A weight is quantized from whichever dtype it has."""
    if not isinstance(weight, Tensor):
        return weight
    assert not is_dtensor(weight)
    checks.float_dtype(name, weight.dtype)
    if weight.dtype == like.dtype:
        return weight
    return torch.empty((), dtype=like.dtype, device=weight.device).expand(weight.shape)
