"""Cuts ragged groups into row tiles on the device, so that a GEMM finds its tile with three loads."""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.triton.tiles import row_tile
from ep_ops.lowering.values import assert_on_device
from ep_ops.meta import checks, sizes


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Row tiles in order. The rows past the last group form one more group, the tail, whose tiles come last."""

    tiles: Tensor  # [n, 3]: group, first row, end of the group
    totals: Tensor  # [2]: tiles without the tail, and with it
    rows: int
    height: int  # BM


@triton.jit
def group_range(offsets, group, groups, rows):
    """A group's start and end, and the raw end. Even from bad offsets, they lie in order inside the rows."""
    raw_start = tl.load(offsets + group - 1, mask=(group > 0) & (group <= groups), other=0)
    raw_end = tl.where(group < groups, tl.load(offsets + group, mask=group < groups, other=0), rows)
    start = tl.where(group <= groups, tl.minimum(tl.maximum(raw_start, 0), rows), rows)
    return start.to(tl.int32), tl.minimum(tl.maximum(raw_end, start), rows).to(tl.int32), raw_end


@triton.jit
def schedule_kernel(offsets, tiles, totals, ok, rows, capacity, E: tl.constexpr, BM: tl.constexpr, BLOCK: tl.constexpr):
    tile = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tile_group = tl.zeros([BLOCK], tl.int32)
    tile_start = tl.zeros([BLOCK], tl.int32)
    tile_end = tl.zeros([BLOCK], tl.int32)
    total = 0
    live = 0
    faults = 0
    for first in range(0, E + 1, BLOCK):
        group = first + tl.arange(0, BLOCK)
        start, end, raw_end = group_range(offsets, group, E, rows)
        count = tl.cdiv(end - start, BM)
        place = tile[:, None] - (total + tl.cumsum(count, 0) - count)[None, :]
        owns = (place >= 0) & (place < count[None, :])
        tile_group += tl.sum(tl.where(owns, group[None, :], 0), 1)
        tile_start += tl.sum(tl.where(owns, start[None, :] + place * BM, 0), 1)
        tile_end += tl.sum(tl.where(owns, end[None, :], 0), 1)
        total += tl.sum(count, 0)
        live += tl.sum(tl.where(group < E, count, 0), 0)
        faults += tl.sum((end != raw_end).to(tl.int32), 0)
    tl.store(tiles + tile * 3, tile_group, mask=tile < capacity)
    tl.store(tiles + tile * 3 + 1, tile_start, mask=tile < capacity)
    tl.store(tiles + tile * 3 + 2, tile_end, mask=tile < capacity)
    if tl.program_id(0) == 0:
        tl.store(totals, tl.where(faults == 0, live, 0))
        tl.store(totals + 1, tl.where(faults == 0, total, 0))
        if ok is not None:
            tl.store(ok, (faults == 0).to(tl.int32))


def make_schedule(like: Tensor, offsets: Tensor, rows: int, *, check: bool, height: int | None = None) -> Schedule:
    """The schedule for operands of ``like``'s dtype. ``check`` asserts the offsets, which a plan's do not need."""
    groups = sizes.static(offsets.shape[0])
    height = height or row_tile(like, rows, groups)
    capacity = sizes.max_row_tiles(rows, groups, height)
    tiles, totals = offsets.new_empty((capacity, 3), dtype=torch.int32), offsets.new_empty(2, dtype=torch.int32)
    ok = totals.new_empty(1) if check else None
    launch(
        schedule_kernel,
        (capacity // 64 + 1,),
        *(offsets.contiguous(), tiles, totals, ok, rows, capacity),
        E=groups,
        BM=height,
        BLOCK=64,
    )
    if ok is not None:
        assert_on_device(ok, checks.BAD_OFFSETS_MESSAGE)
    return Schedule(tiles, totals, rows, height)
