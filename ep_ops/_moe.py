"""``fused_moe``: dispatch, both expert products, the activation and combine."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ep_ops import _replicas, _tokens
from ep_ops._autocast import autocast
from ep_ops._backend import current_backend
from ep_ops._exchange import is_dtensor, needs_grad
from ep_ops._ops import moe
from ep_ops._plan import Plan
from ep_ops.fp8 import QuantizedTensor, Recipe, _layer, _wire
from ep_ops.fp8._functions import check_result_dtype
from ep_ops.fp8._operands import Tokens, as_tokens, for_checks, recipe_for
from ep_ops.meta import checks
from ep_ops.meta.activation import NAMES, Activation, encode

Layer = Callable[[Tensor], Tensor]
ActivationLike = str | Activation | Layer

_NAMED = {name: Activation(name) for name in NAMES}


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
    shared: Layer | None = None,
) -> Tensor:
    """``y[t] = sum_k topk_weights[t, k] * expert[topk_ids[t, k]](x[t])``, for ``x [T, D]``.

    Args:
        w_in: ``[e, 2F, D]``, the gate half first; ``[e, F, D]`` if the activation has no gate.
        w_out: ``[e, D, F]``.
        activation: ``"swiglu"``, ``"geglu"``, ``"relu2"``, ``"gelu"`` or an :class:`Activation`. Any callable from
            ``[R, 2F]`` to ``[R, F]`` works too, through the separate ops.
        b_in: ``[e, 2F]``.
        b_out: ``[e, D]``.
        fp8: ``"rowwise"``, ``"blockwise"``, ``"mxfp8"`` or a :class:`ep_ops.fp8.Recipe`. All products then take FP8
            operands, and tokens cross ranks as FP8. A weight that is a ``QuantizedTensor`` is frozen, and implies
            the recipe that matches its block.
        recompute: backward keeps the tokens and the pre-activation ``[R, 2F]``; with this, the tokens alone.
        shared: a shared expert, ``[T, D] -> [T, D]``, whose result is added. Across ranks it runs while the tokens
            are in flight, forward and backward.
    """
    parameters = (w_in, w_out, b_in, b_out)
    return run_layer(x, plan, topk_weights, parameters, activation, fp8, recompute, shared, (None, None))


def run_layer(
    x: Tensor,
    plan: Plan,
    topk_weights: Tensor,
    parameters: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    activation: ActivationLike,
    fp8: str | Recipe | None,
    recompute: bool,
    shared: Layer | None,
    cached: _layer.Cached,
) -> Tensor:
    """:func:`fused_moe`, given a module's FP8 copies of this rank's weights, if it has any."""
    activation = resolve_activation(activation)
    if shared is not None and is_dtensor(x):  # its parameters are DTensors too, so it needs x as it is
        return run_layer(x, plan, topk_weights, parameters, activation, fp8, recompute, None, cached) + shared(x)
    x = autocast(_tokens.local_tokens("x", x, plan, "T, D"))
    weights = _tokens.local_weights(topk_weights, plan)
    w_in, w_out, b_in, b_out = parameters
    hidden_groups: tuple[str, ...] = ()  # the groups that F is split over
    if is_dtensor(w_in) or is_dtensor(w_out) or is_dtensor(b_in) or is_dtensor(b_out):
        from ep_ops import _dtensor

        w_in, w_out, b_in, b_out, hidden_groups = _dtensor.local_experts(w_in, w_out, b_in, b_out, plan, activation)
    recipe = recipe_for(fp8, w_in, w_out)
    b_in, b_out = autocast(b_in), autocast(b_out)
    checks.float_dtype("x", x.dtype)
    if recipe is None:
        shapes = w_in, w_out = autocast(w_in), autocast(w_out)
    else:
        check_result_dtype("The dtype of x", x.dtype)
        shapes = for_checks("w_in", w_in, x), for_checks("w_out", w_out, x)
    checks.expert_weights(x, *shapes, b_in, b_out, activation.gated if isinstance(activation, Activation) else None)
    checks.local_experts("w_in", w_in, plan.offsets.shape[0], plan._ranks)

    def experts(tokens: Any, scales: Tensor) -> Tensor:
        source = _replicas.share(tokens if recipe is None else tokens.source, split)
        operands = (_replicas.share(scales, split), w_in, w_out, b_in, b_out)
        if recipe is None:
            part = _local_layer((source, *operands), plan, activation, recompute)
        else:
            tokens = Tokens(source, tokens.data, tokens.scale)
            part = _layer.local_layer(tokens, operands, plan, activation, recompute, recipe, cached)
        return _replicas.sum_parts(part, split)

    split = (*_tokens.replicas_of(plan), *hidden_groups)
    tokens: Any = x if recipe is None else as_tokens(x, recipe)
    exchange = _tokens.exchange_of(plan)
    if exchange is None:
        y = experts(tokens, weights)
        return _tokens.placed(y if shared is None else y + shared(x), plan)
    trained = [w for w in (w_in, w_out) if not isinstance(w, QuantizedTensor)]
    terms = (
        f"the call=fused_moe; fp8={_layer.terms(recipe)}; the dtype of topk_weights={weights.dtype}; "
        f"whether x needs a gradient={needs_grad(x)}; whether topk_weights needs a gradient={needs_grad(weights)}; "
        f"whether the experts need gradients={needs_grad(*trained, b_in, b_out)}"
    )
    if recipe is not None:
        tokens, extra = _wire.send(tokens, exchange, recipe, terms, shared)
    else:
        tokens, extra = (exchange.send(x, terms), None) if shared is None else exchange.send_during(x, terms, shared)
    y = exchange.send_back(experts(tokens, exchange.send(weights)))
    return _tokens.placed(y if extra is None else y + extra, plan)


def resolve_activation(activation: ActivationLike) -> Activation | Layer:
    """An ``activation`` argument, with a name turned into its :class:`Activation`."""
    if isinstance(activation, str):
        return _NAMED[activation] if activation in _NAMED else Activation(activation)
    if not isinstance(activation, Activation) and not callable(activation):
        raise TypeError(f"activation must be a name, an Activation or a callable, but it is {activation!r}.")
    return activation


def _local_layer(
    operands: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    plan: Plan,
    activation: Activation | Layer,
    recompute: bool,
) -> Tensor:
    layout = (plan.offsets, plan._row_of_route, plan._route_of_row)
    backend = current_backend()
    y: Tensor
    if isinstance(activation, Activation):
        keep_pre = needs_grad(*operands) and not recompute
        y, _ = moe.moe_forward(*operands, plan.counts, *layout, encode(activation), keep_pre, backend)
    elif recompute and needs_grad(*operands):
        from torch.utils.checkpoint import checkpoint

        y = checkpoint(moe.unfused, *operands, *layout, activation, backend, use_reentrant=False)
    else:
        y = moe.unfused(*operands, *layout, activation, backend)
    return y
