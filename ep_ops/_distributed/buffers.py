"""Bounding, measuring and freeing the buffers of the one-sided transport."""

from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from ep_ops._arguments import Group, process_group
from ep_ops.lowering.transport import groups, selection
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header
from ep_ops.lowering.transport.one_sided import pool as pools
from ep_ops.meta import checks


class BufferUsage(NamedTuple):
    """One rank's pool for one group, in bytes."""

    leased: int  # held by tensors that are still alive, such as tokens kept for a backward pass
    reserved: int  # taken from the shared memory or the GPU
    limit: int


def buffer_usage(group: Group) -> BufferUsage:
    """This rank's one-sided pool for ``group``, in bytes: ``leased`` to tensors, ``reserved`` and ``limit``."""
    group = process_group(group)
    state = pools.of_group(group)
    made = [pool for each in _with_levels(group) for pool in pools.of_group(each).by_device.values()]
    return BufferUsage(sum(pool.leased() for pool in made), sum(pool.reserved() for pool in made), state.limit)


def limit_buffers(group: Group, max_bytes: int) -> None:
    """As :func:`free_buffers`, and limit ``group``'s pool to ``max_bytes``, rounded down to 128 KiB.

    The default is 2 GiB. One exchange may take half.
    """
    checks.integer("max_bytes", max_bytes, pools.MIN_LIMIT, pools.MAX_LIMIT)
    _reset(process_group(group), "limit_buffers", max_bytes - max_bytes % pools.MIN_LIMIT)


def free_buffers(group: Group) -> None:
    """Free ``group``'s one-sided pool until the next exchange. All ranks call it.

    Results and pending backward passes stay valid; captured CUDA graphs do not.
    """
    group = process_group(group)
    _reset(group, "free_buffers", pools.of_group(group).limit)


def _with_levels(group: ProcessGroup) -> list[ProcessGroup]:
    """In two levels, the pool is that of the rank's node."""
    return [group, *groups.levels(group).values()]


def _reset(group: ProcessGroup, call: str, limit: int) -> None:
    for device in {device for each in _with_levels(group) for device in pools.of_group(each).by_device}:
        if device.type == "cuda":  # so that once all have agreed, no kernel of any rank still uses a pool
            torch.cuda.synchronize(device)
    like = torch.empty(0, device=groups.control_device(group))
    Agreement(group, Header.of(call, {"max_bytes": limit}), like, read=True, by_pool=False).check()
    for each in _with_levels(group):
        pools.drop(each, limit)
        selection.warned.discard(each)
