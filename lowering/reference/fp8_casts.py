"""Quantization in plain PyTorch: the definition that the Triton kernels match byte for byte."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering.fp8_hardware import on_device
from ep_ops.lowering.inlining import capturable
from ep_ops.meta import fp8_blocks, fp8_fakes
from ep_ops.meta.fp8_recipe import DTYPES, MIN_AMAX, Cast

_LEAST_EXPONENT = -127  # of an e8m0 scale


def _in_blocks(x: Tensor, cast: Cast) -> Tensor:
    """``[..., M, N] -> [..., blocks, rows, blocks, columns]``, with short edge blocks filled with zeros."""
    (down, rows), (across, columns) = (
        (fp8_blocks.count(size, block), min(fp8_blocks.extent(size, block), max(size, 1)))
        for size, block in zip(x.shape[-2:], (cast.rows, cast.columns), strict=True)
    )
    missing = (0, across * columns - x.shape[-1], 0, down * rows - x.shape[-2])
    return (F.pad(x, missing) if any(missing) else x).reshape(*x.shape[:-2], down, rows, across, columns)


def _from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def _factor_and_scale(amax: Tensor, largest: float, pow2: bool) -> tuple[Tensor, Tensor]:
    if pow2:
        mantissa, exponent = torch.frexp(amax / amax.new_full((), largest))
        exponent = torch.where(mantissa == 0, _LEAST_EXPONENT, exponent - (mantissa == 0.5).int())
        scale = torch.exp2(exponent.clamp(min=_LEAST_EXPONENT).double())
        factor, scale = scale.reciprocal().float(), scale.float()
    else:
        factor = (largest / amax.double().clamp(min=MIN_AMAX)).float()
        scale = factor.reciprocal()
    finite = amax.isfinite()
    return factor.where(finite, torch.nan), scale.where(finite, torch.nan)


def quantize(x: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
    data, scales = fp8_fakes.quantized(x, x.shape, cast)
    dtype = DTYPES[cast.format]
    largest = torch.finfo(dtype).max
    blocks = _in_blocks(x, cast).float()
    factor, scale = _factor_and_scale(blocks.abs().amax(-1, keepdim=True).amax(-3, keepdim=True), largest, cast.pow2)
    data.view(dtype).copy_(_from_blocks((blocks * factor).clamp_(-largest, largest), x.shape))
    return data, scales.copy_(scale[..., 0, :, 0])


def _convert(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.view(dtype).float()


def dequantize(
    data: Tensor, scale: Tensor, cast: Cast, widen: Callable[[Tensor, torch.dtype], Tensor] = _convert
) -> Tensor:
    """The values in fp32, in the memory order of ``data``. ``widen`` turns bytes of an FP8 dtype into fp32."""
    flip = data.stride(-2) == 1 and data.stride(-1) != 1
    if flip:
        data, scale, cast = data.mT, scale.mT, cast.transposed()
    blocks = widen(_in_blocks(data, cast), DTYPES[cast.format])
    values = _from_blocks(blocks.mul_(scale[..., :, None, :, None]), data.shape)
    return values.mT if flip else values


@capturable
def fp8_quantize(x: Tensor, casts: str) -> tuple[Tensor, Tensor]:
    return quantize(x, *on_device(casts, x.device))


@capturable
def fp8_dequantize(data: Tensor, scale: Tensor, casts: str, dtype: torch.dtype) -> Tensor:
    values = dequantize(data, scale, on_device(casts, data.device)[0])
    return fp8_fakes.fp8_dequantize(data, scale, casts, dtype).copy_(values)
