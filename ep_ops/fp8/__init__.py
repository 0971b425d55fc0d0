"""FP8: quantized tensors, their GEMM, the recipes that ``fp8=`` takes, and the weight cache."""

from ep_ops._weights.fp8 import QuantizedTensor
from ep_ops.fp8._cache import cache_weights
from ep_ops.fp8._functions import mm, quantize
from ep_ops.meta.fp8_recipe import Recipe

__all__ = ["QuantizedTensor", "Recipe", "cache_weights", "mm", "quantize"]

_load = QuantizedTensor._load  # stored files name it here
