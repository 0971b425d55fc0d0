"""Which expert each rank's slots hold, and which slot each route goes to."""

import dataclasses
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ep_ops.lowering.placement import holders
from ep_ops.meta import checks, sizes
from ep_ops.parallel import _solver

LoadLike = Tensor | Sequence[float]


@dataclasses.dataclass(frozen=True, init=False)
class ExpertPlacement:
    """``slots[rank][slot]`` is an expert's id, or -1 if empty: ``num_slots`` in all, for ``num_experts``.

    Ranks have equally many slots. Every expert needs one; replicas, on different ranks, take turns at its tokens.
    """

    slots: tuple[tuple[int, ...], ...]

    def __init__(self, slots: Tensor | Sequence[Sequence[int]]) -> None:
        try:
            table = tuple(tuple(map(operator.index, experts)) for experts in slots)
        except TypeError:
            raise TypeError(f"slots must hold a list of expert ids for each rank, but it is {slots!r}.") from None
        if len({len(experts) for experts in table}) != 1:
            lengths = [len(experts) for experts in table]
            raise ValueError(f"slots gives the ranks {lengths} slots; all need as many. Fill up with -1.")
        for rank, experts in enumerate(table):
            held = [expert for expert in experts if expert != -1]
            if len(set(held)) != len(held) or min(held, default=0) < 0:
                raise ValueError(f"slots[{rank}] is {list(experts)}; it must hold distinct expert ids, and -1.")
        present = holders(table)
        missing = [expert for expert in range(max(len(present), 1)) if expert not in present]
        if missing:
            raise ValueError(f"slots lacks expert {missing[0]}; every expert needs at least one slot.")
        object.__setattr__(self, "slots", table)

    @classmethod
    def in_order(cls, num_experts: int, ranks: int, slots_per_rank: int | None = None) -> "ExpertPlacement":
        """Spread ``num_experts`` consecutively over ``ranks``, without replicas.

        ``slots_per_rank`` defaults to the fewest.
        """
        slots = _checked_slots(num_experts, ranks, slots_per_rank)
        starts = [-(-rank * num_experts // ranks) for rank in range(ranks + 1)]
        runs = [range(starts[rank], starts[rank + 1]) for rank in range(ranks)]
        return cls([[*run, *[-1] * (slots - len(run))] for run in runs])

    @classmethod
    def balanced(cls, load: LoadLike, ranks: int, slots_per_rank: int | None = None) -> "ExpertPlacement":
        """Even out ``load [E]`` over ``ranks``. Spare ``slots_per_rank`` may replicate the busiest experts."""
        weights = _checked_load(load)
        return cls(_solver.pack(weights, ranks, _checked_slots(len(weights), ranks, slots_per_rank)))

    @property
    def num_experts(self) -> int:
        """E."""
        return max(map(max, self.slots)) + 1

    @property
    def num_slots(self) -> int:
        """The slots of all ranks together."""
        return len(self.slots) * len(self.slots[0])

    def assign(self, topk_ids: Tensor) -> Tensor:
        """``topk_ids [T, K]`` as slot ids, for ``make_plan(ids, num_slots)``."""
        checks.integral("topk_ids", topk_ids, "T, K")
        return assign(topk_ids, lookup_table(self).to(topk_ids.device), self.num_slots, 0)

    def imbalance(self, load: LoadLike) -> float:
        """The busiest rank over the mean, under ``load [E]``."""
        weights, totals = _checked_load(load), [0.0] * len(self.slots)
        if len(weights) != self.num_experts:
            raise ValueError(f"load has {len(weights)} experts, but the placement has {self.num_experts}.")
        for expert, copies in holders(self.slots).items():
            for rank, _ in copies:
                totals[rank] += weights[expert] / len(copies)
        return peak_over_mean(totals)


def describe_sizes(placement: ExpertPlacement) -> str:
    """What no move can change."""
    return f"{placement.num_experts} experts on {len(placement.slots)} ranks of {len(placement.slots[0])} slots"


def peak_over_mean(loads: Sequence[float]) -> float:
    return max(loads) * len(loads) / sum(loads) if any(loads) else 1.0


def lookup_table(placement: ExpertPlacement) -> Tensor:
    """``[E, 1 + most]``: each expert's number of copies, then their slot ids. Its shape depends on sizes alone."""
    ranks, slots, experts = len(placement.slots), len(placement.slots[0]), placement.num_experts
    most = min(ranks, placement.num_slots - experts + 1)
    entries = []  # (row, column, value)
    for expert, copies in holders(placement.slots).items():
        entries.append((expert, 0, len(copies)))
        entries += [(expert, column, rank * slots + slot) for column, (rank, slot) in enumerate(copies, 1)]
    rows, columns, values = torch.tensor(entries, device="cpu").unbind(1)
    return values.new_zeros(experts, 1 + most).index_put_((rows, columns), values)


def assign(ids: Tensor, table: Tensor, num_slots: int, turn: int) -> Tensor:
    """Expert ``ids`` as slot ids, by a :func:`lookup_table`. Ids that are masked or invalid stay so.

    Token t takes copy ``(t + turn) % copies``. That needs no state and no random number, so a recomputation under
    checkpointing chooses the same copy.
    """
    ids, experts = ids.long(), table.shape[0]
    index = ids.clamp(0, experts - 1)
    if table.shape[1] == 2:  # no expert can have a replica
        slots = table[:, 1][index]
    else:
        tokens = torch.arange(turn, turn + ids.shape[0], device=ids.device)
        slots = table[index, 1 + tokens[:, None] % table[:, 0][index]]
    if num_slots != experts:
        ids = torch.where(ids < experts, ids, ids.clamp(min=num_slots))
    return torch.where(ids == index, slots, ids)


def _checked_slots(num_experts: int, ranks: int, slots_per_rank: int | None) -> int:
    checks.integer("num_experts", num_experts, 1, sizes.MAX_EXPERTS)
    checks.integer("ranks", ranks, 1, sizes.MAX_EXPERTS)
    least = -(-num_experts // ranks)
    if slots_per_rank is None:
        return least
    checks.integer("slots_per_rank", slots_per_rank, 1, sizes.MAX_EXPERTS // ranks)
    if slots_per_rank < least:
        raise ValueError(
            f"slots_per_rank is {slots_per_rank}, but {num_experts} experts on {ranks} ranks need {least}."
        )
    return slots_per_rank


def _checked_load(load: LoadLike) -> list[float]:
    vector = torch.as_tensor(load, dtype=torch.float64, device="cpu")
    checks.tensor("load", vector, "E")
    weights: list[float] = vector.tolist()
    for expert, weight in enumerate(weights):
        if not 0 <= weight < math.inf:
            raise ValueError(f"load[{expert}] is {weight}; a load must be finite and at least 0.")
    return weights
