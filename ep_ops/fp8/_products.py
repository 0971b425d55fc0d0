"""The differentiable FP8 products: ``grouped_mm`` and the fused layer, each made of the FP8 ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops._backend import current_backend
from ep_ops._exchange import needs_grad
from ep_ops._ops import fp8 as ops
from ep_ops._ops.gemm import group_sum, is_transposed
from ep_ops._ops.rows import gather, gather_sum
from ep_ops._plan import Plan
from ep_ops.fp8._operands import Tokens, Weight
from ep_ops.meta import activation as activations
from ep_ops.meta import checks, fp8_recipe
from ep_ops.meta.fp8_recipe import Recipe, encode

_NO_COPIES = (None, None, None, None)
_DIFFERENTIABLE = (0, 3, 6, 11, 4, 5)  # x, weights, w_in, w_out, b_in and b_out among the fused layer's arguments


def _flat(weight: Weight) -> tuple[Tensor | None, ...]:
    return (weight.master, *(_NO_COPIES if weight.copies is None else weight.copies))


def _directions(master: Any, data: Any, scale: Any, back: Any, back_scale: Any) -> tuple[Any, Any]:
    """A weight's ``(values, scales)`` forward and backward."""
    return ((master, None), (master.mT, None)) if data is None else ((data, scale), (back, back_scale))


def _first_order_only() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("An FP8 product has no second derivative. Use create_graph=False, or fp8=None.")


def grouped_mm(
    rows: Tensor,
    weight: Weight,
    offsets: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    recipe: Recipe,
    quantized: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """``rows @ weight.mT`` by groups. ``quantized`` holds the bytes and scales of ``rows``, if they exist already."""
    cast, grad_cast = fp8_recipe.activations(recipe), fp8_recipe.gradients(recipe)
    flip = weight.master is not None and is_transposed(weight.master)
    wgrad_casts = encode(cast, grad_cast) if flip else encode(grad_cast, cast)
    settings = (encode(cast, weight.cast), encode(grad_cast, weight.back_cast), wgrad_casts, flip, current_backend())
    given = (None, None) if quantized is None else quantized
    out: Tensor = _GroupedProduct.apply(rows, bias, *_flat(weight), *given, offsets, dtype, settings)
    return out


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        *weight, data, scale, offsets, dtype, ctx.settings = rest
        master, (ahead, back) = weight[0], _directions(*weight)
        trained = master is not None and master.requires_grad
        ctx.save_for_backward(rows if trained else None, offsets, *(back if rows.requires_grad else (None, None)))
        ctx.dtypes = (rows.dtype, None if bias is None else bias.dtype, None if master is None else master.dtype)
        left = (rows, None) if data is None else (data, scale)
        out: Tensor = ops.grouped_mm(*left, *ahead, offsets, bias, ctx.settings[0], dtype, ctx.settings[-1])
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        _first_order_only()
        rows, offsets, back, back_scale = ctx.saved_tensors
        _, casts, wgrad_casts, flip, backend = ctx.settings
        d_rows = d_bias = d_weight = None
        if ctx.needs_input_grad[0]:
            d_rows = ops.grouped_mm(d_out, None, back, back_scale, offsets, None, casts, ctx.dtypes[0], backend)
        if ctx.needs_input_grad[1]:
            d_bias = group_sum(d_out, offsets, ctx.dtypes[1], backend)
        if ctx.needs_input_grad[2]:
            a, b = (rows, d_out) if flip else (d_out, rows)
            d_weight = ops.grouped_wgrad(a, b, offsets, wgrad_casts, ctx.dtypes[2], backend)
            d_weight = d_weight.mT if flip else d_weight
        return d_rows, d_bias, d_weight, *[None] * 9


def fused(
    tokens: Tokens,
    weights: Tensor,
    w_in: Weight,
    w_out: Weight,
    b_in: Tensor | None,
    b_out: Tensor | None,
    plan: Plan,
    activation: activations.Activation,
    recipe: Recipe,
    recompute: bool,
) -> Tensor:
    """The layer on one rank. Backward keeps the tokens in FP8 only."""
    cast, grad_cast = fp8_recipe.activations(recipe), fp8_recipe.gradients(recipe)
    keep_pre = needs_grad(tokens.source, weights, w_in.master, w_out.master, b_in, b_out) and not recompute
    settings = (
        encode(cast, w_in.cast, w_out.cast),
        encode(cast, grad_cast, w_in.cast, w_in.back_cast, w_out.back_cast),
        activations.encode(activation),
        keep_pre,
        current_backend(),
    )
    layout = (plan.offsets, plan._row_of_route, plan._route_of_row)
    y: Tensor = _FusedLayer.apply(*tokens, weights, b_in, b_out, *_flat(w_in), *_flat(w_out), *layout, settings)
    return y


class _FusedLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor, scale: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        biases, w_in, w_out, layout, ctx.settings = rest[:2], rest[2:7], rest[7:12], rest[12:15], rest[15]
        casts, _, activation, keep_pre, backend = ctx.settings
        (first, back_in), (second, back_out) = _directions(*w_in), _directions(*w_out)
        y: Tensor
        y, pre = ops.moe_forward(
            data, scale, weights, *first, *second, *biases, *layout, casts, activation, x.dtype, keep_pre, backend
        )
        kept, again = (pre, (None, None)) if keep_pre else (None, first)
        ctx.save_for_backward(kept, data, scale, weights, *again, *back_in, *back_out, *biases, *layout)
        masters = (w_in[0], w_out[0])
        ctx.transposed = [master is not None and is_transposed(master) for master in masters]
        ctx.dtypes = [x.dtype if master is None else master.dtype for master in masters]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _first_order_only()
        _, casts, activation, _, backend = ctx.settings
        needs = [ctx.needs_input_grad[place] for place in _DIFFERENTIABLE]
        grads = ops.moe_backward(dy, *ctx.saved_tensors, casts, activation, needs, ctx.transposed, *ctx.dtypes, backend)
        flips = (False, False, *ctx.transposed, False, False)
        result: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for place, grad, need, flip in zip(_DIFFERENTIABLE, grads, needs, flips, strict=True):
            if need:
                result[place] = grad.mT if flip else grad
        return tuple(result)


def unfused(
    tokens: Tokens,
    weights: Tensor,
    w_in: Weight,
    w_out: Weight,
    b_in: Tensor | None,
    b_out: Tensor | None,
    plan: Plan,
    activation: Callable[[Tensor], Tensor],
    recipe: Recipe,
) -> Tensor:
    """The same layer from separate products, for any activation. ``tokens.source`` must hold their values."""
    index, dtype = (plan._row_of_route, plan._route_of_row, current_backend()), tokens.source.dtype
    rows, data, scale = (gather(part, *index) for part in tokens)
    pre = grouped_mm(rows, w_in, plan.offsets, b_in, dtype, recipe, (data, scale))
    hidden = activation(pre)
    width = (w_out.master if w_out.copies is None else w_out.copies.data).shape[2]  # type: ignore[union-attr]
    checks.floating("the result of activation", hidden, "R, F")
    checks.size("The result of activation", hidden.shape[0], "rows", pre.shape[0], "its input has")
    checks.size("The result of activation", hidden.shape[1], "columns", width, "w_out's F is")
    # Padding would take part in the weight gradient's scales, and results would depend on align.
    hidden = hidden.to(dtype).masked_fill((plan._route_of_row < 0)[:, None], 0)
    y: Tensor = gather_sum(grouped_mm(hidden, w_out, plan.offsets, b_out, dtype, recipe), weights, *index)
    return y
