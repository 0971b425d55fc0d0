"""Runs a module of transformers' experts interface on its own parameters, as they are stored."""

from typing import Any

import torch
from torch import Tensor

from ep_ops import _writes
from ep_ops._grouped import grouped_mm
from ep_ops._moe import run_layer
from ep_ops._plan import Plan
from ep_ops._planning import make_plan
from ep_ops._tokens import combine, dispatch
from ep_ops.fp8 import QuantizedTensor
from ep_ops.integrations._customized import intercepting_class
from ep_ops.integrations.transformers._fp8 import quantized_weight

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
    autocast = torch.is_autocast_enabled(x.device.type)
    tokens = x if autocast else x.to(w_in.dtype)
    # The loader leaves a projection unquantized if the blocks do not divide it. The fused op would quantize both.
    same_format = isinstance(w_in, QuantizedTensor) == isinstance(w_out, QuantizedTensor)
    if same_format and not experts.has_post_expert_norm:
        parameters = (w_in, w_out, b_in, b_out)
        y = run_layer(tokens, plan, topk_weights, parameters, gate, None, False, None, (None, None), x_stays=True)
        return _writes.watch_dtensors(y, tokens, topk_weights, *parameters).to(x.dtype)
    pre = grouped_mm(dispatch(tokens, plan), w_in.mT, plan.offsets, bias=b_in)
    out = grouped_mm(gate(pre).to(pre.dtype if autocast else w_out.dtype), w_out.mT, plan.offsets, bias=b_out)
    if experts.has_post_expert_norm:
        out = experts._apply_post_expert_norm(out, expert_of_row(plan))
    return combine(out, plan, topk_weights).to(x.dtype)


def expert_of_row(plan: Plan) -> Tensor:
    """``[R]``, each row's local expert. Rows past the last group, which nothing reads, get the last expert."""
    rows = torch.arange(plan.num_rows, dtype=plan.offsets.dtype, device=plan.offsets.device)
    return torch.bucketize(rows, plan.offsets, right=True).clamp(max=plan.offsets.shape[0] - 1)


def _projection(experts: Any, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A view ``[e, out, in]`` of the weight, and its bias. A quantized weight stands in for ``dtype``."""
    weight = getattr(experts, name)
    if (kind := intercepting_class(weight)) is not None:
        raise NotImplementedError(
            f"{name} is a {kind}, a tensor subclass whose own GEMM experts_implementation='ep_ops' would bypass. "
            "Use experts_implementation='grouped_mm' or 'eager', which also work with ep_implementation='ep_ops'."
        )
    if weight.element_size() == 1:
        weight = quantized_weight(experts, name, dtype)
    elif experts.is_transposed:
        weight = weight.mT
    return weight, getattr(experts, f"{name}_bias").to(weight.dtype) if experts.has_bias else None
