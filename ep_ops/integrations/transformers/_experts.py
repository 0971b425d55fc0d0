"""Runs a module of transformers' experts interface on its own parameters, as they are stored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ep_ops._arguments import is_dtensor
from ep_ops._distributed.deferred import AnyPlan
from ep_ops._distributed.planning import complete_plan
from ep_ops._experts import Parameters, Settings, resolve_activation
from ep_ops._moe import run_layer
from ep_ops._plan import Plan
from ep_ops._planning import make_plan
from ep_ops._weights import writes
from ep_ops._weights.operand import SUPPORTED, is_packed, packed_operand, straight_through
from ep_ops.fp8 import QuantizedTensor
from ep_ops.integrations._fallbacks import intercepting_class, transposed, unfused_moe
from ep_ops.integrations.transformers._fp8 import for_fp8_activations, multiplies_in_fp8, quantized_weight
from ep_ops.integrations.transformers._selection import FP8_ACTIVATIONS, InterfaceExperts
from ep_ops.meta.operands import NO_LORA, LoRA, factors_of

# Attributes that we add to the experts' module.
ADAPTERS = "_ep_ops_adapters"  # during a call through PEFT, a list of Adapter for each weight's name
APPLIED = "_ep_ops_applied"  # whether that call has used them
EXCHANGE = "_ep_ops_exchange"  # their ExpertParallel, with ep_implementation="ep_ops"


class Adapter(NamedTuple):
    """One of PEFT's adapters on one weight."""

    a: Tensor  # [e, r, in]
    b: Tensor  # [e, out, r]
    scale: float


def experts_forward(
    self: InterfaceExperts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The interface's forward. The argument names are transformers', since models may pass them by keyword."""
    if self._is_expert_parallel and not hasattr(self, EXCHANGE):
        sharded = [name for name, each in self.named_parameters(recurse=False) if each.shape[:1] == (self.num_experts,)]
        for path, module, _ in replicated_parameters(self, sharded):
            raise NotImplementedError(
                f"{type(module).__name__}.{path.rpartition('.')[2]} is trained and serves all experts, but "
                "transformers' own exchanges leave each rank with a part of its gradient. Use "
                "ep_implementation='ep_ops', or freeze it."
            )
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    if x.is_cuda and self.down_proj.is_cpu and is_packed(self.down_proj):  # in host memory, so the plan is made there
        x, ids, weights = x.cpu(), ids.cpu(), weights.cpu()
    y = run_experts(self, x, make_plan(routes(ids, self.num_experts), self.num_experts), weights)
    return y if x is hidden_states else y.to(hidden_states.device)


def replicated_parameters(experts: nn.Module, sharded: list[str]) -> list[tuple[str, nn.Module, Tensor]]:
    """The trained parameters that ``ep_plan`` does not cover, such as an activation's, each with its path and module.

    The caller names the experts' own ``sharded`` parameters, because transformers makes them plain tensors in a call.
    It marks the submodules that its plan covers with ``_is_hooked``.
    """
    return [
        (f"{path}.{name}".lstrip("."), module, parameter)
        for path, module in (experts.named_modules() if torch.is_grad_enabled() else ())
        for name, parameter in module._parameters.items()
        if parameter is not None and parameter.requires_grad and not is_dtensor(parameter)
        if not (name in sharded if module is experts else hasattr(module, "_is_hooked"))
    ]


def routes(top_k_index: Tensor, num_experts: int) -> Tensor:
    """The ids with -1 for "no route", for which transformers has ``num_experts``."""
    return top_k_index.masked_fill(top_k_index == num_experts, -1)


def run_experts(experts: InterfaceExperts, x: Tensor, plan: AnyPlan, topk_weights: Tensor) -> Tensor:
    """The layer's output for any plan, local or across ranks, in the dtype of ``x``."""
    in_name = "gate_up_proj" if experts.has_gate else "up_proj"
    w_in, b_in, in_dtype = _projection(experts, in_name, x.dtype)
    w_out, b_out, out_dtype = _projection(experts, "down_proj", x.dtype)
    stored = getattr(experts, in_name), experts.down_proj
    if getattr(experts, FP8_ACTIVATIONS, False) and multiplies_in_fp8(*stored):
        w_in, w_out = (for_fp8_activations(weight.mT if experts.is_transposed else weight) for weight in stored)
    gate = experts._apply_gate if experts.has_gate else experts.act_fn
    # Some models keep their norms in fp32, so the tokens can be wider than the weights.
    autocast = torch.is_autocast_enabled(x.device.type)
    tokens = x if autocast else x.to(in_dtype)
    lora = _lora(experts, in_name, tokens.dtype)
    parameters = Parameters(w_in, w_out, b_in, b_out, *factors_of(lora))
    qat = getattr(experts, "_ep_ops_qat", None)
    # The loader leaves a projection unquantized if the blocks do not divide it. The fused op would quantize both.
    same_format = isinstance(w_in, QuantizedTensor) == isinstance(w_out, QuantizedTensor)
    if same_format and not experts.has_post_expert_norm:
        settings = Settings(resolve_activation(gate), lora_scale=lora.scale, qat=qat)
        y, _ = run_layer(tokens, plan, topk_weights, parameters, settings, x_stays=True)
        return writes.watch_dtensors(y, tokens, topk_weights, *parameters).to(x.dtype)

    plan = complete_plan(plan, "these experts have a norm after them, or only one quantized weight")
    if qat is not None:
        w_in, w_out = straight_through(in_name, w_in, qat), straight_through("down_proj", w_out, qat)
        parameters = Parameters(w_in, w_out, *parameters[2:])  # type: ignore[arg-type]

    def activate(pre: Tensor) -> Tensor:
        return gate(pre).to(pre.dtype if autocast else out_dtype)

    def normalize(out: Tensor) -> Tensor:
        return experts._apply_post_expert_norm(out, expert_of_row(plan))

    postprocess = normalize if experts.has_post_expert_norm else None
    return unfused_moe(tokens, plan, topk_weights, parameters, activate, postprocess, lora.scale).to(x.dtype)


def _lora(experts: nn.Module, in_name: str, dtype: torch.dtype) -> LoRA:
    """PEFT's active adapters as one, whose rank is the sum of theirs. Scales that differ go into the factors."""
    adapters: dict[str, list[Adapter]] | None = getattr(experts, ADAPTERS, None)
    if not adapters:
        return NO_LORA
    setattr(experts, APPLIED, True)
    scales = [adapter.scale for each in adapters.values() for adapter in each]
    one_scale = all(scale == scales[0] for scale in scales)

    def factors(name: str) -> tuple[Tensor | None, Tensor | None]:
        if name not in adapters:
            return None, None
        first = [each.a if one_scale else each.a * each.scale for each in adapters[name]]
        second = [each.b for each in adapters[name]]
        a, b = (first[0], second[0]) if len(first) == 1 else (torch.cat(first, 1), torch.cat(second, 2))
        return a.to(dtype), b.to(dtype).contiguous()  # PEFT stores b with the experts innermost

    return LoRA(*factors(in_name), *factors("down_proj"), scales[0] if one_scale else 1.0)


def expert_of_row(plan: Plan) -> Tensor:
    """``[R]``, each row's local expert. Rows past the last group, which nothing reads, get the last expert."""
    rows = torch.arange(plan.num_rows, dtype=plan.offsets.dtype, device=plan.offsets.device)
    return torch.bucketize(rows, plan.offsets, right=True).clamp(max=plan.offsets.shape[0] - 1)


def _projection(experts: InterfaceExperts, name: str, dtype: torch.dtype) -> tuple[Any, Tensor | None, torch.dtype]:
    """A view ``[e, out, in]`` of the weight, its bias, and the dtype that it multiplies, which for FP8 is ``dtype``.

    A packed weight comes as an ``Operand``, because not all of torchao's tensors can be transposed.
    """
    weight = getattr(experts, name)
    packed = is_packed(weight)
    if not packed and (kind := intercepting_class(weight)) is not None:
        raise NotImplementedError(
            f"{name} is a {kind}, a tensor subclass whose own GEMM experts_implementation='ep_ops' would bypass. "
            "Use experts_implementation='grouped_mm' or 'eager', which also work with ep_implementation='ep_ops'. "
            + SUPPORTED
        )
    if weight.dtype.itemsize == 1:
        weight = quantized_weight(experts, name, dtype)
    else:
        dtype = weight.dtype
        if packed and not is_dtensor(weight):
            weight = packed_operand(name, weight, "e, m, n")
            assert weight is not None
        weight = transposed(weight) if experts.is_transposed else weight
    return weight, getattr(experts, f"{name}_bias").to(dtype) if experts.has_bias else None, dtype
