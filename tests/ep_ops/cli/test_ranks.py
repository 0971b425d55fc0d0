"""However a rank ends, the job ends too, and says why."""

import atexit
import contextlib
import os
import pathlib
import resource
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist

from ep_ops.cli import JobError, ranks
from tests.ep_ops.cli.job import read_until, refused, start
from tests.support.ranks import run_ranks


def rank_ids(job, count):
    """The process ids of the first ``count`` ranks that ``job`` starts, as soon as they exist."""
    while job.poll() is None:
        found = []
        for folder in pathlib.Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                parent = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
                if parent == job.pid and b"spawn_main" in (folder / "cmdline").read_bytes():
                    found.append(int(folder.name))
        if len(found) >= count:
            return sorted(found)[:count]
        time.sleep(0.02)
    pytest.fail(job.stderr.read())


@contextlib.contextmanager
def running(*flags, **options):
    with start(*flags, **options) as job:
        try:
            yield job
        finally:
            job.kill()


def two_given_ranks():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}


def last_words(job):
    errors = job.communicate(timeout=120)[1]  # the ranks hold the pipes, so they have all ended too
    assert job.returncode == 1 and errors.count("\n") == 1, errors
    return errors


@pytest.mark.slow
def test_a_rank_that_dies_while_it_imports_torch_ends_the_job():
    with running("--eager", "--ep", 2) as job:
        os.kill(rank_ids(job, 1)[0], signal.SIGKILL)
        assert "rank 0 was ended by SIGKILL" in last_words(job)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["collective", "one_sided"])
def test_a_rank_that_dies_while_it_saves_ends_the_job_and_leaves_no_folder(tmp_path, transport):
    saving = ("--checkpoint-dir", tmp_path, "--checkpoint-every", 1, "--steps", 10**6)
    # With this factor the capacity would overflow a float.
    with running("--eager", "--ep", 2, "--transport", transport, "--capacity-factor", 1e308, *saving) as job:
        assert "dropped 0.0%" in read_until(job, "2/1000000")
        victim = rank_ids(job, 2)[1]
        while not (tmp_path / "unfinished-step").exists():
            assert job.poll() is None
        os.kill(victim, signal.SIGTERM)
        assert "rank 1 was ended by SIGTERM" in last_words(job)
    assert {path.name.rstrip("0123456789") for path in tmp_path.iterdir()} == {"step-"}


@pytest.mark.slow
def test_a_write_that_fails_on_one_rank_is_one_line_for_the_whole_job(tmp_path):
    with running("--eager", "--ep", 2, "--checkpoint-dir", tmp_path, "--checkpoint-every", 1, "--steps", 10**6) as job:
        read_until(job, "2/1000000")
        resource.prlimit(rank_ids(job, 2)[1], resource.RLIMIT_FSIZE, (50_000, 50_000))
        assert "File too large" in last_words(job)
    assert {path.name.rstrip("0123456789") for path in tmp_path.iterdir()} == {"step-"}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "x"}, "WORLD_SIZE is 'x'; it must be a whole number from 1"),
        ({"RANK": "0", "WORLD_SIZE": "0"}, "WORLD_SIZE is '0'"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is '2'; it must be a whole number from 0 to 1"),
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": ""}, "LOCAL_WORLD_SIZE is ''"),
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "-1"}, "LOCAL_RANK is '-1'"),
        ({"EP_OPS_BACKEND": "fast"}, "EP_OPS_BACKEND is 'fast'"),
    ],
)
def test_a_bad_environment_variable_is_one_line(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert message in refused()


def _cannot_connect(rank):
    dist.destroy_process_group()
    os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="x")
    assert "cannot connect with MASTER_ADDR='127.0.0.1', MASTER_PORT='x'" in refused(status=1)


def test_ranks_that_cannot_connect_name_their_settings():
    run_ranks(1, _cannot_connect)


def _fail(device, how):
    if dist.get_rank() == 1:
        if how == "exit":
            os._exit(0)
        raise MemoryError if how == "memory" else ZeroDivisionError
    dist.all_reduce(torch.ones(1))
    return 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"), [("exit", "rank 1 exited with status 0 before"), ("memory", "out of memory")]
)
def test_the_rank_that_fails_first_is_the_one_reported(capfd, how, message):
    with pytest.raises(JobError, match=message):
        ranks.run_on_ranks(2, "cpu", _fail, how)
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_bug_on_a_rank_shows_one_traceback(capfd):
    assert ranks.run_on_ranks(2, "cpu", _fail, "bug") == 1
    errors = capfd.readouterr().err
    assert errors.startswith("rank 1: Traceback") and errors.count("Traceback") == 1 and "ZeroDivisionError" in errors


class _SlowToFree:
    def __init__(self, started):
        self.started = started

    def __del__(self):
        self.started.set()
        for _ in range(20_000):
            time.sleep(0.001)  # each one takes the GIL again


_groups = []  # as DTensor's caches keep theirs


def _leave_a_thread_busy(device, *_):
    """Returns while one of gloo's threads frees a tensor."""
    for sender in range(2):
        _groups.append(group := dist.new_group())  # a new one, since the busy thread holds its group's lock
        assert group._get_backend(device).options._threads == 1  # two can corrupt the heap
        if dist.get_rank() == sender:
            tensor, started = torch.ones(1), threading.Event()
            tensor.slow = _SlowToFree(started)
            dist.all_reduce(tensor, group=group, async_op=True)
            del tensor
            dist.barrier()
            assert started.wait(60)
        else:
            dist.barrier()
            dist.all_reduce(torch.ones(1), group=group)
    atexit.register(print, "handlers ran;", end="")
    return 3


@pytest.mark.slow
def test_a_spawned_rank_ends_cleanly_while_gloo_is_busy(capfd):
    assert ranks.run_on_ranks(2, "cpu", _leave_a_thread_busy) == 3
    assert capfd.readouterr() == ("handlers ran;" * 2, "")


@pytest.mark.slow
def test_a_given_rank_ends_cleanly_while_gloo_is_busy():
    script = (
        "import runpy, sys; from ep_ops.cli import check; from tests.ep_ops.cli import test_ranks; "
        "check._check_all = test_ranks._leave_a_thread_busy; del sys.argv[1:3], sys.modules['ep_ops.__main__']; "
        "runpy.run_module('ep_ops', run_name='__main__')"
    )
    options = {"launcher": ("-c", script), "command": ("check", "--device", "cpu"), **two_given_ranks()}
    with running(RANK="0", **options) as first, running(RANK="1", **options) as second:
        for job in (first, second):
            assert (*job.communicate(timeout=120), job.returncode) == ("handlers ran;", "", 3)


@pytest.mark.slow
def test_check_exits_when_a_rank_on_another_host_dies():
    options = {"command": ("check", "--device", "cpu"), **two_given_ranks()}
    with running(RANK="0", **options) as first, running(RANK="1", **options) as second:
        read_until(first, "precision")
        second.kill()
        first.communicate(timeout=120)
        assert first.returncode == 1
