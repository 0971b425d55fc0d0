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
    CAUSE,
    CHECK,
    OFFSET_FIELDS,
    PLACE,
    ROWS,
    WANTED,
    ByRank,
    Mismatch,
    Unavailable,
    as_integers,
    row_bytes,
)
from ep_ops.lowering.transport.one_sided.moves import get, put
from ep_ops.lowering.transport.one_sided.pool import Buffer, Pool, Refusal, of_group, pool_in_use
from ep_ops.lowering.transport.protocol import Arrival, Message, Sends

_MISMATCH = "ep_ops: the ranks disagree on the sizes of an exchange."


def refusal(like: Tensor, sends: Sends, automatic: bool) -> str | None:
    if like.shape[1] == 0 or not groups.moves_data(sends.group):
        return "no data moves"
    return "on a GPU, one_sided runs only when asked for" if automatic and like.device.type != "cpu" else None


def send(message: Message, sends: Sends) -> Arrival:
    like = message.like
    with _pool(sends, like) as pool:
        # On a GPU, bounded mode copies the tokens out of the pool: a CUDA graph would write to the same address at
        # every replay, long after the pool has lent that memory to another exchange.
        may_lease = pool.memory.on_host or sends.splits is not None
        taken = (pool.lease(sends.received, like) if may_lease else None) or pool.stage(sends.received, like)
        buffer, places, real = _swap_offsets(pool, taken, like, sends, back=False)
        put(message, sends, pool.memory, places)
        pool.memory.barrier()
    arrived = _received(buffer, real, sends)
    return lambda: [arrived]


def send_back(message: Message, sends: Sends) -> Arrival:
    like = message.like
    with _pool(sends, like) as pool:
        taken = pool.stage(sum(sends.counts()[1]), like)
        if isinstance(taken, Buffer):
            message.write_sums(taken.rows, sends.backend)
        _, places, _ = _swap_offsets(pool, taken, like, sends, back=True)
        totals = get(message, sends, pool.memory, places)
        pool.memory.barrier()
    return lambda: totals


def _pool(sends: Sends, like: Tensor) -> contextlib.AbstractContextManager[Pool]:
    """The header goes first unless the offsets can carry it. They hold no report, and a new pool takes collectives."""
    pools = of_group(sends.group)
    pool = pools.by_device.get(like.device)
    with_offsets = pool is not None and pool.memory.on_host and sends.agreement.numbers is None
    if not with_offsets and like.device not in pools.obstacles:
        sends.agreement.check()
    return pool_in_use(sends.group, like.device)


def _swap_offsets(
    pool: Pool, taken: Buffer | Refusal, like: Tensor, sends: Sends, *, back: bool
) -> tuple[Buffer, ByRank, ByRank]:
    """This rank's buffer, its place in each peer's, and in bounded mode how many rows each will put.

    It raises unless every rank has a buffer and all make the same exchange.
    """
    swap = _swap_on_host if pool.memory.on_host else _swap_on_device
    real = sends.real_sends() if sends.splits is None and not back else None
    planned = sends.agreement.header.plan is not None  # which fixes the sizes
    check = 0 if planned else _check_value(sends, row_bytes(like), back)
    places, rows = swap(pool, taken, like, sends, real, check)
    assert isinstance(taken, Buffer)
    return taken, places, rows


def _swap_on_host(
    pool: Pool, taken: Buffer | Refusal, like: Tensor, sends: Sends, real: Tensor | None, check: int
) -> tuple[ByRank, ByRank]:
    incoming, size = sends.counts()[1], row_bytes(like)
    first, refused = (0, taken) if isinstance(taken, Refusal) else (taken.place, (0, 0))
    places = itertools.accumulate([count * size for count in incoming], initial=first)
    rest = [check, *refused, *sends.agreement.header.numbers()]
    rows = incoming if real is None else real.tolist()
    table = pool.memory.swap([[place, count, *rest] for place, count in zip(places, rows, strict=False)])
    if differ(table) or sum([entry[CHECK] for entry in table]) != 0:
        raise Mismatch
    sends.agreement.serial = table[0][SERIAL]
    for peer, entry in enumerate(table):
        if entry[WANTED]:
            raise _out_of_memory(peer, Refusal(entry[WANTED], entry[CAUSE]), pool.limit)
    return [entry[PLACE] for entry in table], [entry[ROWS] for entry in table]


def _swap_on_device(
    pool: Pool, taken: Buffer | Refusal, like: Tensor, sends: Sends, real: Tensor | None, check: int
) -> tuple[ByRank, ByRank]:
    rank = sends.group.rank()
    if isinstance(taken, Refusal) and sends.splits is None:
        raise _out_of_memory(rank, taken, pool.limit)  # as every rank does: their sizes are equal
    offsets = like.new_zeros((sends.group.size(), OFFSET_FIELDS), dtype=torch.int64)
    offsets[:, CHECK].fill_(check)  # a CUDA graph can capture a fill, but no copy
    if isinstance(taken, Refusal):
        offsets[:, WANTED].fill_(taken.wanted)
        offsets[:, CAUSE].fill_(taken.cause)
    else:
        offsets[:, PLACE] = sends.bounds(sends.counts()[1])[:-1] * row_bytes(like) + taken.place
    if real is not None:
        offsets[:, ROWS] = real
    offsets = pool.memory.swap(offsets)
    if isinstance(taken, Refusal):
        raise _out_of_memory(rank, taken, pool.limit)
    # These stop the stream before a kernel can follow a bad offset.
    values.assert_on_device(offsets[:, CHECK].sum() == 0, _MISMATCH)
    values.assert_on_device(~offsets[:, WANTED].any(), "A peer's pool is too small; see ep_ops.limit_buffers.")
    return offsets[:, PLACE], offsets[:, ROWS].clone()  # after the barrier, a peer may write its next offset


def _check_value(sends: Sends, size: int, back: bool) -> int:
    """Each pair of ranks adds a hash of what passes between them on one side, and subtracts it on the other."""
    rank, total = sends.group.rank(), 0
    for peer, (sent, received) in enumerate(zip(*sends.counts(), strict=True)):
        total += hash((rank, peer, sent, size, back)) ** 2 % (2**45 - 55)
        total -= hash((peer, rank, received, size, back)) ** 2 % (2**45 - 55)
    return total


def _out_of_memory(rank: int, refusal: Refusal, limit: int) -> Unavailable:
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
