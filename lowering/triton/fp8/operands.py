"""The two FP8 layouts of a matrix of grouped rows, and how a tile is stored in each.

The rowwise operand has its blocks along each row, for the left side of a GEMM. The columnwise one has them down each
column, for a weight gradient. It is stored transposed, as ``[row tile, column, 128]``, because FP8 matrix instructions
need the inner dimension contiguous. Row tiles start with their group, so scales restart there, whatever the alignment.
Its scales are ``[row tiles * blocks a tile, C]``, and a whole group's scale is repeated for each of its tiles.
"""

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.layer import GemmOperands
from ep_ops.lowering.quantized_steps import Quantized
from ep_ops.lowering.triton.fp8.numbers import factor_and_scale, magnitude, to_bytes
from ep_ops.lowering.triton.launch import Arguments
from ep_ops.lowering.triton.schedule import Schedule
from ep_ops.meta import fakes
from ep_ops.meta.formats import Format
from ep_ops.meta.sizes import COLUMN_TILE

Fp8Operands = GemmOperands[Quantized, Quantized]


def empty_rowwise(like: Tensor, rows: int, width: int, fmt: Format) -> Quantized:
    return Quantized(*fakes.quantize(like, fmt, (rows, width)), fmt)


def empty_columnwise(schedule: Schedule, width: int, fmt: Format) -> Quantized:
    assert schedule.height == COLUMN_TILE
    return Quantized(*fakes.column_form(schedule.offsets, schedule.rows, width, fmt), fmt)


def output_arguments(rowwise: Quantized | None, columnwise: Quantized | None) -> Arguments:
    """Where a kernel stores the operands that are wanted."""
    rows = {} if rowwise is None else {"row_data": rowwise.data, "row_scales": rowwise.scale}
    columns = {} if columnwise is None else {"column_data": columnwise.data, "column_scales": columnwise.scale}
    return {**rows, **columns}


@triton.jit
def store_rowwise(
    tile,
    data,
    scales,
    amax,
    row,
    in_group,
    first,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    LARGEST: tl.constexpr,
    MAX_FACTOR: tl.constexpr,
):
    WIDTH: tl.constexpr = tile.shape[1]
    if BLOCK == 0:
        factor, scale = factor_and_scale(tl.load(amax + row, mask=in_group, other=0), LARGEST, MAX_FACTOR)
        tl.store(scales + row, scale, mask=in_group & (first == 0))
        scaled = tile * factor[:, None]
    else:
        BLOCKS: tl.constexpr = (C + BLOCK - 1) // BLOCK
        blocks = tl.reshape(tile, [tile.shape[0], WIDTH // BLOCK, BLOCK])
        factor, scale = factor_and_scale(tl.max(magnitude(blocks), 2), LARGEST, MAX_FACTOR)
        block = (first // BLOCK + tl.arange(0, WIDTH // BLOCK))[None, :]
        tl.store(scales + row[:, None] * BLOCKS + block, scale, mask=in_group[:, None] & (block < BLOCKS))
        scaled = tl.reshape(blocks * factor[:, :, None], tile.shape)
    column = (first + tl.arange(0, WIDTH))[None, :]
    tl.store(data + row[:, None] * C + column, to_bytes(scaled, FORMAT, NATIVE), mask=in_group[:, None] & (column < C))


@triton.jit
def store_columnwise(
    tile,
    data,
    scales,
    amax,
    tile_m,
    group,
    column,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    LARGEST: tl.constexpr,
    MAX_FACTOR: tl.constexpr,
):
    if BLOCK == 0:
        largest = tl.load(amax + group * C + column, mask=column < C, other=0)
        factor, scale = factor_and_scale(largest, LARGEST, MAX_FACTOR)
        tl.store(scales + tile_m * C + column, scale, mask=column < C)
        scaled = tile * factor[None, :]
    else:
        blocks = tl.reshape(tile, [128 // BLOCK, BLOCK, tile.shape[1]])
        largest = tl.max(magnitude(blocks), 1)
        # This gather changes no value, only the layout: a thread then divides for one column, not for many.
        largest = tl.gather(largest, tl.broadcast_to(tl.arange(0, tile.shape[1])[None, :], largest.shape), 1)
        factor, scale = factor_and_scale(largest, LARGEST, MAX_FACTOR)
        block = (tile_m * (128 // BLOCK) + tl.arange(0, 128 // BLOCK))[:, None]
        tl.store(scales + block * C + column[None, :], scale, mask=(column < C)[None, :])
        scaled = tl.reshape(blocks * factor[:, None, :], tile.shape)
    places = (tile_m * C + column)[None, :] * 128 + tl.arange(0, 128)[:, None]
    tl.store(data + places, to_bytes(scaled, FORMAT, NATIVE), mask=(column < C)[None, :])
