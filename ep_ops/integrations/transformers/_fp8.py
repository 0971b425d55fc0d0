"""The weights of transformers' ``FP8Experts``, as :class:`QuantizedTensor` views."""

from typing import Any

import torch

from ep_ops.fp8 import QuantizedTensor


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
