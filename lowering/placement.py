"""Which ranks hold each expert, and the sum of its replicas' gradients.

An *order* lists, for each rank, the expert in each of its slots, and -1 for an empty one. Every rank knows it, so
each works out who sends what without communicating.
"""

import collections
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header

Order = Sequence[Sequence[int]]


def holders(order: Order) -> dict[int, list[tuple[int, int]]]:
    """Each expert's ``(rank, slot)`` pairs, in the order of the ranks."""
    found = collections.defaultdict(list)
    for rank, experts in enumerate(order):
        for slot, expert in enumerate(experts):
            if expert >= 0:
                found[expert].append((rank, slot))
    return dict(found)


def shard_range(size: int, ranks: int, rank: int) -> range:
    """The indices that DTensor's ``Shard`` gives to ``rank``. The last ranks may get fewer, or none."""
    step = -(-size // ranks)
    return range(min(rank * step, size), min((rank + 1) * step, size))


def digest(order: Order) -> int:
    """A hash that is equal in every process, as those of ints are and those of strings are not."""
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
    replicated = {expert: copies for expert, copies in holders(slots).items() if len(copies) > 1}
    rows = _swap_replicas(grad, slots, group, layer) if replicated else {}
    out = torch.mul(grad, factor, out=grad.new_empty(grad.shape))
    wide = torch.promote_types(grad.dtype, torch.float32)
    for slot, expert in enumerate(slots[group.rank()]):
        if expert in replicated:
            rows[group.rank(), expert] = grad[slot]
            out[slot] = sum(rows[rank, expert].to(wide) for rank, _ in replicated[expert]) * factor
    return out


def _swap_replicas(
    grad: Tensor, order: Order, group: "dist.ProcessGroup", layer: Tensor | None
) -> dict[tuple[int, int], Tensor]:
    """The other ranks' gradients of the experts that this rank holds too, by ``(rank, expert)``."""
    slot_of = {expert: slot for slot, expert in enumerate(order[group.rank()]) if expert >= 0}
    common = [sorted(slot_of.keys() & experts) if rank != group.rank() else [] for rank, experts in enumerate(order)]
    pairs = [(rank, expert) for rank, experts in enumerate(common) for expert in experts]
    shape, splits = grad.shape[1:], list(map(len, common))
    outgoing, arrived = grad.new_empty(len(pairs), *shape), grad.new_empty(len(pairs), *shape)
    for place, (_, expert) in enumerate(pairs):
        outgoing[place] = grad[slot_of[expert]]
    fields = {
        "the placement": f"{digest(order) % 2**48:012x}",
        "an expert's shape": list(shape),
        "the dtype": grad.dtype,
    }
    with Agreement(group, Header.of("the sum of replicas' gradients", fields, layer=layer), grad).in_step():
        wait = groups.all_to_all(arrived.flatten(1), outgoing.flatten(1), splits, splits, group)
    wait()
    return dict(zip(pairs, arrived, strict=True))
