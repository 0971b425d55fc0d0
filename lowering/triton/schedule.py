"""Cuts ragged groups into row tiles on the device, so that a GEMM finds its tile with three loads."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ep_ops.lowering.triton.launch import launch
from ep_ops.lowering.values import assert_on_device
from ep_ops.meta import checks, sizes


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Row tiles in order. The rows past the last group form one more group, the tail, whose tiles come last."""

    tiles: Tensor  # [n, 3]: group, first row, end of the group; unwritten past the total
    totals: Tensor  # [2]: tiles without the tail, and with it
    rows: int
    height: int  # BM

    def partial_sums(self, total: Tensor) -> Tensor:
        """Zeros, with room for each tile's part of ``total``."""
        return total.new_zeros(self.tiles.shape[0], *total.shape)


@triton.jit
def group_range(offsets, group, groups, rows):
    """A group's start and end, and the raw end. Even from bad offsets, they lie in order inside the rows."""
    raw_start = tl.load(offsets + group - 1, mask=(group > 0) & (group <= groups), other=0)
    return _clamped_range(raw_start, tl.load(offsets + group, mask=group < groups, other=0), group, groups, rows)


@triton.jit
def _clamped_range(raw_start, raw_end, group, groups, rows):
    raw_end = tl.where(group < groups, raw_end, rows)
    start = tl.where(group <= groups, tl.minimum(tl.maximum(raw_start, 0), rows), rows)
    return start.to(tl.int32), tl.minimum(tl.maximum(raw_end, start), rows).to(tl.int32), raw_end


@triton.jit
def schedule_kernel(offsets, tiles, totals, ok, rows, capacity, E: tl.constexpr, BM: tl.constexpr, BG: tl.constexpr):
    """A program writes the tiles of BG groups. The last one, which has counted them all, writes the totals."""
    # Inductor takes every pointer for written that reaches a store's address through a call, and then captures no
    # CUDA graph. So the offsets are loaded here, not by group_range.
    first_group = tl.program_id(0) * BG
    earlier = 0
    faults = 0
    for first in range(0, first_group, 128):
        other = first + tl.arange(0, 128)
        before = tl.load(offsets + other - 1, mask=(other > 0) & (other <= E), other=0)
        after = tl.load(offsets + other, mask=other < E, other=0)
        other_start, other_end, other_raw_end = _clamped_range(before, after, other, E, rows)
        earlier += tl.sum(tl.where(other < first_group, tl.cdiv(other_end - other_start, BM), 0), 0)
        faults += tl.sum((other_end != other_raw_end).to(tl.int32), 0)

    group = first_group + tl.arange(0, BG)
    raw_start = tl.load(offsets + group - 1, mask=(group > 0) & (group <= E), other=0)
    start, end, raw_end = _clamped_range(raw_start, tl.load(offsets + group, mask=group < E, other=0), group, E, rows)
    count = tl.cdiv(end - start, BM)
    first_tile = earlier + tl.cumsum(count, 0) - count
    for first_place in range(0, tl.max(count, 0), 32):
        place = first_place + tl.arange(0, 32)[None, :]
        tile = first_tile[:, None] + place
        wanted = (place < count[:, None]) & (tile >= 0) & (tile < capacity)  # bad offsets can ask for any number
        tl.store(tiles + tile * 3, group[:, None], mask=wanted)
        tl.store(tiles + tile * 3 + 1, start[:, None] + place * BM, mask=wanted)
        tl.store(tiles + tile * 3 + 2, end[:, None], mask=wanted)

    if first_group + BG > E:
        sound = faults + tl.sum((end != raw_end).to(tl.int32), 0) == 0
        tl.store(totals, tl.where(sound, earlier + tl.sum(tl.where(group < E, count, 0), 0), 0))
        tl.store(totals + 1, tl.where(sound, earlier + tl.sum(count, 0), 0))
        if ok is not None:
            tl.store(ok, sound.to(tl.int32))


_shared: contextvars.ContextVar[list[Schedule] | None] = contextvars.ContextVar("schedules", default=None)


class GraphSchedules:
    """The schedules that one compiled graph has made of one ``offsets``, so that each is made and checked once."""

    def __init__(self) -> None:
        self.sizes: list[tuple[int, int]] = []  # rows and height
        self.fakes: list[Tensor] = []  # tiles and totals
        self.lowered: list[Any] = []  # the same, in Inductor's graph

    def run(self, form: Callable[..., Any], count: int, *args: Any) -> tuple[Any, list[Tensor]]:
        """``form`` of the first ``count`` arguments, and the new schedules' tensors. The rest stand for ``fakes``."""
        tensors = iter(args[count:])
        schedules = [Schedule(next(tensors), next(tensors), *each) for each in self.sizes]
        token = _shared.set(schedules)
        try:
            result = form(*args[:count])
        finally:
            _shared.reset(token)
        new = schedules[len(self.sizes) :]
        made = [tensor for schedule in new for tensor in (schedule.tiles, schedule.totals)]
        self.sizes += [(schedule.rows, schedule.height) for schedule in new]
        self.fakes += made
        return result, made


def make_schedule(offsets: Tensor, rows: int, height: int, *, check: bool) -> Schedule:
    """Tiles of ``height`` rows. ``check`` asserts the offsets, which a plan's do not need."""
    shared = _shared.get()
    for known in shared or ():
        if known.height == height and statically_known_true(known.rows == rows):
            return known  # whose offsets were checked, or are a plan's
    groups = sizes.static(offsets.shape[0])
    capacity = sizes.max_row_tiles(rows, groups, height)
    tiles, totals = offsets.new_empty((capacity, 3), dtype=torch.int32), offsets.new_empty(2, dtype=torch.int32)
    ok = totals.new_empty(1) if check else None
    launch(
        schedule_kernel,
        (groups // 16 + 1,),
        *(offsets.contiguous(), tiles, totals, ok, rows, capacity),
        E=groups,
        BM=height,
        BG=16,
    )
    if ok is not None:
        assert_on_device(ok, checks.BAD_OFFSETS_MESSAGE)
    schedule = Schedule(tiles, totals, rows, height)
    if shared is not None:
        shared.append(schedule)
    return schedule
