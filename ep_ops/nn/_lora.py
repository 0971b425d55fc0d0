"""LoRA's factors as parameters of :class:`Experts`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ep_ops._arguments import is_dtensor
from ep_ops._weights.fp8 import QuantizedTensor, frozen
from ep_ops._weights.operand import weight_operand
from ep_ops.lowering.reference.casts import multiplied
from ep_ops.lowering.torch_private.compat import is_under_fsdp
from ep_ops.meta import checks, sizes
from ep_ops.meta.operands import FACTORS
from ep_ops.nn._init import init_experts_

_PAIRS = {"w_in": FACTORS[:2], "w_out": FACTORS[2:]}


def add_factors(experts: Any, rank: int, alpha: float) -> None:
    checks.integer("rank", rank, 1, sizes.MAX_ROWS)
    if isinstance(alpha, bool) or not isinstance(alpha, (int, float)) or not math.isfinite(alpha):
        raise ValueError(f"alpha is {alpha!r}; it must be a finite number.")
    if experts._lora_scale is not None:
        raise ValueError("These experts already have LoRA. Call merge_lora() first.")
    if is_under_fsdp(experts):
        raise ValueError("FSDP would not manage parameters that come after it. Call add_lora before fully_shard.")
    factors = {}
    for name, pair in _PAIRS.items():
        weight = getattr(experts, name)
        slots, out, width = weight.shape
        for factor, shape in zip(pair, ((slots, rank, width), (slots, out, rank)), strict=True):
            factors[factor] = experts._layout.placed(
                factor, torch.empty(shape, dtype=weight.dtype, device="meta"), weight
            )
    for parameter in experts.parameters(recurse=False):
        parameter.requires_grad_(False)
    for name, factor in factors.items():
        experts.register_parameter(name, nn.Parameter(factor))
    experts._lora_scale = alpha / rank
    add_scale(experts)
    reset_factors(experts)


def add_scale(experts: Any) -> None:
    scale = torch.full((), experts._lora_scale, dtype=torch.float64, device=experts.lora_a_in.device)
    experts.register_buffer("lora_scale", scale)


@torch.no_grad()
def reset_factors(experts: Any) -> None:
    for a, b in _PAIRS.values() if experts._lora_scale is not None else ():
        first = getattr(experts, a)
        init_experts_(first, max(first.shape[2], 1) ** -0.5, experts._layout.expert_of_slot())
        getattr(experts, b).zero_()


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
@torch.autocast("cuda", enabled=False)
def merge_factors(experts: Any) -> None:
    if experts._lora_scale is None:
        raise ValueError("These experts have no LoRA to merge. Call add_lora first.")
    if is_under_fsdp(experts):
        raise ValueError("FSDP manages these experts. Load their state_dict into a plain module, and merge that.")
    results = {name: _room(getattr(experts, name)) for name in _PAIRS}  # first, so that running out changes nothing
    for name, pair in _PAIRS.items():
        weight, result = getattr(experts, name), results[name]
        source, target, a, b = map(_local, (weight, result, *(getattr(experts, factor) for factor in pair)))
        values = (
            frozen(source) if isinstance(source, QuantizedTensor) else weight_operand(name, source, "e, m, n", None)[1]
        )
        for expert in range(len(target)):
            wide = multiplied(values, expert)
            target[expert] = torch.addmm(wide, b[expert].to(wide), a[expert].to(wide), alpha=float(experts.lora_scale))
        setattr(experts, name, nn.Parameter(result, requires_grad=False))
    for name in (*FACTORS, "lora_scale"):
        delattr(experts, name)
    experts._lora_scale = None


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def _room(weight: Any) -> Tensor:
    """Where the merged weight goes: never into the weight itself, which another layer may share."""
    local = _local(weight)
    plain = torch.empty(local.shape, dtype=local.dtype, device=local.device)
    if not is_dtensor(weight):
        return plain
    from ep_ops._distributed import dtensor

    return dtensor.wrap(plain, weight.device_mesh, weight.placements, weight.shape)
