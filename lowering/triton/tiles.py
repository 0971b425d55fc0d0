"""Loads, splits and unpacks tiles in registers, for the kernels of both ``gemm`` and ``fp8``."""

# mypy does not follow the lengths of the tuples that a kernel builds as it compiles.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl


@triton.jit
def tile_columns(tile_n, N: tl.constexpr, BN: tl.constexpr, PAIRED: tl.constexpr):
    """A tile's columns, and which exist. A paired tile takes BN / 2 gate columns, then their up columns."""
    lane = tl.arange(0, BN)
    if PAIRED:
        feature = tile_n * (BN // 2) + lane % (BN // 2)
        column, exists = feature + lane // (BN // 2) * (N // 2), feature < N // 2
    else:
        column = tile_n * BN + lane
        exists = column < N
    return column.to(tl.int64), exists


@triton.jit
def load_tile(source, row, wanted, first, BN: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    column = (first + tl.arange(0, BN))[None, :]
    places = row.to(tl.int64)[:, None] * STRIDE + column
    return tl.load(source + places, mask=wanted[:, None] & (column < WIDTH), other=0)


@triton.jit
def column_slices(tile, WIDTH: tl.constexpr):
    """``tile`` as a tuple of slices. A thread holds the same places in each, so the split moves no data."""
    if tile.shape[1] > WIDTH:
        left, right = tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))
        slices = column_slices(left, WIDTH) + column_slices(right, WIDTH)
    else:
        slices = (tile,)
    return slices


@triton.jit
def unpack_pairs(words, DTYPE: tl.constexpr):
    """The two 16-bit values of each word, side by side."""
    return tl.interleave(words.to(tl.int16).to(DTYPE, bitcast=True), (words >> 16).to(tl.int16).to(DTYPE, bitcast=True))


@triton.jit
def load_pre(pre, row, wanted, first, COUNT: tl.constexpr, F: tl.constexpr, GATE: tl.constexpr):
    """The pre-activation of ``COUNT`` features from ``first`` on, as a tuple of its contiguous pieces."""
    if GATE == "none":
        pieces = (load_tile(pre, row, wanted, first, COUNT, F, F),)
    elif GATE == "interleaved":
        pieces = (load_tile(pre, row, wanted, 2 * first, 2 * COUNT, 2 * F, 2 * F),)
    else:
        pieces = (load_tile(pre, row, wanted, first, COUNT, F, 2 * F),)
        pieces += (load_tile(pre + F, row, wanted, first, COUNT, F, 2 * F),)
    return pieces


@triton.jit
def gate_and_up(pieces, GATE: tl.constexpr):
    """Both inputs of the activation, in fp32, from :func:`load_pre`. Without a gate, the one input twice."""
    if GATE == "interleaved":
        gate, up = tl.split(tl.reshape(pieces[0], [pieces[0].shape[0], pieces[0].shape[1] // 2, 2]))
    else:
        gate, up = pieces[0], pieces[len(pieces) - 1]
    return gate.to(tl.float32), up.to(tl.float32)
