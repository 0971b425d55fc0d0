"""The one-sided transport: ranks write and read each other's buffers, and only real rows move.

Every exchange takes the same four steps, in shared memory on a CPU and in symmetric memory on a GPU:

1. The experts' side takes a buffer from its own pool. On the way back, it writes its partial sums there.
2. The ranks swap buffer offsets, which say where each peer's part of that buffer lies.
3. The tokens' side puts its tokens there, or gets its partial sums from there and adds them.
4. A barrier.

So a rank touches a peer's memory only where that peer has just asked it to, and only until the barrier. An exchange
is complete, on a GPU in stream order, when it has been started: one that is never finished leaves nothing behind.
On CPU the header travels with the offsets. On a GPU it goes ahead, by the process group.
"""

import contextlib
import itertools
import os

import torch
from torch import Tensor

from ep_ops.lowering import select, values
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.header import SERIAL, differ
from ep_ops.lowering.transport.one_sided import shared_memory
from ep_ops.lowering.transport.one_sided.memory import (
    BY_ADDRESS,
    OFFSET_FIELDS,
    Mismatch,
    Unavailable,
    as_integers,
    row_bytes,
)
from ep_ops.lowering.transport.one_sided.pool import Buffer, Pool, of_group, pool_in_use
from ep_ops.lowering.transport.one_sided.shared_memory import SharedMemory
from ep_ops.lowering.transport.protocol import Arrival, Message, Sends
from ep_ops.meta.wire import PeerRows

ByRank = list[int] | Tensor  # a number for each rank, on the host or on the GPU

# The columns of what a rank tells each peer in step 2. On CPU, those of the exchange's header follow.
PLACE = 0  # where the peer's part of this rank's buffer starts
ROWS = 1  # in bounded mode, how many real rows the peer will get
CHECK = 2  # these add up to zero over the ranks if each pair expects the same sizes
WANTED = 3  # the size of a buffer that this rank could not get, or else zero
CAUSE = 4  # why not: an errno, or zero for the pool's limit


def refusal(like: Tensor, sends: Sends, automatic: bool) -> str | None:
    if like.shape[1] == 0 or not groups.moves_data(sends.group):
        return "no data moves"
    return "on a GPU, one_sided runs only when asked for" if automatic and like.device.type != "cpu" else None


def send(message: Message, sends: Sends) -> Arrival:
    like = message.like
    with _pool(sends, like) as pool:
        # On a GPU, bounded mode copies the tokens out of the pool: a CUDA graph would write to the same address at
        # every replay, long after the pool has lent that memory to another exchange.
        may_lease = isinstance(pool.memory, SharedMemory) or sends.splits is not None
        buffer = (pool.lease(sends.received, like) if may_lease else None) or pool.stage(sends.received, like)
        places, real = _swap_offsets(pool, buffer, sends, back=False)
        put(message, sends, pool, places)
        pool.memory.barrier()
    arrived = _received(buffer, real, sends)
    return lambda: [arrived]


def send_back(message: Message, sends: Sends) -> Arrival:
    with _pool(sends, message.like) as pool:
        buffer = pool.stage(sum(sends.counts()[1]), message.like)
        message.write_sums(buffer.rows, sends.backend)
        places, _ = _swap_offsets(pool, buffer, sends, back=True)
        totals = get(message, sends, pool, places)
        pool.memory.barrier()
    return lambda: totals


def _pool(sends: Sends, like: Tensor) -> contextlib.AbstractContextManager[Pool]:
    """The group's pool, after a check of the header unless that can travel with the offsets.

    It cannot on a GPU, with a report, for which the offsets have no space, or if collectives must first make the pool.
    """
    pools = of_group(sends.group)
    pool = pools.by_device.get(like.device)
    with_offsets = pool is not None and isinstance(pool.memory, SharedMemory) and sends.agreement.numbers is None
    if not with_offsets and like.device not in pools.obstacles:
        sends.agreement.check()
    return pool_in_use(sends.group, like.device)


def _swap_offsets(pool: Pool, buffer: Buffer, sends: Sends, *, back: bool) -> tuple[ByRank, ByRank]:
    """This rank's place in each peer's buffer, and in bounded mode how many rows each peer will put in this rank's.

    It raises unless every rank has a buffer and all make the same exchange.
    """
    agreement, size, (_, incoming) = sends.agreement, row_bytes(buffer.rows), sends.counts()
    real = sends.real_sends() if sends.splits is None and not back else None
    check = _check_value(sends, size, back) if agreement.header.plan is None else 0  # equal plans imply equal sizes

    if isinstance(pool.memory, SharedMemory):
        places = itertools.accumulate([count * size for count in incoming], initial=buffer.place)
        rest = [check, buffer.wanted, buffer.cause, *agreement.header.numbers()]
        rows = incoming if real is None else real.tolist()
        table = pool.memory.swap([[place, count, *rest] for place, count in zip(places, rows, strict=False)])
        if differ(table) or sum([entry[CHECK] for entry in table]) != 0:
            raise Mismatch
        agreement.serial = table[0][SERIAL]
        for peer, entry in enumerate(table):
            if entry[WANTED]:
                raise _out_of_memory(peer, entry[WANTED], entry[CAUSE], pool.limit)
        return [entry[PLACE] for entry in table], [entry[ROWS] for entry in table]

    # On a GPU only the pool's limit can refuse a buffer. In bounded mode all sizes are equal, so all ranks raise.
    if buffer.wanted and sends.splits is None:
        raise _out_of_memory(sends.group.rank(), buffer.wanted, 0, pool.limit)
    offsets = buffer.rows.new_zeros((sends.group.size(), OFFSET_FIELDS), dtype=torch.int64)
    offsets[:, CHECK].fill_(check)  # a CUDA graph can capture a fill, but no copy from the host
    if buffer.wanted:
        offsets[:, WANTED].fill_(buffer.wanted)
        pool.memory.swap(offsets)
        raise _out_of_memory(sends.group.rank(), buffer.wanted, 0, pool.limit)
    offsets[:, PLACE] = sends.bounds(incoming)[:-1] * size + buffer.place
    if real is not None:
        offsets[:, ROWS] = real
    offsets = pool.memory.swap(offsets)
    # These stop the stream before a kernel can follow a bad offset.
    values.assert_on_device(offsets[:, CHECK].sum() == 0, "ep_ops: the ranks disagree on the sizes of an exchange.")
    values.assert_on_device(~offsets[:, WANTED].any(), "A peer's pool is too small; see ep_ops.limit_buffers.")
    return offsets[:, PLACE], offsets[:, ROWS].clone()  # after the barrier, a peer may write its next offset


def put(message: Message, sends: Sends, pool: Pool, places: ByRank) -> None:
    """Write each token to every rank that it chose. Unused rows are not touched."""
    outgoing, _ = sends.counts()
    for part, column in zip(message.parts, message.places, strict=False):
        if isinstance(places, list) and sends.backend != "triton":
            peers = PeerRows(pool.memory.storage, places, outgoing, message.pitch, column)
            select.run("put_rows", part, sends.token_of_send, sends.top_k, peers, backend=sends.backend)
        else:  # on a GPU the places are known only to the device, so the kernels serve every backend
            where = sends.token_of_send, sends.bounds(outgoing), _addresses(pool, places, column)
            sizes = sends.top_k, max(outgoing), sends.group.rank(), message.pitch
            select.only("triton", "peer_put", BY_ADDRESS)(as_integers(part), *where, *sizes)


def get(message: Message, sends: Sends, pool: Pool, places: ByRank) -> list[Tensor]:
    """Each part's ``[T, n]``: a token's partial sums, added in rank order as they are read from the peers."""
    (outgoing, _), index = sends.counts(), sends.send_of_token
    totals = [part.new_empty(index.shape[0], part.shape[1]) for part in message.parts]
    for total, column in zip(totals, message.places, strict=False):
        out = total if index.shape[1] != 1 else as_integers(total)
        if isinstance(places, list) and sends.backend != "triton":
            peers = PeerRows(pool.memory.storage, places, outgoing, message.pitch, column)
            select.run("get_rows", out, index, peers, backend=sends.backend)
        else:
            where = sends.bounds(outgoing), _addresses(pool, places, column)
            select.only("triton", "peer_get", BY_ADDRESS)(index, *where, out, message.pitch)
    return totals


def _addresses(pool: Pool, places: ByRank, column: int) -> Tensor:
    rows = pool.memory.addresses + (torch.tensor(places, device="cpu") if isinstance(places, list) else places)
    return rows + column if column else rows


def _check_value(sends: Sends, size: int, back: bool) -> int:
    """Each pair of ranks adds a hash of what passes between them on one side, and subtracts it on the other."""
    rank, total = sends.group.rank(), 0
    for peer, (sent, received) in enumerate(zip(*sends.counts(), strict=True)):
        total += hash((rank, peer, sent, size, back)) ** 2 % (2**45 - 55)
        total -= hash((peer, rank, received, size, back)) ** 2 % (2**45 - 55)
    return total


def _out_of_memory(rank: int, wanted: int, cause: int, limit: int) -> Unavailable:
    needs = f"rank {rank} needs a buffer of {wanted:,} bytes"
    if cause:
        folder = shared_memory.FOLDER
        return Unavailable(
            f"{needs}, and the shared memory in {folder} is full ({os.strerror(cause)}); "
            f"free or enlarge {folder} (in Docker, with --shm-size)"
        )
    return Unavailable(
        f"{needs}, and an exchange may take half of the pool's limit of {limit:,}; "
        "raise that with ep_ops.limit_buffers(group, max_bytes)"
    )


def _received(buffer: Buffer, real: ByRank, sends: Sends) -> Tensor:
    """The tokens in ``buffer``, with zeros in the rows that no peer wrote, in memory that no later exchange uses."""
    rows, (_, incoming) = buffer.rows, sends.counts()
    if sends.splits is not None:
        if sum(incoming) < sends.received:
            as_integers(rows)[sum(incoming) :].zero_()
    elif isinstance(real, list):
        for part, count in zip(as_integers(rows).split(incoming), real, strict=True):
            part[count:].zero_()
    else:
        places = torch.arange(sends.received, dtype=torch.int32, device=rows.device).view(len(incoming), incoming[0])
        index = torch.where(places[:1] < real[:, None], places, -1).flatten()
        copy: Tensor = select.run("gather", rows, index[:, None], index, backend=sends.backend)
        return copy
    return rows if buffer.leased else rows.clone()
