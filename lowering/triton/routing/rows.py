"""The kernels that copy rows: a gather, a weighted sum of gathered rows, and its backward. None needs atomics.

The gather and the sum also exist across devices, as ``peer_put`` and ``peer_get``, which reach the peers' buffers
through a table of their addresses. Put stores its tokens straight there. Get adds a token's partial sums in rank order.
A ``pitch`` is the bytes from one of a peer's rows to the next. If it exceeds a token, it is a multiple of 16.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton.heuristics.config import tile_edge
from ep_ops.lowering.triton.launch import launch
from ep_ops.meta import fakes
from ep_ops.meta.sizes import cdiv, static


def copy_tile(width: int, elements: int) -> tuple[int, int]:
    """The rows and columns of a tile of ``elements``, for a kernel that copies rows of ``width``."""
    columns = tile_edge(width, 1024, 1)
    while columns > 128 and -width % columns > width // 8:  # a last tile that is mostly empty wastes its program
        columns //= 2
    return max(min(elements // columns, 128), 1), columns


@triton.jit
def gather_kernel(
    x, route_of_row, out, rows, stride_t, stride_d, stride_out,
    K: tl.constexpr, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """``out[r] = x[route_of_row[r] // K]``, and zeros where the route is -1."""
    row = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)  # row * D passes 2**31 at 512k rows of 4096
    column = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)
    route = tl.load(route_of_row + row, mask=row < rows, other=-1)
    source = x + (route // K).to(tl.int64)[:, None] * stride_t + column[None, :] * stride_d
    values = tl.load(source, mask=(route >= 0)[:, None] & (column < D)[None, :], other=0.0)
    inside = (row < rows)[:, None] & (column < D)[None, :]
    tl.store(out + row[:, None] * stride_out + column[None, :], values, mask=inside)


def gather(x: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    if x.is_floating_point() and x.element_size() == 1:  # as bytes: not every GPU has every FP8 type
        return gather(x.view(torch.uint8), row_of_route, route_of_row).view(x.dtype)
    out = fakes.gather(x, row_of_route, route_of_row)
    return gather_into(x, route_of_row, max(static(row_of_route.shape[1]), 1), out)


def gather_into(x: Tensor, route_of_row: Tensor, top_k: int, out: Tensor) -> Tensor:
    """``gather`` into ``out``, whose rows are dense."""
    if x.is_floating_point() and x.element_size() == 1:
        return gather_into(x.view(torch.uint8), route_of_row, top_k, out.view(torch.uint8))
    rows, width = out.shape[0], static(out.shape[1])
    height, columns = copy_tile(width, 4096)
    launch(
        gather_kernel,
        (cdiv(rows, height), cdiv(width, columns)),
        *(x, route_of_row.contiguous(), out, rows, *x.stride(), out.stride(0)),
        K=top_k,
        D=width,
        BR=height,
        BD=columns,
    )
    return out


@triton.jit
def gather_sum_kernel(
    rows,
    topk_weights,
    row_of_route,
    out,
    tokens,
    stride_r,
    stride_d,
    K: tl.constexpr,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """One program owns a piece of a token, and adds its rows in top-k order."""
    token = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)
    column = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)
    total = tl.zeros([BT, BD], tl.float32)
    for choice in tl.range(0, K, loop_unroll_factor=UNROLL):  # unrolled, several rows' loads are in flight at once
        row = tl.load(row_of_route + token * K + choice, mask=token < tokens, other=-1).to(tl.int64)
        source = rows + row[:, None] * stride_r + column[None, :] * stride_d
        values = tl.load(source, mask=(row >= 0)[:, None] & (column < D)[None, :], other=0.0).to(tl.float32)
        if topk_weights is None:
            total += values
        else:
            weight = tl.load(topk_weights + token * K + choice, mask=row >= 0, other=0.0).to(tl.float32)
            total = tl.fma(values, tl.broadcast_to(weight[:, None], [BT, BD]), total)
    tl.store(out + token[:, None] * D + column[None, :], total, mask=(token < tokens)[:, None] & (column < D)[None, :])


def sum_rows(rows: Tensor, topk_weights: Tensor | None, row_of_route: Tensor, out: Tensor) -> Tensor:
    """``gather_sum`` into a contiguous ``out``."""
    tokens, width, top_k = out.shape[0], static(out.shape[1]), static(row_of_route.shape[1])
    height, columns = copy_tile(width, 1024)
    launch(
        gather_sum_kernel,
        (cdiv(tokens, height), cdiv(width, columns)),
        *(rows, None if topk_weights is None else topk_weights.contiguous(), row_of_route.contiguous(), out),
        *(tokens, *rows.stride()),
        K=top_k,
        D=width,
        BT=height,
        BD=columns,
        UNROLL=max(min(top_k, 8), 1),
        num_warps=128 // target_of(rows.device).warp_size,  # 16 bytes a thread, with AMD's wider warps too
    )
    return out


def gather_sum(rows: Tensor, topk_weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    return sum_rows(rows, topk_weights, row_of_route, fakes.gather_sum(rows, topk_weights, row_of_route, route_of_row))


@triton.jit
def combine_backward_kernel(
    dy,
    rows,
    topk_weights,
    row_of_route,
    d_rows,
    d_weights,
    stride_dy_t,
    stride_dy_d,
    stride_r,
    stride_d,
    K: tl.constexpr,
    D: tl.constexpr,
    BK: tl.constexpr,
    BD: tl.constexpr,
):
    """A program takes one token, so ``dy`` is read once rather than K times."""
    token = tl.program_id(0).to(tl.int64)
    choice = tl.program_id(1) * BK + tl.arange(0, BK)
    row = tl.load(row_of_route + token * K + choice, mask=choice < K, other=-1).to(tl.int64)
    weight = tl.load(topk_weights + token * K + choice, mask=row >= 0, other=0.0).to(tl.float32)
    dots = tl.zeros([BK, BD], tl.float32)
    for first in range(0, D, BD):
        column = (first + tl.arange(0, BD)).to(tl.int64)[None, :]
        routed = (row >= 0)[:, None] & (column < D)
        grad = tl.load(dy + token * stride_dy_t + column * stride_dy_d, mask=column < D, other=0.0).to(tl.float32)
        if rows is not None:
            values = tl.load(rows + row[:, None] * stride_r + column * stride_d, mask=routed, other=0.0)
            dots = tl.fma(values.to(tl.float32), tl.broadcast_to(grad, [BK, BD]), dots)
        tl.store(d_rows + row[:, None] * D + column, grad * weight[:, None], mask=routed)
    if rows is not None:
        tl.store(d_weights + token * K + choice, tl.where(row >= 0, tl.sum(dots, 1), 0.0), mask=choice < K)


@triton.jit
def zero_padding_kernel(route_of_row, out, rows, width, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    padding = tl.load(route_of_row + row, mask=row < rows, other=0) < 0
    if tl.sum(padding.to(tl.int32), 0) > 0:
        for first in range(0, width, BD):  # width equals D, but LLVM would unroll a constant bound in full
            column = (first + tl.arange(0, BD))[None, :]
            tl.store(out + row[:, None] * D + column, 0.0, mask=padding[:, None] & (column < D))


def combine_backward(
    dy: Tensor, rows: Tensor | None, topk_weights: Tensor, row_of_route: Tensor, route_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = fakes.combine_backward(dy, rows, topk_weights, row_of_route, route_of_row)
    height, width, top_k = d_rows.shape[0], static(dy.shape[1]), static(row_of_route.shape[1])
    choices = min(triton.next_power_of_2(max(top_k, 1)), 8)
    _, widest = copy_tile(width, 4096)
    launch(
        combine_backward_kernel,
        (dy.shape[0], cdiv(top_k, choices)),
        *(dy, rows, topk_weights.contiguous(), row_of_route.contiguous(), d_rows, None if rows is None else d_weights),
        *(*dy.stride(), *((0, 0) if rows is None else rows.stride())),
        K=top_k,
        D=width,
        BK=choices,
        BD=min(widest, 4096 // choices),
    )
    routes = route_of_row.contiguous()
    launch(zero_padding_kernel, (cdiv(height, 32),), routes, d_rows, height, width, D=width, BR=32, BD=128)
    return d_rows, d_weights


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
    BR: tl.constexpr,
    BK: tl.constexpr,
    BD: tl.constexpr,
    WIDEN: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    column = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)
    choice = tl.arange(0, BK)[None, :]
    sends = tl.load(
        send_of_token + token[:, None] * K + choice, mask=(token < tokens)[:, None] & (choice < K), other=-1
    )
    total = tl.zeros([BR, BD], tl.float32 if WIDEN else out.dtype.element_ty)
    for peer in tl.range(0, W, loop_unroll_factor=UNROLL):  # unrolled, loads from several peers are in flight at once
        first, end = tl.load(bounds + peer).to(tl.int32), tl.load(bounds + peer + 1).to(tl.int32)
        row = tl.max(tl.where(sends < end, sends - first, -1), 1).to(tl.int64)  # a token has one send a peer at most
        source = peer_pointer(addresses, peer, out, ALIGNED) + row[:, None] * PITCH + column[None, :]
        total += tl.load(source, mask=(row >= 0)[:, None] & (column < D)[None, :], other=0).to(total.dtype)
    tl.store(out + token[:, None] * D + column[None, :], total, mask=(token < tokens)[:, None] & (column < D)[None, :])


def _peer_layout(rows: Tensor, addresses: Tensor, pitch: int, tile_bytes: int) -> dict[str, int]:
    """The constants of put and get. Unaligned rows need an address for each element, so their tile is smaller."""
    width, size = rows.shape[1], rows.element_size()
    aligned = width * size % 16 == 0  # every row starts at a multiple of 16 bytes, in a buffer that does
    height, columns = copy_tile(width, tile_bytes // size if aligned else 1024)
    tile = {"BR": height, "BD": columns, "ALIGNED": aligned}
    return {"W": addresses.shape[0], "D": width, "PITCH": pitch // size or width, **tile}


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
    layout = _peer_layout(x, addresses, pitch, 8192)
    grid = addresses.shape[0] * cdiv(most, layout["BR"]), cdiv(x.shape[1], layout["BD"])
    launch(
        peer_put_kernel, grid, x, token_of_send.contiguous(), bounds, addresses, rank, *x.stride(), K=top_k, **layout
    )


def peer_get(send_of_token: Tensor, bounds: Tensor, addresses: Tensor, out: Tensor, pitch: int = 0) -> None:
    """Sum each token's sends into a contiguous ``out [T, D]``.

    Sends ``bounds[r]:bounds[r + 1]`` lie at ``addresses[r]``. One integer send a token is copied bit for bit.
    """
    (tokens, width), top_k, layout = out.shape, send_of_token.shape[1], _peer_layout(out, addresses, pitch, 4096)
    launch(
        peer_get_kernel,
        (cdiv(tokens, layout["BR"]), cdiv(width, layout["BD"])),
        *(out, send_of_token.contiguous(), bounds, addresses, tokens),
        K=top_k,
        BK=triton.next_power_of_2(max(top_k, 1)),
        WIDEN=out.dtype in (torch.bfloat16, torch.float16),
        UNROLL=min(addresses.shape[0], 8),
        **layout,
    )
