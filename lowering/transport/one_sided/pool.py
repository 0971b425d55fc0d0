"""One rank's buffers for one group: made by the group's first one-sided exchange, and gone with the group.

No rank tracks the state of a peer's pool, because each exchange says where its buffer is.

The lower half is a staging buffer, which one exchange at a time uses. The upper half is leased out: received
tokens stay where the peers put them for as long as any tensor refers to them, be it one saved for backward. When that
half is full, tokens land in staging and are copied out, so a step may keep any number of them.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.one_sided.memory import Mismatch, Unavailable, row_bytes, rows_at
from ep_ops.lowering.transport.one_sided.shared_memory import SharedMemory
from ep_ops.meta import sizes

if TYPE_CHECKING:
    from ep_ops.lowering.transport.one_sided.symmetric_memory import SymmetricMemory

GRAIN = 2**16  # memory is committed in whole pages, on any processor
_ALIGN = 512
_CPU = torch.device("cpu")


class Buffer(NamedTuple):
    """Rows in this rank's pool. If the pool could not give them, there are none, and ``wanted`` is not zero."""

    place: int
    rows: Tensor
    leased: bool = False
    wanted: int = 0  # bytes
    cause: int = 0  # an errno, or zero for the pool's limit


class Pool:
    def __init__(self, memory: "SharedMemory | SymmetricMemory", limit: int) -> None:
        self.memory, self.limit = memory, limit
        self.failure: str | None = None  # once set, the ranks are out of step and a peer may still write here
        self._halves = (memory.origin, memory.origin + limit // 2)
        self._committed = list(self._halves)  # where each half's real memory ends
        # Each lease's start and end. A WeakKeyDictionary would be read in Python, at every exchange.
        self._leases: dict[weakref.ref[torch.UntypedStorage], tuple[int, int]] = {}

    def stage(self, rows: int, like: Tensor) -> Buffer:
        """A buffer that is valid until the next exchange. Its place is a whole number of rows."""
        size, cause = rows * row_bytes(like), 0
        place = sizes.round_up(self._halves[0], row_bytes(like))
        if size and (place + size > self._halves[1] or (cause := self._commit(0, place + size))):
            return Buffer(0, like.new_empty(0, like.shape[1]), wanted=size, cause=cause)
        return Buffer(place, rows_at(self.memory.storage, place, rows, like))

    def lease(self, rows: int, like: Tensor) -> Buffer | None:
        """A buffer in the first gap that fits. It stays reserved for as long as the storage of its rows lives."""
        size = sizes.round_up(rows * row_bytes(like), _ALIGN)
        place = next((start for start, end in self._gaps() if 0 < size <= end - start), None)
        if place is None or self._commit(1, place + size):
            return None
        leased = rows_at(self.memory.storage, place, rows, like)
        self._leases[weakref.ref(leased.untyped_storage(), self._leases.pop)] = place, place + size
        return Buffer(place, leased, leased=True)

    def leased(self) -> int:
        return sum(end - start for start, end in list(self._leases.values()))  # a lease may end meanwhile

    def reserved(self) -> int:
        return sum(self._committed) - sum(self._halves) if isinstance(self.memory, SharedMemory) else self.limit

    def close(self) -> None:
        """Give back all shared memory that is not leased. The rest, and a GPU's, goes with the tensors that hold it."""
        if isinstance(self.memory, SharedMemory):
            self.memory.close()
            for start, end in [self._halves, *self._gaps()]:
                self.memory.release(start, end)

    def _gaps(self) -> list[tuple[int, int]]:
        gaps, free = [], self._halves[1]
        for start, end in sorted(self._leases.values()):
            gaps.append((free, start))
            free = end
        return [*gaps, (free, self._halves[0] + self.limit)]

    def _commit(self, half: int, end: int) -> int:
        """Back a half up to ``end``. Returns an errno, or zero."""
        if end > self._committed[half] and isinstance(self.memory, SharedMemory):
            end = self._halves[half] + sizes.round_up(end - self._halves[half], GRAIN)
            try:
                self.memory.commit(self._committed[half], end)
            except OSError as error:
                return error.errno or -1
            self._committed[half] = end
        return 0


DEFAULT_LIMIT = 2**31
MIN_LIMIT = 2 * GRAIN
MAX_LIMIT = 2**40


@dataclasses.dataclass
class GroupPools:
    limit: int = DEFAULT_LIMIT
    by_device: dict[torch.device, Pool] = dataclasses.field(default_factory=dict)
    # Why a device has no pool. Not the exception itself, whose traceback would keep the group alive.
    obstacles: dict[torch.device, tuple[type[Unavailable], str]] = dataclasses.field(default_factory=dict)


_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, GroupPools]" = weakref.WeakKeyDictionary()


def of_group(group: "dist.ProcessGroup") -> GroupPools:
    return _groups.get(group) or _groups.setdefault(group, GroupPools())


@contextlib.contextmanager
def pool_in_use(group: "dist.ProcessGroup", device: torch.device) -> Iterator[Pool]:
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
        if isinstance(pool.memory, SharedMemory):
            pool.memory.close()  # the peers need not wait for their timeout
        raise


def swap(table: list[list[int]], group: "dist.ProcessGroup") -> list[list[int]]:
    """As ``groups.swap_numbers``, through the group's shared memory if it has any: that is many times faster than gloo.

    This choice ignores the call's transport, so that ranks which disagree on the transport still reach each other.
    """
    pool = of_group(group).by_device.get(_CPU)
    if pool is None or not isinstance(pool.memory, SharedMemory):
        return groups.swap_numbers(table, group)
    with pool_in_use(group, _CPU):
        return pool.memory.swap(table)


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


def connect(group: "dist.ProcessGroup", size: int, device: torch.device) -> "SharedMemory | SymmetricMemory":
    if device.type == "cpu":
        return SharedMemory(group, size)
    if device.type != "cuda":
        raise Unavailable(f"it serves CPU, CUDA and ROCm tensors, and these are on {device.type}")
    from ep_ops.lowering.transport.one_sided.symmetric_memory import SymmetricMemory

    return SymmetricMemory(group, size, device)


def drop(group: "dist.ProcessGroup", limit: int) -> None:
    """Drop the group's pools, which no rank may be using. The next exchange makes new ones."""
    old, _groups[group] = of_group(group), GroupPools(limit)
    for pool in old.by_device.values():
        pool.close()
