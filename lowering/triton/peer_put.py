"""Put: gathers tokens and stores them straight into the peers' buffers, through a table of their addresses."""

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.tiles import mover_tile
from ep_ops.meta.sizes import cdiv


@triton.jit
def peer_pointer(addresses, peer, like, ALIGNED: tl.constexpr):
    pointer = tl.load(addresses + peer).to(tl.pointer_type(like.dtype.element_ty))
    if ALIGNED:  # Triton cannot see the alignment of an address that it loads, and would move one element at a time
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit(do_not_specialize=["rank"])
def peer_put_kernel(
    x,
    token_of_slot,
    bounds,
    addresses,
    rank,
    stride_t,
    stride_d,
    W: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    BR: tl.constexpr,
    BD: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    # Neighbouring programs serve different peers, and each rank starts at its own, so all links are busy throughout.
    peer = (tl.program_id(0) + rank) % W
    row = (tl.program_id(0) // W).to(tl.int64) * BR + tl.arange(0, BR)
    column = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)
    slot = tl.load(bounds + peer) + row
    route = tl.load(token_of_slot + slot, mask=slot < tl.load(bounds + peer + 1), other=-1)
    real = (route >= 0)[:, None] & (column < D)[None, :]
    values = tl.load(x + (route // K).to(tl.int64)[:, None] * stride_t + column[None, :] * stride_d, mask=real, other=0)
    tl.store(peer_pointer(addresses, peer, x, ALIGNED) + row[:, None] * D + column[None, :], values, mask=real)


def rows_are_aligned(rows: Tensor) -> bool:
    """Whether every row starts at a multiple of 16 bytes, in a buffer that does."""
    return rows.shape[1] * rows.element_size() % 16 == 0


def peer_tile(rows: Tensor, size: int) -> tuple[int, int]:
    """A tile of ``size`` bytes. Unaligned rows need an address for each element, so their tile is smaller."""
    return mover_tile(rows.shape[1], size // rows.element_size() if rows_are_aligned(rows) else 1024)


def peer_put(
    x: Tensor, token_of_slot: Tensor, bounds: Tensor, addresses: Tensor, *, top_k: int, most: int, rank: int
) -> None:
    """Write the tokens of slots ``bounds[r]:bounds[r + 1]``, at most ``most``, to the rows at ``addresses[r]``."""
    ranks, width = addresses.shape[0], x.shape[1]
    height, columns = peer_tile(x, 8192)
    launch(
        peer_put_kernel,
        (ranks * cdiv(most, height), cdiv(width, columns)),
        *(x, token_of_slot.contiguous(), bounds, addresses, rank, *x.stride()),
        W=ranks,
        K=top_k,
        D=width,
        BR=height,
        BD=columns,
        ALIGNED=rows_are_aligned(x),
    )
