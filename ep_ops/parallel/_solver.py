"""Packs experts onto ranks by their load. It is deterministic, so ranks that agree on the load agree on the result."""

import heapq
from collections.abc import Sequence


def pack(load: Sequence[float], ranks: int, slots: int) -> list[list[int]]:
    """Each rank's ``slots`` experts, -1 for an empty slot. Spare slots take replicas of the hottest experts."""
    spare = ranks * slots - len(load)
    held, peak = _pack(load, _copies(load, ranks, spare), ranks, slots)
    while spare:  # equal shares of an expert can fit worse than the whole of it
        spare //= 2
        leaner, its_peak = _pack(load, _copies(load, ranks, spare), ranks, slots)
        if its_peak < 0.99 * peak:
            held, peak = leaner, its_peak
    return [sorted(experts, key=lambda expert: (expert < 0, expert)) for experts in held]


def _pack(load: Sequence[float], copies: list[int], ranks: int, slots: int) -> tuple[list[list[int]], float]:
    """A packing with at most these numbers of copies, and its busiest rank's load."""
    held: list[list[int]] = [[] for _ in range(ranks)]
    totals, share = [0.0] * ranks, {-1: 0.0}
    # Heaviest first, each on the lightest ranks that have room.
    for expert in sorted(range(len(load)), key=lambda expert: -load[expert] / copies[expert]):
        with_room = [rank for rank in range(ranks) if len(held[rank]) < slots]
        homes = sorted(with_room, key=lambda rank: (totals[rank], len(held[rank])))[: copies[expert]]
        share[expert] = load[expert] / len(homes)
        for rank in homes:
            held[rank].append(expert)
            totals[rank] += share[expert]
    held = [experts + [-1] * (slots - len(experts)) for experts in held]
    while _relieve_busiest(held, totals, share):
        pass
    return held, max(totals)


def closest(new: Sequence[Sequence[int]], old: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """The sets of ``new``, handed to the ranks that already hold most of them, so that fewer experts travel."""
    new_sets, old_sets = ([set(experts) - {-1} for experts in order] for order in (new, old))
    pairs = sorted((-len(a & b), rank, i) for i, a in enumerate(new_sets) for rank, b in enumerate(old_sets))
    given: dict[int, int] = {}
    taken = set()
    for _, rank, i in pairs:
        if rank not in given and i not in taken:
            given[rank] = i
            taken.add(i)
    return [new[given[rank]] for rank in range(len(old))]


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


def _relieve_busiest(held: list[list[int]], totals: list[float], share: dict[int, float]) -> bool:
    """Make the swap that most lowers the busiest rank's load without passing it on. False if there is none."""
    busiest = max(range(len(held)), key=totals.__getitem__)
    peak, swap = totals[busiest] * (1 - 1e-9), None  # the margin keeps rounding from swapping for ever
    for other, theirs in enumerate(held):
        for i, given in enumerate(held[busiest]):
            if given < 0 or given in theirs:
                continue
            for j, taken in enumerate(theirs):
                moved = share[given] - share[taken]
                after = max(totals[busiest] - moved, totals[other] + moved)
                if after < peak and (taken < 0 or taken not in held[busiest]):
                    peak, swap = after, (other, i, j, moved)
    if swap is None:
        return False
    other, i, j, moved = swap
    held[busiest][i], held[other][j] = held[other][j], held[busiest][i]
    totals[busiest] -= moved
    totals[other] += moved
    return True
