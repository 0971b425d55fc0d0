"""``fused_moe``: dispatch, both expert GEMMs, the activation and combine."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ep_ops import _callable, _tokens
from ep_ops._arguments import autocast, is_dtensor, needs_grad
from ep_ops._backend import current_backend
from ep_ops._distributed import collectives, shared_parameters
from ep_ops._distributed import layer as _pipeline
from ep_ops._ops import gemm, moe
from ep_ops._plan import Plan
from ep_ops._weights import writes
from ep_ops._weights.fp8 import Copies, as_operand, recipe_for
from ep_ops._weights.operand import weight_operand
from ep_ops.meta import checks, fp8_recipe
from ep_ops.meta.activation import NAMES, Activation, apply, encode
from ep_ops.meta.exchange import Home, SameTokens
from ep_ops.meta.fp8_recipe import Recipe
from ep_ops.meta.operands import NO_LORA, Layer, LoRA, Operand, Routes

Function = Callable[[Tensor], Tensor]
ActivationLike = str | Activation | Function

_NAMED = {name: Activation(name) for name in NAMES}


class OnLocalTokens:
    """A ``shared`` function that takes this rank's part of a DTensor, and so can run while tokens are in flight."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)


def fused_moe(
    x: Tensor,
    plan: Plan,
    topk_weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    *,
    activation: ActivationLike = "swiglu",
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    fp8: str | Recipe | None = None,
    recompute: bool = False,
    shared: Function | None = None,
    lora: LoRA | None = None,
) -> Tensor:
    """The expert layer: ``y[t] = sum_k topk_weights[t, k] * expert[topk_ids[t, k]](x[t])``.

    ``x`` and ``y`` are ``[T, D]``, and ``plan`` is that of ``topk_ids``. Plain weights have ``x``'s dtype, unless
    autocast or ``fp8`` applies.

    Args:
        w_in, w_out: ``[e, 2F, D]``, gate half first (ungated: ``[e, F, D]``), and ``[e, D, F]``. Either may be frozen:
            a :class:`ep_ops.fp8.QuantizedTensor`, whose block implies a recipe; or, without ``fp8``, a
            :class:`ep_ops.quant.PackedTensor` or weight-only torchao tensor.
        activation: an :class:`Activation`, its name, or a callable from ``[R, 2F]`` to ``[R, F]``, fused if pointwise.
        b_in, b_out: ``[e, 2F]`` and ``[e, D]``.
        fp8: a :class:`ep_ops.fp8.Recipe` or its name. All GEMMs take FP8 operands, and tokens cross ranks as FP8.
        recompute: do not save the pre-activation ``[R, 2F]`` for backward.
        shared: a function on ``[T, D]`` whose result is added. It runs while tokens are in flight.
        lora: a :class:`LoRA`.
    """
    parameters = (w_in, w_out, b_in, b_out)
    arguments = (x, plan, topk_weights, parameters, activation, fp8, recompute, shared, (None, None), lora)
    if isinstance(plan, Plan) and plan._mesh is not None:
        from ep_ops._distributed import dtensor

        with dtensor.summed_over_tokens(activation, plan, dtensor.mean_factor(plan)):
            y, _ = run_layer(*arguments)
    else:
        y, _ = run_layer(*arguments)
    return writes.watch_dtensors(y, x, topk_weights, *parameters, *(lora or ()))


def run_layer(
    x: Tensor,
    plan: Plan,
    topk_weights: Tensor,
    parameters: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    activation: ActivationLike,
    fp8: str | Recipe | None,
    recompute: bool,
    shared: Function | None,
    cached: tuple[Copies | None, Copies | None],
    lora: LoRA | None = None,
    lora_scale: Tensor | None = None,
    x_stays: bool = False,
) -> tuple[Tensor, list[Plan]]:
    """:func:`fused_moe`, given a module's FP8 copies of this rank's weights, if it has any.

    ``lora_scale`` takes the place of ``lora.scale``. ``x_stays`` promises that nothing writes to ``x`` before backward.
    It also returns the plan, or of a draft, each chunk's.
    """
    activation = resolve_activation(activation)
    is_local = isinstance(shared, OnLocalTokens)
    shared = None if shared is None else _checked_shared(shared)
    if shared is not None and not is_local and is_dtensor(x):  # its parameters are DTensors too, so it needs x as it is
        y, plans = run_layer(
            x, plan, topk_weights, parameters, activation, fp8, recompute, None, cached, lora, lora_scale
        )
        return y + shared(x), plans
    given = _tokens.local_tokens("x", x, plan, "T, D")
    x = autocast(given)
    topk_weights = _tokens.local_weights(topk_weights, plan)
    if lora is None:
        lora = NO_LORA
    else:
        checks.lora(lora)
    tensors: Sequence[Any] = (*parameters, *lora[:4])
    hidden_groups: tuple[str, ...] = ()  # the groups that F is split over
    if any(is_dtensor(tensor) for tensor in tensors if tensor is not None):
        from ep_ops._distributed import dtensor

        tensors, hidden_groups = dtensor.local_experts(tensors, plan, activation)
    recipe = recipe_for(fp8, tensors[0], tensors[1])
    w_in, first, free_in = weight_operand("w_in", tensors[0], "e, 2F, D", recipe)
    w_out, second, free_out = weight_operand("w_out", tensors[1], "e, D, F", recipe)
    b_in, b_out = autocast(tensors[2]), autocast(tensors[3])
    checks.float_dtype("x", x.dtype)
    if recipe is not None:
        checks.fp8_result_dtype("The dtype of x", x.dtype)
    gated = activation.gated if isinstance(activation, Activation) else None
    checks.expert_weights(x, w_in, w_out, b_in, b_out, gated, (free_in, free_out))
    checks.local_experts("w_in", w_in, plan.offsets.shape[0], plan._ranks)
    if plan._mesh is not None and not isinstance(activation, Activation):
        shared_parameters.refuse_closures(activation, plan, x, w_in.shape[1])
    adapted = lora.a_in is not None or lora.a_out is not None
    if adapted:
        a_in, up, a_out, down = [autocast(factor) for factor in tensors[4:]]
        lora = LoRA(a_in, up, a_out, down, float(lora.scale))
        checks.factors("in", lora.a_in, lora.b_in, w_in, x)
        checks.factors("out", lora.a_out, lora.b_out, w_out, x)

    backend, tokens, grad_format = current_backend(), Operand(x), None
    if recipe is not None:
        tokens, grad_format = gemm.quantized(x, fp8_recipe.activations(recipe), backend), fp8_recipe.gradients(recipe)
        first, second = [
            as_operand(w, fp8_recipe.weights(recipe), c) for w, c in zip((w_in, w_out), cached, strict=True)
        ]
    trained = (first.tensor, second.tensor, b_in, b_out, *lora[:4])
    if recipe is not None and adapted and isinstance(activation, Activation):
        activation = functools.partial(_in_fp32, activation)  # the FP8 kernels take no factors
    name = encode(activation) if isinstance(activation, Activation) else ""
    split: tuple[str | SameTokens, ...] = (*plan._same_tokens, *hidden_groups)  # each computes a partial sum
    exchanged, layer_number = plan._exchanges, plan._layer

    def experts(routes: Routes, tokens: Operand, weights: Tensor, home: Home | None) -> Tensor:
        if split:
            tokens = Operand(
                collectives.copy_to_groups(tokens.tensor, split, layer_number), tokens.format, tokens.data, tokens.scale
            )
            weights, home = collectives.copy_to_groups(weights, split, layer_number), None
        layer = Layer(
            tokens, weights, first, second, b_in, b_out, routes, name, grad_format, None, lora, home, lora_scale
        )
        if isinstance(activation, Activation):
            y, _ = moe.fused(layer, not recompute and needs_grad(tokens.tensor, weights, *trained), backend)
        else:
            borrowed = not x_stays and not exchanged and x is given
            with shared_parameters.summed_over(activation, plan._same_tokens, layer=layer_number):
                y = _callable.run(layer, activation, exchanged, borrowed, recompute, backend)
        return collectives.sum_over_groups(y, split, layer_number) if split else y

    if not exchanged:
        y = experts(plan._routes, tokens, topk_weights, None)
        return _tokens.placed(y if shared is None else y + shared(x), plan), [plan]
    fields: dict[str, object] = {
        "fp8": None if recipe is None else f"{recipe.name} in {fp8_recipe.activations(recipe).element}",
        "the dtype of topk_weights": topk_weights.dtype,
        "whether x needs a gradient": needs_grad(x),
        "whether topk_weights needs a gradient": needs_grad(topk_weights),
        "whether the experts need gradients": needs_grad(*trained),
    }
    if recipe is not None:  # the bytes do not show it
        fields["the dtype of x"] = x.dtype
    y, plans = _pipeline.run(plan, tokens, topk_weights, fields, experts, shared)
    return _tokens.placed(y, plan), plans


def _in_fp32(activation: Activation, pre: Tensor) -> Tensor:
    return apply(activation, pre.float())


def _checked_shared(shared: Function) -> Function:
    if not callable(shared):
        raise TypeError(f"shared must be a function from [T, D] to [T, D], but it is a {type(shared).__name__}.")

    def run(x: Tensor) -> Tensor:
        result = shared(x)
        checks.floating("The result of shared", result, "T, D")
        checks.same_device("The result of shared", result, "x", x)
        checks.size("The result of shared", result.shape[0], "tokens", x.shape[0], "x has")
        checks.size("The result of shared", result.shape[1], "columns", x.shape[1], "x has")
        return result

    return run


def resolve_activation(activation: ActivationLike) -> Activation | Function:
    """An ``activation`` argument, with a name turned into its :class:`Activation`."""
    if isinstance(activation, str):
        return _NAMED[activation] if activation in _NAMED else Activation(activation)
    if not isinstance(activation, Activation) and not callable(activation):
        raise TypeError(f"activation must be a name, an Activation or a callable, but it is {activation!r}.")
    return activation
