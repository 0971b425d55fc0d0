"""A plan across ranks: what this rank sends, and the layout of what it receives.

For the sends, a program takes one destination and one chunk of the tokens. It counts in one launch and places in the
next, so none waits for another, and nothing is read on the host. ``meta/exchange.py`` describes the results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.triton.launch import launch, named_strides
from ep_ops.lowering.triton.routing.sort import sort_routes
from ep_ops.meta import checks, exchange_fakes, sizes

_TILE, _WARPS = 512, 8  # a step of a program takes two ids a thread; with four, ptxas spills at some shapes
_PROGRAMS = 512  # about four for each multiprocessor; more only if there are more destinations


@triton.jit
def _digest_terms(ids, route, rank):
    """The terms of ``digest_ids`` in ``reference/plan.py``. The arithmetic wraps."""
    spread = ((tl.cast(rank, tl.int64) << 32) + 2 * route + 1) * 0x5851F42D4C957F2D
    for _ in tl.static_range(2):
        spread *= (spread >> 32) | 1
    return spread * (ids + 1)


@triton.jit
def _own_chunk(tokens, BT: tl.constexpr):
    """This program's first token, and the end of its tokens."""
    tokens = tl.cast(tokens, tl.int32)
    size = tl.cdiv(tl.cdiv(tokens, BT), tl.num_programs(0)).to(tl.int64) * BT
    start, end = tl.minimum(tl.program_id(0) * size, tokens), tl.minimum((tl.program_id(0) + 1) * size, tokens)
    return start.to(tl.int32), end.to(tl.int32)


@triton.jit
def _experts(loaded_ids, inside, E: tl.constexpr):
    """The ids in 32 bits, which halves their registers. A bad id and no route become E, above every rank's."""
    ids = loaded_ids.to(tl.int64)
    return tl.where(inside & (ids >= 0) & (ids < E), ids, E).to(tl.int32)


@triton.jit
def _own_routes(expert, routes_before, E: tl.constexpr, W: tl.constexpr):
    """Which routes go to this program's destination; for each token, how many, and how many come before it."""
    experts = (E + W - 1) // W
    own = (expert >= tl.program_id(1) * experts) & (expert < tl.minimum((tl.program_id(1) + 1) * experts, E))
    count = tl.sum(own.to(tl.int32), 1)
    return own, count, routes_before + tl.cumsum(count, 0) - count


@triton.jit(do_not_specialize=["tokens", "sends", "rank", "routes_per_rank"])
def count_sends_kernel(
    ids, shifted, send_of_token, token_of_send, table, tokens, sends, rank, routes_per_rank, token_stride, k_stride,
    E: tl.constexpr, W: tl.constexpr, K: tl.constexpr, CHUNKS: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Write this program's five cells of ``table [5, W, CHUNKS]``, and fill the results with "no route"."""
    lane, k = tl.arange(0, BT).to(tl.int64)[:, None], tl.arange(0, BK).to(tl.int64)[None, :]
    start, end = _own_chunk(tokens, BT)
    sent, routes = 0, 0
    for first in range(start, end, BT):
        inside = (first + lane < end) & (k < K)
        chosen = tl.load(ids + (first + lane) * token_stride + k * k_stride, mask=inside, other=0)
        _, count, before = _own_routes(_experts(chosen, inside, E), routes, E, W)
        sent += tl.sum(((count > 0) & (before < routes_per_rank)).to(tl.int32), 0)
        routes += tl.sum(count, 0)
    cell = table + tl.program_id(1) * CHUNKS + tl.program_id(0)
    tl.store(cell, sent)
    tl.store(cell + W * CHUNKS, routes)

    # The rest is the same for every destination, so they divide the chunk between them.
    lowest, highest, digest = tl.full([], -1, tl.int64), tl.full([], -1, tl.int64), tl.full([], 0, tl.int64)
    for first in range(start.to(tl.int64) + tl.program_id(1) * BT, end, W * BT):
        inside, route = (first + lane < end) & (k < K), (first + lane) * K + k
        chosen = tl.load(ids + (first + lane) * token_stride + k * k_stride, mask=inside, other=0).to(tl.int64)
        chosen = tl.where(inside, chosen, -1)
        lowest, highest = tl.minimum(lowest, tl.min(chosen)), tl.maximum(highest, tl.max(chosen))
        digest += tl.sum(_digest_terms(chosen, route, rank))
        tl.store(shifted + route, 0, mask=inside)
        tl.store(send_of_token + route, -1, mask=inside)
    tl.store(cell + 2 * W * CHUNKS, lowest)
    tl.store(cell + 3 * W * CHUNKS, highest)
    tl.store(cell + 4 * W * CHUNKS, digest)
    program, send = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64), tl.arange(0, BT * BK)
    for first in range(program * BT * BK, sends, W * tl.num_programs(0) * BT * BK):
        tl.store(token_of_send + first + send, -1, mask=first + send < sends)


@triton.jit(do_not_specialize=["tokens", "routes_per_rank", "tokens_per_rank"])
def place_sends_kernel(
    ids, table, shifted, send_of_token, token_of_send, report, dropped,
    tokens, routes_per_rank, tokens_per_rank, token_stride, k_stride,
    E: tl.constexpr, W: tl.constexpr, K: tl.constexpr, CHUNKS: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr,
    BW: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    """Give each send its place. Only a destination's last routes are dropped, so earlier chunks' counts stay valid."""
    chunk, peer = tl.program_id(0), tl.program_id(1)
    routes_per_rank, tokens_per_rank = tl.cast(routes_per_rank, tl.int32), tl.cast(tokens_per_rank, tl.int32)
    peers, chunks = tl.arange(0, BW)[:, None], tl.arange(0, CHUNKS)[None, :]
    cells, counted = table + peers * CHUNKS + chunks, (peers < W) & (chunks < tl.num_programs(0))
    all_sent = tl.load(cells, mask=counted, other=0).to(tl.int32)
    all_routes = tl.load(cells + W * CHUNKS, mask=counted, other=0).to(tl.int32)
    earlier = (peers == peer) & (chunks < chunk)
    sent, routes = tl.sum(tl.where(earlier, all_sent, 0)), tl.sum(tl.where(earlier, all_routes, 0))
    first_send = tl.sum(tl.where(peers < peer, all_sent, 0)) if PACKED else peer * tokens_per_rank
    has_capacity = (routes < routes_per_rank) | (chunk == 0)
    if (chunk == 0) & (peer == 0):
        tl.store(dropped, tl.sum(tl.maximum(tl.sum(all_routes, 1) - routes_per_rank, 0), 0))

    lane, k = tl.arange(0, BT), tl.arange(0, BK)[None, :]
    start, end = _own_chunk(tokens, BT)
    for first in range(start, end, BT):
        token = first + lane
        inside = (token[:, None] < end) & (k < K)
        at = token[:, None].to(tl.int64) * token_stride + k.to(tl.int64) * k_stride
        expert = _experts(tl.load(ids + at, mask=inside, other=0), inside, E)
        own, count, before = _own_routes(expert, routes, E, W)
        kept = own & (before[:, None] + tl.cumsum(own.to(tl.int32), 1) <= routes_per_rank)
        tl.store(shifted + (token[:, None] * K + k), expert + 1, mask=kept)
        goes = (count > 0) & (before < routes_per_rank)
        place = sent + tl.cumsum(goes.to(tl.int32), 0) - 1
        fits = goes if PACKED else goes & (place < tokens_per_rank)
        # A send's column is the number of its token's routes to lower ranks. So no two programs write to one column.
        route = token * K + tl.sum((expert < peer * ((E + W - 1) // W)).to(tl.int32), 1)
        tl.store(send_of_token + route, first_send + place, mask=fits)
        tl.store(token_of_send + (first_send + place), route, mask=fits)
        sent += tl.sum(goes.to(tl.int32), 0)
        routes += tl.sum(count, 0)

    # The chunk that fills the destination, or else the last one, knows how many tokens go there.
    if has_capacity & ((routes >= routes_per_rank) | (chunk == tl.num_programs(0) - 1)):
        lowest = tl.min(tl.load(cells + 2 * W * CHUNKS, mask=counted, other=-1))
        highest = tl.max(tl.load(cells + 3 * W * CHUNKS, mask=counted, other=-1))
        row = report + peer * 5
        tl.store(row, sent)
        tl.store(row + 1, tl.minimum(routes, routes_per_rank))
        # A bad id must fail on every rank, so it travels in the report instead of failing here.
        tl.store(row + 2, tl.where((lowest < -1) | (highest < E), lowest, highest))
        tl.store(row + 3, tokens)
        tl.store(row + 4, tl.sum(tl.load(cells + 4 * W * CHUNKS, mask=counted, other=0)))


def plan_sends(
    ids: Tensor, num_experts: int, ranks: int, rank: int, routes_per_rank: int | None, tokens_per_rank: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    results = exchange_fakes.plan_sends(ids, num_experts, ranks, rank, routes_per_rank, tokens_per_rank)
    shifted, send_of_token, token_of_send, report, dropped = results
    tokens, top_k, packed = ids.shape[0], sizes.static(ids.shape[1]), tokens_per_rank is None
    block_k, block_w = triton.next_power_of_2(max(top_k, 1)), triton.next_power_of_2(ranks)
    block_t = max(_TILE // block_k, 2)
    # Packed sends start where those of lower ranks end. If routes can be dropped, only a single chunk counts that.
    chunks = 1 if packed and routes_per_rank is not None else max(_PROGRAMS // block_w, 1)
    capacity = sizes.MAX_ROWS if routes_per_rank is None else min(routes_per_rank, sizes.MAX_ROWS)
    grid, table = (sizes.least(tokens // block_t + 1, chunks), ranks), report.new_empty(5 * ranks * chunks)
    shared = {"ids": ids, "tokens": tokens, **named_strides(ids, "token_stride", "k_stride"), "table": table}
    shared |= {"shifted": shifted, "send_of_token": send_of_token, "token_of_send": token_of_send}
    shared |= {"routes_per_rank": capacity, "E": num_experts, "W": ranks, "K": top_k}
    shared |= {"CHUNKS": chunks, "BT": block_t, "BK": block_k, "num_warps": _WARPS}
    launch(count_sends_kernel, grid, sends=token_of_send.shape[0], rank=rank, **shared)
    placing = {"tokens_per_rank": tokens_per_rank or 0, "BW": block_w, "PACKED": packed}
    launch(place_sends_kernel, grid, report=report, dropped=dropped, **placing, **shared)
    return results


@triton.jit(do_not_specialize=["tokens", "first_expert"])
def local_ids_kernel(
    ids, source_ends, local_ids, tokens, first_expert, token_stride, k_stride, source_stride,
    E: tl.constexpr, W: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each route's expert on this rank, or -1. A bad id stays bad, for the sort's assertion."""
    route = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, k = (route // K).to(tl.int64), (route % K).to(tl.int64)
    arrived = (token < tokens) & (token < tl.load(source_ends + (W - 1) * source_stride))
    chosen = tl.load(ids + token * token_stride + k * k_stride, mask=arrived, other=0).to(tl.int64)
    local = tl.where((chosen >= first_expert) & (chosen < first_expert + E // W), chosen - first_expert, -1)
    local = tl.where((chosen < -1) | (chosen >= E), -2, local)
    tl.store(local_ids + route, tl.where(arrived, local, -1), mask=token < tokens)


@triton.jit(do_not_specialize=["rows"])
def count_sources_kernel(
    source_ends, counts, offsets, route_of_row, recv_counts, rows, source_stride,
    E: tl.constexpr, W: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """An expert's routes ascend, so two binary searches find where a source's rows start and end."""
    cell, side = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 2)[None, :]
    inside, expert = cell < E // W * W, cell // W
    source = (cell % W)[:, None] - 1 + side
    bound = tl.load(source_ends + source * source_stride, mask=source >= 0, other=0).to(tl.int64) * K
    start = tl.load(offsets + expert - 1, mask=inside & (expert > 0), other=0)
    end = start + tl.load(counts + expert, mask=inside, other=0).to(tl.int32)
    low = tl.broadcast_to(tl.minimum(start, rows).to(tl.int32)[:, None], (BLOCK, 2))
    high = tl.broadcast_to(tl.minimum(end, rows).to(tl.int32)[:, None], (BLOCK, 2))
    longest = tl.max(high - low)
    while longest > 0:
        middle, searching = low + (high - low) // 2, low < high
        below = tl.load(route_of_row + middle, mask=searching, other=0) < bound
        low, high = tl.where(searching & below, middle + 1, low), tl.where(searching & ~below, middle, high)
        longest //= 2
    tl.store(recv_counts + cell, tl.sum(tl.where(side == 1, low, -low), 1), mask=inside)


def plan_received(
    ids: Tensor, source_ends: Tensor, num_experts: int, rank: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    tokens, top_k, ranks = ids.shape[0], sizes.static(ids.shape[1]), sizes.static(source_ends.shape[0])
    experts, shape = num_experts // ranks, {"E": num_experts, "W": ranks, "K": top_k}
    local = ids.new_empty((tokens, top_k), dtype=torch.int32)
    launch(
        local_ids_kernel,
        (sizes.cdiv(tokens * top_k, 512),),
        *(ids, source_ends, local, tokens, rank * experts, *ids.stride(), source_ends.stride(0)),
        BLOCK=512,
        **shape,
    )
    layout = sort_routes(local, experts, align, pad_empty, rows, checks.bad_id_message(num_experts))
    counts, offsets, _, route_of_row = layout
    recv_counts = counts.new_empty((experts, ranks))
    launch(
        count_sources_kernel,
        (sizes.cdiv(experts * ranks, 64),),
        *(source_ends, counts, offsets, route_of_row, recv_counts, rows, source_ends.stride(0)),
        BLOCK=64,
        **shape,
    )
    return *layout, recv_counts
