"""Reads transformers' FP8 experts as ``QuantizedTensor``s, without copying their values."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from ep_ops.fp8 import QuantizedTensor
from ep_ops.integrations._customized import warn
from ep_ops.meta import formats


def quantized_weight(experts: Any, name: str, dtype: torch.dtype) -> QuantizedTensor:
    """The FP8 parameter ``name`` as ``[e, out, in]`` with its scales, standing in for a weight in ``dtype``."""
    _check_format(experts, name)
    qdata, scale = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
    rows, columns = (formats.WHOLE, formats.WHOLE) if experts.block_size is None else experts.block_size
    pow2_scale = scale.dtype == torch.float8_e8m0fnu
    if pow2_scale:
        scale = scale.float()  # first, because Inductor has no C++ type in which to repeat these
    if experts.is_transposed:
        qdata, scale, rows, columns = qdata.mT, scale.mT, columns, rows
    if name == "gate_up_proj" and experts.is_concatenated and scale.dim() == 3:
        scale, rows = _gate_up_scales(scale, operator.index(qdata.shape[1]) // 2, operator.index(rows))
    return QuantizedTensor(qdata, scale, (rows, columns), dtype=dtype, pow2_scale=pow2_scale)


def _gate_up_scales(scale: Tensor, hidden: int, block: int) -> tuple[Tensor, int]:
    """Scales for even blocks along all ``2 * hidden`` rows, and the length of those blocks.

    Most checkpoints store gate and up as two tensors, whose values and scales the loader concatenates. Their blocks
    restart at up's first row. Only a tensor that was quantized whole has a block that spans both.
    """
    stored = operator.index(scale.shape[1])
    apart, together = 2 * formats.count(hidden, block), formats.count(2 * hidden, block)
    if stored == 2 * hidden:
        return scale, 1
    if stored not in (apart, together):
        raise ValueError(
            f"gate_up_proj_scale_inv has {stored} scales along the {2 * hidden} rows of gate_up_proj. With "
            f"blocks of {block} rows it needs {together}, or {apart} if gate and up were quantized apart."
        )
    if stored != apart or (block != formats.WHOLE and hidden % block == 0):
        return scale, block
    if stored == together:
        warn(
            f"gate_up_proj has 2 x {hidden} rows in blocks of {block}, so its {stored} rows of scales fit both gate "
            "and up quantized apart and the two quantized together. They are read as together. If your checkpoint "
            "stores gate_proj and up_proj as two tensors, the results are wrong until you give each row its scale: "
            "scale = experts.gate_up_proj_scale_inv; scale.data = torch.cat("
            f"[half.repeat_interleave({block}, 1)[:, :{hidden}] for half in scale.data.chunk(2, 1)], 1)"
        )
        return scale, block
    if stored == 2:
        return scale, hidden
    # Gate's last block is short. Blocks of the common divisor end wherever a stored one does.
    rows = math.gcd(hidden, block)
    halves = scale.unflatten(1, (2, stored // 2)).repeat_interleave(block // rows, dim=2)
    return halves[:, :, : hidden // rows].flatten(1, 2), rows


def _check_format(experts: Any, name: str) -> None:
    dtype = getattr(experts, name).dtype
    if not hasattr(experts, f"{name}_scale_inv"):
        raise NotImplementedError(
            f"{name} has dtype {dtype}, but the experts have no {name}_scale_inv. Of the quantized formats, "
            "experts_implementation='ep_ops' reads only FineGrainedFP8Config's."
        )
    if not dtype.is_floating_point:
        raise NotImplementedError(
            f"{name} holds packed FP4 values, but experts_implementation='ep_ops' multiplies FP8. "
            "Use experts_implementation='grouped_mm' or 'deepgemm'."
        )
    if experts.activation_scheme != "dynamic":
        raise NotImplementedError(
            f"activation_scheme is {experts.activation_scheme!r}, but experts_implementation='ep_ops' computes the "
            "activations' scales itself. Use experts_implementation='eager' to keep the stored ones."
        )
