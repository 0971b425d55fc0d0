"""FP8: quantized tensors, their GEMM, the recipes that ``fp8=`` takes, and the weight cache."""

from ep_ops.fp8 import _tensor_ops  # noqa: F401  (it fills QuantizedTensor's table of aten ops)
from ep_ops.fp8._cache import cache_weights
from ep_ops.fp8._functions import mm, quantize
from ep_ops.fp8._tensor import QuantizedTensor
from ep_ops.fp8._tensor import _load as _load  # stored files name it here
from ep_ops.meta.fp8_recipe import Recipe

__all__ = ["QuantizedTensor", "Recipe", "cache_weights", "mm", "quantize"]
