"""The one-sided transport: ranks write and read each other's buffers, and only real rows move.

Every exchange takes the same four steps, on either provider:

1. The experts' side takes a buffer from its own pool. On the way back, it writes its partial sums there.
2. The ranks swap buffer offsets, which say where each peer's part of that buffer lies, and with them their headers.
3. The tokens' side puts its tokens there, or gets its partial sums from there and adds them.
4. A barrier.

So a rank touches a peer's memory only where that peer has just asked it to, and only until the barrier. An exchange
is complete, on a GPU in stream order, when it has been started: one that is never finished leaves nothing behind.
"""

import dataclasses
import os

import torch
from torch import Tensor

from ep_ops.lowering import select, values
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.header import DIGEST, differ
from ep_ops.lowering.transport.one_sided import shared_memory
from ep_ops.lowering.transport.one_sided.memory import (
    BY_ADDRESS,
    CAUSE,
    CHECK,
    PLACE,
    ROWS,
    WANTED,
    Mismatch,
    PeerMemory,
    as_integers,
    row_bytes,
    rows_at,
)
from ep_ops.lowering.transport.one_sided.pool import Buffer, Pool, Refusal, pool_in_use
from ep_ops.lowering.transport.protocol import Arrival, Partials, Sends, Unavailable

_MISMATCH = "ep_ops: the ranks disagree on the plan, the sizes or the direction of an exchange."


def refusal(like: Tensor, sends: Sends, automatic: bool) -> str | None:
    if like.shape[1] == 0 or not groups.moves_data(sends.group):
        return "no data moves"
    return "on a GPU, one_sided runs only when asked for" if automatic and like.device.type != "cpu" else None


def send(x: Tensor, sends: Sends) -> Arrival:
    with pool_in_use(sends.group, x.device) as pool:
        # On a GPU, bounded mode copies the tokens out of the pool: a CUDA graph would write to the same address at
        # every replay, long after the pool has lent that memory to another exchange.
        may_lease = pool.memory.on_host or sends.splits is not None
        taken = (pool.lease(sends.received, x) if may_lease else None) or pool.stage(sends.received, x)
        buffer, offsets = _swap_offsets(pool, taken, x, sends, back=False)
        put(x, sends, pool.memory, offsets[:, PLACE])
        real = offsets[:, ROWS].clone()  # after the barrier, a peer may write its next offset
        pool.memory.barrier()
    arrived = _received(buffer, real, sends, pool.memory.on_host)
    return lambda: arrived


def send_back(partials: Partials, sends: Sends) -> Arrival:
    like = partials.like
    with pool_in_use(sends.group, like.device) as pool:
        taken = pool.stage(sum(sends.counts()[1]), like)
        if isinstance(taken, Buffer):
            partials.write(taken.rows)
        _, offsets = _swap_offsets(pool, taken, like, sends, back=True)
        total = get(like, sends, pool.memory, offsets[:, PLACE])
        pool.memory.barrier()
    return lambda: total


def _swap_offsets(
    pool: Pool, taken: Buffer | Refusal, like: Tensor, sends: Sends, *, back: bool
) -> tuple[Buffer, Tensor]:
    """This rank's buffer and the peers' offsets, if every rank has a buffer and all make the same exchange."""
    rank, on_host = sends.group.rank(), pool.memory.on_host
    if isinstance(taken, Refusal) and not on_host and sends.splits is None:
        raise _no_room(rank, taken, pool.limit)  # as every rank does: their sizes are equal
    offsets = sends.header.message(like, sends.group.size(), CAUSE + 1)
    offsets[:, CHECK].fill_(_check_value(sends, row_bytes(like), back))  # a CUDA graph can capture a fill, but no copy
    if isinstance(taken, Refusal):
        offsets[:, WANTED].fill_(taken.wanted)
        offsets[:, CAUSE].fill_(taken.cause)
    else:
        offsets[:, PLACE] = sends.bounds(sends.counts()[1])[:-1] * row_bytes(like) + taken.place
    if sends.splits is None and not back:
        offsets[:, ROWS] = sends.real_sends()
    digests, offsets = offsets[:, DIGEST], pool.memory.swap(offsets)

    if on_host:
        table = offsets.tolist()
        if differ(table) or sum(entry[CHECK] for entry in table) != 0:
            raise Mismatch
        for peer, entry in enumerate(table):
            if entry[WANTED]:
                raise _no_room(peer, Refusal(entry[WANTED], entry[CAUSE]), pool.limit)
    if isinstance(taken, Refusal):
        raise _no_room(rank, taken, pool.limit)
    if not on_host:  # these stop the stream before a kernel can follow a bad offset
        values.assert_on_device((offsets[:, CHECK].sum() == 0) & (offsets[:, DIGEST] == digests).all(), _MISMATCH)
        values.assert_on_device(~offsets[:, WANTED].any(), "A peer's pool is too small; see ep_ops.limit_buffers.")
    return taken, offsets


def _check_value(sends: Sends, size: int, back: bool) -> int:
    """Each pair of ranks adds a hash of what passes between them on one side, and subtracts it on the other."""
    rank, total = sends.group.rank(), 0
    for peer, (sent, received) in enumerate(zip(*sends.counts(), strict=True)):
        total += hash((rank, peer, sent, size, back)) ** 2 % (2**45 - 55)
        total -= hash((peer, rank, received, size, back)) ** 2 % (2**45 - 55)
    return total


def _no_room(rank: int, refusal: Refusal, limit: int) -> Unavailable:
    needs = f"rank {rank} needs a buffer of {refusal.wanted:,} bytes"
    if refusal.cause:
        folder = shared_memory.FOLDER
        return Unavailable(
            f"{needs}, and the shared memory in {folder} is full ({os.strerror(refusal.cause)}); "
            f"free or enlarge {folder} (in Docker, with --shm-size)"
        )
    return Unavailable(
        f"{needs}, and an exchange may take half of the pool's limit of {limit:,}; "
        "raise that with ep_ops.limit_buffers(group, max_bytes)"
    )


def _received(buffer: Buffer, real: Tensor, sends: Sends, on_host: bool) -> Tensor:
    """The tokens in ``buffer``, with zeros in the rows that no peer wrote, in memory that no later exchange uses."""
    rows, (_, incoming) = as_integers(buffer.rows), sends.counts()
    if sends.splits is not None:
        rows[sum(incoming) :].zero_()
    elif on_host:
        for part, count in zip(rows.split(incoming), real.tolist(), strict=True):
            part[count:].zero_()
    else:
        places = torch.arange(sends.received, dtype=torch.int32, device=rows.device).view(len(incoming), incoming[0])
        index = torch.where(places[:1] < real[:, None], places, -1).flatten()
        copy: Tensor = select.run("gather", buffer.rows, index[:, None], index, backend=sends.backend)
        return copy
    return buffer.rows if buffer.leased else buffer.rows.clone()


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
