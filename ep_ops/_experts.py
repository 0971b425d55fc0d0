"""One rank's experts: their arguments checked and cast once, and the call that multiplies tokens by them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ep_ops import _callable
from ep_ops._arguments import autocast, autocast_dtype, needs_grad
from ep_ops._backend import current_backend
from ep_ops._grad_into import GradInto
from ep_ops._ops import gemm, moe
from ep_ops._plan import Plan
from ep_ops._weights.fp8 import Copies, as_operand, recipe_for
from ep_ops._weights.operand import QAT, in_host_memory, straight_through, weight_operand
from ep_ops.meta import checks, fp8_recipe
from ep_ops.meta.activation import NAMES, Activation, apply, encode
from ep_ops.meta.fp8_recipe import Recipe
from ep_ops.meta.operands import NO_LORA, Layer, LoRA, Operand, Routes, factors_of

Function = Callable[[Tensor], Tensor]
ActivationLike = str | Activation | Function

_NAMED = {name: Activation(name) for name in NAMES}


class Parameters(NamedTuple):
    """The experts' tensors, as the caller gave them. A module's parameters have these names too."""

    w_in: Tensor
    w_out: Tensor
    b_in: Tensor | None = None
    b_out: Tensor | None = None
    lora_a_in: Tensor | None = None
    lora_b_in: Tensor | None = None
    lora_a_out: Tensor | None = None
    lora_b_out: Tensor | None = None


class Settings(NamedTuple):
    """The other arguments that describe the experts."""

    activation: Activation | Function
    fp8: str | Recipe | None = None
    recompute: bool = False
    lora_scale: float | Tensor = 1.0  # a module's is a tensor, because it is in the state_dict
    in_copies: Copies | None = None  # a module's cached FP8 copies of this rank's w_in
    out_copies: Copies | None = None
    grad_into: GradInto | None = None
    qat: QAT | None = None


class LocalExperts(NamedTuple):
    """What :func:`prepare` makes of those."""

    w_in: Operand
    w_out: Operand
    b_in: Tensor | None
    b_out: Tensor | None
    lora: LoRA
    scale_tensor: Tensor | None
    activation: Activation | Function
    recipe: Recipe | None
    recompute: bool
    backend: str
    hidden_groups: tuple[str, ...]  # the process groups that F is sharded over
    on_host: bool  # the weights are in host memory, and the tokens on a GPU

    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.w_in.tensor, self.w_out.tensor, self.b_in, self.b_out, *factors_of(self.lora)

    def tokens(self, x: Tensor) -> Operand:
        """``x`` as the first GEMM takes it."""
        if self.recipe is None:
            return Operand(x)
        return gemm.quantized(x, fp8_recipe.activations(self.recipe), self.backend)

    def run(self, plan: Plan, x: Operand, topk_weights: Tensor, borrowed: bool, delay: Tensor | None = None) -> Tensor:
        """``[T, D]``, each token's weighted sum over these experts. ``borrowed`` is as in ``_callable.run``."""
        routes, device = plan._routes, x.tensor.device if self.on_host else None
        if self.on_host:
            routes, x, topk_weights = (
                Routes(*[part.cpu() for part in routes]),
                Operand(x.tensor.cpu()),
                topk_weights.cpu(),
            )
        activation, grad_format = self.activation, None if self.recipe is None else fp8_recipe.gradients(self.recipe)
        name = encode(activation) if isinstance(activation, Activation) else ""
        tensors = x, topk_weights, self.w_in, self.w_out, self.b_in, self.b_out, routes
        layer = Layer(*tensors, name, grad_format, lora=self.lora, scale_tensor=self.scale_tensor, delay=delay)
        if isinstance(activation, Activation):
            keep_pre = not self.recompute and needs_grad(x.tensor, topk_weights, *self.parameters())
            y, _ = moe.fused(layer, keep_pre, self.backend)
        else:
            y = _callable.run(layer, activation, plan._exchanges, borrowed, self.recompute, self.backend)
        return y.to(device) if self.on_host else y


def prepare(given: Parameters, settings: Settings, x: Tensor, hidden_groups: tuple[str, ...]) -> LocalExperts:
    """Apply autocast to plain local tensors, read quantized ones, and check that all fit the tokens ``x``."""
    activation, scale = settings.activation, settings.lora_scale
    recipe = recipe_for(settings.fp8, given.w_in, given.w_out)
    cast = autocast_dtype(x)
    first_weight, second_weight = (given.w_in, given.w_out) if settings.qat is None else _packed(given, settings.qat)
    if settings.qat is not None and hidden_groups:
        raise ValueError("Packed weights are sharded by expert only, so prepare_qat does not go with weight_mesh.")
    w_in, in_operand, in_converted = weight_operand("w_in", first_weight, "e, 2F, D", recipe, cast)
    w_out, out_operand, out_converted = weight_operand("w_out", second_weight, "e, D, F", recipe, cast)
    on_host = in_operand.data is not None and in_host_memory(in_operand, x)
    if on_host:  # all else that the experts read goes there too, and is checked against that
        x = x.new_empty((0, x.shape[1]), device="cpu")
        small = [None if part is None else part.to("cpu", cast or part.dtype) for part in given[2:]]
        given, scale = Parameters(given.w_in, given.w_out, *small), scale.cpu() if isinstance(scale, Tensor) else scale
    b_in, b_out = (given.b_in, given.b_out) if cast is None else (autocast(given.b_in), autocast(given.b_out))
    checks.float_dtype("x", x.dtype)
    if recipe is not None:
        checks.fp8_result_dtype("The dtype of x", x.dtype)
    gated = activation.gated if isinstance(activation, Activation) else None
    checks.expert_weights(x, w_in, w_out, b_in, b_out, gated, (in_converted, out_converted))
    lora = NO_LORA
    if given.lora_a_in is not None or given.lora_a_out is not None:
        first = autocast(given.lora_a_in), autocast(given.lora_b_in)
        second = autocast(given.lora_a_out), autocast(given.lora_b_out)
        checks.factors("in", *first, w_in, x)
        checks.factors("out", *second, w_out, x)
        lora = LoRA(*first, *second, 1.0 if isinstance(scale, Tensor) else float(scale))
        if recipe is not None and isinstance(activation, Activation):
            activation = functools.partial(_in_fp32, activation)  # the fused FP8 kernels take no factors
    if recipe is not None:
        in_operand = as_operand(w_in, fp8_recipe.weights(recipe), settings.in_copies)
        out_operand = as_operand(w_out, fp8_recipe.weights(recipe), settings.out_copies)
    if (into := settings.grad_into) is not None:
        in_operand, out_operand = into.attached("w_in", in_operand), into.attached("w_out", out_operand)
    scale_tensor = scale if isinstance(scale, Tensor) else None
    options = activation, recipe, settings.recompute, current_backend(), hidden_groups, on_host
    return LocalExperts(in_operand, out_operand, b_in, b_out, lora, scale_tensor, *options)


def _packed(given: Parameters, qat: QAT) -> tuple[Operand, Operand]:
    return straight_through("w_in", given.w_in, qat), straight_through("w_out", given.w_out, qat)


def resolve_activation(activation: ActivationLike) -> Activation | Function:
    """An ``activation`` argument, with a name turned into its :class:`Activation`."""
    if isinstance(activation, str):
        return _NAMED[activation] if activation in _NAMED else Activation(activation)
    if not isinstance(activation, Activation) and not callable(activation):
        raise TypeError(f"activation must be a name, an Activation or a callable, but it is {activation!r}.")
    return activation


def _in_fp32(activation: Activation, pre: Tensor) -> Tensor:
    return apply(activation, pre.float())
