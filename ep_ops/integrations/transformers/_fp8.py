"""Reads transformers' FP8 experts as ``QuantizedTensor``s, without copying their values."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, WeightTransform, rename_source_key
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from ep_ops.fp8 import QuantizedTensor
from ep_ops.integrations.transformers._selection import APART, NAME, is_interface_experts
from ep_ops.meta import formats

_SCALES = "gate_up_proj_scale_inv"


class Fp8Quantizer(FineGrainedFP8HfQuantizer):
    """transformers' own, which for ep_ops also notes whether the checkpoint stores gate and up as two tensors.

    That matters where the block does not divide F. The loader concatenates them, and keeps no trace of it.
    """

    _files: Sequence[str] = ()

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        super()._process_model_before_weight_loading(model, **options)
        files = (self.pre_quantized and options.get("checkpoint_files")) or ()
        self._files = [file for file in map(str, files) if file.endswith(".safetensors")]

    def update_weight_conversions(
        self, conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        conversions = super().update_weight_conversions(conversions, model)
        block = (self.quantization_config.weight_block_size or (1,))[0]
        uneven = {
            f"{path}.{_SCALES if hasattr(experts, _SCALES) else 'gate_up_proj'}": experts
            for path, experts in model.named_modules()
            if _runs_ep_ops(model, experts) and _hidden_size(experts) % block
        }
        for name, parts in _stored_rows(self._files if uneven else (), conversions, model, uneven).items():
            experts = uneven[name]
            if (scale := getattr(experts, _SCALES, None)) is not None:
                setattr(experts.config, APART, getattr(experts.config, APART, len(parts) > 1))
                # The loader makes room for the scales of one matrix, and two can have a row more.
                room = scale.new_empty(scale.shape[0], sum(parts.values()), scale.shape[2])
                setattr(experts, _SCALES, nn.Parameter(room, scale.requires_grad))
            elif _hidden_size(experts) > block:
                raise NotImplementedError(
                    f"{name} has F = {_hidden_size(experts)} in blocks of {block}, but transformers dequantizes as if "
                    "all blocks had one size. Load it without dequantize=True, on a GPU that supports FP8."
                )
        return conversions


def _runs_ep_ops(model: PreTrainedModel, module: Any) -> bool:
    exchange = getattr(getattr(model.config, "distributed_config", None), "ep_implementation", None)
    ours = (NAME, "auto") if exchange == NAME else (NAME,)
    return is_interface_experts(module) and module.config._experts_implementation in ours


def _hidden_size(experts: Any) -> int:
    return int(experts.down_proj.shape[1 if experts.is_transposed else 2])


def _stored_rows(
    files: Sequence[str], conversions: list[WeightTransform], model: PreTrainedModel, names: dict[str, nn.Module]
) -> dict[str, dict[str | None, int]]:
    """For each parameter in ``names``, the rows of each kind of stored scales that the loader uses for it."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    rows: dict[str, dict[str | None, int]] = {}
    for file in files:
        with safe_open(file, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118, it is no dict
                name, kind = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
                if name in names and "scale_inv" in (kind or name):
                    rows.setdefault(name, {})[kind] = stored.get_slice(key).get_shape()[-2]
    return rows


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
        hidden, is_apart = operator.index(qdata.shape[1]) // 2, getattr(experts.config, APART, None)
        scale, rows = _gate_up_scales(scale, hidden, operator.index(rows), is_apart)
    return QuantizedTensor(qdata, scale, (rows, columns), dtype=dtype, pow2_scale=pow2_scale)


def _gate_up_scales(scale: Tensor, hidden: int, block: int, is_apart: bool | None) -> tuple[Tensor, int]:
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
    if stored == together and is_apart is None:
        raise ValueError(
            f"gate_up_proj has 2 x {hidden} rows in blocks of {block}, so its {stored} rows of scales fit both gate "
            "and up quantized apart and the two quantized together. Load its safetensors files with "
            f"experts_implementation='ep_ops', or set {APART} in the experts' config: True if the "
            "checkpoint stores gate_proj and up_proj as two tensors, and False if as one."
        )
    if stored == together and not is_apart:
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
