"""The pools of each process group: made by its first one-sided exchange, and gone with the group."""

import dataclasses
import weakref

import torch
import torch.distributed as dist

from ep_ops.lowering.transport import agreement, groups
from ep_ops.lowering.transport.memory import PeerMemory, Unavailable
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


def pool_for(group: "dist.ProcessGroup", device: torch.device) -> Pool:
    """This rank's pool. The first call is collective, and every rank gets a pool or every rank gets the error."""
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


def reset(group: "dist.ProcessGroup", call: str, limit: int | None = None) -> None:
    """Drop the group's pools on every rank. The next exchange makes new ones."""
    pools = of_group(group)
    limit = pools.limit if limit is None else limit - limit % MIN_LIMIT
    like = torch.empty(0, device=groups.control_device(group))
    for device in pools.by_device:
        if device.type == "cuda":  # so that once all have agreed, no kernel of any rank still uses a block
            torch.cuda.synchronize(device)
    agreement.agree(group, f"the call={call}; max_bytes={limit}", like, read=True)
    _groups[group] = GroupPools(limit)
    for pool in pools.by_device.values():
        pool.close()
