"""Reads transformers' FP8 experts, and packed ones, as ``QuantizedTensor``s, without copying their values."""

import math
import operator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ep_ops._weights.packed import PackedTensor
from ep_ops.fp8 import QuantizedTensor
from ep_ops.integrations.transformers._selection import APART
from ep_ops.lowering import target
from ep_ops.meta import formats

if TYPE_CHECKING:
    from transformers.integrations.finegrained_fp8 import FP8Experts


def multiplies_in_fp8(*weights: Tensor) -> bool:
    """Whether these are packed FP8 weights on a GPU that has instructions for them."""
    is_fp8 = all(isinstance(weight, PackedTensor) and weight.format in ("fp8", "mxfp8") for weight in weights)
    return is_fp8 and _has_fp8(weights[0].device)


@torch.compiler.assume_constant_result
def _has_fp8(device: torch.device) -> bool:
    return "e4m3fn" in target.native_elements(target.gpu_of(device))


def for_fp8_activations(weight: Tensor) -> QuantizedTensor:
    """The same bytes, which then multiply activations that are cast to FP8."""
    assert isinstance(weight, PackedTensor)
    fmt, qdata = weight._format, weight.qdata.view(torch.float8_e4m3fn)
    # By way of the bits, because Inductor has no type for e8m0.
    scale = (weight.scale.int() << 23).clamp(min=1 << 22).view(torch.float32) if fmt.pow2 else weight.scale
    return QuantizedTensor(qdata, scale, (fmt.rows, fmt.columns), dtype=weight.dtype, pow2_scale=fmt.pow2)


def quantized_weight(experts: "FP8Experts", name: str, dtype: torch.dtype) -> QuantizedTensor:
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
        hidden, is_apart = operator.index(qdata.shape[1]) // 2, getattr(experts.config, APART, None)
        scale, rows = gate_up_scales(scale, hidden, operator.index(rows), is_apart)
    return QuantizedTensor(qdata, scale, (rows, columns), dtype=dtype, pow2_scale=pow2_scale)


def gate_up_scales(scale: Tensor, hidden: int, block: int, is_apart: bool | None) -> tuple[Tensor, int]:
    """The scales, rearranged for blocks of one length along all ``2 * hidden`` rows, and that length.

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
    if stored == together and is_apart is None:
        raise ValueError(
            f"gate_up_proj has 2 x {hidden} rows in blocks of {block}, so its {stored} rows of scales fit both gate "
            "and up quantized apart and the two quantized together. Load its safetensors files with "
            f"experts_implementation='ep_ops', or set {APART} in the experts' config: True if the "
            "checkpoint stores gate_proj and up_proj as two tensors, and False if as one."
        )
    if stored == together and not is_apart:
        return scale, block
    if stored == 2:  # one block for gate and one for up
        return scale, hidden
    # Gate's last block is short, so the scales are repeated for smaller blocks, which end wherever a stored one does.
    rows = math.gcd(hidden, block)
    halves = scale.unflatten(1, (2, stored // 2)).repeat_interleave(block // rows, dim=2)
    return halves[:, :, : hidden // rows].flatten(1, 2), rows


def _check_format(experts: "FP8Experts", name: str) -> None:
    dtype = getattr(experts, name).dtype
    if not hasattr(experts, f"{name}_scale_inv"):
        raise NotImplementedError(
            f"{name} has dtype {dtype}, but the experts have no {name}_scale_inv. Of the quantized formats, "
            "experts_implementation='ep_ops' reads only FineGrainedFP8Config's."
        )
    if not dtype.is_floating_point:
        raise NotImplementedError(
            f"{name} holds FP4 values in transformers' own module. Pass experts_implementation='ep_ops' to "
            "from_pretrained, which then packs them."
        )
    if experts.activation_scheme != "dynamic":
        raise NotImplementedError(
            f"activation_scheme is {experts.activation_scheme!r}, but experts_implementation='ep_ops' computes the "
            "activations' scales itself. Use experts_implementation='eager' to keep the stored ones."
        )
