"""The CPU provider: who may use it, what it leaves behind, and how it fails."""

import contextlib
import errno
import gc
import os
import pathlib
import signal
import socket
import stat
import time
from unittest import mock

import pytest
import torch.distributed as dist

import ep_ops
from ep_ops.lowering.transport import groups, one_sided
from ep_ops.lowering.transport.one_sided import shared_memory
from tests.lowering.transport.traffic import Traffic, usage
from tests.support.ranks import run_ranks


def segments(folder=shared_memory.FOLDER):
    """The status of each file in ``folder`` that this process has open."""
    found = {}
    for link in pathlib.Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if str(link.readlink()).startswith(f"{folder}/"):
                found[link.stat().st_ino] = link.stat()
    return list(found.values())


def on_rank(wanted, patch):
    return patch if dist.get_rank() == wanted else contextlib.nullcontext()


def _lifetime(rank):
    before = segments()
    traffic = Traffic(0, (200, 200), width=256, transport="auto")
    kept = traffic.check()
    (segment,) = (each for each in segments() if each not in before)
    assert segment.st_nlink == 0 and stat.S_IMODE(segment.st_mode) == 0o600
    assert usage().reserved <= segment.st_blocks * 512 < 2**21

    ep_ops.free_buffers(dist.group.WORLD)
    assert kept.equal(traffic.received())
    del kept
    assert segments() == before and "/dev/shm/#" not in pathlib.Path("/proc/self/maps").read_text()

    group = dist.new_group()
    descriptors = len(os.listdir("/proc/self/fd"))
    ep_ops.make_plan(traffic.ids[rank], 2, group=group)
    assert segments() != before
    dist.barrier()
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert segments() == before and len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.versions
def test_the_segment_is_private_nameless_and_goes_with_its_group():
    run_ranks(2, _lifetime)


def _killed(rank, folder):
    shared_memory.FOLDER = folder
    traffic = Traffic(0, (9, 9, 9))
    assert len(segments(folder)) == 1
    if rank == 0:  # it made the file, and leaves a forked worker behind
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
            time.sleep(1)
            os._exit(0)
        one_sided.put = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"rank \d left in the middle of an exchange"):
        traffic.check()
    return os.listdir(folder)


def test_a_killed_rank_is_an_error_for_its_peers_and_leaves_no_file(tmp_path):
    assert run_ranks(3, _killed, str(tmp_path), may_die={0}, timeout=100) == [None, [], []]
    assert not list(tmp_path.iterdir())


def _stalled(rank):
    traffic = Traffic(0, (9, 9))
    with mock.patch.object(groups, "timeout", return_value=0.5):
        if rank == 0:
            busy = time.thread_time()
            with pytest.raises(RuntimeError, match=r"rank 1 did not reach an exchange within .* 0\.5 s"):
                traffic.check()
            assert time.thread_time() - busy < 0.25  # it sleeps
    assert groups.timeout(dist.group.WORLD, traffic.x.device) == 77


@pytest.mark.versions
def test_a_stalled_rank_is_an_error_at_the_groups_timeout():
    run_ranks(2, _stalled, group_timeout=77)


def _full(rank):
    small = Traffic(0, (9, 9))
    small.check()
    full = mock.patch.object(os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, "full"))
    with on_rank(1, full):
        with pytest.raises(
            RuntimeError, match=r"rank 1 needs .* /dev/shm is full \(No space.*--shm-size.*'collective'"
        ):
            Traffic(0, (200, 200), width=256).check()
        with pytest.warns(UserWarning, match="falls back .* /dev/shm is full"):
            Traffic(0, (200, 200), width=256, transport="auto").check()
        small.check()
    Traffic(0, (200, 200), width=256).check()


def test_a_full_file_system_is_an_error_on_every_rank_or_a_warning_under_auto():
    run_ranks(2, _full)


def _unshared(rank):
    obstacles = [
        (0, mock.patch.object(shared_memory, "FOLDER", "/no/such/folder"), "rank 0 cannot create shared memory"),
        (1, mock.patch.object(shared_memory.sys, "platform", "darwin"), "rank 1 cannot create shared memory"),
        # As from another container, where rank 0's process id is some other process's.
        (0, mock.patch.object(shared_memory, "_locate", lambda fd: (os.getpid(), fd, 1)), "rank 1 cannot map"),
        (1, mock.patch.object(socket, "gethostname", return_value="elsewhere"), "several hosts"),
    ]
    for culprit, patch, message in obstacles:
        ep_ops.free_buffers(dist.group.WORLD)
        with on_rank(culprit, patch):
            # Across hosts the collective is the choice, not a fallback. Any warning would be an error here.
            with contextlib.nullcontext() if "hosts" in message else pytest.warns(UserWarning, match=message):
                Traffic(0, (9, 9), transport="auto").check()
            with pytest.raises(RuntimeError, match=f"transport='one_sided' cannot run: .*{message}"):
                Traffic(0, (9, 9))
        assert usage().reserved == 0


def test_ranks_that_share_no_memory_all_take_the_collective():
    run_ranks(2, _unshared)
