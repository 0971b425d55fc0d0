"""Loads, splits and stores tiles, for the kernels of both ``gemm`` and ``fp8``.

Through a tensor descriptor, TMA moves a tile with no address or mask in any thread. It takes only tensors that are
:func:`is_aligned`. Threads load and store the others.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from ep_ops.lowering.torch_private import compat, patches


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


def is_aligned(tensor: Tensor) -> bool:
    """Whether one dimension is contiguous, and the start and every other stride are positive multiples of 16 bytes."""
    if not all(map(is_concrete_int, tensor.stride())):
        return False
    inner, *outer = sorted(map(int, tensor.stride()))
    size = tensor.element_size()
    # A traced tensor has only an offset. Inductor keeps the buffers that such offsets count from aligned.
    start = tensor.storage_offset() * size if isinstance(tensor, compat.FakeTensor) else tensor.data_ptr()
    return inner == 1 and all(stride * size % 16 == 0 for stride in outer) and statically_known_true(start % 16 == 0)


def _is_describable(tensor: Tensor) -> bool:
    empty = any(statically_known_true(size == 0) for size in tensor.shape)
    return not empty and is_aligned(tensor) and patches.provide_scratch()


def suits_rows(tensor: Tensor) -> bool:
    """Whether a descriptor can see ``tensor`` row by row."""
    return _is_describable(tensor) and statically_known_true(tensor.stride(-1) == 1)


def suits_output(out: Tensor, width: int) -> bool:
    """The same, for a fresh tensor whose rows of ``width`` are contiguous."""
    return width > 0 and width * out.element_size() % 16 == 0 and patches.provide_scratch()


def weight_layout(b: Tensor, paired: bool) -> str:
    """How a descriptor can see ``b [e, K, N]``: by its contiguous dimension, or ``"none"`` if it cannot."""
    if not _is_describable(b):
        return "none"
    if b.stride(1) == 1:
        return "paired" if paired else "k"
    return "n" if b.stride(2) == 1 and not paired else "none"


@triton.jit
def describe_weights(
    b, stride_e, stride_k, stride_n,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    if LAYOUT == "paired":
        half = tl.cast(stride_n, tl.int64) * (N // 2)
        blocks = tl.make_tensor_descriptor(b, [E, 2, N // 2, K], [stride_e, half, stride_n, 1], [1, 2, BN // 2, BK])
    elif LAYOUT == "k":
        blocks = tl.make_tensor_descriptor(b, [E, N, K], [stride_e, stride_n, 1], [1, BN, BK])
    elif LAYOUT == "n":
        blocks = tl.make_tensor_descriptor(b, [E, K, N], [stride_e, stride_k, 1], [1, BK, BN])
    else:
        blocks = b
    return blocks


@triton.jit
def describe_rows(a, rows, stride, WIDTH: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr, TMA: tl.constexpr):
    """For loads from ``a [rows, WIDTH]``. A descriptor cannot be empty, so it has a row that is then never read."""
    return tl.make_tensor_descriptor(a, [tl.maximum(rows, 1), WIDTH], [stride, 1], [BR, BC]) if TMA else a


@triton.jit
def describe_output(
    out, rows, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr, TMA: tl.constexpr
):
    """For :func:`store_rows`. A store must stop at its group's end, but TMA stops only at the end of a dimension.

    So the rows are seen as overlapping windows of BR, one for each row that a window can end before. To write n rows,
    a tile starts n rows from its window's end. Nothing before ``out`` is touched, though the first windows lie there.
    """
    if TMA:
        result = tl.make_tensor_descriptor(out - BR * STRIDE, [rows + 1, BR, WIDTH], [STRIDE, STRIDE, 1], [1, BR, BC])
    else:
        result = out
    return result


@triton.jit
def store_rows(out, values, top, end, first, WIDTH: tl.constexpr, STRIDE: tl.constexpr, ADD: tl.constexpr = None):
    """Store ``values`` at row ``top`` and column ``first``, as far as row ``end`` and column ``WIDTH``.

    With ``ADD``, ``out`` must be a pointer, and gets that many times the values added to it.
    """
    BR: tl.constexpr = values.shape[0]
    BC: tl.constexpr = values.shape[1]
    if isinstance(out, tl.tensor_descriptor):
        count = tl.minimum(end - top, BR)
        out.store([top + count, BR - count, first], tl.reshape(values.to(out.dtype), [1, BR, BC]))
    else:
        row, column = (top + tl.arange(0, BR))[:, None], (first + tl.arange(0, BC))[None, :]
        # row * STRIDE passes 2**31 at 512k rows of 4096
        target, inside = out + row.to(tl.int64) * STRIDE + column, (row < end) & (column < WIDTH)
        if ADD is not None:
            values = values * ADD + tl.load(target, mask=inside).to(tl.float32)
        tl.store(target, values, mask=inside)


@triton.constexpr_function
def stored_columns(columns, bits, tma):
    """The width of a slice of plain results. The heuristics reserve this much shared memory for it."""
    return min(columns, (1024 if tma else 2048) // bits)


@triton.jit
def store_tile(
    out,
    values,
    top,
    end,
    first,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    SLICE: tl.constexpr,
    ADD: tl.constexpr = None,
):
    slices = column_slices(values, SLICE)
    for i in tl.static_range(len(slices)):
        store_rows(out, slices[i], top, end, first + i * SLICE, WIDTH, STRIDE, ADD)
