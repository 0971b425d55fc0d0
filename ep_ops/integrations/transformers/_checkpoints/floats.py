"""The layouts of FP8 and FP4 checkpoints: transformers' own, NVIDIA ModelOpt's, and gpt-oss's."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ep_ops._weights.packed import PackedTensor
from ep_ops.integrations.transformers._checkpoints.files import Config, Layout, Parts, even_blocks
from ep_ops.integrations.transformers._fp8 import gate_up_scales
from ep_ops.integrations.transformers._selection import APART
from ep_ops.meta import formats
from ep_ops.meta.formats import Block

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_MODELOPT = ["NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"]
_MODELOPT += ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"]


def fp8(codes: Tensor, scale: Tensor, blocks: Sequence[Block]) -> PackedTensor:
    """A matrix of FP8 ``codes``, whose scales are for one of ``blocks``."""
    if codes.dtype != torch.float8_e4m3fn:
        raise NotImplementedError(f"Its values are {codes.dtype}, but FP8 experts must be torch.float8_e4m3fn.")
    if scale.dtype in _E8M0 and scale.shape == (len(codes), codes.shape[1] / 32):
        return PackedTensor(codes[None], scale[None], "mxfp8")
    scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
    return PackedTensor(codes[None], even_blocks(scale, codes.shape, blocks, by_row=False), "fp8")


def nvfp4(codes: Tensor, scale: Tensor, factor: Tensor) -> PackedTensor:
    """``factor`` is one number, or one for each of several equal groups of rows, as for gate and up."""
    factor = factor.float().reshape(1, -1)
    by_row = factor if factor.numel() == 1 else factor.repeat_interleave(len(codes) // factor.numel(), 1)
    return PackedTensor(codes[None], scale[None], "nvfp4", expert_scale=by_row)


def mxfp4(codes: Tensor, scale: Tensor) -> PackedTensor:
    if scale.dtype not in _E8M0:  # some checkpoints store the powers of two in fp32
        if not scale.is_meta and not torch.equal(scale.to(torch.float8_e8m0fnu).to(scale.dtype), scale):
            raise NotImplementedError("Its values are FP4, but its scales are not powers of two.")
        scale = scale.to(torch.float8_e8m0fnu)
    return PackedTensor(codes[None], scale[None], "mxfp4")


class BlockFp8(Layout):
    """``quant_method`` "fp8" and "mxfp8". DeepSeek-V4's experts are pairs of FP4 values in int8."""

    CODES = ("",)
    OTHERS = ("_scale_inv", ".scale", ".qscale_weight")

    def __init__(self, config: Config) -> None:
        block = config.get("weight_block_size", (128, 128))
        self.blocks = [formats.checked(block)] if block else []
        self.is_apart = bool(config.get(APART))
        self.fp8_activations = config.get("activation_scheme", "dynamic") == "dynamic"

    def decode(self, parts: Parts) -> PackedTensor:
        codes, scale, blocks = parts.need(""), parts.need(*self.OTHERS), self.blocks
        if not codes.is_floating_point():
            return mxfp4(codes, scale)
        if parts.name.endswith("gate_up_proj") and blocks and scale.dim() == 2:
            # A model that was loaded from two tensors may have been saved as one, with the scales of the two.
            ((rows, columns),) = blocks
            if self.is_apart or len(scale) != formats.count(len(codes), rows):
                by_expert, rows = gate_up_scales(scale[None], len(codes) // 2, rows, self.is_apart)
                scale, blocks = by_expert[0], [(rows, columns)]
        return fp8(codes, scale, blocks)


class ModelOpt(Layout):
    CODES = ("",)
    OTHERS = ("_scale", "_scale_2", "_scale_inv", "_weight_scale", "_weight_scale_2")

    def __init__(self, config: Config) -> None:
        config = config.get("quantization", config)  # as hf_quant_config.json has it
        layers = config.get("quantized_layers", {}).values() if config.get("quant_algo") == "MIXED_PRECISION" else ()
        for algorithm in {str(each.get("quant_algo")).upper() for each in layers or [config]} - {*_MODELOPT}:
            raise NotImplementedError(
                f"The checkpoint has ModelOpt's quant_algo {algorithm}, but ep_ops reads {', '.join(_MODELOPT)}."
            )

    def decode(self, parts: Parts) -> PackedTensor:
        codes, scale = parts.need(""), parts.need("_scale", "_scale_inv", "_weight_scale")
        if codes.is_floating_point():
            return fp8(codes, scale[:, 0, :, 0] if scale.dim() == 4 else scale, [(128, 128)])
        if scale.dtype == torch.float8_e4m3fn:
            return nvfp4(codes, scale, parts.need("_scale_2", "_weight_scale_2"))
        return mxfp4(codes, scale)


class GptOss(Layout):
    """``quant_method`` "mxfp4"."""

    CODES = ("_blocks",)
    OTHERS = ("_scales",)
    STACKED_DIMS = 4
    is_out_in = True

    def decode(self, parts: Parts) -> PackedTensor:
        return mxfp4(parts.need("_blocks"), parts.need("_scales").to(torch.uint8))

    @staticmethod
    def encode(name: str, weight: PackedTensor) -> Iterator[tuple[str, Tensor]]:
        yield f"{name}_blocks", weight.qdata.unflatten(2, (-1, 16))
        yield f"{name}_scales", weight.scale
