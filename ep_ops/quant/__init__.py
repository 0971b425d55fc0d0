"""Experts in four or eight bits. Their weights are frozen, and activations keep their dtype."""

from ep_ops._weights.packed import PackedTensor
from ep_ops.quant._experts import prepare_qat, quantize_experts
from ep_ops.quant._quantize import quantize

__all__ = ["PackedTensor", "prepare_qat", "quantize", "quantize_experts"]

_load = PackedTensor._load  # stored files name it here
