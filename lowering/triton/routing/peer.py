"""Kernels that reach the peers' buffers through a table of their addresses.

Put gathers tokens and stores them straight there. Get adds a token's partial sums in rank order as it reads them.
A ``pitch`` is the bytes from one of a peer's rows to the next. If it exceeds a token, it is a multiple of 16.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.routing.rows import copy_tile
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
    token_of_send,
    bounds,
    addresses,
    rank,
    stride_t,
    stride_d,
    W: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    PITCH: tl.constexpr,
    BR: tl.constexpr,
    BD: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    # Neighbouring programs serve different peers, and each rank starts at its own, so all links are busy throughout.
    peer = (tl.program_id(0) + rank) % W
    row = (tl.program_id(0) // W).to(tl.int64) * BR + tl.arange(0, BR)
    column = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)
    send = tl.load(bounds + peer) + row
    route = tl.load(token_of_send + send, mask=send < tl.load(bounds + peer + 1), other=-1)
    real = (route >= 0)[:, None] & (column < D)[None, :]
    values = tl.load(x + (route // K).to(tl.int64)[:, None] * stride_t + column[None, :] * stride_d, mask=real, other=0)
    tl.store(peer_pointer(addresses, peer, x, ALIGNED) + row[:, None] * PITCH + column[None, :], values, mask=real)


def rows_are_aligned(rows: Tensor) -> bool:
    """Whether every row starts at a multiple of 16 bytes, in a buffer that does."""
    return rows.shape[1] * rows.element_size() % 16 == 0


def peer_tile(rows: Tensor, size: int) -> tuple[int, int]:
    """A tile of ``size`` bytes. Unaligned rows need an address for each element, so their tile is smaller."""
    return copy_tile(rows.shape[1], size // rows.element_size() if rows_are_aligned(rows) else 1024)


def peer_put(
    x: Tensor,
    token_of_send: Tensor,
    bounds: Tensor,
    addresses: Tensor,
    top_k: int,
    most: int,
    rank: int,
    pitch: int = 0,
) -> None:
    """Write the tokens of sends ``bounds[r]:bounds[r + 1]``, at most ``most``, to the rows at ``addresses[r]``."""
    ranks, width = addresses.shape[0], x.shape[1]
    height, columns = peer_tile(x, 8192)
    launch(
        peer_put_kernel,
        (ranks * cdiv(most, height), cdiv(width, columns)),
        *(x, token_of_send.contiguous(), bounds, addresses, rank, *x.stride()),
        W=ranks,
        K=top_k,
        D=width,
        PITCH=pitch // x.element_size() or width,
        BR=height,
        BD=columns,
        ALIGNED=rows_are_aligned(x),
    )


@triton.jit(do_not_specialize=["tokens"])
def peer_get_kernel(
    out,
    send_of_token,
    bounds,
    addresses,
    tokens,
    W: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    PITCH: tl.constexpr,
    BT: tl.constexpr,
    BK: tl.constexpr,
    BD: tl.constexpr,
    WIDEN: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)
    column = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)
    choice = tl.arange(0, BK)[None, :]
    sends = tl.load(
        send_of_token + token[:, None] * K + choice, mask=(token < tokens)[:, None] & (choice < K), other=-1
    )
    total = tl.zeros([BT, BD], tl.float32 if WIDEN else out.dtype.element_ty)
    for peer in tl.range(0, W, loop_unroll_factor=UNROLL):  # unrolled, loads from several peers are in flight at once
        first, end = tl.load(bounds + peer).to(tl.int32), tl.load(bounds + peer + 1).to(tl.int32)
        row = tl.max(tl.where(sends < end, sends - first, -1), 1).to(tl.int64)  # a token has one send a peer at most
        source = peer_pointer(addresses, peer, out, ALIGNED) + row[:, None] * PITCH + column[None, :]
        total += tl.load(source, mask=(row >= 0)[:, None] & (column < D)[None, :], other=0).to(total.dtype)
    tl.store(out + token[:, None] * D + column[None, :], total, mask=(token < tokens)[:, None] & (column < D)[None, :])


def peer_get(send_of_token: Tensor, bounds: Tensor, addresses: Tensor, out: Tensor, pitch: int = 0) -> None:
    """Sum each token's sends into a contiguous ``out [T, D]``.

    Sends ``bounds[r]:bounds[r + 1]`` lie at ``addresses[r]``. One integer send a token is copied bit for bit.
    """
    (tokens, width), ranks, top_k = out.shape, addresses.shape[0], send_of_token.shape[1]
    height, columns = peer_tile(out, 4096)
    launch(
        peer_get_kernel,
        (cdiv(tokens, height), cdiv(width, columns)),
        *(out, send_of_token.contiguous(), bounds, addresses, tokens),
        W=ranks,
        K=top_k,
        D=width,
        PITCH=pitch // out.element_size() or width,
        BT=height,
        BK=triton.next_power_of_2(max(top_k, 1)),
        BD=columns,
        WIDEN=out.dtype in (torch.bfloat16, torch.float16),
        ALIGNED=rows_are_aligned(out),
        UNROLL=min(ranks, 8),
    )
