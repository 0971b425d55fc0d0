"""Packed weights as tensors: ``PackedTensor``, torchao's tensors, and the operand that either gives a GEMM."""

from ep_ops._packed import tensor_ops  # noqa: F401  (it fills PackedTensor's table of aten ops)
from ep_ops._packed.operand import weight_operand
from ep_ops._packed.tensor import PackedTensor

__all__ = ["PackedTensor", "weight_operand"]
