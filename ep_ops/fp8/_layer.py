"""The FP8 side of ``fused_moe``: from checked, local arguments to this rank's partial sums."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ep_ops._backend import current_backend
from ep_ops._exchange import needs_grad
from ep_ops._ops import fp8 as ops
from ep_ops._plan import Plan
from ep_ops.fp8 import _products
from ep_ops.fp8._operands import Copies, Tokens, as_weight
from ep_ops.meta import fp8_recipe
from ep_ops.meta.activation import Activation
from ep_ops.meta.fp8_recipe import Recipe

Cached = tuple[Copies | None, Copies | None]  # of w_in and w_out


def local_layer(
    tokens: Tokens,
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    plan: Plan,
    activation: Activation | Callable[[Tensor], Tensor],
    recompute: bool,
    recipe: Recipe,
    cached: Cached,
) -> Tensor:
    weights, w_in, w_out, b_in, b_out = operands
    rest: tuple[Any, ...] = (as_weight(w_in, recipe, cached[0]), as_weight(w_out, recipe, cached[1]), b_in, b_out, plan)
    if isinstance(activation, Activation):
        return _products.fused(tokens, weights, *rest, activation, recipe, recompute)  # type: ignore[call-arg]

    def unfused(source: Tensor, data: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
        if plan._slot_of_token is not None:  # only the bytes have arrived, and the weight gradient needs values
            cast = fp8_recipe.encode(fp8_recipe.activations(recipe))
            source = source + ops.dequantize(data, scale, cast, source.dtype, current_backend())
        return _products.unfused(Tokens(source, data, scale), weights, *rest, activation, recipe)  # type: ignore[call-arg]

    if recompute and needs_grad(tokens.source, *operands):
        from torch.utils.checkpoint import checkpoint

        y: Tensor = checkpoint(unfused, *tokens, weights, use_reentrant=False)
        return y
    return unfused(*tokens, weights)


def terms(recipe: Recipe | None) -> str:
    """A recipe in the words that ranks compare."""
    return "None" if recipe is None else f"{recipe.name} in {fp8_recipe.activations(recipe).format}"
