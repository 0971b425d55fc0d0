"""Puts and gets, given the place of this rank's part in each peer's buffer: by Triton kernel, or else by the host."""

import dataclasses

import torch
from torch import Tensor

from ep_ops.lowering.transport.memory import PeerMemory, as_integers, row_bytes, rows_at
from ep_ops.lowering.transport.order import SendOrder


def put(x: Tensor, order: SendOrder, memory: PeerMemory, places: Tensor) -> None:
    """Write each token of ``x [T, D]`` to every rank that it chose. Unused slots are not touched."""
    x, top_k = as_integers(x), max(order.slot_of_token.shape[1], 1)
    outgoing, _ = order.counts()
    if _by_kernel(order, memory):
        from ep_ops.lowering.triton.peer_put import peer_put

        targets, rank = memory.addresses + places, order.group.rank()
        peer_put(x, order.token_of_slot, order.bounds(outgoing), targets, top_k=top_k, most=max(outgoing), rank=rank)
        return
    tokens = (order.token_of_slot[: sum(outgoing)] // top_k).split(outgoing)
    real = outgoing if order.splits is not None else order.real_slots().tolist()
    for place, chosen, count in zip(places.tolist(), tokens, real, strict=True):
        if count:
            torch.index_select(x, 0, chosen[:count], out=rows_at(memory.storage, place, count, x))


def get(like: Tensor, order: SendOrder, memory: PeerMemory, places: Tensor) -> Tensor:
    """``[T, D]``: each token's partial sums, added in rank order as they are read from the peers."""
    outgoing, _ = order.counts()
    bounds, shape = order.bounds(outgoing), (order.slot_of_token.shape[0], like.shape[1])
    if _by_kernel(order, memory):
        from ep_ops.lowering.triton.peer_get import peer_get

        out = like.new_empty(shape)
        summed = order.slot_of_token.shape[1] != 1
        peer_get(order.slot_of_token, bounds, memory.addresses + places, out=out if summed else as_integers(out))
        return out

    # The host sees all ranks' buffers as rows of one table, so the collective's own sum serves, with its bits.
    size = row_bytes(like)
    parts = [(place, place + count * size) for place, count in zip(places.tolist(), outgoing, strict=True) if count]
    if not parts:
        return like.new_zeros(shape)
    start, end = parts[0][0], parts[-1][1]  # a kernel may read row 0 for an unused slot, so it must be real memory
    slots = order.slot_of_token.long().contiguous()
    shift = ((places - start) // size - bounds[:-1])[torch.bucketize(slots, bounds[1:-1], right=True)]
    in_table = dataclasses.replace(order, slot_of_token=torch.where(slots < 0, slots, slots + shift))
    return in_table.sum_partials(rows_at(memory.storage, start, (end - start) // size, like))


def _by_kernel(order: SendOrder, memory: PeerMemory) -> bool:
    # On a GPU the places are known only to the device, so the kernels serve every backend.
    return not memory.on_host or order.backend == "triton"
