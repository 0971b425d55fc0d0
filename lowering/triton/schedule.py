"""Cuts ragged groups into row tiles on the device, and gives each program its tiles.

Each kernel loads the schedule in its own body, and not through a shared function. If a pointer is passed to a function
whose result goes into a store's address, Inductor assumes that the kernel writes through it. It would then run the
schedule's readers one after another, and capture no CUDA graph if the pointer is an input.
"""

import contextvars
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ep_ops.lowering.triton.heuristics.config import FEW_ROWS
from ep_ops.lowering.triton.launch import Arguments, asserting, holding, launch, require
from ep_ops.meta import checks, sizes
from ep_ops.meta.operands import Routes

_Result = TypeVar("_Result")

_MOST_SEARCHED = 1024  # With more groups, a table is cheaper than a search in each program.


class Schedule(NamedTuple):
    """Row tiles in order. The rows past the last group are the tail, which has none.

    Without a table, each program finds its tile in ``offsets``. That costs it a scan, and saves a launch.
    """

    offsets: Tensor
    rows: int
    height: int  # BM
    tiles: Tensor | None = None  # [capacity, 3]: group, first row, end of the group; unwritten past the total
    totals: Tensor | None = None  # [2]: the number of tiles, and the tail's first row

    @property
    def capacity(self) -> int:
        """The most tiles that there can be."""
        return sizes.max_row_tiles(self.rows, sizes.static(self.offsets.shape[0]), self.height)

    def arguments(self) -> Arguments:
        offsets = self.offsets.contiguous() if self.tiles is None else None
        return {"tiles": self.tiles, "totals": self.totals, "offsets": offsets, "rows": self.rows}

    def partial_sums(self, total: Tensor) -> Tensor:
        """Zeros of ``total``'s shape for each tile, into which the tile writes its part of that sum."""
        return total.new_zeros(self.capacity, *total.shape)


def gather_arguments(routes: Routes | None) -> Arguments:
    """What a kernel needs to find each row's token. Without ``routes``, it reads the rows as they lie."""
    if routes is None:
        return {"TOP_K": 1}
    return {
        "route_of_row": routes.route_of_row.contiguous(),
        "TOP_K": max(sizes.static(routes.row_of_route.shape[1]), 1),
    }


@triton.jit
def row_sources(route_of_row, top, end, BM: tl.constexpr, TOP_K: tl.constexpr):
    """Where a tile's rows lie in an operand, and which exist: its own rows or, with ``route_of_row``, their tokens."""
    row = top + tl.arange(0, BM)
    if route_of_row is None:
        source, routed = row, row < end
    else:
        route = tl.load(route_of_row + row, mask=row < end, other=-1)
        source, routed = route // TOP_K, route >= 0
    return source, routed


@triton.jit
def group_lanes(E: tl.constexpr):
    """The offsets that a kernel without a table loads as ``ends``. Spare lanes repeat the last, as empty groups do."""
    return tl.minimum(tl.arange(0, triton.next_power_of_2(E)), E - 1)


@triton.jit
def _tiles_of_groups(ends, rows, BM: tl.constexpr):
    lane = tl.arange(0, ends.shape[0])
    ends = tl.minimum(tl.maximum(ends, 0), rows).to(tl.int32)  # even bad offsets give tiles inside the rows
    starts = tl.where(lane > 0, tl.gather(ends, tl.maximum(lane - 1, 0), 0), 0)
    return starts, ends, tl.cdiv(tl.maximum(ends - starts, 0), BM)


@triton.jit
def count_tiles(ends, rows, BM: tl.constexpr):
    """The number of row tiles, and the first row of the tail: what ``totals`` would hold."""
    _, ends, counts = _tiles_of_groups(ends, rows, BM)
    return tl.sum(counts, 0), tl.max(ends, 0)


@triton.jit
def find_tile(ends, rows, tile_m, BM: tl.constexpr):
    """A tile's group, its first row, and the end of its group: what a row of ``tiles`` would hold."""
    starts, ends, counts = _tiles_of_groups(ends, rows, BM)
    place = tile_m - (tl.cumsum(counts, 0) - counts)
    own = (place >= 0) & (place < counts)
    group = tl.sum(tl.where(own, tl.arange(0, ends.shape[0]), 0), 0)
    return group, tl.sum(tl.where(own, starts + place * BM, 0), 0), tl.sum(tl.where(own, ends, 0), 0)


@triton.jit
def banded_tile(index, tiles_m, tiles_n, BAND: tl.constexpr = 8):
    """Walk bands of row tiles column by column, so that the programs running together share operands in L2."""
    first = index // (BAND * tiles_n) * BAND
    height = tl.minimum(tiles_m - first, BAND)
    inside = index % (BAND * tiles_n)
    return first + inside % height, inside // height


@triton.jit
def program_rank(CHIPLETS: tl.constexpr):
    """This program's place in the grid. Programs are dealt to chiplets in turn; in this order, neighbours share one."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    chiplet = program % CHIPLETS
    return chiplet * (programs // CHIPLETS) + tl.minimum(chiplet, programs % CHIPLETS) + program // CHIPLETS


@triton.jit
def zero_tail(out, tail, rows, WIDTH: tl.constexpr):
    """All programs together clear the contiguous ``out [rows, WIDTH]`` from row ``tail`` on."""
    size = tl.cast(rows, tl.int64) * WIDTH
    for first in range(tail.to(tl.int64) * WIDTH + tl.program_id(0) * 4096, size, tl.num_programs(0) * 4096):
        place = first + tl.arange(0, 4096)
        tl.store(out + place, 0.0, mask=place < size)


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
def schedule_kernel(
    offsets, tiles, totals, ok, rows, capacity,
    E: tl.constexpr, BM: tl.constexpr, BG: tl.constexpr, MESSAGE: tl.constexpr = "",
):  # fmt: skip
    """A program writes the tiles of BG groups. The last one, which has counted them all, writes the totals."""
    # This does not call group_range, for the reason in the module's docstring.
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
    count = tl.where(group < E, tl.cdiv(end - start, BM), 0)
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
        tl.store(totals, tl.where(sound, earlier + tl.sum(count, 0), 0))
        tl.store(totals + 1, tl.where(sound, tl.sum(tl.where(group == E, start, 0), 0), rows))
        if MESSAGE != "":
            require(sound, ok, MESSAGE)


_shared: contextvars.ContextVar[list[Schedule] | None] = contextvars.ContextVar("schedules", default=None)


class GraphSchedules:
    """The schedules that one compiled graph has made of one ``offsets``, so that each is made and checked once."""

    def __init__(self) -> None:
        self.known: list[Schedule] = []
        self.fakes: list[Tensor] = []  # their tiles and totals
        self.lowered: list[object] = []  # the same, in Inductor's graph

    def run(self, launcher: Callable[..., _Result], count: int, *args: object) -> tuple[_Result, list[Tensor]]:
        """Call ``launcher`` on the first ``count`` arguments. The rest are the traced tensors of ``fakes``.

        Returns its result, and the tensors of the schedules that it has added.
        """
        traced = (each for each in args[count:] if isinstance(each, Tensor))
        with holding(_shared, [each._replace(tiles=next(traced), totals=next(traced)) for each in self.known]) as known:
            result = launcher(*args[:count])
        made = [cast(Tensor, part) for each in known[len(self.known) :] for part in (each.tiles, each.totals)]
        self.known = known
        self.fakes += made
        return result, made


def make_schedule(offsets: Tensor, rows: int, height: int, *, check: bool, active: int = 1) -> Schedule:
    """Tiles of ``height`` rows. ``check`` asserts that the offsets are sound, as a plan's are known to be.

    Where a symbolic ``active`` is 0 at run time, nothing is launched, and nothing may read the schedule.
    """
    groups, shared = sizes.static(offsets.shape[0]), _shared.get()
    if height == FEW_ROWS and not check and 0 < groups <= _MOST_SEARCHED:
        return Schedule(offsets, rows, height)
    for known in shared or ():
        if known.height == height and statically_known_true(known.rows == rows):
            # These offsets were checked when the table was made, unless they are a plan's.
            return known._replace(offsets=offsets)
    capacity = sizes.max_row_tiles(rows, groups, height)
    tiles, totals = offsets.new_empty((capacity, 3), dtype=torch.int32), offsets.new_empty(2, dtype=torch.int32)
    with asserting(offsets, checks.BAD_OFFSETS_MESSAGE if check else None) as assertion:
        arguments = {"rows": rows, "capacity": capacity, "E": groups, "BM": height, "BG": 16, **assertion}
        launch(schedule_kernel, ((groups // 16 + 1) * active,), offsets.contiguous(), tiles, totals, **arguments)
    schedule = Schedule(offsets, rows, height, tiles, totals)
    if shared is not None and isinstance(active, int):
        shared.append(schedule)
    return schedule
