"""The pools of each process group: made by its first one-sided exchange, and gone with the group."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.memory import Mismatch, PeerMemory, Unavailable
from ep_ops.lowering.transport.pool import GRAIN, Pool
from ep_ops.lowering.transport.shared_memory import SharedMemory

DEFAULT_LIMIT = 2**31
MIN_LIMIT = 2 * GRAIN
MAX_LIMIT = 2**40


@dataclasses.dataclass
class GroupPools:
    limit: int = DEFAULT_LIMIT
    warned: bool = False  # that "auto" has fallen back
    by_device: dict[torch.device, Pool] = dataclasses.field(default_factory=dict)
    # Why a device has no pool. Not the exception itself, whose traceback would keep the group alive.
    obstacles: dict[torch.device, tuple[type[Unavailable], str]] = dataclasses.field(default_factory=dict)


_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, GroupPools]" = weakref.WeakKeyDictionary()


def of_group(group: "dist.ProcessGroup") -> GroupPools:
    return _groups.get(group) or _groups.setdefault(group, GroupPools())


@contextlib.contextmanager
def exchange(group: "dist.ProcessGroup", device: torch.device) -> Iterator[Pool]:
    """This rank's pool, for steps that all ranks take together. A rank that leaves them alone stops the pool."""
    pool = _pool_for(group, device)
    if pool.failure is not None:
        raise RuntimeError(
            f"An earlier one-sided exchange of this group was cut short ({pool.failure}). "
            "If every rank is still alive, call ep_ops.free_buffers(group) on all of them to start afresh."
        )
    pool.memory.begin(groups.timeout(group, device))
    try:
        yield pool
    except (Unavailable, Mismatch):
        raise  # all ranks stop at the same step
    except BaseException as error:
        pool.failure = repr(error)
        pool.memory.close()  # the peers need not wait for their timeout
        raise


def swap(header: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """As ``groups.swap``, through the group's shared memory if it has any, which is many times faster than gloo.

    The way does not depend on the call's transport, so ranks that disagree on that still meet.
    """
    pool = of_group(group).by_device.get(header.device)
    if pool is None or not pool.memory.on_host:
        return groups.swap(header, group)
    with exchange(group, header.device):
        return pool.memory.swap(header)


def _pool_for(group: "dist.ProcessGroup", device: torch.device) -> Pool:
    """The first call is collective, and every rank gets a pool or every rank gets the error."""
    pools = of_group(group)
    if device in pools.obstacles:
        kind, reason = pools.obstacles[device]
        raise kind(reason)
    if device not in pools.by_device:
        try:
            pools.by_device[device] = Pool(connect(group, pools.limit, device), pools.limit)
        except Unavailable as error:
            # Finding out takes collectives, which "auto" must not repeat at every exchange.
            pools.obstacles[device] = type(error), str(error)
            raise
    return pools.by_device[device]


def connect(group: "dist.ProcessGroup", size: int, device: torch.device) -> PeerMemory:
    if device.type == "cpu":
        return SharedMemory(group, size)
    if device.type != "cuda":
        raise Unavailable(f"it serves CPU, CUDA and ROCm tensors, and these are on {device.type}")
    from ep_ops.lowering.transport.symmetric_memory import SymmetricMemory

    return SymmetricMemory(group, size, device)


def drop(group: "dist.ProcessGroup", limit: int) -> None:
    """Drop the group's pools, which no rank may be using. The next exchange makes new ones."""
    old, _groups[group] = of_group(group), GroupPools(limit)
    for pool in old.by_device.values():
        pool.close()
