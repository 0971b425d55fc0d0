"""Writes small quantized checkpoints, each beside a plain one that has the same values.

compressed-tensors and transformers quantize for their own layouts. The others follow their makers' descriptions.
A scheme is a ``quantization_config``, and a function from a matrix to its tensors by suffix, and to its values.
"""

import json

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from ep_ops import quant
from tests.ep_ops.integrations.transformers.test_fp8 import quantize_blocks
from tests.ep_ops.integrations.transformers.tiny import make_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 96}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp4_levels(data):
    return E2M1[torch.stack([data & 15, data >> 4], -1).flatten(-2).long()]


def compressed(format, activations=None, **arguments):
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=activations, format=format)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format, quantization_status="compressed")
    args, compressor = scheme.weights, BaseCompressor.get_value_from_registry(format)

    def write(weight):
        rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
        rows = len(weight) if args.strategy == "tensor" else rows
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        whole = generate_gparam(weight.amin(), weight.amax()) if args.strategy == "tensor_group" else None
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole)
        scale = scale.flatten() if args.strategy == "tensor" else scale
        given = {"weight": weight, "weight_scale": scale, "weight_global_scale": whole}
        given["weight_zero_point"] = None if args.symmetric else zero
        stored = compressor.compress({key: value for key, value in given.items() if value is not None}, scheme)
        if args.type == "float" and args.group_size:  # the library's own way back rounds these to bf16
            levels = fp4_levels(stored["weight_packed"]) if args.num_bits == 4 else stored["weight"].float()
            return stored, dequantize(levels, scale.float(), args=args, global_scale=whole)
        return stored, compressor.decompress(stored, scheme)["weight"]

    return config.model_dump(mode="json"), write


def block_fp8(block, suffix="weight_scale_inv", method="fp8", as_bytes=False, **options):
    def write(weight):
        codes, scale, values = quantize_blocks(weight, block, options.get("scale_fmt", "float"))
        return {"weight": codes, suffix: scale.view(torch.uint8) if as_bytes else scale}, values

    return {"quant_method": method, "weight_block_size": block, "activation_scheme": "dynamic", **options}, write


def deepseek_v4():
    config, dense = block_fp8((32, 32), "scale", scale_fmt="ue8m0", expert_dtype="fp4")

    def experts(weight):
        data = torch.randint(256, (len(weight), weight.shape[1] // 2), dtype=torch.uint8)
        scale = torch.exp2(torch.randint(-6, -3, (len(weight), weight.shape[1] // 32)).float())
        values = fp4_levels(data) * scale.repeat_interleave(32, 1)
        return {"weight": data.view(torch.int8), "scale": scale.to(torch.float8_e8m0fnu)}, values

    return config, experts, dense


def modelopt():
    """NVFP4 experts, in which each matrix has its own second scale, and FP8 attention."""

    def experts(weight):
        data = torch.randint(256, (len(weight), weight.shape[1] // 2), dtype=torch.uint8)
        scale, second = (
            (torch.rand(len(weight), weight.shape[1] // 16) * 448).to(torch.float8_e4m3fn),
            torch.rand(()) / 3e3,
        )
        values = fp4_levels(data) * (scale.float() * second).repeat_interleave(16, 1)
        return {"weight": data, "weight_scale": scale, "weight_scale_2": second, "input_scale": torch.ones(())}, values

    def dense(weight):
        scale = weight.abs().amax() / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(())}, codes.float() * scale

    layers = {"experts": {"quant_algo": "NVFP4", "group_size": 16}, "attention": {"quant_algo": "FP8"}}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, experts, dense


def words(codes, bits, order=None):
    """Adjacent columns in each int32, the first in the lowest bits unless there is an ``order``."""
    runs = codes.long().unflatten(1, (-1, 32 // bits))[..., order or slice(None)]
    return (runs << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _integers(weight, bits, group, symmetric):
    """Random codes, zero points and scales, for the transposed matrix, and its values."""
    (out, width), middle = weight.shape, 2 ** (bits - 1)
    groups = torch.arange(width) // (width if group == -1 else group)
    codes, shape = torch.randint(2**bits, (width, out)), (int(groups[-1]) + 1, out)
    zeros = torch.full(shape, middle) if symmetric else torch.randint(1, 2**bits, shape)
    scales = (torch.rand(shape) * 0.3 / middle).half()
    return codes, zeros, scales, groups.int(), ((codes - zeros[groups]) * scales[groups].float()).T


def gptq(bits=4, group_size=32, sym=True, checkpoint_format="gptq"):
    def write(weight):
        codes, zeros, scales, groups, values = _integers(weight, bits, group_size, sym)
        stored = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - int(checkpoint_format == "gptq"), bits)}
        return stored | {"scales": scales, "g_idx": groups}, values

    config = {"bits": bits, "group_size": group_size, "sym": sym, "checkpoint_format": checkpoint_format}
    return {"quant_method": "gptq", "desc_act": False, **config}, write


def awq():
    def write(weight):
        (codes, zeros, scales, _, values), order = _integers(weight, 4, 32, False), [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": words(codes, 4, order), "qzeros": words(zeros, 4, order), "scales": scales}, values

    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, write


_FP8, _MX = {"type": "float", "num_bits": 8}, {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
_NVFP4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
# Each with the format that its experts get.
SCHEMES = {
    "int4": ("int4", compressed("pack-quantized", num_bits=4, group_size=32)),
    "int4, zero point": ("int4", compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False)),
    "int4 by row": ("int4", compressed("pack-quantized", num_bits=4, strategy="channel")),
    "int3": ("int4", compressed("pack-quantized", num_bits=3, group_size=32, symmetric=False)),
    "int6": ("int8", compressed("pack-quantized", num_bits=6, group_size=32)),
    "int8": ("int8", compressed("pack-quantized", num_bits=8, group_size=32, symmetric=False)),
    "int8 in bytes": ("int8", compressed("int-quantized", num_bits=8, strategy="channel")),
    "mxfp4": ("mxfp4", compressed("mxfp4-pack-quantized", type="float", num_bits=4, **_MX)),
    "nvfp4": ("nvfp4", compressed("nvfp4-pack-quantized", type="float", num_bits=4, **_NVFP4)),
    "mxfp8": ("mxfp8", compressed("mxfp8-quantized", **_FP8, **_MX)),
    "fp8 by tensor": ("fp8", compressed("float-quantized", **_FP8, strategy="tensor")),
    "fp8 by row": (
        "fp8",
        compressed("float-quantized", _FP8 | {"strategy": "token", "dynamic": True}, **_FP8, strategy="channel"),
    ),
    "fp8 by block": ("fp8", compressed("float-quantized", **_FP8, strategy="block", block_structure=[32, 32])),
    "block FP8": ("fp8", block_fp8((32, 32))),
    "block FP8, short blocks": ("fp8", block_fp8((64, 64), scale_fmt="ue8m0")),
    "MXFP8": ("mxfp8", block_fp8((1, 32), method="mxfp8", as_bytes=True, scale_fmt="ue8m0")),
    "DeepSeek-V4": ("mxfp4", deepseek_v4()),
    "ModelOpt": ("nvfp4", modelopt()),
    "GPTQ": ("int4", gptq()),
    "GPTQ, zero points and a short group": ("int4", gptq(group_size=64, sym=False)),
    "GPTQ v2, 8 bits": ("int8", gptq(8, -1, False, "gptq_v2")),
    "AWQ": ("int4", awq()),
}


def load(folder, **options):
    options = {"experts_implementation": "ep_ops", **options}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors")


def write(folder, scheme, name="qwen3_moe", **changes):
    """Quantize the experts and the attention. Returns the dequantized model, with its experts frozen."""
    config, experts, *dense = SCHEMES[scheme][1] if isinstance(scheme, str) else scheme
    make_model(name, "eager", **SIZES | changes).save_pretrained(folder)
    stored = {}

    def dequantized(tensors):
        for key, weight in tensors.items():
            stored[key] = weight
            if weight.dim() == 2 and any(part in key for part in (".experts.", "q_proj", "o_proj", "wq_b")):
                quantize = experts if ".experts." in key or not dense else dense[0]
                parts, tensors[key] = quantize(stored.pop(key) * (0.5 + torch.rand(len(weight), 1)))
                stored.update({key.removesuffix("weight") + suffix: part for suffix, part in parts.items()})

    edit_tensors(folder, dequantized)
    plain = frozen(load(folder, experts_implementation="eager"))
    (folder / "model.safetensors").unlink()  # the plain model may still map it
    save_file({key: value.contiguous() for key, value in stored.items()}, folder / "model.safetensors")
    edit_config(folder, quantization_config=config)
    return plain


def is_expert(name):
    return ".experts." in name and name.endswith("_proj")


def frozen(model):
    for name, weight in model.named_parameters():
        weight.requires_grad_(not is_expert(name))
    return model


def formats(model):
    return {weight.format for name, weight in model.named_parameters() if is_expert(name)}


def values(model):
    """Every weight, dequantized, and whole if it is sharded."""
    whole = {name: w.full_tensor() if hasattr(w, "full_tensor") else w for name, w in model.state_dict().items()}
    return {name: w.dequantize() if isinstance(w, quant.PackedTensor) else w for name, w in whole.items()}


def assert_same_values(model, other, format=None):
    """Exactly, except that compressed-tensors divides by nvfp4's second scale, which can move the last bit of fp32."""
    torch.testing.assert_close(values(model), values(other), rtol=2**-22 if format == "nvfp4" else 0, atol=0)
