"""Packed weights in plain PyTorch: how values are rounded to bytes. ``casts.py`` reads them back."""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.meta import formats, packing
from ep_ops.meta.formats import Format
from ep_ops.meta.packing import Element, PackedFormat

_E4M3 = torch.finfo(torch.float8_e4m3fn)
E8M0_NAN = 255
CACHED_VALUES, _VALUES_ON_A_GPU = 2**20, 2**26


class Parts(NamedTuple):
    """The tensors that store a packed weight, named as in :class:`Operand`."""

    data: Tensor
    scale: Tensor
    zero_point: Tensor | None = None
    expert_scale: Tensor | None = None


def levels(element: Element, device: torch.device | str) -> Tensor:
    """The level of each code, in fp32."""
    if element.bits == 8 and element.dtype is not None:
        return torch.arange(256, dtype=torch.uint8, device=device).view(element.dtype).float()
    return torch.tensor(element.levels, dtype=torch.float32, device=device)


def pack_experts(weight: Tensor, fmt: Format, zero_point: bool) -> tuple[Tensor, ...]:
    """Pack ``weight [e, out, in]`` a piece at a time, since the temporaries are several times a piece's size.

    A CPU takes as many rows of one expert as stay in its cache, unless they share a scale. A GPU takes many experts,
    to save launches.
    """
    parts, (experts, out, width) = packing.empty_parts(weight, fmt, zero_point), weight.shape
    fitting = max((CACHED_VALUES if weight.is_cpu else _VALUES_ON_A_GPU) // width, 1)  # rows
    expert_step = 1 if weight.is_cpu else max(fitting // out, 1)
    row_step = out if packing.row_of(fmt).has("expert_scale") else fitting
    for expert, row in itertools.product(range(0, experts, expert_step), range(0, out, row_step)):
        piece = slice(expert, expert + expert_step), slice(row, row + row_step)
        for whole, part in zip(parts, _pack(weight[piece], fmt, zero_point), strict=True):
            if part is not None:
                whole[piece] = part
    return parts


def _pack(weight: Tensor, fmt: Format, zero_point: bool) -> Parts:
    """Pack ``[experts, rows, in]``. A block that holds a NaN or an infinity gets a NaN for its scale."""
    row, width = packing.row_of(fmt), weight.shape[2]
    blocks = weight.unflatten(2, (formats.count(width, fmt.columns), formats.extent(width, fmt.columns)))
    if blocks.dtype == torch.float64:
        blocks = blocks.float()
    parts = _asymmetric(blocks, row) if zero_point else _SCALE_RULES[row.scale_rule](blocks, row)
    return parts._replace(data=to_bytes(parts.data.flatten(2), row.element))


def to_bytes(codes: Tensor, element: Element) -> Tensor:
    """``codes [..., in]``, one to a byte, as they are stored."""
    if element.bits == 8:
        return codes
    pairs = (codes & 15).reshape(-1).view(torch.int16)  # as words, since torch has no vector loop for every other byte
    data = pairs << 4 | pairs >> 8 if element.high_first else pairs | pairs >> 4
    return data.to(torch.uint8).view(*codes.shape[:-1], codes.shape[-1] // 2)


def to_codes(data: Tensor, element: Element) -> Tensor:
    """The inverse of :func:`to_bytes`."""
    if element.bits == 8:
        return data
    return torch.stack((data >> 4, data & 15) if element.high_first else (data & 15, data >> 4), -1).flatten(-2)


# Each rule takes `blocks [experts, rows, blocks, block]`, and returns a code for each value and a scale for each block.


def _absmax(blocks: Tensor, row: PackedFormat) -> Parts:
    (_, highest), dtype = _range_of(row.element), row.stored_scale_dtype(blocks.dtype)
    if row.element.dtype is not None:  # a table is searched in the weight's own dtype, as torchao does for nf4
        blocks = blocks.float()
    scale = (_largest_magnitude(blocks).float() / highest).to(dtype)
    return Parts(_nearest_codes(blocks / scale, row.element), scale[..., 0])


def _signed_absmax(blocks: Tensor, row: PackedFormat) -> Parts:
    dtype, blocks = row.stored_scale_dtype(blocks.dtype), blocks.float()
    (lowest, _), (least, most) = _range_of(row.element), _bounds(blocks)
    scale = torch.where(most > -least, most, least) / lowest + 0 * most  # the last term passes a NaN or an infinity on
    scale = _finite_or_nan(scale).to(dtype)
    return Parts(_nearest_codes(blocks / scale, row.element), scale[..., 0])


def _power_of_two(blocks: Tensor, row: PackedFormat) -> Parts:
    """The scale gives a block's largest value the exponent of the highest level. What passes that level is clipped."""
    blocks = blocks.float()
    (_, highest), largest = _range_of(row.element), _largest_magnitude(blocks)
    exponent = ((largest.view(torch.int32) >> 23 & 255) - math.floor(math.log2(highest))).clamp_(0, E8M0_NAN - 1)
    scale = (exponent.clamp(min=1) << 23).view(torch.float32)
    stored = exponent.masked_fill_(largest.isnan(), E8M0_NAN).to(torch.uint8)
    return Parts(_nearest_codes(blocks / scale, row.element), stored[..., 0])


def _two_level(blocks: Tensor, row: PackedFormat) -> Parts:
    blocks = blocks.float()
    (_, highest), largest = _range_of(row.element), _largest_magnitude(blocks)
    expert_scale = largest.nan_to_num(0).amax((1, 2), keepdim=True) / (_E4M3.max * highest)
    # An expert of zeros gets the scale 1, and so does one whose scale is too small to have a finite reciprocal.
    expert_scale = expert_scale.where(expert_scale >= 2.0**-120, 1.0)
    scale = (largest / highest / expert_scale).clamp_(_E4M3.tiny, _E4M3.max).to(torch.float8_e4m3fn)
    codes = _nearest_codes(blocks * (1 / expert_scale / scale.float()), row.element)
    return Parts(codes, scale.view(torch.uint8)[..., 0], expert_scale=expert_scale[..., 0])


def _min_max(blocks: Tensor, row: PackedFormat) -> Parts:
    dtype, blocks = row.stored_scale_dtype(blocks.dtype), blocks.float()
    (_, highest), (least, most) = _range_of(row.element), blocks.aminmax(dim=-1, keepdim=True)
    scale, offset = _finite_or_nan(most / highest - least / highest).to(dtype), least.to(dtype)
    return Parts(_nearest_codes((blocks - offset) / scale, row.element), scale[..., 0], offset[..., 0])


_SCALE_RULES = {
    "absmax": _absmax,
    "signed_absmax": _signed_absmax,
    "power_of_two": _power_of_two,
    "two_level": _two_level,
    "min_max": _min_max,
}


def _asymmetric(blocks: Tensor, row: PackedFormat) -> Parts:
    """With a zero point, the levels span a block from its least value to its greatest, and zero stays exact."""
    dtype, blocks = row.stored_scale_dtype(blocks.dtype), blocks.float()
    (lowest, highest), (least, most) = _range_of(row.element), _bounds(blocks)
    scale = most / (highest - lowest) - least / (highest - lowest)  # divided first, so that the range cannot overflow
    scale = _finite_or_nan(scale).to(dtype)
    zero = (lowest - _rounded(least / scale)).clamp_(lowest, highest)
    codes = _nearest_codes(_rounded(blocks / scale) + zero, row.element)
    return Parts(codes, scale[..., 0], zero[..., 0].to(torch.int8))


def _largest_magnitude(blocks: Tensor) -> Tensor:
    return _finite_or_nan(blocks.abs().amax(-1, keepdim=True))


def _bounds(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest value of each block, widened to include zero."""
    return blocks.amin(-1, keepdim=True).clamp_(max=0), blocks.amax(-1, keepdim=True).clamp_(min=0)


def _finite_or_nan(scale: Tensor) -> Tensor:
    return scale.where(scale.isfinite(), torch.nan)


def _range_of(element: Element) -> tuple[float, float]:
    """The lowest level and the highest."""
    return min(element.levels), max(element.levels)


def _rounded(ratio: Tensor) -> Tensor:
    """``ratio``, rounded in place. What a scale of zero or NaN has made of it becomes zero."""
    return ratio.round_().nan_to_num_(0, 0, 0)


def _nearest_codes(ratio: Tensor, element: Element) -> Tensor:
    """The code of the level nearest to each ``value / scale``, as a byte. It overwrites ``ratio``."""
    if element.dtype is not None and not element.dtype.is_floating_point:
        return _rounded(ratio).clamp_(*_range_of(element)).to(torch.int8).view(torch.uint8)
    if not ratio.is_cpu:  # listing the undecided values would wait for the device
        return _searched_codes(ratio, element)
    # Searching takes ten times as long as looking a value up by its first 16 bits, which decide nearly every code.
    values = ratio.flatten()
    leading = values.view(torch.int32) >> 16 if values.dtype == torch.float32 else values.view(torch.int16).int()
    codes = _codes_by_leading_bits(element, ratio.dtype).index_select(0, leading.add_(2**15))
    if values.dtype == torch.float32:
        (undecided,) = (codes >> 7).nonzero(as_tuple=True)
        codes[undecided] = _searched_codes(values[undecided], element)
    return codes.view(ratio.shape)


@functools.cache
def _codes_by_leading_bits(element: Element, dtype: torch.dtype) -> Tensor:
    """A four-bit code for each value of those bits, from the most negative on, or 255 where the later bits matter."""
    leading = torch.arange(-(2**15), 2**15, dtype=torch.int32, device="cpu")
    ends = [leading << 16, leading << 16 | 0xFFFF] if dtype == torch.float32 else [leading.short(), leading.short()]
    first, last = (_searched_codes(bits.view(dtype), element) for bits in ends)
    # By way of a list, so that the cache can never keep a fake tensor.
    return torch.frombuffer(bytearray(first.masked_fill_(first != last, 255).tolist()), dtype=torch.uint8)


def _searched_codes(ratio: Tensor, element: Element) -> Tensor:
    if element.dtype == torch.float4_e2m1fn_x2:
        # Ties go to the even code. The levels lie 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
        size = ratio.abs()
        code = torch.minimum((size * 2).round_(), size.round().add_(2))
        code = torch.minimum(code, size.mul_(0.5).round_().add_(4)).clamp_(max=7).nan_to_num_(0)
        return code.to(torch.uint8) | ratio.signbit().view(torch.uint8) << 3
    table, code_of_rank = levels(element, ratio.device).to(ratio.dtype).sort(stable=True)
    ratio = ratio.nan_to_num_(0).contiguous()
    below = torch.bucketize(ratio, table[1:-1], out_int32=True)
    rank = below.to(torch.uint8) + ((table[below + 1] - ratio).abs_() < (ratio - table[below]).abs_())
    is_sorted = list(element.levels) == sorted(element.levels)
    return rank if is_sorted else code_of_rank.to(torch.uint8)[rank.int()]
