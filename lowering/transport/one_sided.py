"""The one-sided transport: ranks write and read each other's buffers, and only real rows move.

Every exchange takes the same four steps, on either provider:

1. The experts' side takes a buffer from its own pool. On the way back, it writes its partial sums there.
2. The ranks swap *offers*, which say where each peer's part of that buffer lies.
3. The tokens' side puts its tokens there, or gets its partial sums from there and adds them.
4. A barrier.

So a rank touches a peer's memory only where that peer has just asked it to, and only until the barrier. An exchange
is complete, on a GPU in stream order, when it has been started: one that is never finished leaves nothing behind.
"""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from ep_ops.lowering import select, values
from ep_ops.lowering.transport import movers, pools, shared_memory
from ep_ops.lowering.transport.memory import (
    CAUSE,
    CHECK,
    OFFER_FIELDS,
    PLACE,
    ROWS,
    WANTED,
    Mismatch,
    Unavailable,
    as_integers,
    row_bytes,
)
from ep_ops.lowering.transport.order import SendOrder
from ep_ops.lowering.transport.partials import Partials
from ep_ops.lowering.transport.pool import Buffer, Pool, Refusal

_MISMATCH = "The ranks disagree on the sizes or the direction of an exchange. All must use the same plan in each call."


def send(x: Tensor, order: SendOrder) -> Callable[[], Tensor]:
    with pools.exchange(order.group, x.device) as pool:
        # A CUDA graph would replay into a lease that has long been given back, and only bounded mode can be captured.
        may_lease = pool.memory.on_host or order.splits is not None
        taken = (pool.lease(order.received, x) if may_lease else None) or pool.stage(order.received, x)
        buffer, offers = _swap_offers(pool, taken, x, order, back=False)
        movers.put(x, order, pool.memory, offers[:, PLACE])
        real = offers[:, ROWS].clone()  # after the barrier, a peer may write its next offer
        pool.memory.barrier()
    arrived = _received(buffer, real, order, pool.memory.on_host)
    return lambda: arrived


def send_back(partials: Partials, order: SendOrder) -> Callable[[], Tensor]:
    like = partials.like
    with pools.exchange(order.group, like.device) as pool:
        taken = pool.stage(sum(order.counts()[1]), like)
        if isinstance(taken, Buffer):
            partials.write(taken.rows)
        _, offers = _swap_offers(pool, taken, like, order, back=True)
        total = movers.get(like, order, pool.memory, offers[:, PLACE])
        pool.memory.barrier()
    return lambda: total


def _swap_offers(
    pool: Pool, taken: Buffer | Refusal, like: Tensor, order: SendOrder, *, back: bool
) -> tuple[Buffer, Tensor]:
    """This rank's buffer and the peers' offers, if every rank has a buffer and all expect the same sizes."""
    rank, on_host = order.group.rank(), pool.memory.on_host
    if isinstance(taken, Refusal) and not on_host and order.splits is None:
        raise _no_room(rank, taken, pool.limit)  # as every rank does: their sizes are equal
    offers = like.new_zeros((order.group.size(), OFFER_FIELDS), dtype=torch.int64)
    offers[:, CHECK].fill_(_check_value(order, row_bytes(like), back))  # a CUDA graph can capture a fill, but no copy
    if isinstance(taken, Refusal):
        offers[:, WANTED].fill_(taken.wanted)
        offers[:, CAUSE].fill_(taken.cause)
    else:
        offers[:, PLACE] = order.bounds(order.counts()[1])[:-1] * row_bytes(like) + taken.place
    if order.splits is None and not back:
        offers[:, ROWS] = order.real_slots()
    offers = pool.memory.swap(offers)

    if on_host:
        table = offers.tolist()
        if sum(offer[CHECK] for offer in table) != 0:
            raise Mismatch(_MISMATCH)
        for peer, offer in enumerate(table):
            if offer[WANTED]:
                raise _no_room(peer, Refusal(offer[WANTED], offer[CAUSE]), pool.limit)
    if isinstance(taken, Refusal):
        raise _no_room(rank, taken, pool.limit)
    if not on_host:  # these stop the stream before a kernel can follow a bad offer
        values.assert_on_device(offers[:, CHECK].sum() == 0, _MISMATCH)
        values.assert_on_device(~offers[:, WANTED].any(), "A peer's pool is too small; see ep_ops.limit_buffers.")
    return taken, offers


def _check_value(order: SendOrder, size: int, back: bool) -> int:
    """Each pair of ranks adds a hash of what passes between them on one side, and subtracts it on the other."""
    rank, total = order.group.rank(), 0
    for peer, (sent, received) in enumerate(zip(*order.counts(), strict=True)):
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


def _received(buffer: Buffer, real: Tensor, order: SendOrder, on_host: bool) -> Tensor:
    """The tokens in ``buffer``, with zeros in the slots that no peer wrote, in memory that no later exchange uses."""
    rows, (_, incoming) = as_integers(buffer.rows), order.counts()
    if order.splits is not None:
        rows[sum(incoming) :].zero_()
    elif on_host:
        for part, count in zip(rows.split(incoming), real.tolist(), strict=True):
            part[count:].zero_()
    else:
        slots = torch.arange(order.received, dtype=torch.int32, device=rows.device).view(len(incoming), incoming[0])
        index = torch.where(slots[:1] < real[:, None], slots, -1).flatten()
        copy: Tensor = select.run("gather", buffer.rows, index[:, None], index, order.backend)
        return copy
    return buffer.rows if buffer.leased else buffer.rows.clone()
