"""Tensor descriptors, through which TMA moves a tile with no address or mask in any thread.

TMA takes only tensors that are :func:`is_aligned`. Threads load and store the others.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from ep_ops.lowering.torch_private import compat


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
    return not empty and is_aligned(tensor) and compat.provide_scratch()


def suits_rows(tensor: Tensor) -> bool:
    """Whether a descriptor can see ``tensor`` row by row."""
    return _is_describable(tensor) and statically_known_true(tensor.stride(-1) == 1)


def suits_output(out: Tensor, width: int) -> bool:
    """The same, for a fresh tensor whose rows of ``width`` are contiguous."""
    return width > 0 and width * out.element_size() % 16 == 0 and compat.provide_scratch()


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
def load_step(
    a_tile, a_blocks, b_tile, b_blocks, token, routed, exists, group, top, first, inner, k, stride_a_k, stride_b_k,
    K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, A_TMA: tl.constexpr, B_TMA: tl.constexpr,
):  # fmt: skip
    """Both operands of the step at ``k``, for the tile at row ``top`` and column ``first``. Past an edge are zeros.

    Each operand comes as the pointers of its first step, and as a descriptor. TMA gathers the rows in ``token``.
    """
    a_mask, b_mask = routed[:, None], exists[None, :]
    if K % BK != 0:
        a_mask, b_mask = a_mask & (inner < K - k)[None, :], b_mask & (inner < K - k)[:, None]
    step = tl.cast(k, tl.int64)
    if not A_TMA:
        left = tl.load(a_tile + step * stride_a_k, mask=a_mask, other=0.0)
    elif token is None:
        left = a_blocks.load([top, k])  # rows past the group's end give results that are not stored
    else:
        left = a_blocks.gather(token, k)
    if B_TMA == "none":
        right = tl.load(b_tile + step * stride_b_k, mask=b_mask, other=0.0)
    elif B_TMA == "paired":
        right = tl.trans(tl.reshape(b_blocks.load([group, 0, first // 2, k]), [BN, BK]))
    elif B_TMA == "k":
        right = tl.trans(tl.reshape(b_blocks.load([group, first, k]), [BN, BK]))
    else:
        right = tl.reshape(b_blocks.load([group, k, first]), [BK, BN])
    return left, right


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
def store_rows(out, values, top, end, first, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    """Store ``values`` at row ``top`` and column ``first``, as far as row ``end`` and column ``WIDTH``."""
    BR: tl.constexpr = values.shape[0]
    BC: tl.constexpr = values.shape[1]
    if isinstance(out, tl.tensor_descriptor):
        count = tl.minimum(end - top, BR)
        out.store([top + count, BR - count, first], tl.reshape(values.to(out.dtype), [1, BR, BC]))
    else:
        row, column = (top + tl.arange(0, BR))[:, None], (first + tl.arange(0, BC))[None, :]
        # row * STRIDE passes 2**31 at 512k rows of 4096
        tl.store(out + row.to(tl.int64) * STRIDE + column, values, mask=(row < end) & (column < WIDTH))
