"""Loads weight tiles through the tensor memory accelerator, which takes their addresses and masks off the threads."""

import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from ep_ops.lowering import compat


def is_aligned(tensor: Tensor) -> bool:
    """Whether one dimension is contiguous, and the start and every other stride are positive multiples of 16 bytes."""
    if not all(map(is_concrete_int, tensor.stride())):
        return False
    inner, *outer = sorted(map(int, tensor.stride()))
    size = tensor.element_size()
    # A traced tensor has only an offset. Inductor keeps the buffers that such offsets count from aligned.
    start = tensor.storage_offset() * size if isinstance(tensor, compat.FakeTensor) else tensor.data_ptr()
    return inner == 1 and all(stride * size % 16 == 0 for stride in outer) and statically_known_true(start % 16 == 0)


def weight_layout(b: Tensor, paired: bool) -> str:
    """How a descriptor can see ``b [e, K, N]``: by its contiguous dimension, or ``"none"`` if it cannot."""
    if 0 in b.shape or not is_aligned(b) or not compat.provide_scratch():
        return "none"
    if b.stride(1) == 1:
        return "paired" if paired else "k"
    return "n" if b.stride(2) == 1 and not paired else "none"


@triton.jit
def describe_weights(
    b,
    stride_e,
    stride_k,
    stride_n,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    LAYOUT: tl.constexpr,
):
    if LAYOUT == "paired":
        half = tl.cast(stride_n, tl.int64) * (N // 2)
        blocks = tl.make_tensor_descriptor(b, [E, 2, N // 2, K], [stride_e, half, stride_n, 1], [1, 2, BN // 2, BK])
    elif LAYOUT == "k":
        blocks = tl.make_tensor_descriptor(b, [E, N, K], [stride_e, stride_n, 1], [1, BN, BK])
    else:
        blocks = tl.make_tensor_descriptor(b, [E, K, N], [stride_e, stride_k, 1], [1, BK, BN])
    return blocks


@triton.jit
def load_weights(blocks, group, k, tile_n, BN: tl.constexpr, BK: tl.constexpr, LAYOUT: tl.constexpr):
    """``[BK, BN]`` of one expert's weight. The hardware fills what lies past an edge with zeros."""
    if LAYOUT == "paired":
        tile = tl.trans(tl.reshape(blocks.load([group, 0, tile_n * (BN // 2), k]), [BN, BK]))
    elif LAYOUT == "k":
        tile = tl.trans(tl.reshape(blocks.load([group, tile_n * BN, k]), [BN, BK]))
    else:
        tile = tl.reshape(blocks.load([group, k, tile_n * BN]), [BK, BN])
    return tile
