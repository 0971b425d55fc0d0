"""Putting tokens into the peers' buffers, and getting partial sums from them. ``places`` says where, by rank."""

import torch
from torch import Tensor

from ep_ops.lowering import select
from ep_ops.lowering.transport.one_sided.memory import BY_ADDRESS, ByRank, PeerMemory, as_integers
from ep_ops.lowering.transport.protocol import Message, Sends
from ep_ops.meta.wire import PeerRows


def put(message: Message, sends: Sends, memory: PeerMemory, places: ByRank) -> None:
    """Write each token to every rank that it chose. Unused rows are not touched."""
    outgoing, _ = sends.counts()
    for part, column in zip(message.parts, message.places, strict=False):
        if isinstance(places, list) and sends.backend != "triton":
            peers = PeerRows(memory.storage, places, outgoing, message.pitch, column)
            select.run("put_rows", part, sends.token_of_send, sends.top_k, peers, backend=sends.backend)
        else:  # on a GPU the places are known only to the device, so the kernels serve every backend
            where = sends.token_of_send, sends.bounds(outgoing), _addresses(memory, places, column)
            sizes = sends.top_k, max(outgoing), sends.group.rank(), message.pitch
            select.only("triton", "peer_put", BY_ADDRESS)(as_integers(part), *where, *sizes)


def get(message: Message, sends: Sends, memory: PeerMemory, places: ByRank) -> list[Tensor]:
    """Each part's ``[T, n]``: a token's partial sums, added in rank order as they are read from the peers."""
    (outgoing, _), index = sends.counts(), sends.send_of_token
    totals = [part.new_empty(index.shape[0], part.shape[1]) for part in message.parts]
    for total, column in zip(totals, message.places, strict=False):
        out = total if index.shape[1] != 1 else as_integers(total)
        if isinstance(places, list) and sends.backend != "triton":
            peers = PeerRows(memory.storage, places, outgoing, message.pitch, column)
            select.run("get_rows", out, index, peers, backend=sends.backend)
        else:
            where = sends.bounds(outgoing), _addresses(memory, places, column)
            select.only("triton", "peer_get", BY_ADDRESS)(index, *where, out, message.pitch)
    return totals


def _addresses(memory: PeerMemory, places: ByRank, column: int) -> Tensor:
    rows = memory.addresses + (torch.tensor(places, device="cpu") if isinstance(places, list) else places)
    return rows + column if column else rows
