"""Computes a matrix of grouped rows tile by tile, and quantizes it into either or both of its two FP8 layouts.

The rowwise operand has its blocks along each row, for the left side of a GEMM. The columnwise one has them down each
column, for a weight gradient. It is stored transposed, as ``[row tile, column, 128]``, because FP8 matrix instructions
need the inner dimension contiguous. Row tiles start with their group, so scales restart there, whatever the alignment.
Its scales are ``[row tiles * blocks a tile, C]``, and a whole group's scale is repeated for each of its tiles.
"""

import torch
import triton
import triton.language as tl

from ep_ops.lowering.quantized_steps import Quantized, Source
from ep_ops.lowering.steps import GemmOperands
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton.activation import activate, activation_options, differentiate
from ep_ops.lowering.triton.fp8.numbers import factor_and_scale, format_constant, from_bytes, magnitude, to_bytes, trait
from ep_ops.lowering.triton.launch import Arguments, contiguous, launch, named_strides
from ep_ops.lowering.triton.schedule import Schedule, count_tiles, find_tile, gather_arguments, group_lanes
from ep_ops.lowering.triton.tiles import gate_and_up, load_pre, load_tile
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.sizes import COLUMN_TILE, cdiv, static

Fp8Operands = GemmOperands[Quantized, Quantized]


def result_arguments(**results: Quantized | None) -> Arguments:
    """Where a kernel stores each result that is wanted: its parameters ``<name>_data`` and ``<name>_scales``."""
    wanted = {name: result for name, result in results.items() if result is not None}
    data = {f"{name}_data": result.data for name, result in wanted.items()}
    return {**data, **{f"{name}_scales": result.scale for name, result in wanted.items()}}


@triton.jit
def store_rowwise(tile, data, scales, amax, row, in_group, first, C: tl.constexpr, FORMAT: tl.constexpr):
    BLOCK: tl.constexpr = trait(FORMAT, "columns")
    WIDTH: tl.constexpr = tile.shape[1]
    if BLOCK == 0:
        factor, scale = factor_and_scale(tl.load(amax + row, mask=in_group, other=0), FORMAT)
        tl.store(scales + row, scale, mask=in_group & (first == 0))
        scaled = tile * factor[:, None]
    else:
        BLOCKS: tl.constexpr = (C + BLOCK - 1) // BLOCK
        blocks = tl.reshape(tile, [tile.shape[0], WIDTH // BLOCK, BLOCK])
        factor, scale = factor_and_scale(tl.max(magnitude(blocks), 2), FORMAT)
        block = (first // BLOCK + tl.arange(0, WIDTH // BLOCK))[None, :]
        tl.store(scales + row[:, None] * BLOCKS + block, scale, mask=in_group[:, None] & (block < BLOCKS))
        scaled = tl.reshape(blocks * factor[:, :, None], tile.shape)
    column = (first + tl.arange(0, WIDTH))[None, :]
    tl.store(data + row[:, None] * C + column, to_bytes(scaled, FORMAT), mask=in_group[:, None] & (column < C))


@triton.jit
def store_columnwise(tile, data, scales, amax, tile_m, group, column, C: tl.constexpr, FORMAT: tl.constexpr):
    BLOCK: tl.constexpr = trait(FORMAT, "columns")
    if BLOCK == 0:
        largest = tl.load(amax + group * C + column, mask=column < C, other=0)
        factor, scale = factor_and_scale(largest, FORMAT)
        tl.store(scales + tile_m * C + column, scale, mask=column < C)
        scaled = tile * factor[None, :]
    else:
        blocks = tl.reshape(tile, [128 // BLOCK, BLOCK, tile.shape[1]])
        largest = tl.max(magnitude(blocks), 1)
        # This gather changes no value, only the layout: a thread then divides for one column, not for many.
        largest = tl.gather(largest, tl.broadcast_to(tl.arange(0, tile.shape[1])[None, :], largest.shape), 1)
        factor, scale = factor_and_scale(largest, FORMAT)
        block = (tile_m * (128 // BLOCK) + tl.arange(0, 128 // BLOCK))[:, None]
        tl.store(scales + block * C + column[None, :], scale, mask=(column < C)[None, :])
        scaled = tl.reshape(blocks * factor[:, None, :], tile.shape)
    places = (tile_m * C + column)[None, :] * 128 + tl.arange(0, 128)[:, None]
    tl.store(data + places, to_bytes(scaled, FORMAT), mask=(column < C)[None, :])


@triton.jit
def rows_tile(values, scales, row, wanted, first, stride_r, stride_c, C: tl.constexpr, FORMAT: tl.constexpr):
    """128 columns of ``values``, in fp32. Given contiguous ``scales``, they are FP8 bytes that it dequantizes."""
    BLOCK: tl.constexpr = trait(FORMAT, "columns")
    column = (first + tl.arange(0, 128)).to(tl.int64)
    mask = wanted[:, None] & (column < C)[None, :]
    tile = tl.load(values + row[:, None] * stride_r + column[None, :] * stride_c, mask=mask, other=0)
    if scales is None:
        result = tile.to(tl.float32)
    elif BLOCK == 0:
        result = from_bytes(tile, FORMAT).to(tl.float32) * tl.load(scales + row, mask=wanted, other=0.0)[:, None]
    else:
        BLOCKS: tl.constexpr = (C + BLOCK - 1) // BLOCK
        scale = load_tile(scales, row, wanted, first // BLOCK, 128 // BLOCK, BLOCKS, BLOCKS)
        blocks = tl.reshape(from_bytes(tile, FORMAT).to(tl.float32), [row.shape[0], 128 // BLOCK, BLOCK])
        result = tl.reshape(blocks * scale[:, :, None], [row.shape[0], 128])
    return result


@triton.jit
def d_pre_tile(
    pre, d_hidden, weight, captured, d_captured, row, wanted, tile_m, first,
    C: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    """128 columns of the gradient of ``pre [R, C]``."""
    F: tl.constexpr = C if GATE == "none" else C // 2
    if GATE == "stacked":
        # A block may straddle gate and up, so each column finds its own feature.
        column = first + tl.arange(0, 128)
        own = column % (F if F > 0 else 1)
        mask = wanted[:, None] & (column < C)[None, :]
        gates = pre + row[:, None] * C + own[None, :]
        gate = tl.load(gates, mask=mask, other=0.0).to(tl.float32)
        up = tl.load(gates + F, mask=mask, other=0.0).to(tl.float32)
        grad = tl.load(d_hidden + row[:, None] * F + own[None, :], mask=mask, other=0.0).to(tl.float32)
        feature = tl.where(column < C, own, F)
    else:
        COUNT: tl.constexpr = 128 if GATE == "none" else 64
        start = first // (128 // COUNT)
        gate, up = gate_and_up(load_pre(pre, row, wanted, start, COUNT, F, GATE), GATE)
        grad = load_tile(d_hidden, row, wanted, start, COUNT, F, F).to(tl.float32)
        feature = start + tl.arange(0, COUNT)
    # With a stacked gate, a feature's two columns both store its part of d_captured. They store the same bits.
    _, d_gate, d_up = differentiate(
        gate, up, grad * weight[:, None], captured, d_captured, tile_m, feature, wanted, F, CODE
    )
    if GATE == "none":
        d_pre = d_gate
    elif GATE == "interleaved":
        d_pre = tl.reshape(tl.join(d_gate, d_up), [row.shape[0], 128])
    else:
        d_pre = tl.where((column < F)[None, :], d_gate, d_up)
    return d_pre


@triton.jit(do_not_specialize=["rows"])
def fp8_rows_kernel(
    values,
    value_scales,
    route_of_row,
    topk_weights,
    d_hidden,
    captured,
    tiles,
    totals,
    offsets,
    rows,
    row_amax,
    column_amax,
    row_data,
    row_scales,
    column_data,
    column_scales,
    aux,
    d_captured,
    stride_r,
    stride_c,
    E: tl.constexpr,
    C: tl.constexpr,
    TOP_K: tl.constexpr,
    KIND: tl.constexpr,
    MEASURE: tl.constexpr,
    FORMAT: tl.constexpr,
    GATE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    TILES_N: tl.constexpr,
):
    tile_m, tile_n = (tl.program_id(0) // TILES_N).to(tl.int64), tl.program_id(0) % TILES_N
    ends = None if offsets is None else tl.load(offsets + group_lanes(E))
    tiles_m, _ = count_tiles(ends, rows, BM) if tiles is None else (tl.load(totals), None)
    if tile_m < tiles_m:
        if tiles is None:
            group, top, end = find_tile(ends, rows, tile_m.to(tl.int32), BM)
        else:
            entry = tiles + tile_m * 3
            group, top, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        row, in_group = (top + tl.arange(0, BM)).to(tl.int64), top + tl.arange(0, BM) < end
        group = group.to(tl.int64)
        first = tile_n * 128
        column = first + tl.arange(0, 128)
        if route_of_row is None:
            token, routed = row, in_group
        else:
            route = tl.load(route_of_row + row, mask=in_group, other=-1)
            token, routed = (route // TOP_K).to(tl.int64), route >= 0
        if topk_weights is not None:
            weight = tl.load(topk_weights + route, mask=routed, other=0.0).to(tl.float32)

        if KIND == "rows":
            tile = rows_tile(values, value_scales, token, routed, first, stride_r, stride_c, C, FORMAT)
        elif KIND == "hidden":
            gate, up = gate_and_up(load_pre(values, row, routed, first, 128, C, GATE), GATE)
            tile = activate(gate, up, captured, column, routed, C, ACTIVATION)
            if aux is not None:
                dot = tl.sum(tile * load_tile(d_hidden, row, routed, first, 128, C, C).to(tl.float32), 1)
                tl.store(aux + row * TILES_N + tile_n, dot, mask=in_group)
            if topk_weights is not None:
                tile *= weight[:, None]
        else:
            tile = d_pre_tile(
                values, d_hidden, weight, captured, d_captured, row, routed, tile_m, first, C, GATE, ACTIVATION
            )
            if aux is not None:
                tl.store(aux + row[:, None] * C + column[None, :], tile, in_group[:, None] & (column < C)[None, :])

        if MEASURE:  # a maximum is the same in any order, so these atomics keep the bits reproducible
            if row_amax is not None:
                tl.atomic_max(row_amax + row, tl.max(magnitude(tile), 1), mask=in_group, sem="relaxed")
            if column_amax is not None:
                tl.atomic_max(column_amax + group * C + column, tl.max(magnitude(tile), 0), column < C, sem="relaxed")
        if row_data is not None:
            store_rowwise(tile, row_data, row_scales, row_amax, row, in_group, first, C, FORMAT)
        if column_data is not None:
            store_columnwise(tile, column_data, column_scales, column_amax, tile_m, group, column, C, FORMAT)


def source_width(source: Source) -> int:
    values = source.values.data if isinstance(source.values, Quantized) else source.values
    gated = source.kind == "hidden" and activation_options(source.activation)["GATE"] != "none"
    return static(values.shape[1]) // (2 if gated else 1)


def fill(results: Fp8Operands, source: Source, schedule: Schedule, active: int = 1) -> None:
    """Compute ``source`` into the ``results`` that are not None. A symbolic ``active`` of 0 launches nothing.

    For a columnwise result, the schedule's height must be ``COLUMN_TILE``.
    """
    cast = results.rowwise or results.columnwise
    fmt = cast.format if cast else Format("e5m2", 1, COLUMN_TILE, False)  # nothing is cast, so one kernel serves all
    values, value_scales = source.values, None
    if isinstance(values, Quantized):
        assert values.format == fmt
        value_scales = values.scale.contiguous()
        values = values.data
    elif source.kind != "rows":
        values = values.contiguous()
    groups, width, whole = static(schedule.offsets.shape[0]), source_width(source), fmt.columns == WHOLE
    tiles_n = max(cdiv(width, COLUMN_TILE), 1)
    row_amax = values.new_zeros(schedule.rows, dtype=torch.int32) if whole and results.rowwise else None
    column_amax = values.new_zeros((groups, width), dtype=torch.int32) if whole and results.columnwise else None

    sums = None if source.d_captured is None else schedule.partial_sums(source.d_captured)
    inputs = {
        "values": values,
        "value_scales": value_scales,
        **named_strides(values, "stride_r", "stride_c"),
        **gather_arguments(source.routes),
        "topk_weights": contiguous(source.topk_weights),
        "captured": contiguous(source.captured),
        "d_hidden": source.d_hidden,
    }
    outputs = result_arguments(row=results.rowwise, column=results.columnwise) | {
        "aux": results.aux,
        "d_captured": sums,
    }
    # A whole row or column spans many tiles, so a first pass finds its largest magnitude.
    for measure in (True, False) if whole else (False,):
        launch(
            fp8_rows_kernel,
            (schedule.capacity * tiles_n * active,),
            **inputs,
            **({} if measure else outputs),
            **schedule.arguments(),
            row_amax=row_amax,
            column_amax=column_amax,
            E=groups,
            C=width,
            KIND=source.kind,
            MEASURE=measure,
            FORMAT=format_constant(fmt, target_of(values.device)),
            **activation_options(source.activation, source.kind == "d_pre"),
            BM=schedule.height,
            TILES_N=tiles_n,
            # With fewer warps, ptxas spills from the first pass of some activations, to fit one more program.
            num_warps=16 if measure and schedule.height == COLUMN_TILE else 8 if schedule.height >= 64 else 4,
        )
    if source.d_captured is not None and sums is not None:
        source.d_captured.copy_(sums.sum(0))
