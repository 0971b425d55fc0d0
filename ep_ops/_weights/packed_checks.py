"""Checks a ``PackedTensor``'s parts and options against its row in the table of formats."""

import operator

import torch
from torch import Tensor

from ep_ops._weights.base import check_part
from ep_ops.meta import checks, formats, packing
from ep_ops.meta.formats import WHOLE
from ep_ops.meta.packing import PackedFormat

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def checked_parts(
    row: PackedFormat, data: Tensor, scale: Tensor, zero_point: Tensor | None, expert_scale: Tensor | None
) -> tuple[dict[str, Tensor], int]:
    """The constructor's arguments as the tensor keeps them, by attribute; and the block that the scales imply."""
    optional = {"zero_point": zero_point, "expert_scale": expert_scale}
    given = {"data": data, "scale": scale} | {name: part for name, part in optional.items() if part is not None}
    for name, part in given.items():
        check_part("PackedTensor", name, part)
        checks.same_device(name, part, "data", data)
    data = _checked_data(row, data)
    scale, block = _checked_scale(row, scale, data)
    parts = {"qdata": data, "scale": scale}
    if zero_point is not None:
        parts["zero_point"] = _checked_zero_point(row, zero_point, scale)
    if expert_scale is not None:
        parts["expert_scale"] = _checked_expert_scale(row, expert_scale, data.shape[0])
    return {name: part.detach() if part.requires_grad else part for name, part in parts.items()}, block


def check_block(name: str, width: int, row: PackedFormat, block: int) -> None:
    """Check that the weight ``name``, with ``width`` input features, can have this ``block``."""
    if block == WHOLE:
        return
    multiple = packing.GROUP_MULTIPLE if row.element.bits == 4 else 1
    if block < 1 or block % multiple:
        rule = f"a multiple of {multiple}" if multiple > 1 else "positive"
        raise ValueError(f"The block of {name} is {block}; in {row.name} it must be {rule}.")
    if width % block:
        raise ValueError(
            f"{name} has {width} input features, which {row.name}'s block of {block} does not divide. Use 'int4' with "
            "a block that does, or 'int8' with its default block."
        )


def check_allows_zero_point(row: PackedFormat) -> None:
    if not row.zero_point:
        others = packing.names_where(lambda other: other.zero_point)
        raise ValueError(f"zero_point is for {others}, but the format is {row.name!r}.")


def _checked_data(row: PackedFormat, data: Tensor) -> Tensor:
    is_fp4_pairs = data.dtype == torch.float4_e2m1fn_x2 and row.element.bits == 4
    if data.dtype not in (torch.uint8, torch.int8) and not is_fp4_pairs:
        raise ValueError(f"data has dtype {data.dtype}, but {row.name} is stored as bytes: uint8 or int8.")
    if data.dim() not in (3, 4):
        raise ValueError(f"data must have shape [e, out, bytes] or [e, out, blocks, bytes], not {tuple(data.shape)}.")
    return data.view(torch.uint8).flatten(2)


def _checked_scale(row: PackedFormat, scale: Tensor, data: Tensor) -> tuple[Tensor, int]:
    dtypes = (torch.uint8, row.scale_dtype) if row.has_byte_scales else _FLOATS
    if scale.dtype not in dtypes:
        raise ValueError(f"scale has dtype {scale.dtype}, but {row.name} needs {' or '.join(map(str, dtypes))}.")
    experts, out, width = shape = packing.values_shape(data.shape, row.op_format())
    scale = scale[..., None] if scale.dim() == 2 else scale
    block, blocks = row.block, operator.index(scale.shape[2]) if scale.dim() == 3 else 0
    if row.any_block and blocks and width and width % blocks == 0 and (block, blocks) != (WHOLE, 1):
        block = operator.index(width // blocks)
    check_block("data", width, row, block)
    expected = (experts, out, formats.count(width, block))
    if tuple(scale.shape) != expected:
        raise ValueError(f"scale has shape {tuple(scale.shape)}, but {shape} in {row.name} needs {expected}.")
    return scale.view(torch.uint8) if row.has_byte_scales else scale, block


def _checked_zero_point(row: PackedFormat, zero_point: Tensor, scale: Tensor) -> Tensor:
    check_allows_zero_point(row)
    if zero_point.dtype not in (torch.int8, *_FLOATS):
        raise ValueError(f"zero_point has dtype {zero_point.dtype}; use int8, float32, bfloat16 or float16.")
    zero_point = zero_point[..., None] if zero_point.dim() == 2 else zero_point
    if zero_point.shape != scale.shape:
        raise ValueError(f"zero_point has shape {tuple(zero_point.shape)}, but scale has {tuple(scale.shape)}.")
    return zero_point


def _checked_expert_scale(row: PackedFormat, expert_scale: Tensor, experts: int) -> Tensor:
    if not row.has_expert_scale:
        others = packing.names_where(lambda other: other.has_expert_scale)
        raise ValueError(f"expert_scale is for {others}, but the format is {row.name!r}.")
    if expert_scale.dtype != torch.float32 or expert_scale.numel() != experts:
        raise ValueError(
            f"expert_scale is {expert_scale.dtype} of shape {tuple(expert_scale.shape)}; it must be float32, with "
            f"one value for each of the {experts} experts."
        )
    return expert_scale.reshape(experts, 1, 1)
