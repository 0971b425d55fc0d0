"""Putting tokens into the peers' buffers, and getting partial sums from them. ``places`` says where, by rank."""

import itertools

import torch
from torch import Tensor

from ep_ops.lowering import select
from ep_ops.lowering.transport.one_sided.memory import BY_ADDRESS, ByRank, PeerMemory, as_integers, row_bytes, rows_at
from ep_ops.lowering.transport.protocol import Load, Sends
from ep_ops.meta import wire


def put(load: Load, sends: Sends, memory: PeerMemory, places: ByRank) -> None:
    """Write each token to every rank that it chose. Unused rows are not touched."""
    outgoing, _ = sends.counts()
    if not isinstance(places, list) or sends.backend == "triton":  # on a GPU the kernels serve every backend
        kernel, bounds = select.only("triton", "peer_put", BY_ADDRESS), sends.bounds(outgoing)
        for part, targets in zip(load.parts, _addresses(load, memory, places), strict=True):
            sizes = sends.top_k, max(outgoing), sends.group.rank(), row_bytes(load.like)
            kernel(as_integers(part), sends.token_of_send, bounds, targets, *sizes)
        return
    real = outgoing if sends.splits is not None else sends.real_sends().tolist()
    for place, first, count in zip(places, itertools.accumulate(outgoing, initial=0), real, strict=False):
        if count:
            rows = rows_at(memory.storage, place, count, load.like)
            load.gather(sends.token_of_send[first : first + count], sends.top_k, rows, sends.backend)


def get(load: Load, sends: Sends, memory: PeerMemory, places: ByRank) -> list[Tensor]:
    """Each part's ``[T, n]``: a token's partial sums, added in rank order as they are read from the peers."""
    (outgoing, _), index, size = sends.counts(), sends.send_of_token, row_bytes(load.like)
    if not isinstance(places, list) or sends.backend == "triton":
        kernel, bounds = select.only("triton", "peer_get", BY_ADDRESS), sends.bounds(outgoing)
        totals = [part.new_empty(index.shape[0], part.shape[1]) for part in load.parts]
        for out, sources in zip(totals, _addresses(load, memory, places), strict=True):
            kernel(index, bounds, sources, out if index.shape[1] != 1 else as_integers(out), size)
        return totals

    # The host sees all ranks' buffers as rows of one table, so the collective's own sum serves, with its bits.
    spans = [(place, place + count * size) for place, count in zip(places, outgoing, strict=True) if count]
    if not spans:
        return [part.new_zeros(index.shape[0], part.shape[1]) for part in load.parts]
    start, end = spans[0][0], spans[-1][1]  # a kernel may read row 0 for an unused send, so it must be real memory
    firsts = list(itertools.accumulate(outgoing, initial=0))
    shifts = [0, *[(place - start) // size - first for place, first in zip(places, firsts, strict=False)]]  # -1 stays
    bounds, shift = torch.tensor([firsts, shifts], device="cpu")
    in_table = shift.take(torch.bucketize(index.contiguous(), bounds, right=True)).add_(index)
    return sends.sum_partials(load.columns(rows_at(memory.storage, start, (end - start) // size, load.like)), in_table)


def _addresses(load: Load, memory: PeerMemory, places: ByRank) -> list[Tensor]:
    """For each part, its first address on every rank."""
    rows = memory.addresses + (torch.tensor(places, device="cpu") if isinstance(places, list) else places)
    return [rows + place if place else rows for place in wire.places(load.layout)[:-1]]
