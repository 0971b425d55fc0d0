"""Folds LoRA's factors into a weight of :class:`Experts`."""

import torch
from torch import Tensor

from ep_ops._arguments import is_dtensor
from ep_ops._weights.fp8 import QuantizedTensor, frozen
from ep_ops._weights.operand import weight_operand
from ep_ops.lowering.reference.casts import multiplied


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
@torch.autocast("cuda", enabled=False)
def merged_weight(name: str, weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """``weight + scale * b @ a``, unquantized. It is a new tensor, because another layer may share ``weight``."""
    local, a, b = (tensor.to_local() if is_dtensor(tensor) else tensor for tensor in (weight, a, b))
    if isinstance(local, QuantizedTensor):
        operand = frozen(local)
    else:
        _, operand, _ = weight_operand(name, local, "e, m, n", None)
    merged = torch.empty(local.shape, dtype=local.dtype, device=local.device)
    for expert in range(len(merged)):  # one at a time, because the sum is computed in a wider dtype
        wide = multiplied(operand, expert)
        merged[expert] = torch.addmm(wide, b[expert].to(wide), a[expert].to(wide), alpha=scale)
    if not is_dtensor(weight):
        return merged
    from ep_ops._distributed import dtensor

    return dtensor.wrap(merged, weight.device_mesh, weight.placements, weight.shape)
