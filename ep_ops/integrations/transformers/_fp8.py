"""Reads transformers' FP8 experts as ``QuantizedTensor``s, without copying their values."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, WeightTransform, rename_source_key
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from ep_ops.fp8 import QuantizedTensor
from ep_ops.integrations.transformers._selection import APART, NAME, is_interface_experts
from ep_ops.meta import formats

if TYPE_CHECKING:
    from transformers.integrations.finegrained_fp8 import FP8Experts

_SCALES = "gate_up_proj_scale_inv"


class _Dequantize(Fp8Dequantize):
    """Pads a matrix to whole blocks first.

    transformers divides the rows and columns evenly among the scales, which is wrong where the last block is short.
    """

    def _dequantize_one(self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
        block, (rows, columns) = self.hf_quantizer.quantization_config.weight_block_size, quantized.shape[-2:]
        if block and scales.shape[-2:] == (formats.count(rows, block[0]), formats.count(columns, block[1])):
            padding = (0, -columns % block[1], 0, -rows % block[0])
            padded = nn.functional.pad(quantized.view(torch.uint8), padding).view(quantized.dtype)
            return super()._dequantize_one(padded, scales, output_dtype)[..., :rows, :columns].contiguous()
        return super()._dequantize_one(quantized, scales, output_dtype)


class _DequantizeStacked(_Dequantize):
    """For experts that are stored in one tensor, whose keys transformers does not recognize."""

    def convert(self, stored: dict[str, list[Tensor]], **options: object) -> dict[str, Tensor]:
        parts = {"weight_scale_inv" if "scale_inv" in key else "weight": value for key, value in stored.items()}
        return super().convert(parts, **options)


class Fp8Quantizer(FineGrainedFP8HfQuantizer):
    """transformers' quantizer, with short blocks and stacked experts read correctly if the model asks for ep_ops."""

    _files: Sequence[str] = ()
    _uses_ep_ops = False

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: object) -> None:
        super()._process_model_before_weight_loading(model, **options)
        files = options.get("checkpoint_files") if self.pre_quantized else None
        names = map(str, files) if isinstance(files, Iterable) else ()
        self._files = [name for name in names if name.endswith(".safetensors")]
        self._uses_ep_ops = any(_runs_ep_ops(model, module) for module in model.modules())

    def get_load_operations(self) -> dict[str, type]:
        return {"dequantize": _Dequantize} if self._uses_ep_ops else super().get_load_operations()

    def update_weight_conversions(
        self, conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        conversions = super().update_weight_conversions(conversions, model)
        if self._uses_ep_ops and self.pre_quantized and self.quantization_config.dequantize:
            # transformers would drop the scales of experts that are stored in one tensor.
            for name in ("experts.gate_up_proj", "experts.up_proj", "experts.down_proj"):
                conversions.append(
                    WeightConverter([f"{name}$", f"{name}_scale_inv$"], name, [_DequantizeStacked(self)])
                )
        self._record_layout(conversions, model)
        return conversions

    def _record_layout(self, conversions: list[WeightTransform], model: PreTrainedModel) -> None:
        """Record in the experts' config whether the checkpoint stores gate and up as two tensors.

        That decides where the scales lie if the block does not divide F. The loader concatenates the two, and keeps no
        trace of having done so.
        """
        block = (self.quantization_config.weight_block_size or (1,))[0]
        uneven = {
            f"{path}.{_SCALES}": experts
            for path, experts in model.named_modules()
            if _runs_ep_ops(model, experts) and hasattr(experts, _SCALES) and _hidden_size(experts) % block
        }
        for name, parts in _stored_rows(self._files if uneven else (), conversions, model, uneven).items():
            experts, scale = uneven[name], getattr(uneven[name], _SCALES)
            setattr(experts.config, APART, getattr(experts.config, APART, len(parts) > 1))
            # The loader allocates the scales of one matrix, but two matrices can have one more row of them.
            resized = scale.new_empty(scale.shape[0], sum(parts.values()), scale.shape[2])
            setattr(experts, _SCALES, nn.Parameter(resized, scale.requires_grad))


def _runs_ep_ops(model: PreTrainedModel, module: "FP8Experts") -> bool:
    exchange = getattr(getattr(model.config, "distributed_config", None), "ep_implementation", None)
    ours = (NAME, "auto") if exchange == NAME else (NAME,)
    return is_interface_experts(module) and module.config._experts_implementation in ours


def _hidden_size(experts: "FP8Experts") -> int:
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
            for key in stored.keys():  # noqa: SIM118 (it is not a dict)
                name, kind = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
                if name in names:
                    rows.setdefault(name, {})[kind] = stored.get_slice(key).get_shape()[-2]
    return rows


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
        scale, rows = _gate_up_scales(scale, hidden, operator.index(rows), is_apart)
    return QuantizedTensor(qdata, scale, (rows, columns), dtype=dtype, pow2_scale=pow2_scale)


def _gate_up_scales(scale: Tensor, hidden: int, block: int, is_apart: bool | None) -> tuple[Tensor, int]:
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
            f"{name} holds packed FP4 values, but experts_implementation='ep_ops' multiplies FP8. "
            "Use experts_implementation='grouped_mm' or 'deepgemm'."
        )
    if experts.activation_scheme != "dynamic":
        raise NotImplementedError(
            f"activation_scheme is {experts.activation_scheme!r}, but experts_implementation='ep_ops' computes the "
            "activations' scales itself. Use experts_implementation='eager' to keep the stored ones."
        )
