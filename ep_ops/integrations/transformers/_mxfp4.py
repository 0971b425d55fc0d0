"""Loads the experts of an MXFP4 checkpoint, such as gpt-oss's, as ``PackedTensor``s over the stored bytes."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps, _IdentityOp
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import get_module_from_name, should_convert_module

from ep_ops._arguments import is_dtensor
from ep_ops._weights.operand import is_packed
from ep_ops._weights.packed import PackedTensor
from ep_ops.integrations.transformers._selection import NAME, is_interface_experts
from ep_ops.quant._quantize import quantize

_WEIGHTS = ("gate_up_proj", "down_proj")


class Mxfp4Quantizer(Mxfp4HfQuantizer):
    """transformers' quantizer, which keeps the experts packed if the model asks for ep_ops."""

    keeps_packed = False

    def validate_environment(self, *args: object, **options: object) -> None:
        # transformers' check falls back to bf16 if its own kernels are missing, so it waits for the method below.
        self._environment = args, options

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """The first method that sees the config. transformers calls it right after the check, before any download."""
        wanted = config.get_text_config()._experts_implementation == NAME
        self.keeps_packed = wanted and self.pre_quantized and not self.quantization_config.dequantize
        if not self.keeps_packed:
            args, options = self._environment
            super().validate_environment(*args, **options)
        return super().update_attn_implementation(config)

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: object) -> None:
        if not self.keeps_packed:
            super()._process_model_before_weight_loading(model, **options)
            return
        if isinstance(device_map := options.get("device_map"), dict) and "disk" in device_map.values():
            raise ValueError("Packed experts cannot be offloaded to disk. Leave 'disk' out of device_map.")
        plain = self.get_modules_to_not_convert(model, self.quantization_config.modules_to_not_convert)
        for path, module in model.named_modules():
            if is_interface_experts(module) and should_convert_module(path, plain):
                for name in _WEIGHTS:  # placeholders, so that FSDP and the loader know what they get
                    weight = getattr(module, name)
                    packed = quantize(weight.mT, "mxfp4").mT if module.is_transposed else quantize(weight, "mxfp4")
                    setattr(module, name, nn.Parameter(packed, requires_grad=False))

    def get_load_operations(self) -> dict[str, type]:
        return {"deserialize": _Pack} if self.keeps_packed else super().get_load_operations()

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        # 32 values take 16 bytes of codes and one byte of scale.
        return 17 / 32 if is_packed(param) else super().param_element_size(model, param_name, param)

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if not self.keeps_packed:
            return super().get_state_dict_and_metadata(model)
        state = model.state_dict()
        for name in [name for name, value in state.items() if is_packed(value)]:
            weight = state.pop(name)
            weight = weight.full_tensor() if is_dtensor(weight) else weight
            assert isinstance(weight, PackedTensor)
            state |= {f"{name}_blocks": weight.qdata.unflatten(2, (-1, 16)), f"{name}_scales": weight.scale}
        return state, {}

    @property
    def is_trainable(self) -> bool:
        """Adapters can be trained, and so can any parameter that is not packed."""
        return self.keeps_packed or super().is_trainable

    @property
    def is_compileable(self) -> bool:
        return self.keeps_packed or super().is_compileable


class _Pack(ConversionOps):
    """Makes one ``PackedTensor`` of a checkpoint's ``_blocks`` and ``_scales``."""

    def __init__(self, hf_quantizer: Mxfp4Quantizer) -> None:
        self.hf_quantizer = hf_quantizer

    def convert(
        self, input_dict: dict[str, Tensor | list[Tensor]], model: PreTrainedModel, full_layer_name: str, **_: object
    ) -> dict[str, Tensor]:
        module, name = get_module_from_name(model, full_layer_name)
        given = {
            key.rpartition("_")[2]: value[0] if isinstance(value, list) else value for key, value in input_dict.items()
        }
        if missing := {"blocks", "scales"} - given.keys():
            raise ValueError(f"The checkpoint has no {full_layer_name}_{min(missing)}.")
        weight = PackedTensor(
            given["blocks"], given["scales"].to(torch.uint8), "mxfp4", dtype=getattr(module, name).dtype
        )
        return {full_layer_name: nn.Parameter(weight.mT if module.is_transposed else weight, requires_grad=False)}

    @property
    def reverse_op(self) -> ConversionOps:
        return _IdentityOp()  # get_state_dict_and_metadata has already taken the weights apart
