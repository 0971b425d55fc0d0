"""Runs a module of transformers' experts interface on its own parameters, as they are stored."""

from typing import Any

import torch
from torch import Tensor

from ep_ops._grouped import grouped_mm
from ep_ops._moe import fused_moe
from ep_ops._plan import Plan
from ep_ops._planning import make_plan
from ep_ops._tokens import combine, dispatch
from ep_ops.fp8 import QuantizedTensor
from ep_ops.integrations.transformers._activations import known_activation

NAME = "ep_ops"


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The interface's forward. The argument names are transformers', since models may pass them by keyword."""
    plan = make_plan(routes(top_k_index, self.num_experts), self.num_experts)
    return run_experts(self, hidden_states, plan, top_k_weights)


def routes(top_k_index: Tensor, num_experts: int) -> Tensor:
    """transformers spells no route as ``num_experts``."""
    return top_k_index.masked_fill(top_k_index == num_experts, -1)


def run_experts(experts: Any, x: Tensor, plan: Plan, topk_weights: Tensor) -> Tensor:
    """The layer's output for any plan, local or across ranks, in the dtype of ``x``."""
    w_in, b_in = _projection(experts, "gate_up_proj" if experts.has_gate else "up_proj", x.dtype)
    w_out, b_out = _projection(experts, "down_proj", x.dtype)
    gate = experts._apply_gate if experts.has_gate else experts.act_fn
    # Some models keep their norms in fp32, so the tokens can be wider than the weights.
    tokens = x if torch.is_autocast_enabled(x.device.type) else x.to(w_in.dtype)
    if not experts.has_post_expert_norm:
        known = known_activation(experts)
        activation = gate if known is None else known
        y = fused_moe(tokens, plan, topk_weights, w_in, w_out, activation=activation, b_in=b_in, b_out=b_out)
        return y.to(x.dtype)
    pre = grouped_mm(dispatch(tokens, plan), w_in.mT, plan.offsets, bias=b_in)
    out = grouped_mm(gate(pre).to(pre.dtype), w_out.mT, plan.offsets, bias=b_out)
    return combine(experts._apply_post_expert_norm(out, expert_of_row(plan)), plan, topk_weights).to(x.dtype)


def expert_of_row(plan: Plan) -> Tensor:
    """``[R]``, each row's local expert. Rows past the last group, which nothing reads, get the last expert."""
    rows = torch.arange(plan.num_rows, dtype=plan.offsets.dtype, device=plan.offsets.device)
    return torch.bucketize(rows, plan.offsets, right=True).clamp(max=plan.offsets.shape[0] - 1)


def _projection(experts: Any, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A view ``[e, out, in]`` of the weight, and its bias. A quantized weight stands in for ``dtype``."""
    weight = getattr(experts, name)
    if weight.element_size() == 1:
        weight = quantized_weight(experts, name, dtype)
    bias = getattr(experts, f"{name}_bias").to(weight.dtype) if experts.has_bias else None
    return weight.mT if experts.is_transposed else weight, bias


def quantized_weight(experts: Any, name: str, dtype: torch.dtype) -> QuantizedTensor:
    """The FP8 parameter ``name`` with its scales, standing in for a weight in ``dtype``."""
    qdata, scale = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
    if not qdata.is_floating_point():
        raise NotImplementedError(
            f"{name} holds packed FP4 values, but experts_implementation='ep_ops' multiplies FP8. "
            "Use experts_implementation='grouped_mm' or 'deepgemm'."
        )
    if experts.activation_scheme != "dynamic":
        raise NotImplementedError(
            f"activation_scheme is {experts.activation_scheme!r}, but experts_implementation='ep_ops' computes the "
            "activations' scales itself. Use experts_implementation='eager' to keep the stored ones."
        )
    rows, columns = (-1, -1) if experts.block_size is None else experts.block_size
    if scale.shape[1] == 2 and (rows == -1 or qdata.shape[1] <= rows):
        rows = qdata.shape[1] // 2  # gate and up were quantized apart, so even a single block has two scales
    return QuantizedTensor(qdata, scale, (rows, columns), dtype=dtype)
