"""Packs experts onto ranks by their load. It is deterministic, so ranks that agree on the load agree on the result."""

import bisect
import collections
import heapq
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ep_ops.lowering.placement import holders

# How many slots one packing may look at in its search for swaps. The first swaps gain most, and the last millionths of
# the balance could take minutes.
_SEARCH = 500_000


class _Swap(NamedTuple):
    peak: float  # the higher of the two ranks' loads afterwards
    other_rank: int
    slot: int
    other_slot: int


def pack(load: Sequence[float], ranks: int, slots: int) -> list[list[int]]:
    """Each rank's ``slots`` experts, -1 for an empty slot. Spare slots take replicas of the hottest experts."""
    spare = ranks * slots - len(load)
    by_rank, peak = _pack(load, _copies(load, ranks, spare), ranks, slots)
    while spare:  # equal shares of an expert can fit worse than the whole of it
        spare //= 2
        copies = _copies(load, ranks, spare)
        if max(sum(load) / ranks, *map(operator.truediv, load, copies)) >= 0.99 * peak:
            break  # the busiest rank carries at least the mean, and at least the largest share
        leaner, its_peak = _pack(load, copies, ranks, slots)
        if its_peak < 0.99 * peak:
            by_rank, peak = leaner, its_peak
    return [sorted(experts, key=lambda expert: (expert < 0, expert)) for experts in by_rank]


def _pack(load: Sequence[float], copies: list[int], ranks: int, slots: int) -> tuple[list[list[int]], float]:
    """A packing with at most these numbers of copies, and its busiest rank's load."""
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    totals, share = [0.0] * ranks, {-1: 0.0}
    # Heaviest first, each on the lightest ranks that have a free slot.
    not_full = [(0.0, 0, rank) for rank in range(ranks)]  # a heap of (load, slots in use, rank)
    for expert in sorted(range(len(load)), key=lambda expert: -load[expert] / copies[expert]):
        lightest = [heapq.heappop(not_full) for _ in range(min(copies[expert], len(not_full)))]
        share[expert] = load[expert] / len(lightest)
        for _, _, rank in lightest:
            by_rank[rank].append(expert)
            totals[rank] += share[expert]
            if len(by_rank[rank]) < slots:
                heapq.heappush(not_full, (totals[rank], len(by_rank[rank]), rank))
    by_rank = [experts + [-1] * (slots - len(experts)) for experts in by_rank]
    searches = max(_SEARCH // slots, 16 * ranks)
    while searches > 0 and (searched := _relieve_busiest(by_rank, totals, share)):
        searches -= searched
    return by_rank, max(totals)


def closest(new: Sequence[Sequence[int]], old: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """The sets of ``new``, handed to the ranks that already hold most of them, so that fewer experts travel."""
    before = holders(old)
    common = collections.Counter(
        (rank, i) for i, experts in enumerate(new) for expert in experts for rank, _ in before.get(expert, ())
    )
    given: dict[int, int] = {}
    left = set(range(len(new)))
    for rank, i in sorted(common, key=lambda pair: (-common[pair], pair)):
        if rank not in given and i in left:
            given[rank] = i
            left.remove(i)
    rest = iter(sorted(left))
    return [new[given[rank] if rank in given else next(rest)] for rank in range(len(old))]


def _copies(load: Sequence[float], ranks: int, spare: int) -> list[int]:
    """Each spare slot goes to the expert whose copies carry most. An idle expert needs no replica."""
    copies = [1] * len(load)
    heap = [(-weight, expert) for expert, weight in enumerate(load) if weight > 0 and ranks > 1]
    heapq.heapify(heap)
    for _ in range(spare):
        if not heap:
            break
        _, expert = heapq.heappop(heap)
        copies[expert] += 1
        if copies[expert] < ranks:
            heapq.heappush(heap, (-load[expert] / copies[expert], expert))
    return copies


def _relieve_busiest(by_rank: list[list[int]], totals: list[float], share: dict[int, float]) -> int:
    """Make the swap that most lowers the busiest rank's load without passing it on.

    Returns the number of ranks that were searched for it, or 0 if there is none.
    """
    busiest, searched = max(range(len(by_rank)), key=totals.__getitem__), 0
    best = _Swap(totals[busiest] * (1 - 1e-9), -1, 0, 0)  # the margin keeps rounding from swapping for ever
    for other in sorted(range(len(by_rank)), key=totals.__getitem__):
        ideal = (totals[busiest] - totals[other]) / 2
        if totals[busiest] - ideal > best.peak:
            break  # even a perfect swap with this rank, or with a busier one, would do worse
        searched += 1
        for i, j, moved in _swaps(by_rank[busiest], by_rank[other], share, ideal):
            best = min(best, _Swap(max(totals[busiest] - moved, totals[other] + moved), other, i, j))
    _, other, i, j = best
    if other < 0:
        return 0
    moved = share[by_rank[busiest][i]] - share[by_rank[other][j]]
    by_rank[busiest][i], by_rank[other][j] = by_rank[other][j], by_rank[busiest][i]
    totals[busiest] -= moved
    totals[other] += moved
    return searched


def _swaps(
    ours: list[int], theirs: list[int], share: dict[int, float], ideal: float
) -> Iterator[tuple[int, int, float]]:
    """``(our slot, their slot, load moved)``: for each of our experts, the two swaps that move nearest to ``ideal``."""
    shared = set(ours).intersection(theirs) - {-1}
    slot_of = {share[expert]: j for j, expert in reversed(list(enumerate(theirs))) if expert not in shared}
    shares = sorted(slot_of)
    for i, given in enumerate(ours):
        if given >= 0 and given not in shared:
            above = bisect.bisect(shares, share[given] - ideal)
            for taken in shares[max(above - 1, 0) : above + 1]:
                yield i, slot_of[taken], share[given] - taken
