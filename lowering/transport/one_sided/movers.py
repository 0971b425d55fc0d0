"""Puts and gets, given the place of this rank's part in each peer's buffer: by Triton kernel, or else by the host."""

import dataclasses

import torch
from torch import Tensor

from ep_ops.lowering import select
from ep_ops.lowering.transport.one_sided.memory import BY_ADDRESS, PeerMemory, as_integers, row_bytes, rows_at
from ep_ops.lowering.transport.protocol import Sends


def put(x: Tensor, sends: Sends, memory: PeerMemory, places: Tensor) -> None:
    """Write each token of ``x [T, D]`` to every rank that it chose. Unused rows are not touched."""
    x, top_k = as_integers(x), max(sends.send_of_token.shape[1], 1)
    outgoing, _ = sends.counts()
    if _by_kernel(sends, memory):
        targets, rank = memory.addresses + places, sends.group.rank()
        kernel = select.only("triton", "peer_put", BY_ADDRESS)
        kernel(x, sends.token_of_send, sends.bounds(outgoing), targets, top_k, max(outgoing), rank)
        return
    tokens = (sends.token_of_send[: sum(outgoing)] // top_k).split(outgoing)
    real = outgoing if sends.splits is not None else sends.real_sends().tolist()
    for place, chosen, count in zip(places.tolist(), tokens, real, strict=True):
        if count:
            torch.index_select(x, 0, chosen[:count], out=rows_at(memory.storage, place, count, x))


def get(like: Tensor, sends: Sends, memory: PeerMemory, places: Tensor) -> Tensor:
    """``[T, D]``: each token's partial sums, added in rank order as they are read from the peers."""
    outgoing, _ = sends.counts()
    bounds, shape = sends.bounds(outgoing), (sends.send_of_token.shape[0], like.shape[1])
    if _by_kernel(sends, memory):
        out = like.new_empty(shape)
        summed = sends.send_of_token.shape[1] != 1
        kernel = select.only("triton", "peer_get", BY_ADDRESS)
        kernel(sends.send_of_token, bounds, memory.addresses + places, out if summed else as_integers(out))
        return out

    # The host sees all ranks' buffers as rows of one table, so the collective's own sum serves, with its bits.
    size = row_bytes(like)
    parts = [(place, place + count * size) for place, count in zip(places.tolist(), outgoing, strict=True) if count]
    if not parts:
        return like.new_zeros(shape)
    start, end = parts[0][0], parts[-1][1]  # a kernel may read row 0 for an unused send, so it must be real memory
    index = sends.send_of_token.long().contiguous()
    shift = ((places - start) // size - bounds[:-1])[torch.bucketize(index, bounds[1:-1], right=True)]
    in_table = dataclasses.replace(sends, send_of_token=torch.where(index < 0, index, index + shift))
    return in_table.sum_partials(rows_at(memory.storage, start, (end - start) // size, like))


def _by_kernel(sends: Sends, memory: PeerMemory) -> bool:
    # On a GPU the places are known only to the device, so the kernels serve every backend.
    return not memory.on_host or sends.backend == "triton"
