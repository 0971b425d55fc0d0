"""The layout of the compressed-tensors library, which vLLM and SGLang serve. Writing it does not need the library."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ep_ops._weights.packed import PackedTensor
from ep_ops.integrations._require import require
from ep_ops.integrations.transformers._checkpoints import floats
from ep_ops.integrations.transformers._checkpoints.files import Config, Layout, Parts
from ep_ops.integrations.transformers._checkpoints.integers import flip_, integers
from ep_ops.lowering.reference.packing import to_bytes
from ep_ops.meta import formats, packing

# By our format: the library's, and its description of the codes.
_SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4}),
    "int8": ("pack-quantized", {"type": "int", "num_bits": 8}),
    "fp8": ("float-quantized", {"type": "float", "num_bits": 8}),
    "mxfp8": ("mxfp8-quantized", {"type": "float", "num_bits": 8, "scale_dtype": "torch.uint8"}),
    "mxfp4": ("mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "scale_dtype": "torch.uint8"}),
    "nvfp4": ("nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "scale_dtype": "torch.float8_e4m3fn"}),
}
_READABLE = {*(format for format, _ in _SCHEMES.values()), "int-quantized", "naive-quantized"}


class CompressedTensors(Layout):
    CODES = (".weight_packed", "")
    OTHERS = ("_scale", "_zero_point", "_global_scale", "_shape")

    def __init__(self, config: Config) -> None:
        require("compressed_tensors", (0, 15), "Reading a compressed-tensors checkpoint")
        from compressed_tensors.quantization import QuantizationConfig

        if config.get("transform_config"):
            raise NotImplementedError("The checkpoint has a transform_config, whose rotations ep_ops does not apply.")
        if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise NotImplementedError(f"The checkpoint is stored in the sparse format {sparsity!r}.")
        parsed = QuantizationConfig.model_validate(dict(config))
        groups = [group for group in parsed.config_groups.values() if group.weights is not None]
        for format in {group.format or parsed.format for group in groups} - _READABLE:
            raise NotImplementedError(
                f"The checkpoint has compressed-tensors' format {getattr(format, 'value', format)!r}, but ep_ops reads "
                f"{', '.join(sorted(_READABLE))}."
            )
        blocks = [each.weights.block_structure or (1, each.weights.group_size or formats.WHOLE) for each in groups]
        self.blocks = list(map(formats.checked, blocks))
        self.integers = [each.weights for each in groups if each.weights.type == "int"]
        inputs = [each.input_activations for each in groups if each.weights.type == "float"]
        self.fp8_activations = any(each and each.dynamic is True and each.num_bits == 8 for each in inputs)

    def decode(self, parts: Parts) -> PackedTensor:
        codes, scale = parts.need(*self.CODES), parts.need("_scale")
        if codes.is_floating_point():
            return floats.fp8(codes, scale, self.blocks)
        if codes.dtype == torch.uint8 and scale.dtype == torch.uint8:
            return floats.mxfp4(codes, scale)
        if codes.dtype == torch.uint8:
            return floats.nvfp4(codes, scale, 1 / parts.need("_global_scale").float())
        is_asymmetric = not any(each.symmetric for each in self.integers)
        zero_point = parts.need("_zero_point") if is_asymmetric else parts.get("_zero_point")
        if codes.dtype == torch.int8:
            return integers(codes, 8, scale, zero_point, self.blocks)
        return self._from_words(codes, scale, zero_point, parts.need("_shape", values=True).tolist())

    def _from_words(self, words: Tensor, scale: Tensor, zero_point: Tensor | None, shape: list[int]) -> PackedTensor:
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        def unpacked(part: Tensor, size: Sequence[int], dim: int) -> Tensor:
            if part.is_meta:
                return part.new_empty(size, dtype=torch.int8)
            return unpack_from_int32(part, bits, torch.Size(size), dim)

        fitting = [each.num_bits for each in self.integers if -(-shape[-1] * each.num_bits // 32) == words.shape[1]]
        if not fitting:
            raise ValueError(f"Its codes have shape {tuple(words.shape)}, which no scheme gives for {tuple(shape)}.")
        bits = fitting[0]
        if zero_point is not None and zero_point.dtype == torch.int32:
            zero_point = unpacked(zero_point, (len(words), scale.shape[1]), 0)
        if bits in (4, 8) and shape[-1] * bits % 32 == 0:
            return integers(flip_(words, bits), bits, scale, zero_point, self.blocks)
        element = packing.INT4 if bits < 4 and shape[-1] % packing.GROUP_MULTIPLE == 0 else packing.INT8
        data = to_bytes(unpacked(words, shape[-2:], 1).contiguous().view(torch.uint8), element)
        return integers(data, element.bits, scale, zero_point, self.blocks)


def describe(weights: list[PackedTensor], plain: list[str], fp8_activations: bool) -> dict[str, Any] | None:
    """The config of a checkpoint whose experts are ``weights``, if one of the library's schemes holds them all.

    ``plain`` are the names of the experts' matrices that are not packed.
    """
    first = weights[0]
    kinds = {(q.format, None if q.zero_point is None else q.zero_point.dtype) for q in weights}
    if kinds - {(first.format, None)} and kinds != {(first.format, torch.int8)}:
        return None
    if first.format not in _SCHEMES or not all(map(_fills_words, weights)):
        return None
    blocks = {(q.qdata.shape[1] // q.scale.shape[1], q.block) for q in weights}
    (rows, columns), has_one_block = min(blocks), all(q.scale.shape[2] == 1 for q in weights)
    if len(blocks) == 1 and rows > 1 and not has_one_block and all(q.qdata.shape[1] % (2 * rows) == 0 for q in weights):
        strategy: dict[str, object] = {"strategy": "block", "block_structure": [rows, columns]}
    elif has_one_block and packing.FORMATS[first.format].any_block:
        strategy = {"strategy": "channel"}
    elif len({columns for _, columns in blocks}) == 1:
        strategy = {"strategy": "tensor_group" if first.format == "nvfp4" else "group", "group_size": columns}
    else:
        return None
    format, codes = _SCHEMES[first.format]
    group = {"targets": ["Linear"], "weights": codes | strategy | {"symmetric": first.zero_point is None}}
    if fp8_activations and codes.items() >= _SCHEMES["fp8"][1].items():
        tokens = {"strategy": "token"} if has_one_block else {"strategy": "group", "group_size": columns}
        group["input_activations"] = codes | tokens | {"dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {"group_0": group | {"format": format}},
        "ignore": [r"re:(?!.*\.experts(\.|$)).*", *plain],
    }


def _fills_words(weight: PackedTensor) -> bool:
    """Whether the codes of each row, and the zero points of gate and of up, make whole 32-bit words."""
    (_, out, row_bytes), is_integer = weight.qdata.shape, weight.format in ("int4", "int8")
    return not is_integer or (row_bytes % 4 == 0 and (weight.zero_point is None or out % 16 == 0))


def encode(name: str, weight: PackedTensor, expert: int, rows: slice, config: Config) -> Iterator[tuple[str, Tensor]]:
    """The tensors of the matrix ``name``, which is some ``rows`` of one expert of ``weight``."""
    data, scale, element = weight.qdata[expert, rows], weight.scale[expert], packing.FORMATS[weight.format].element
    block_rows = weight.qdata.shape[1] // len(scale)
    if config["config_groups"]["group_0"]["weights"]["strategy"] == "block":
        scale = scale[rows.start // block_rows : rows.stop // block_rows]
    else:
        scale = scale.repeat_interleave(block_rows, 0)[rows]
    if scale.is_floating_point() and weight.dtype == torch.float32:  # the library dequantizes in the scales' dtype
        scale = scale.float()
    yield f"{name}_scale", scale.view(torch.float8_e4m3fn) if weight.format == "nvfp4" else scale
    if weight.format in ("fp8", "mxfp8"):
        yield name, data.view(torch.float8_e4m3fn)
    elif element is packing.E2M1:
        yield f"{name}_packed", data
    else:
        yield f"{name}_packed", flip_(data.clone(), element.bits).view(torch.int32)
        yield f"{name}_shape", torch.tensor([len(data), data.shape[1] * 8 // element.bits])
    if weight.zero_point is not None:
        by_block = flip_(to_bytes(weight.zero_point[expert, rows].T.view(torch.uint8).clone(), element), element.bits)
        yield f"{name}_zero_point", by_block.flatten().view(torch.int32).view(len(by_block), -1).T
    if weight.format == "nvfp4":
        by_row = torch.ones(1) if weight.expert_scale is None else weight.expert_scale[expert, :, 0]
        if len(factor := (by_row if len(by_row) == 1 else by_row[rows]).unique()) > 1:
            raise ValueError(f"The rows of {name} differ in expert_scale. Save with save_original_format=False.")
        yield f"{name}_global_scale", 1 / factor
