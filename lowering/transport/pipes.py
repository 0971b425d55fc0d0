"""Signals between the ranks of one host, over one pipe for each ordered pair.

A waiting rank sleeps in the kernel, so ranks may outnumber cores. A write and the read that sees it also order the
two ranks' accesses to shared memory, on any processor. And a pipe closes with its writer, so a death is seen at once.
"""

import os
import select
import time
import weakref

from ep_ops.lowering.transport.groups import name_ranks


class Pipes:
    def __init__(self) -> None:
        self._inboxes: dict[int, int] = {}
        self._outboxes: dict[int, int] = {}
        self.close = weakref.finalize(self, _close, self._inboxes, self._outboxes)
        self.close.atexit = False  # another exit handler may still want an exchange
        _open.add(self)

    def listen(self, peer: int) -> int:
        """Make the pipe that ``peer`` will write to, and return its descriptor."""
        self._inboxes[peer], writer = os.pipe()
        os.close(writer)
        return self._inboxes[peer]

    def connect(self, peer: int, descriptor: int) -> None:
        """Take over ``descriptor``, the writing end of the pipe that ``peer`` listens to."""
        self._outboxes[peer] = descriptor

    def swap(self, messages: list[bytes], timeout: float) -> list[bytes]:
        """Send ``messages[r]`` to rank r and return what arrives. All are of one size, which a pipe never splits."""
        if not self.close.alive:
            raise RuntimeError("ep_ops: a forked process cannot exchange through its parent's process group.")
        arrived, poll = list(messages), select.poll()
        for peer, outbox in self._outboxes.items():
            try:
                os.write(outbox, messages[peer])
            except BrokenPipeError:
                raise _gone(peer) from None
        waiting = {inbox: peer for peer, inbox in self._inboxes.items()}
        for inbox in waiting:
            poll.register(inbox, select.POLLIN)
        deadline = time.monotonic() + timeout
        while waiting:
            left = deadline - time.monotonic()
            ready = poll.poll(min(max(left, 0), 3600) * 1000)  # poll counts milliseconds in 32 bits
            if not ready and left <= 0:
                raise RuntimeError(
                    f"ep_ops: {name_ranks(sorted(waiting.values()))} did not reach an exchange within the group's "
                    f"timeout of {timeout:g} s. All ranks must make the same calls in the same order."
                )
            for inbox, _ in ready:
                poll.unregister(inbox)
                peer = waiting.pop(inbox)
                arrived[peer] = os.read(inbox, len(messages[peer]))
                if not arrived[peer]:
                    raise _gone(peer)
        return arrived


def _gone(peer: int) -> RuntimeError:
    return RuntimeError(f"ep_ops: rank {peer} left in the middle of an exchange: it has died, or raised an error.")


def _close(*ends: dict[int, int]) -> None:
    for descriptors in ends:
        while descriptors:
            os.close(descriptors.popitem()[1])


def _close_inherited() -> None:
    """A forked child, such as a data loader's worker, must not keep the pipes of a dead rank open."""
    for pipes in list(_open):
        pipes.close()


_open: "weakref.WeakSet[Pipes]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
