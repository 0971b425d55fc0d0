"""Quantization in plain PyTorch: the definition that the Triton kernels match byte for byte."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering.reference.packing import E8M0_NAN, levels, to_codes
from ep_ops.lowering.reference.rows import widen
from ep_ops.lowering.target import gpu_of, settled
from ep_ops.meta import fakes, formats, packing
from ep_ops.meta.formats import DEVICE_E4M3, DTYPES, MIN_AMAX, WHOLE, Format
from ep_ops.meta.operands import Operand, SavedRows
from ep_ops.meta.sizes import COLUMN_TILE, cdiv

_LEAST_EXPONENT = -127  # of an e8m0 scale


def _dtype(fmt: Format, like: Tensor) -> torch.dtype:
    return DTYPES[settled(fmt, gpu_of(like.device)).element]


def _in_blocks(x: Tensor, fmt: Format) -> Tensor:
    """``[..., M, N] -> [..., blocks, rows, blocks, columns]``, with short edge blocks filled with zeros."""
    (down, rows), (across, columns) = (
        (formats.count(size, block), min(formats.extent(size, block), max(size, 1)))
        for size, block in zip(x.shape[-2:], (fmt.rows, fmt.columns), strict=True)
    )
    missing = (0, across * columns - x.shape[-1], 0, down * rows - x.shape[-2])
    return (F.pad(x, missing) if any(missing) else x).reshape(*x.shape[:-2], down, rows, across, columns)


def _from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def _factor_and_scale(amax: Tensor, largest: float, pow2: bool) -> tuple[Tensor, Tensor]:
    """What multiplies a block so that ``amax`` becomes at most ``largest``, and the scale that undoes it."""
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


def quantize(x: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    data, scales = fakes.quantize(x, fmt)
    dtype = _dtype(fmt, x)
    largest = torch.finfo(dtype).max
    blocks = _in_blocks(x, fmt).float()
    factor, scale = _factor_and_scale(blocks.abs().amax(-1, keepdim=True).amax(-3, keepdim=True), largest, fmt.pow2)
    data.view(dtype).copy_(_from_blocks((blocks * factor).clamp_(-largest, largest), x.shape))
    return data, scales.copy_(scale[..., 0, :, 0])


def values(data: Tensor, scale: Tensor, fmt: Format, zero_point: Tensor | None = None) -> Tensor:
    """The values of FP8 or packed bytes in fp32, in the memory order of ``data``. The scales are fp32."""
    transposed = packing.is_transposed(data.stride(), fmt)
    if transposed:
        data, scale, fmt = data.mT, scale.mT, fmt.transposed()
    if fmt.element in (DEVICE_E4M3, *DTYPES):
        level = data.view(_dtype(fmt, data)).float()
    else:
        element = packing.ELEMENTS[fmt.element]
        of_byte = to_codes(torch.arange(256, dtype=torch.uint8, device=data.device)[:, None], element)
        # A byte's two levels are looked up as one word, which is several times as fast as a row of two.
        words = levels(element, data.device)[of_byte.int()].view(torch.int64 if element.bits == 4 else torch.int32)
        level = words.flatten().index_select(0, data.flatten().int()).view(torch.float32)
        level = level.view(*data.shape[:-1], data.shape[-1] * of_byte.shape[1])
    blocks, scale = _in_blocks(level, fmt), scale[..., :, None, :, None]
    if zero_point is None:
        blocks.mul_(scale)
    else:
        shift = (zero_point.mT if transposed else zero_point).float()[..., :, None, :, None]
        blocks = blocks * scale + shift if packing.ELEMENTS[fmt.element].offset else (blocks - shift) * scale
    wide = _from_blocks(blocks, level.shape)
    return wide.mT if transposed else wide


def quantize_both_ways(
    x: Tensor, fmt: Format, data: Tensor, scale: Tensor, transposed_data: Tensor, transposed_scale: Tensor
) -> None:
    """Quantize both ``x`` and ``x.mT``, into the tensors given."""
    results = (*quantize(x, fmt), *quantize(x.mT, fmt))
    for target, result in zip((data, scale, transposed_data, transposed_scale), results, strict=True):
        target.copy_(result)


def dequantize(data: Tensor, scale: Tensor, fmt: Format, dtype: torch.dtype) -> Tensor:
    return fakes.dequantize(data, scale, fmt, dtype).copy_(values(data, scale, fmt))


def _tiles_by_group(rows: SavedRows, sizes: Iterable[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """For groups of these sizes, views of their bytes ``[C, tiles, 128]`` and of their scales ``[C, blocks]``."""
    assert rows.format is not None and rows.scale is not None
    blocks, first = 1 if rows.format.columns == WHOLE else COLUMN_TILE // rows.format.columns, 0
    for size in sizes:
        end = first + cdiv(size, COLUMN_TILE)
        yield rows.values[first:end].transpose(0, 1), rows.scale[first * blocks : end * blocks].T
        first = end


def store_columns(groups: list[tuple[Tensor, Tensor]], out: SavedRows) -> None:
    """Write each group's bytes ``[C, rows]`` and scales into the columnwise operand ``out``. No group is empty."""
    views = _tiles_by_group(out, [data.shape[1] for data, _ in groups])
    for (data, scale), (tiles, blocks) in zip(groups, views, strict=True):
        tiles.copy_(F.pad(data, (0, -data.shape[1] % COLUMN_TILE)).view(tiles.shape))
        blocks[:, : scale.shape[1]] = scale
        blocks[:, scale.shape[1] :] = scale[:, -1:]  # the padding repeats the last scale


def load_columns(rows: SavedRows, groups: Iterable[slice]) -> Iterator[tuple[Tensor, Tensor]]:
    """The inverse of :func:`store_columns`, for the groups that have these rows."""
    assert rows.format is not None
    sizes = [own.stop - own.start for own in groups]
    for size, (tiles, blocks) in zip(sizes, _tiles_by_group(rows, sizes), strict=True):
        yield tiles.flatten(1)[:, :size].contiguous(), blocks[:, : formats.count(size, rows.format.columns)]


def multiplied(operand: Operand, part: int | slice = slice(None)) -> Tensor:
    """The values that a GEMM multiplies, in at least fp32. ``part`` indexes the first dimension."""
    if operand.format is None:
        return widen(operand.tensor[part])
    if operand.data is None or operand.scale is None:
        return values(*quantize(operand.tensor[part], operand.format), operand.format)
    zero_point = None if operand.zero_point is None else operand.zero_point[part]
    return values(operand.data[part], block_scales(operand, part), operand.format, zero_point)


def block_scales(operand: Operand, part: int | slice) -> Tensor:
    """All that multiplies each block of a quantized operand, in fp32."""
    assert operand.scale is not None and operand.format is not None
    scale = operand.scale[part]
    if scale.dtype == torch.uint8 and operand.format.pow2:
        scale = torch.where(scale == E8M0_NAN, torch.nan, torch.exp2(scale.double() - 127))
    elif scale.dtype == torch.uint8:
        scale = levels(packing.ELEMENTS["e4m3fn"], scale.device)[scale.int()]
    return scale.float() if operand.expert_scale is None else scale.float() * operand.expert_scale[part]
