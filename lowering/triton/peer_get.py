"""Get: one program owns a piece of a token, and adds its partial sums in rank order as it reads them from the peers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.peer_put import peer_pointer, peer_tile, rows_are_aligned
from ep_ops.meta.sizes import cdiv


@triton.jit(do_not_specialize=["tokens"])
def peer_get_kernel(
    out,
    slot_of_token,
    bounds,
    addresses,
    tokens,
    W: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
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
    slots = tl.load(
        slot_of_token + token[:, None] * K + choice, mask=(token < tokens)[:, None] & (choice < K), other=-1
    )
    total = tl.zeros([BT, BD], tl.float32 if WIDEN else out.dtype.element_ty)
    for peer in tl.range(0, W, loop_unroll_factor=UNROLL):  # unrolled, loads from several peers are in flight at once
        first, end = tl.load(bounds + peer).to(tl.int32), tl.load(bounds + peer + 1).to(tl.int32)
        row = tl.max(tl.where(slots < end, slots - first, -1), 1).to(tl.int64)  # a token has one slot a peer at most
        source = peer_pointer(addresses, peer, out, ALIGNED) + row[:, None] * D + column[None, :]
        total += tl.load(source, mask=(row >= 0)[:, None] & (column < D)[None, :], other=0).to(total.dtype)
    tl.store(out + token[:, None] * D + column[None, :], total, mask=(token < tokens)[:, None] & (column < D)[None, :])


def peer_get(slot_of_token: Tensor, bounds: Tensor, addresses: Tensor, *, out: Tensor) -> None:
    """Sum each token's slots into a contiguous ``out [T, D]``.

    Slots ``bounds[r]:bounds[r + 1]`` lie at ``addresses[r]``. One integer slot a token is copied bit for bit.
    """
    (tokens, width), ranks, top_k = out.shape, addresses.shape[0], slot_of_token.shape[1]
    height, columns = peer_tile(out, 4096)
    launch(
        peer_get_kernel,
        (cdiv(tokens, height), cdiv(width, columns)),
        *(out, slot_of_token.contiguous(), bounds, addresses, tokens),
        W=ranks,
        K=top_k,
        D=width,
        BT=height,
        BK=triton.next_power_of_2(max(top_k, 1)),
        BD=columns,
        WIDEN=out.dtype in (torch.bfloat16, torch.float16),
        ALIGNED=rows_are_aligned(out),
        UNROLL=min(ranks, 8),
    )
