"""Runs a module of transformers' experts interface on its own parameters, as they are stored."""

from typing import Any

import torch
from torch import Tensor, nn

from ep_ops._arguments import is_dtensor
from ep_ops._distributed.planning import complete_plan
from ep_ops._experts import Parameters, Settings, resolve_activation
from ep_ops._grouped import grouped_mm
from ep_ops._moe import run_layer
from ep_ops._plan import Plan, PlanBase
from ep_ops._planning import make_plan
from ep_ops._tokens import combine, dispatch
from ep_ops._weights import writes
from ep_ops._weights.operand import SUPPORTED, is_packed, packed_operand
from ep_ops.fp8 import QuantizedTensor
from ep_ops.integrations._customized import intercepting_class
from ep_ops.integrations.transformers._fp8 import quantized_weight
from ep_ops.lowering.padding import fill_padding
from ep_ops.meta.operands import NO_LORA, LoRA, Operand, factors_of

# An attribute of the experts. During a call through PEFT it holds, by weight, the factors a and b and their scale.
ADAPTERS = "_ep_ops_adapters"
APPLIED = "_ep_ops_applied"  # whether that call has used them
EXCHANGE = "_ep_ops_exchange"  # an attribute of experts that have one


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The interface's forward. The argument names are transformers', since models may pass them by keyword."""
    if self._is_expert_parallel and not hasattr(self, EXCHANGE):
        sharded = [name for name, each in self.named_parameters(recurse=False) if each.shape[:1] == (self.num_experts,)]
        for module, name, _ in replicated_parameters(self, sharded):
            raise NotImplementedError(
                f"{type(module).__name__}.{name} is trained and serves all experts, but transformers' own exchanges "
                "leave each rank with a part of its gradient. Use ep_implementation='ep_ops', or freeze it."
            )
    plan = make_plan(routes(top_k_index, self.num_experts), self.num_experts)
    return run_experts(self, hidden_states, plan, top_k_weights)


def replicated_parameters(experts: nn.Module, sharded: list[str]) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """What this call trains that ``ep_plan`` does not cover, such as an activation's parameters.

    During a call, transformers replaces the experts' own ``sharded`` parameters by plain tensors.
    """
    return [
        (module, name, parameter)
        for module in (experts.modules() if torch.is_grad_enabled() else ())
        for name, parameter in module._parameters.items()
        if parameter is not None and parameter.requires_grad and not is_dtensor(parameter)
        if not (name in sharded if module is experts else hasattr(module, "_is_hooked"))
    ]


def routes(top_k_index: Tensor, num_experts: int) -> Tensor:
    """transformers spells no route as ``num_experts``."""
    return top_k_index.masked_fill(top_k_index == num_experts, -1)


def run_experts(experts: Any, x: Tensor, plan: PlanBase, topk_weights: Tensor) -> Tensor:
    """The layer's output for any plan, local or across ranks, in the dtype of ``x``."""
    names = ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    w_in, b_in, in_dtype = _projection(experts, names[0], x.dtype)
    w_out, b_out, out_dtype = _projection(experts, names[1], x.dtype)
    gate = experts._apply_gate if experts.has_gate else experts.act_fn
    # Some models keep their norms in fp32, so the tokens can be wider than the weights.
    autocast = torch.is_autocast_enabled(x.device.type)
    tokens = x if autocast else x.to(in_dtype)
    lora = _lora(experts, names, tokens.dtype)
    # The loader leaves a projection unquantized if the blocks do not divide it. The fused op would quantize both.
    same_format = isinstance(w_in, QuantizedTensor) == isinstance(w_out, QuantizedTensor)
    if same_format and not experts.has_post_expert_norm:
        parameters = Parameters(w_in, w_out, b_in, b_out, *factors_of(lora))
        settings = Settings(resolve_activation(gate), lora_scale=lora.scale)
        y, _ = run_layer(tokens, plan, topk_weights, parameters, settings, x_stays=True)
        return writes.watch_dtensors(y, tokens, topk_weights, *parameters).to(x.dtype)

    plan = complete_plan(plan, "these experts have a norm after them, or only one quantized weight")

    def project(rows: Tensor, weight: Any, bias: Tensor | None, a: Tensor | None, b: Tensor | None) -> Tensor:
        out = grouped_mm(rows, _transposed(weight), plan.offsets, bias=bias)
        if a is None or b is None:
            return out
        return out + grouped_mm(grouped_mm(rows, a.mT, plan.offsets) * lora.scale, b.mT, plan.offsets)

    pre = project(dispatch(tokens, plan), w_in, b_in, lora.a_in, lora.b_in)
    real = plan._route_of_row >= 0
    hidden = gate(fill_padding(pre, real)).to(pre.dtype if autocast else out_dtype)
    out = project(hidden, w_out, b_out, lora.a_out, lora.b_out)
    if experts.has_post_expert_norm:
        out = experts._apply_post_expert_norm(fill_padding(out, real), expert_of_row(plan))
    return combine(out, plan, topk_weights).to(x.dtype)


def _lora(experts: Any, names: tuple[str, str], dtype: torch.dtype) -> LoRA:
    """PEFT's active adapters. Several are one of a higher rank, and scales that differ go into the factors."""
    adapters = getattr(experts, ADAPTERS, None)
    if not adapters:
        return NO_LORA
    setattr(experts, APPLIED, True)
    scales = [scale for each in adapters.values() for _, _, scale in each]
    same = all(scale == scales[0] for scale in scales)
    factors: list[Any] = []
    for name in names:
        if name not in adapters:
            factors += [None, None]
            continue
        first = [a if same else a * scale for a, _, scale in adapters[name]]
        second = [b for _, b, _ in adapters[name]]
        a, b = (first[0], second[0]) if len(first) == 1 else (torch.cat(first, 1), torch.cat(second, 2))
        factors += [a.to(dtype), b.to(dtype).contiguous()]  # PEFT stores b with the experts innermost
    return LoRA(factors[0], factors[1], factors[2], factors[3], scales[0] if same else 1.0)


def expert_of_row(plan: Plan) -> Tensor:
    """``[R]``, each row's local expert. Rows past the last group, which nothing reads, get the last expert."""
    rows = torch.arange(plan.num_rows, dtype=plan.offsets.dtype, device=plan.offsets.device)
    return torch.bucketize(rows, plan.offsets, right=True).clamp(max=plan.offsets.shape[0] - 1)


def _transposed(weight: Any) -> Any:
    return weight.transposed() if isinstance(weight, Operand) else weight.mT


def _projection(experts: Any, name: str, dtype: torch.dtype) -> tuple[Any, Tensor | None, torch.dtype]:
    """A view ``[e, out, in]`` of the weight, its bias, and its dtype. An FP8 weight stands in for ``dtype``."""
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
        weight = packed_operand(name, weight, "e, m, n") if packed and not is_dtensor(weight) else weight
        weight = _transposed(weight) if experts.is_transposed else weight
    return weight, getattr(experts, f"{name}_bias").to(dtype) if experts.has_bias else None, dtype
