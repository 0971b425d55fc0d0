"""torchao's weight-only tensors as operands. They are read by their attributes, so torchao is never imported."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ep_ops.lowering.torch_private import compat
from ep_ops.meta import formats, operands, packing
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.operands import Operand

if TYPE_CHECKING:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.quantization import Float8Tensor, Int4Tensor, Int8Tensor, IntxUnpackedToInt8Tensor, NF4Tensor

_ACTIVATION_SETTINGS = ("act_quant_kwargs", "activation_quantization", "act_pre_scale")
_rearranged = WeakIdKeyDictionary()  # for _cached, by the first source: a copy of all sources, and the result


def read(name: str, weight: Tensor, kind: str) -> Operand:
    """The operand of ``weight``, whose class has the name ``kind``, a key of ``READERS``."""
    settings = [setting for setting in _ACTIVATION_SETTINGS if getattr(weight, setting, None) is not None]
    if getattr(weight, "activation_dtype", torch.bfloat16) != torch.bfloat16:
        settings.append("activation_dtype")
    if settings:
        raise ValueError(
            f"{name} is torchao's {kind} with {settings[0]} set, but ep_ops leaves activations as they are. "
            "Use a weight-only config, or plain weights with fp8=."
        )
    return READERS[kind](name, weight)


def _cached(function: Callable[..., tuple[Tensor, ...]], *sources: Tensor) -> tuple[Tensor, ...]:
    """``function(*sources)``, which rearranges the scales of all experts. On a CPU that is slower than a decoding step.

    No version counter shows a write through ``.data``, so the result is kept for as long as the sources' bytes are the
    same. On a GPU nothing is kept, because comparing the bytes would wait for the device.
    """
    if torch.compiler.is_compiling() or not sources[0].is_cpu or not compat.is_unobserved(sources):
        return function(*sources)
    flat = [source.reshape(-1).view(torch.uint8) for source in sources]
    # Eight bytes at a time compare faster.
    words = [each if len(each) % 8 or each.storage_offset() % 8 else each.view(torch.int64) for each in flat]
    result: tuple[Tensor, ...]
    known_words, result = _rearranged.get(sources[0], (None, ()))
    if known_words is None or not all(map(torch.equal, known_words, words)):
        with torch.inference_mode(False):  # backward must be able to save the result
            result = function(*sources)
            _rearranged[sources[0]] = [each.clone() for each in words], result
    return result


def _bytes(name: str, weight: "Int8Tensor | IntxUnpackedToInt8Tensor | Float8Tensor") -> Operand:
    """These hold one code in each byte, and may have blocks of any shape."""
    data, scale, zero_point = weight.qdata, weight.scale, getattr(weight, "zero_point", None)
    whole = tuple(data.shape)
    experts, *block = map(operator.index, weight.block_size or whole)
    counts = [formats.count(size, along) for size, along in zip(whole[1:], block, strict=True)]
    if experts not in (1, whole[0]):
        raise ValueError(f"{name} has blocks of {experts} experts; ep_ops takes those of one expert, or of all.")

    def by_expert(part: Tensor) -> Tensor:
        return part.reshape(whole[0] if experts == 1 else 1, *counts).expand(whole[0], *counts)

    rows, columns = [WHOLE if count == 1 else along for count, along in zip(counts, block, strict=True)]
    fmt = Format(formats.ELEMENTS.get(data.dtype, packing.INT8.name), rows, columns, False)
    if zero_point is not None:
        zero_point = by_expert(zero_point if zero_point.dtype == torch.int8 else zero_point.float())
    return operands.packed(fmt, data.view(torch.uint8), by_expert(scale), zero_point)


def _microscaled(name: str, weight: "MXTensor | NVFP4Tensor") -> Operand:
    """These show that they are transposed only in their strides."""
    is_mx, data, scale = hasattr(weight, "elem_dtype"), weight.qdata, weight.scale
    dtype = weight.elem_dtype if is_mx else torch.float4_e2m1fn_x2
    element = packing.E2M1.name if dtype == torch.float4_e2m1fn_x2 else formats.ELEMENTS.get(dtype)
    if element is None:
        raise ValueError(f"{name} is torchao's MXTensor of {dtype}; ep_ops takes those of four and of eight bits.")
    fmt, transposed = Format(element, 1, operator.index(weight.block_size), is_mx), data.stride(1) < data.stride(2)
    data = (data.mT if transposed else data).view(torch.uint8)
    experts, out, width = packing.values_shape(data.shape, fmt)
    _check_block(name, width, fmt.columns)

    def in_order(stored: Tensor) -> tuple[Tensor]:
        stored = (stored.mT if transposed else stored).view(torch.uint8)
        return (_unswizzled(stored, experts, out, width // fmt.columns) if weight.is_swizzled_scales else stored,)

    (scale,) = _cached(in_order, scale) if weight.is_swizzled_scales else in_order(scale)
    per_tensor = getattr(weight, "per_tensor_scale", None)
    expert_scale = None if per_tensor is None else per_tensor.float().reshape(-1, 1, 1).expand(experts, 1, 1)
    operand = operands.packed(fmt, data, scale, expert_scale=expert_scale)
    return operand.transposed() if transposed else operand


def _unswizzled(scale: Tensor, experts: int, out: int, blocks: int) -> Tensor:
    """Undo cuBLAS's layout: tiles of 128 rows and 4 blocks, in which a row lies beside the one 32 below it."""
    down, across = formats.count(experts * out, 128), formats.count(blocks, 4)
    words = scale.reshape(-1).view(torch.int32)  # a row's four blocks stay together, and copy faster as one
    rows = words.view(down, across, 32, 4).permute(0, 3, 2, 1).reshape(-1).view(torch.uint8)
    return rows.view(down * 128, across * 4)[: experts * out, :blocks].reshape(experts, out, blocks).clone()


def _int4(name: str, weight: "Int4Tensor") -> Operand:
    def converted(scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """Its scales are stored transposed, and what it calls a zero point is added after the scaling."""
        scale = scale.mT.float().contiguous()
        scale = scale.where(scale != 0, 2.0**-60)  # a block whose scale is zero must still keep its offset
        return scale, (-offset.mT / scale).contiguous()

    fmt = Format(packing.INT4.name, 1, operator.index(weight.block_size[-1]), False)
    _check_block(name, weight.shape[2], fmt.columns)
    return operands.packed(fmt, weight.qdata.view(torch.uint8), *_cached(converted, weight.scale, weight.zero_point))


def _nf4(name: str, weight: "NF4Tensor") -> Operand:
    (experts, out, width), block, dtype = weight.shape, operator.index(weight.block_size), weight.dtype
    _check_block(name, width, block)

    def scales(codes: Tensor, factor: Tensor, mean: Tensor) -> tuple[Tensor]:
        """torchao quantizes the scales too, to 8 bits around their mean."""
        centred = codes.view(factor.shape[0], -1) / factor[:, None]
        return ((centred.to(dtype) + mean).view(experts, out, width // block),)

    (scale,) = _cached(scales, weight.quantized_scalers, weight.quantization_factor, weight.scaler_mean)
    fmt = Format(packing.NF4.name, 1, block, False)
    return operands.packed(fmt, weight.quantized_data.view(experts, out, width // 2), scale)


def _check_block(name: str, width: int, block: int) -> None:
    if width % block or block % packing.GROUP_MULTIPLE:
        raise ValueError(
            f"{name} has blocks of {block} along {width} features. The block must divide the features, and be a "
            f"multiple of {packing.GROUP_MULTIPLE}."
        )


READERS: dict[str, Callable[[str, Tensor], Operand]] = {
    "Int8Tensor": _bytes,
    "IntxUnpackedToInt8Tensor": _bytes,
    "Float8Tensor": _bytes,
    "Int4Tensor": _int4,
    "MXTensor": _microscaled,
    "NVFP4Tensor": _microscaled,
    "NF4Tensor": _nf4,
}
