"""Computes a matrix of grouped rows tile by tile, and quantizes it along rows, along columns, or both at once.

The column form is stored transposed, as ``[row tile, column, 128]``, because FP8 matrix instructions need the inner
dimension contiguous. Row tiles start with their group, so scales restart there, whatever the alignment.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.fp8_layer import Operand, Quantized, Source
from ep_ops.lowering.triton.activation import activation_options
from ep_ops.lowering.triton.fp8_numbers import cast_options, factor_and_scale, magnitude, to_bytes
from ep_ops.lowering.triton.fp8_sources import d_pre_tile, hidden_tile, load_columns, rows_tile
from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.schedule import Schedule
from ep_ops.meta import fp8_fakes
from ep_ops.meta.fp8_recipe import WHOLE, Cast
from ep_ops.meta.sizes import cdiv, static

EDGE = 128  # a tile's columns and, for the column form, its rows: every recipe's block divides it


class Columns(NamedTuple):
    data: Tensor  # [row tiles, C, EDGE]
    scale: Tensor  # [row tiles * blocks a tile, C]; a whole group's scale is repeated for each of its tiles
    cast: Cast


@triton.jit
def store_by_rows(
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
    if BLOCK == 0:
        factor, scale = factor_and_scale(tl.load(amax + row, mask=in_group, other=0), LARGEST, MAX_FACTOR)
        tl.store(scales + row, scale, mask=in_group & (first == 0))
        scaled = tile * factor[:, None]
    else:
        BLOCKS: tl.constexpr = (C + BLOCK - 1) // BLOCK
        blocks = tl.reshape(tile, [tile.shape[0], 128 // BLOCK, BLOCK])
        factor, scale = factor_and_scale(tl.max(magnitude(blocks), 2), LARGEST, MAX_FACTOR)
        block = (first // BLOCK + tl.arange(0, 128 // BLOCK))[None, :]
        tl.store(scales + row[:, None] * BLOCKS + block, scale, mask=in_group[:, None] & (block < BLOCKS))
        scaled = tl.reshape(blocks * factor[:, :, None], tile.shape)
    column = (first + tl.arange(0, 128))[None, :]
    tl.store(data + row[:, None] * C + column, to_bytes(scaled, FORMAT, NATIVE), mask=in_group[:, None] & (column < C))


@triton.jit
def store_by_columns(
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
        blocks = tl.reshape(tile, [128 // BLOCK, BLOCK, 128])
        factor, scale = factor_and_scale(tl.max(magnitude(blocks), 1), LARGEST, MAX_FACTOR)
        block = (tile_m * (128 // BLOCK) + tl.arange(0, 128 // BLOCK))[:, None]
        tl.store(scales + block * C + column[None, :], scale, mask=(column < C)[None, :])
        scaled = tl.reshape(blocks * factor[:, None, :], [128, 128])
    places = (tile_m * C + column)[None, :] * 128 + tl.arange(0, 128)[:, None]
    tl.store(data + places, to_bytes(scaled, FORMAT, NATIVE), mask=(column < C)[None, :])


@triton.jit
def fp8_rows_kernel(
    values,
    value_scales,
    route_of_row,
    weights,
    d_hidden,
    tiles,
    totals,
    row_amax,
    column_amax,
    row_data,
    row_scales,
    column_data,
    column_scales,
    extra,
    stride_r,
    stride_c,
    C: tl.constexpr,
    TOP_K: tl.constexpr,
    KIND: tl.constexpr,
    MEASURE: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    LARGEST: tl.constexpr,
    MAX_FACTOR: tl.constexpr,
    CURVE: tl.constexpr,
    HALVES: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_BIAS: tl.constexpr,
    BM: tl.constexpr,
    TILES_N: tl.constexpr,
):
    tile_m, tile_n = (tl.program_id(0) // TILES_N).to(tl.int64), tl.program_id(0) % TILES_N
    if tile_m < tl.load(totals):
        group = tl.load(tiles + tile_m * 3).to(tl.int64)
        row = tl.load(tiles + tile_m * 3 + 1) + tl.arange(0, BM)
        in_group = row < tl.load(tiles + tile_m * 3 + 2)
        row = row.to(tl.int64)
        first = tile_n * 128
        column = first + tl.arange(0, 128)
        if route_of_row is None:
            token, routed = row, in_group
        else:
            route = tl.load(route_of_row + row, mask=in_group, other=-1)
            token, routed = (route // TOP_K).to(tl.int64), route >= 0
        if weights is not None:
            weight = tl.load(weights + route, mask=routed, other=0.0).to(tl.float32)

        if KIND == "rows":
            tile = rows_tile(values, value_scales, token, routed, first, stride_r, stride_c, C, BLOCK, FORMAT)
        elif KIND == "hidden":
            tile = hidden_tile(values, row, routed, first, C, CURVE, HALVES, ALPHA, LIMIT, UP_BIAS)
            if extra is not None:
                share = tl.sum(tile * load_columns(d_hidden, row, routed, column, C, C).to(tl.float32), 1)
                tl.store(extra + row * TILES_N + tile_n, share, mask=in_group)
            if weights is not None:
                tile *= weight[:, None]
        else:
            tile = d_pre_tile(values, d_hidden, weight, row, routed, first, C, CURVE, HALVES, ALPHA, LIMIT, UP_BIAS)
            if extra is not None:
                tl.store(extra + row[:, None] * C + column[None, :], tile, in_group[:, None] & (column < C)[None, :])

        if MEASURE:  # a maximum is the same in any order, so these atomics keep the bits reproducible
            if row_amax is not None:
                tl.atomic_max(row_amax + row, tl.max(magnitude(tile), 1), mask=in_group, sem="relaxed")
            if column_amax is not None:
                tl.atomic_max(column_amax + group * C + column, tl.max(magnitude(tile), 0), column < C, sem="relaxed")
        if row_data is not None:
            store_by_rows(
                tile, row_data, row_scales, row_amax, row, in_group, first,
                C, BLOCK, FORMAT, NATIVE, LARGEST, MAX_FACTOR,
            )  # fmt: skip
        if column_data is not None:
            store_by_columns(
                tile, column_data, column_scales, column_amax, tile_m, group, column,
                C, BLOCK, FORMAT, NATIVE, LARGEST, MAX_FACTOR,
            )  # fmt: skip


def quantize_source(
    source: Source, schedule: Schedule, groups: int, rows: Cast | None, columns: Cast | None, extra: bool
) -> Quantized:
    """See ``Steps.quantize_source``. For ``columns``, the schedule's tiles must be ``EDGE`` rows high."""
    cast = rows or columns or Cast("e5m2", 1, EDGE, False)  # with neither form, nothing is cast
    assert rows in (None, cast) and columns in (None, cast) and (columns is None or schedule.height == EDGE)
    values, value_scales = source.values, None
    if isinstance(values, Operand):
        assert values.cast == cast
        value_scales = values.scale.contiguous()
        values = values.data
    elif source.kind != "rows":
        values = values.contiguous()
    halved = source.kind == "hidden" and source.activation is not None and source.activation.gated
    width, capacity = static(values.shape[1]) // (2 if halved else 1), schedule.tiles.shape[0]
    tiles_n, whole = max(cdiv(width, EDGE), 1), cast.columns == WHOLE

    by_rows = by_columns = more = row_amax = column_amax = None
    if rows is not None:
        by_rows = Operand(*fp8_fakes.quantized(values, (schedule.rows, width), rows), rows)
        row_amax = values.new_zeros(schedule.rows, dtype=torch.int32) if whole else None
    if columns is not None:
        blocks = capacity * (1 if whole else EDGE // cast.columns)
        data = values.new_empty((capacity, width, EDGE), dtype=torch.uint8)
        by_columns = Columns(data, values.new_empty((blocks, width), dtype=torch.float32), columns)
        column_amax = values.new_zeros((groups, width), dtype=torch.int32) if whole else None
    if extra:
        more = values.new_empty((schedule.rows, tiles_n if source.kind == "hidden" else width), dtype=torch.float32)

    route_of_row = None if source.routes is None else source.routes.route_of_row.contiguous()
    weights = None if source.weights is None else source.weights.contiguous()
    inputs = (values, value_scales, route_of_row, weights, source.d_hidden, schedule.tiles, schedule.totals)
    outputs = (*(by_rows or (None, None))[:2], *(by_columns or (None, None))[:2], more)
    # A whole row or column spans many tiles, so a first pass finds its largest magnitude.
    for measure in (True, False) if whole else (False,):
        launch(
            fp8_rows_kernel,
            (capacity * tiles_n,),
            *(*inputs, row_amax, column_amax, *((None,) * 5 if measure else outputs), *values.stride()),
            C=width,
            TOP_K=1 if source.routes is None else max(static(source.routes.row_of_route.shape[1]), 1),
            KIND=source.kind,
            MEASURE=measure,
            BLOCK=0 if whole else cast.columns,
            **cast_options(cast, values.device),
            **activation_options(source.activation),
            BM=schedule.height,
            TILES_N=tiles_n,
            num_warps=8 if schedule.height >= 64 else 4,
        )
    if more is not None and source.kind == "hidden":
        more = more.sum(1, keepdim=True)
    return Quantized(by_rows, by_columns, more)
