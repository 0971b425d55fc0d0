"""Packed weights in plain PyTorch: how each format is made, and the values that its bytes stand for."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.meta import fakes, formats, packing
from ep_ops.meta.formats import DTYPES, Format
from ep_ops.meta.operands import Operand

_E4M3 = torch.finfo(torch.float8_e4m3fn)
_LARGEST_E2M1 = 6.0


class Parts(NamedTuple):
    """As in :class:`Operand`."""

    data: Tensor
    scale: Tensor
    zero_point: Tensor | None = None
    expert_scale: Tensor | None = None


def levels(element: str, device: torch.device | str) -> Tensor:
    """The level of each code, in fp32."""
    if element in packing.LEVELS:
        return torch.tensor(packing.LEVELS[element], dtype=torch.float32, device=device)
    dtype = torch.int8 if element == "int8" else DTYPES[element]
    return torch.arange(256, dtype=torch.uint8, device=device).view(dtype).float()


def scale_values(scale: Tensor, pow2: bool) -> Tensor:
    if scale.dtype != torch.uint8:
        return scale.float()
    if pow2:
        return torch.where(scale == 255, torch.nan, torch.exp2(scale.double() - 127).float())
    return levels("e4m3fn", scale.device)[scale.int()]


def values(weight: Operand, part: int | slice = slice(None)) -> Tensor:
    """In fp32. ``part`` indexes the first dimension."""
    fmt = weight.format
    assert fmt is not None and weight.data is not None and weight.scale is not None
    if fmt.element in packing.LEVELS and fmt.rows != 1:
        return values(weight.transposed(), part).mT
    codes = weight.data[part].int()
    if fmt.element in packing.LEVELS:
        pair = (codes >> 4, codes & 15) if fmt.element == packing.HIGH_FIRST else (codes & 15, codes >> 4)
        codes = torch.stack(pair, -1).flatten(-2)

    def spread(blocks: Tensor) -> Tensor:
        for dim, block in ((-2, fmt.rows), (-1, fmt.columns)):
            size = codes.shape[dim]
            if block not in (1, formats.WHOLE):
                blocks = blocks.repeat_interleave(block, dim).narrow(dim, 0, size)
        return blocks

    wide, scale = levels(fmt.element, codes.device)[codes], scale_values(weight.scale[part], fmt.pow2)
    if weight.expert_scale is not None:
        scale = scale * weight.expert_scale[part]
    if weight.zero_point is not None:
        wide = wide - spread(weight.zero_point[part].float())
    return wide * spread(scale)


def pack_experts(weight: Tensor, fmt: Format, zero_point: bool) -> tuple[Tensor, ...]:
    parts = fakes.pack(weight, fmt, zero_point)
    for expert, values in enumerate(weight):  # the temporaries are several times an expert's size
        for whole, part in zip(parts, pack(values, fmt, zero_point), strict=True):
            if part is not None:
                whole[expert] = part
    return parts


def pack(weight: Tensor, fmt: Format, zero_point: bool) -> Parts:
    """One expert's ``[out, in]``. A block that holds a NaN or an infinity gets a NaN for its scale."""
    out, width = weight.shape
    blocks = weight.reshape(out, formats.count(width, fmt.columns), formats.extent(width, fmt.columns))
    if blocks.dtype == torch.float64:
        blocks = blocks.float()
    if fmt.element == "e2m1":
        codes, *rest = _mxfp4(blocks.float()) if fmt.pow2 else _nvfp4(blocks.float())
    else:
        codes, *rest = _nf4(blocks) if fmt.element == "nf4" else _integers(blocks, fmt.element, zero_point)
    codes = codes.view(out, width)
    if fmt.element in packing.LEVELS:
        first, second = codes[:, ::2] & 15, codes[:, 1::2] & 15
        codes = first << 4 | second if fmt.element == packing.HIGH_FIRST else second << 4 | first
    return Parts(codes, *rest)


def _largest(blocks: Tensor) -> Tensor:
    return _finite_or_nan(blocks.abs().amax(-1, keepdim=True))


def _finite_or_nan(scale: Tensor) -> Tensor:
    return scale.where(scale.isfinite(), torch.nan)


def _e2m1(x: Tensor) -> Tensor:
    """The nearest code, ties to even. Levels lie 0.5 apart up to 2, then 1 apart up to 4, then 2 apart."""
    size = x.abs()
    code = torch.minimum((size * 2).round_(), size.round().add_(2))
    code = torch.minimum(code, size.mul_(0.5).round_().add_(4)).clamp_(max=7).nan_to_num_(0)
    return code.to(torch.uint8) | x.signbit().view(torch.uint8) << 3


def _mxfp4(blocks: Tensor) -> tuple[Tensor, ...]:
    """The OCP's rule: the scale puts a block's largest value in [4, 8), and what passes 6 is clipped."""
    largest = _largest(blocks)
    exponent = ((largest.view(torch.int32) >> 23 & 255) - 2).clamp_(min=0)
    scale = (exponent.clamp(min=1) << 23).view(torch.float32)
    return _e2m1(blocks / scale), exponent.masked_fill_(largest.isnan(), 255).to(torch.uint8)[..., 0]


def _nvfp4(blocks: Tensor) -> tuple[Tensor, Tensor, None, Tensor]:
    largest = _largest(blocks)
    whole = largest.nan_to_num(0).amax() / (_E4M3.max * _LARGEST_E2M1)
    whole = whole.where(whole >= 2.0**-120, 1.0)  # an expert of zeros, or one whose reciprocal would overflow
    scale = (largest / _LARGEST_E2M1 / whole).clamp_(_E4M3.tiny, _E4M3.max).to(torch.float8_e4m3fn)
    return _e2m1(blocks * (1 / whole / scale.float())), scale.view(torch.uint8)[..., 0], None, whole.view(1, 1)


def _nf4(blocks: Tensor) -> tuple[Tensor, ...]:
    """In the weight's own dtype, which holds the scales exactly and gives the codes that torchao gives."""
    largest, table = _largest(blocks), levels("nf4", blocks.device).to(blocks.dtype)
    ratio = (blocks / largest).nan_to_num_(0)
    below = torch.bucketize(ratio.contiguous(), table[1:-1], out_int32=True)
    nearer_above = (table[below + 1] - ratio).abs_() < (ratio - table[below]).abs_()
    return below.to(torch.uint8) + nearer_above, largest[..., 0]


def _integers(blocks: Tensor, element: str, zero_point: bool) -> tuple[Tensor, ...]:
    low, high = (-8, 7) if element == "int4" else (-128, 127)
    dtype, blocks = blocks.dtype if element == "int4" else torch.float32, blocks.float()
    least, most = blocks.amin(-1, keepdim=True).clamp_(max=0), blocks.amax(-1, keepdim=True).clamp_(min=0)
    if zero_point:
        scale = most / (high - low) - least / (high - low)
    elif element == "int4":  # a signed scale gives the largest value the level -8, so all 16 levels are of use
        scale = torch.where(most > -least, most, least) / low + 0 * most
    else:
        scale = torch.maximum(most, -least) / high
    scale = _finite_or_nan(scale).to(dtype)

    def steps(x: Tensor) -> Tensor:
        return (x / scale).round_().nan_to_num_(0, 0, 0)

    zero = (low - steps(least)).clamp_(low, high) if zero_point else 0
    codes = (steps(blocks) + zero).clamp_(low, high).to(torch.int8).view(torch.uint8)
    return (codes, scale[..., 0], zero[..., 0].to(torch.int8)) if isinstance(zero, Tensor) else (codes, scale[..., 0])
