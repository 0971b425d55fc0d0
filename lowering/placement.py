"""Which ranks hold each expert, and the sum of its replicas' gradients.

An *order* lists, for each rank, the expert in each of its slots, and -1 for an empty one. Every rank knows it, so
every rank works out who sends what without a word.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header

Order = Sequence[Sequence[int]]
Transfer = tuple[int, int, int]  # source rank, its slot, destination rank


def holders(order: Order) -> dict[int, list[tuple[int, int]]]:
    """Each expert's ``(rank, slot)`` pairs, by rank. The first is its primary copy."""
    found = collections.defaultdict(list)
    for rank, experts in enumerate(order):
        for slot, expert in enumerate(experts):
            if expert >= 0:
                found[expert].append((rank, slot))
    return dict(found)


def digest(order: Order) -> int:
    return hash(tuple(map(tuple, order)))


def sum_replicas(
    grad: Tensor, order: Tensor, factor: float, group_name: str, layer: Tensor | None, current: Tensor | None
) -> Tensor:
    """``factor`` times each slot's gradient, summed over its expert's replicas. All of them get the same bits.

    ``current`` holds the :func:`digest` of the layer's order on the device, where the replay of a CUDA graph sees it.
    """
    group, slots = groups.resolve(group_name), order.tolist()
    if current is not None:
        message = "The experts have moved since this CUDA graph was captured. Capture it again."
        values.assert_on_device(current == digest(slots), message)
    replicated = [copies for copies in holders(slots).values() if len(copies) > 1]
    transfers = [(*copy, to) for copies in replicated for copy in copies for to, _ in copies]
    rows = _fetch(grad, transfers, group, layer)
    out = torch.mul(grad, factor, out=grad.new_empty(grad.shape))
    wide = torch.promote_types(grad.dtype, torch.float32)
    for copies in replicated:
        slot = dict(copies).get(group.rank())
        if slot is not None:
            out[slot] = sum(rows[copy].to(wide) for copy in copies) * factor
    return out


def _fetch(local: Tensor, transfers: list[Transfer], group: Any, layer: Tensor | None) -> dict[tuple[int, int], Tensor]:
    """The slots that ``transfers`` bring this rank, by ``(source rank, slot)``. Only those that change rank travel."""
    rank, ranks = group.rank(), range(group.size())
    rows = {(source, slot): local[slot] for source, slot, to in transfers if source == to == rank}
    if all(source == to for source, _, to in transfers):
        return rows
    sent = sorted((to, slot) for source, slot, to in transfers if source == rank != to)
    expected = sorted((source, slot) for source, slot, to in transfers if to == rank != source)
    shape, width = local.shape[1:], math.prod(local.shape[1:])
    outgoing, arrived = local.new_empty(len(sent), *shape), local.new_empty(len(expected), *shape)
    for place, (_, slot) in enumerate(sent):
        outgoing[place] = local[slot]

    def splits(pairs: list[tuple[int, int]]) -> list[int]:
        counts = collections.Counter(peer for peer, _ in pairs)
        return [counts[peer] for peer in ranks]

    buffers = arrived.view(len(expected), width), outgoing.view(len(sent), width)
    placement = f"{hash(tuple(transfers)) % 2**48:012x}"  # unlike strings, ints hash alike in every process
    fields = {"the placement": placement, "an expert's shape": list(shape), "the dtype": local.dtype}
    with Agreement(group, Header.of("the sum of replicas' gradients", fields, layer=layer), local).in_step():
        wait = groups.all_to_all(*buffers, splits(expected), splits(sent), group)
    wait()
    return rows | dict(zip(expected, arrived, strict=True))
