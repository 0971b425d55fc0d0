"""Peer memory on a CPU: one sparse file in ``/dev/shm``, which the ranks of a Linux host all map.

The file has no name. Rank 0 creates it, and the others open it through ``/proc``, which only the same user may do.
So the kernel frees it with its last process, however that ends.

The ranks signal each other over one pipe for each ordered pair. A waiting rank polls briefly and then sleeps in the
kernel, so ranks may outnumber cores. A write and the read that sees it also order the two ranks' accesses to the file,
on any processor. A pipe closes with its writer, so a death is seen at once.
"""

import errno
import hashlib
import mmap
import os
import pathlib
import select
import socket
import struct
import sys
import tempfile
import time
import weakref

import torch
import torch.distributed as dist

from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.groups import name_ranks
from ep_ops.lowering.transport.one_sided.memory import AcrossHosts, Mismatch, Unavailable

FOLDER = "/dev/shm"

# A message is a count and then that many numbers, padded. The count also tells a header from a buffer offset.
_MOST_NUMBERS = 10
_MESSAGE = struct.Struct(f"{1 + _MOST_NUMBERS}q")
_Locator = tuple[int, int, int]  # a process, one of its descriptors, and the inode behind that
_NOWHERE = (0, 0, 0)
_SPIN_SECONDS = 3e-4  # how long a rank with its own core polls, because waking up would cost a small exchange that much


class SharedMemory:
    """Rank r owns the r-th ``size`` bytes of the file. All ranks construct this together, and all fail together."""

    def __init__(self, group: "dist.ProcessGroup", size: int) -> None:
        self._rank, self._ranks, self._timeout = group.rank(), group.size(), 0.0
        self.origin = self._rank * size
        if len({host for (host,) in groups.swap_numbers([[_host()]] * self._ranks, group)}) > 1:
            raise AcrossHosts("the ranks are on several hosts, so they share no memory")
        self._spin = _SPIN_SECONDS if self._ranks <= (os.cpu_count() or 1) else 0.0
        self._inboxes: dict[int, int] = {}  # the descriptor of the pipe from each peer
        self._outboxes: dict[int, int] = {}
        self.close = weakref.finalize(self, _close, self._inboxes, self._outboxes)  # the storage stays valid
        self.close.atexit = False  # another exit handler may still want an exchange
        _open.add(self)
        failure, file, inboxes = 0, _NOWHERE, [_NOWHERE] * self._ranks
        try:
            file, inboxes = self._create(size)
        except OSError as error:
            failure = error.errno or errno.EIO
        table = groups.swap_numbers([[failure, *file, *inbox] for inbox in inboxes], group)
        _check([row[0] for row in table], f"create shared memory in {FOLDER}")
        try:
            self._attach(size, table)
        except OSError as error:
            failure = error.errno or errno.EIO
        _check(
            [row[0] for row in groups.swap_numbers([[failure]] * self._ranks, group)],
            f"map the others' memory in {FOLDER}",
        )

    def _create(self, size: int) -> tuple[_Locator, list[_Locator]]:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "only Linux has /dev/shm")
        inboxes = [_NOWHERE if r == self._rank else _locate(self._listen(r)) for r in range(self._ranks)]
        if self._rank != 0:
            return _NOWHERE, inboxes
        with tempfile.TemporaryFile(dir=FOLDER, prefix="ep_ops-") as file:
            self._keep(os.dup(file.fileno()))
        os.ftruncate(self._file, self._ranks * size)
        return _locate(self._file), inboxes

    def _listen(self, peer: int) -> int:
        """Make the pipe that ``peer`` will write to, and return its descriptor."""
        self._inboxes[peer], writer = os.pipe()
        os.close(writer)
        return self._inboxes[peer]

    def _attach(self, size: int, table: list[list[int]]) -> None:
        for peer, (_, owner, descriptor, inode, *inbox) in enumerate(table):
            if peer == 0 and self._rank != 0:
                self._keep(_reopen(owner, descriptor, inode, flags=os.O_RDWR))
            if peer != self._rank:
                self._outboxes[peer] = _reopen(*inbox, flags=os.O_WRONLY)
        self._map = mmap.mmap(self._file, self._ranks * size)
        self._map.madvise(mmap.MADV_DONTDUMP)  # a core dump would read, and so allocate, all of the sparse file
        self.storage = torch.frombuffer(self._map, dtype=torch.uint8).untyped_storage()
        self.addresses = torch.full((self._ranks,), self.storage.data_ptr(), dtype=torch.int64, device="cpu")

    def _keep(self, file: int) -> None:
        self._file = file
        weakref.finalize(self, os.close, file)

    def begin(self, timeout: float) -> None:
        self._timeout = timeout

    def swap(self, table: list[list[int]]) -> list[list[int]]:
        """Send row r of ``table`` to rank r, and return the rows that arrive, by source."""
        width, arrived = len(table[0]), []
        spare = [0] * (_MOST_NUMBERS - width)
        for message in self._signal([_MESSAGE.pack(width, *row, *spare) for row in table]):
            count, *numbers = _MESSAGE.unpack(message)
            if count != width:
                raise Mismatch
            arrived.append(numbers[:width])
        return arrived

    def barrier(self) -> None:
        self._signal([bytes(_MESSAGE.size)] * self._ranks)

    def _signal(self, messages: list[bytes]) -> list[bytes]:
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
        now = time.monotonic()
        deadline, awake = now + self._timeout, now + self._spin
        while waiting:
            now = time.monotonic()
            left = deadline - now
            ready = poll.poll(0 if now < awake else min(max(left, 0), 3600) * 1000)  # milliseconds, in 32 bits
            if not ready and left <= 0:
                raise RuntimeError(
                    f"ep_ops: {name_ranks(sorted(waiting.values()))} did not reach an exchange within the group's "
                    f"timeout of {self._timeout:g} s. All ranks must make the same calls in the same order."
                )
            for inbox, _ in ready:
                poll.unregister(inbox)
                peer = waiting.pop(inbox)
                arrived[peer] = os.read(inbox, len(messages[peer]))
                if not arrived[peer]:
                    raise _gone(peer)
        return arrived

    def commit(self, start: int, end: int) -> None:
        """Back these places with real memory. A full file system is then an ``OSError``, and not a later bus error."""
        os.posix_fallocate(self._file, start, end - start)

    def release(self, start: int, end: int) -> None:
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            self._map.madvise(mmap.MADV_REMOVE, start, end - start)


def _host() -> int:
    """Tells hosts apart, even two of one name."""
    try:
        boot = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        boot = ""
    return int.from_bytes(hashlib.blake2b(f"{socket.gethostname()} {boot}".encode(), digest_size=7).digest(), "little")


def _locate(descriptor: int) -> _Locator:
    return os.getpid(), descriptor, os.fstat(descriptor).st_ino % 2**63


def _reopen(process: int, descriptor: int, inode: int, *, flags: int) -> int:
    path = f"/proc/{process}/fd/{descriptor}"
    if os.stat(path).st_ino % 2**63 != inode:  # in another container, the same number is another process
        raise OSError(errno.ESRCH, "not the peer's file", path)
    return os.open(path, flags)


def _check(failures: list[int], step: str) -> None:
    failed = [rank for rank, failure in enumerate(failures) if failure]
    if failed:
        raise Unavailable(f"{name_ranks(failed)} cannot {step} ({os.strerror(failures[failed[0]])})")


def _gone(peer: int) -> RuntimeError:
    return RuntimeError(f"ep_ops: rank {peer} left in the middle of an exchange: it has died, or raised an error.")


def _close(*ends: dict[int, int]) -> None:
    for descriptors in ends:
        while descriptors:
            os.close(descriptors.popitem()[1])


def _close_inherited() -> None:
    """A forked child, such as a data loader's worker, must not keep the pipes of a dead rank open."""
    for memory in list(_open):
        memory.close()


_open: "weakref.WeakSet[SharedMemory]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
