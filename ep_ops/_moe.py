"""``fused_moe``: dispatch, both expert GEMMs, the activation and combine."""

from torch import Tensor

from ep_ops import _grad_into, _tokens
from ep_ops._arguments import autocast, is_dtensor
from ep_ops._distributed import layer as distributed
from ep_ops._distributed import shared_parameters
from ep_ops._distributed.deferred import AnyPlan
from ep_ops._experts import ActivationLike, Function, Parameters, Settings, prepare, resolve_activation
from ep_ops._plan import Plan, PlanBase
from ep_ops._weights import writes
from ep_ops.meta import checks
from ep_ops.meta.activation import Activation
from ep_ops.meta.fp8_recipe import Recipe
from ep_ops.meta.operands import LoRA, factors_of


class OnLocalTokens:
    """A ``shared`` function that takes this rank's part of a DTensor, and so can run while tokens are in flight."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)


def fused_moe(
    x: Tensor,
    plan: AnyPlan,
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
    grad_into: tuple[Tensor | None, Tensor | None] | None = None,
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
        grad_into: buffers with the shapes of ``w_in`` and ``w_out``, in fp32 or their dtype. Backward adds the weights'
            gradients there, and leaves ``.grad`` alone.
    """
    parameters, lora_scale = Parameters(w_in, w_out, b_in, b_out), 1.0
    if lora is not None:
        checks.lora(lora)
        parameters, lora_scale = Parameters(w_in, w_out, b_in, b_out, *factors_of(lora)), lora.scale
    into = None if grad_into is None else _grad_into.checked(grad_into, w_in, w_out, ("grad_into[0]", "grad_into[1]"))
    settings = Settings(resolve_activation(activation), fp8, recompute, lora_scale, grad_into=into)
    if isinstance(plan, PlanBase) and plan._mesh is not None:
        from ep_ops._distributed import dtensor

        with dtensor.summed_over_tokens(activation, plan, dtensor.mean_factor(plan)):
            y, _ = run_layer(x, plan, topk_weights, parameters, settings, shared)
    else:
        y, _ = run_layer(x, plan, topk_weights, parameters, settings, shared)
    return writes.watch_dtensors(y, x, topk_weights, *parameters)


def run_layer(
    x: Tensor,
    plan: AnyPlan,
    topk_weights: Tensor,
    parameters: Parameters,
    settings: Settings,
    shared: Function | None = None,
    *,
    x_stays: bool = False,
) -> tuple[Tensor, list[Plan]]:
    """:func:`fused_moe`, for the modules too. It also returns the plan, or of a deferred plan, each chunk's.

    ``x_stays`` promises that nothing writes to ``x`` before backward.
    """
    is_local = isinstance(shared, OnLocalTokens)
    shared = None if shared is None else _checked_shared(shared)
    if shared is not None and not is_local and is_dtensor(x):  # its parameters are DTensors too, so it needs x as it is
        y, plans = run_layer(x, plan, topk_weights, parameters, settings)
        return y + shared(x), plans
    _tokens.check_plan(plan)
    given = _tokens.local_tokens("x", x, plan, "T, D")
    x, topk_weights = autocast(given), _tokens.local_tokens("topk_weights", topk_weights, plan, "T, K")
    hidden_groups: tuple[str, ...] = ()
    if [tensor for tensor in parameters if tensor is not None and is_dtensor(tensor)]:
        from ep_ops._distributed import dtensor

        parameters, settings, hidden_groups = dtensor.local_experts(parameters, settings, plan)
    experts = prepare(parameters, settings, x, hidden_groups)
    checks.local_experts("w_in", experts.w_in.tensor, plan._local_experts, plan._ranks)
    if plan._mesh is not None and not isinstance(settings.activation, Activation):
        shared_parameters.refuse_closures(settings.activation, plan, x, experts.w_in.tensor.shape[1])

    tokens = experts.tokens(x)
    if plan._group is not None and plan._exchanges:
        y, plans = distributed.run_with_exchange(plan, experts, tokens, topk_weights, shared)
        return _tokens.placed(y, plan), plans
    assert isinstance(plan, Plan)
    borrowed = not x_stays and x is given
    if plan._group is None and not hidden_groups:
        y = experts.run(plan, tokens, topk_weights, borrowed)
    else:
        y = distributed.multiply(plan, experts, tokens, topk_weights, borrowed)
    return _tokens.placed(y if shared is None else y + shared(x), plan), [plan]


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
