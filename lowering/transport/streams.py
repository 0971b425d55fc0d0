"""A GPU stream beside the current one, for an exchange's header, the assertion on it, and then its payload.

A header waits for the slowest rank, and behind the payloads that are still on the link. On the stream of the GEMMs its
assertion would hold them up that long. The payload must still follow the assertion, or NCCL could meet unequal sizes.
"""

import contextlib
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering.transport import groups

_streams: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, torch.cuda.Stream]]"
_streams = weakref.WeakKeyDictionary()


class SideWork:
    """What one exchange has put on its group's side stream. A CPU has none, and does that work at once."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._group, self._joins = group, list[weakref.finalize]()

    @contextlib.contextmanager
    def reading(self, tensor: Tensor | None) -> Iterator[None]:
        """Run the block after the current stream's work so far. It may read ``tensor``, and what it makes itself."""
        if tensor is None or not tensor.is_cuda or not groups.moves_data(self._group):
            yield
            return
        device, streams = tensor.device, _streams.setdefault(self._group, {})
        side = streams.get(device) or streams.setdefault(device, torch.cuda.Stream(device, priority=-1))
        current = torch.cuda.current_stream(device)
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            # An exchange that is never finished joins too, before the allocator can hand out the tensor's memory.
            # record_stream would leave an event pending, which the pools of Inductor's CUDA graphs do not allow.
            join = weakref.finalize(self, _join, current, side.record_event(), tensor)
            join.atexit = False
            self._joins.append(join)

    def join(self) -> None:
        """Make the stream that began the work wait for it."""
        for join in self._joins:
            join()


def _join(stream: "torch.cuda.Stream", done: "torch.cuda.Event", kept_alive: Tensor) -> None:
    stream.wait_event(done)
