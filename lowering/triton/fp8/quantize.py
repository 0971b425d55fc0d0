"""Quantizes in blocks of any shape. A block that fits one tile is read once; a larger one is read again from L2."""

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.target import settled, target_of
from ep_ops.lowering.triton.fp8.numbers import factor_and_scale, format_constant, magnitude, to_bytes
from ep_ops.lowering.triton.launch import launch, named_strides
from ep_ops.meta import fakes, formats
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.sizes import cdiv, static


@triton.jit
def piece_of_blocks(first, end, block, lane, N: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """Rows from ``first``, and BN columns of each ``block`` from ``lane``: ``[BM, blocks, BN]``, and which exist."""
    row = (first + tl.arange(0, BM))[:, None, None]
    inside = (lane + tl.arange(0, BN))[None, None, :]
    column = block[None, :, None] * WIDTH + inside
    exists = (row < end) & (column < N)
    if WIDTH % BN != 0:
        exists = exists & (inside < WIDTH)
    return row, column, exists


@triton.jit
def fp8_quantize_kernel(
    x,
    data,
    scales,
    transposed_data,
    transposed_scales,
    offsets,
    rows,
    height,
    programs_down,
    stride_e,
    stride_m,
    stride_n,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    EACH_ROW: tl.constexpr,
    ONE_TILE: tl.constexpr,
    FORMAT: tl.constexpr,
    BM: tl.constexpr,
    BB: tl.constexpr,
    BN: tl.constexpr,
):
    # A program takes BB blocks across, and ``height`` rows: one block down or, with EACH_ROW, BM of them.
    ACROSS: tl.constexpr = (BLOCKS + BB - 1) // BB
    program = tl.program_id(0).to(tl.int64)
    matrix, down = program // ACROSS // programs_down, program // ACROSS % programs_down
    block = program % ACROSS * BB + tl.arange(0, BB)
    first = down * height
    end = tl.minimum(first + height, rows)
    x += matrix * stride_e
    data += matrix * rows * N

    wanted = True
    if offsets is not None:
        wanted = tl.load(offsets + matrix) != tl.load(offsets + matrix - 1, mask=matrix > 0, other=0)
    if wanted:
        if ONE_TILE:
            row, column, exists = piece_of_blocks(first, end, block, 0, N, WIDTH, BM, BN)
            values = tl.load(x + row * stride_m + column * stride_n, mask=exists, other=0.0).to(tl.float32)
            largest = magnitude(values)
        else:
            largest = tl.zeros([BM, BB, BN], tl.int32)
            for top in range(first, end, BM):
                for lane in range(0, WIDTH, BN):
                    r, c, there = piece_of_blocks(top, end, block, lane, N, WIDTH, BM, BN)
                    piece = tl.load(x + r * stride_m + c * stride_n, mask=there, other=0.0).to(tl.float32)
                    largest = tl.maximum(largest, magnitude(piece))

        amax = tl.max(largest, 2)
        if EACH_ROW:
            factor, scale = factor_and_scale(amax, FORMAT)
            own = (first + tl.arange(0, BM))[:, None]
            tl.store(
                scales + (matrix * rows + own) * BLOCKS + block[None, :], scale, (own < end) & (block < BLOCKS)[None, :]
            )
            factors = factor[:, :, None]
        else:
            factor, scale = factor_and_scale(tl.max(amax, 0), FORMAT)
            tl.store(scales + (matrix * programs_down + down) * BLOCKS + block, scale, block < BLOCKS)
            if transposed_scales is not None:
                tl.store(transposed_scales + (matrix * BLOCKS + block) * programs_down + down, scale, block < BLOCKS)
            factors = factor[None, :, None]

        if ONE_TILE:
            codes = to_bytes(values * factors, FORMAT)
            tl.store(data + row * N + column, codes, mask=exists)
            if transposed_data is not None:
                tl.store(transposed_data + (matrix * N + column) * rows + row, codes, mask=exists)
        else:
            for top in range(first, end, BM):
                for lane in range(0, WIDTH, BN):
                    r, c, there = piece_of_blocks(top, end, block, lane, N, WIDTH, BM, BN)
                    piece = tl.load(x + r * stride_m + c * stride_n, mask=there, other=0.0).to(tl.float32)
                    tl.store(data + r * N + c, to_bytes(piece * factors, FORMAT), mask=there)


def _tile(fmt: Format, width: int, blocks: int, transposed: bool) -> tuple[int, int, int]:
    """Rows, blocks across, and columns of each block. A transposing tile is square, so that both sides coalesce."""
    span = 512 if fmt.rows == 1 and not transposed else 128
    columns = min(triton.next_power_of_2(width), span)
    across = min(triton.next_power_of_2(max(blocks, 1)), span // columns)
    if fmt.rows == 1:
        return 64 if transposed else min(4096 // (across * columns), 128), across, columns
    return 64 if fmt.rows == WHOLE or fmt.rows > 128 else triton.next_power_of_2(fmt.rows), across, columns


def quantize(x: Tensor, fmt: Format, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """With contiguous ``offsets [e]``, it skips the matrices whose groups are empty."""
    data, scales = fakes.quantize(x, fmt)
    _launch(x, fmt, data, scales, offsets=offsets)
    return data, scales


def quantize_both_ways(
    x: Tensor, fmt: Format, data: Tensor, scales: Tensor, transposed_data: Tensor, transposed_scales: Tensor
) -> None:
    """Quantize ``x`` and its transpose. A square block has the same scale in both, so ``x`` is then read once."""
    if 1 < fmt.rows == fmt.columns <= 128:
        _launch(x, fmt, data, scales, transposed_data=transposed_data, transposed_scales=transposed_scales)
    else:
        _launch(x, fmt, data, scales)
        _launch(x.mT, fmt, transposed_data, transposed_scales)


def _launch(x: Tensor, fmt: Format, data: Tensor, scales: Tensor, **optional: Tensor | None) -> None:
    gpu = target_of(x.device)
    x = x if x.dim() == 3 else x[None]
    matrices, rows, columns = x.shape[0], x.shape[1], static(x.shape[2])
    width = min(formats.extent(columns, fmt.columns), max(columns, 1))
    blocks = formats.count(columns, fmt.columns)
    m, across, n = _tile(fmt, width, blocks, transposed=x.stride(2) != 1)
    height = m if fmt.rows == 1 else formats.extent(rows, fmt.rows)
    down = formats.count(rows, m if fmt.rows == 1 else fmt.rows)
    layout = {"rows": rows, "height": height, "programs_down": down}
    launch(
        fp8_quantize_kernel,
        (matrices * down * cdiv(blocks, across),),
        *(x, data, scales),
        **optional,
        **layout,
        **named_strides(x, "stride_e", "stride_m", "stride_n"),
        N=columns,
        WIDTH=width,
        BLOCKS=blocks,
        EACH_ROW=fmt.rows == 1,
        ONE_TILE=width <= n and 0 < fmt.rows <= m,
        FORMAT=format_constant(settled(fmt, gpu), gpu),
        BM=m,
        BB=across,
        BN=n,
        num_warps=8 if m * across * n > 4096 else 4,
    )
