"""A process group of any size, in one process."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from ep_ops.meta import checks


@contextlib.contextmanager
def pretend_world(size: int, *, rank: int = 0) -> Iterator["dist.ProcessGroup"]:
    """Act as ``rank`` of ``size`` ranks, and yield the default group.

    No data moves, so shapes and graphs are right inside the block, and values mean nothing.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    checks.integer("size", size, 1, 2**20)
    checks.integer("rank", rank, 0, size - 1)
    if dist.is_initialized():
        raise RuntimeError("This process already has a default process group. Use that, or destroy it first.")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        assert dist.group.WORLD is not None
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
