"""A stable counting sort of routes by expert: count per chunk, scan, lay out the groups, place.

The table of counts has a bounded number of chunks, so memory is O(T K + E), and nothing is read on the host.
A few routes, as in decoding, take one launch instead.
"""

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.triton.launch import Arguments, above, asserting, at_most, launch, require
from ep_ops.meta import checks, fakes, sizes

_BLOCK = 128
_MAX_CHUNKS = 512  # about four programs for each multiprocessor
_FEW_ROUTES, _FEW_EXPERTS = 2048, 1024  # up to here, every program can afford to count all the routes


@triton.jit
def _buckets(loaded_ids, inside, E: tl.constexpr):
    """Each route's column of the table: its expert, E for a bad id, or -1 for no route."""
    # The caller loads the ids. Inductor would assume that a pointer passed here is written, and capture no CUDA graph.
    expert = loaded_ids.to(tl.int64)
    return tl.where(inside, tl.where((expert < -1) | (expert >= E), E, expert), -1).to(tl.int32)


@triton.jit
def count_routes_kernel(
    ids, table, place_in_chunk, route_of_row, routes, rows, chunk_size, E: tl.constexpr, BLOCK: tl.constexpr
):
    chunk = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, BLOCK)
    seen = table + chunk * (E + 1)
    for first in range(0, E + 1, BLOCK):
        tl.store(seen + first + lane, 0, mask=first + lane <= E)
    for first in range(chunk * BLOCK, rows, tl.num_programs(0) * BLOCK):
        tl.store(route_of_row + first + lane, -1, mask=first + lane < rows)

    for step in range(0, chunk_size, BLOCK):
        route = chunk * chunk_size + step + lane
        bucket = _buckets(tl.load(ids + route, mask=route < routes, other=0), route < routes, E)
        # Comparing the block with itself costs the same for any number of experts.
        # `other` is a route's lane where the buckets are equal, and at least BLOCK elsewhere.
        other = ((bucket * BLOCK + lane)[:, None] - (bucket * BLOCK)[None, :]).to(tl.uint32)
        # One sum counts the equal routes before each route, in its low half, and the rest, in its high half.
        equal = tl.sum(tl.where(other < lane.to(tl.uint32)[None, :], 1, tl.where(other < BLOCK, 1 << 16, 0)), 0)
        before, is_last = equal & 0xFFFF, equal >> 16 == 1
        tl.debug_barrier()  # other threads of this program wrote `seen`
        place = tl.load(seen + bucket, mask=bucket >= 0, other=0) + before
        tl.store(place_in_chunk + route, place, mask=route < routes)
        tl.debug_barrier()  # and they must all have read it
        tl.store(seen + bucket, place + 1, mask=(bucket >= 0) & is_last)


@triton.jit
def scan_chunks_kernel(table, chunk_starts, totals, chunks, E: tl.constexpr, BC: tl.constexpr, BE: tl.constexpr):
    bucket = tl.program_id(0) * BE + tl.arange(0, BE)
    total = tl.zeros([BE], tl.int32)
    for first in range(0, chunks, BC):
        chunk = first + tl.arange(0, BC)
        cell = chunk[:, None] * (E + 1) + bucket[None, :]
        inside = (chunk < chunks)[:, None] & (bucket <= E)[None, :]
        count = tl.load(table + cell, mask=inside, other=0)
        tl.store(chunk_starts + cell, total[None, :] + tl.cumsum(count, 0) - count, mask=inside)
        total += tl.sum(count, 0)
    tl.store(totals + bucket, total, mask=bucket <= E)


@triton.jit
def lay_out_groups_kernel(
    totals, counts, offsets, ok,
    E: tl.constexpr, ALIGN: tl.constexpr, LEAST: tl.constexpr, BLOCK: tl.constexpr, MESSAGE: tl.constexpr,
):  # fmt: skip
    end = 0
    for first in range(0, E, BLOCK):
        expert = first + tl.arange(0, BLOCK)
        count = tl.load(totals + expert, mask=expert < E, other=0)
        padded = tl.cdiv(tl.maximum(count, LEAST), ALIGN) * ALIGN
        tl.store(counts + expert, count, mask=expert < E)
        tl.store(offsets + expert, end + tl.cumsum(padded, 0), mask=expert < E)
        end += tl.sum(padded, 0)
    require(tl.load(totals + E) == 0, ok, MESSAGE)


@triton.jit
def place_routes_kernel(
    ids,
    chunk_starts,
    place_in_chunk,
    offsets,
    row_of_route,
    route_of_row,
    routes,
    rows,
    chunk_size,
    E: tl.constexpr,
    BLOCK: tl.constexpr,
):
    route = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = _buckets(tl.load(ids + route, mask=route < routes, other=0), route < routes, E)
    routed = (expert >= 0) & (expert < E)
    row = tl.load(offsets + expert - 1, mask=routed & (expert > 0), other=0)
    row += tl.load(chunk_starts + route // chunk_size * (E + 1) + expert, mask=routed, other=0)
    row += tl.load(place_in_chunk + route, mask=routed, other=0)
    routed = routed & (row < rows)
    tl.store(row_of_route + route, tl.where(routed, row, -1), mask=route < routes)
    tl.store(route_of_row + row, route, mask=routed)


@triton.jit(do_not_specialize=["routes", "rows"])
def sort_few_routes_kernel(
    ids, counts, offsets, row_of_route, route_of_row, ok, routes, rows,
    E: tl.constexpr, ALIGN: tl.constexpr, LEAST: tl.constexpr, BINS: tl.constexpr, BE: tl.constexpr,
    BLOCK: tl.constexpr, MESSAGE: tl.constexpr,
):  # fmt: skip
    """Each program counts all the routes, and then places those of BE experts. So none waits for another."""
    program, lane, every = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BINS)
    count, bad = tl.zeros([BINS], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, routes, BLOCK):
        inside = first + lane < routes
        bucket = _buckets(tl.load(ids + first + lane, mask=inside, other=0), inside, E)
        routed = (bucket >= 0) & (bucket < E)
        count += tl.histogram(tl.where(routed, bucket, 0), BINS, mask=routed)
        bad += (bucket == E).to(tl.int32)
        tl.store(row_of_route + first + lane, -1, mask=inside & ~routed & (program == 0))
    padded = tl.where(every < E, tl.cdiv(tl.maximum(count, LEAST), ALIGN) * ALIGN, 0)
    if program == 0:
        tl.store(counts + every, count, mask=every < E)
        tl.store(offsets + every, tl.cumsum(padded, 0), mask=every < E)
        require(tl.sum(bad, 0) == 0, ok, MESSAGE)

    expert = (program * BE + tl.arange(0, BE))[:, None]
    free = tl.sum(tl.where(every[None, :] < expert, padded[None, :], 0), 1)[:, None]  # each one's next row
    end = tl.minimum(tl.sum(tl.where(every[None, :] <= expert, padded[None, :], 0), 1), rows)[:, None]
    for first in range(0, routes, BLOCK):
        route = (first + lane)[None, :]
        own = (_buckets(tl.load(ids + route, mask=route < routes, other=0), route < routes, E) == expert) & (expert < E)
        row = free + tl.cumsum(own.to(tl.int32), 1) - 1
        tl.store(row_of_route + tl.broadcast_to(route, row.shape), tl.where(row < rows, row, -1), mask=own)
        tl.store(route_of_row + row, route, mask=own & (row < rows))
        free += tl.sum(own.to(tl.int32), 1)[:, None]
    if ALIGN > 1 or LEAST > 0:
        for first in range(0, ALIGN, BLOCK):
            row = free + (first + lane)[None, :]
            tl.store(route_of_row + row, -1, mask=row < end)
    for first in range(tl.sum(padded, 0).to(tl.int64) + program * BLOCK, rows, tl.num_programs(0) * BLOCK):
        tl.store(route_of_row + first + lane, -1, mask=first + lane < rows)


def sort_routes(
    ids: Tensor, groups: int, align: int, pad_empty: bool, rows: int, message: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """``message`` replaces the assertion's own, where ``ids`` stand for other ids that the user gave."""
    results = fakes.sort_routes(ids, groups, align, pad_empty, rows)
    ids, routes = ids.contiguous(), ids.numel()
    few, many = (at_most(routes, _FEW_ROUTES), above(routes, _FEW_ROUTES)) if groups <= _FEW_EXPERTS else (0, 1)
    with asserting(ids, message or checks.bad_id_message(groups)) as assertion:
        layout = {"E": groups, "ALIGN": align, "LEAST": int(pad_empty), **assertion}
        launch(
            sort_few_routes_kernel,
            (sizes.cdiv(groups, 4) * few,),
            *(ids, *results),
            routes=routes,
            rows=rows,
            BINS=max(1 << (groups - 1).bit_length(), 64),
            BE=4,
            BLOCK=256,
            **layout,
        )
        if type(many) is not int or many:
            _sort_in_chunks(ids, results, layout, many)
    return results


def _sort_in_chunks(ids: Tensor, results: tuple[Tensor, ...], layout: Arguments, active: int) -> None:
    counts, offsets, row_of_route, route_of_row = results
    routes, groups = ids.numel(), sizes.static(counts.shape[0])
    chunks = sizes.least(sizes.cdiv(routes + 1, _BLOCK), _MAX_CHUNKS)
    chunk_size = sizes.cdiv(routes + 1, _BLOCK * _MAX_CHUNKS) * _BLOCK
    # The tables are flat. In two dimensions, torch would guard on whether there is just one chunk, and recompile.
    table, chunk_starts = (offsets.new_empty(chunks * (groups + 1)) for _ in range(2))
    place_in_chunk, totals = offsets.new_empty(routes), offsets.new_empty(groups + 1)

    extents = (routes, route_of_row.shape[0], chunk_size)
    launch(
        count_routes_kernel,
        (chunks * active,),
        *(ids, table, place_in_chunk, route_of_row, *extents),
        E=groups,
        BLOCK=_BLOCK,
        num_warps=4,  # with more threads than routes, Triton loads the ids again for every row of the comparison
        num_stages=1,  # no load may move ahead of its barrier
    )
    scans = sizes.cdiv(groups + 1, 8) * active
    launch(scan_chunks_kernel, (scans,), table, chunk_starts, totals, chunks, E=groups, BC=128, BE=8)
    launch(lay_out_groups_kernel, (active,), totals, counts, offsets, BLOCK=256, **layout)
    launch(
        place_routes_kernel,
        (sizes.cdiv(routes, 512) * active,),
        *(ids, chunk_starts, place_in_chunk, offsets, row_of_route, route_of_row, *extents),
        E=groups,
        BLOCK=512,
    )
