"""Runs a tiny ``python -m ep_ops train``, in this process or in its own."""

import contextlib
import io
import os
import pathlib
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ep_ops.__main__ import main
from ep_ops.cli import ranks
from tests.support.ranks import run_ranks

ROOT = pathlib.Path(__file__).parents[3]
# 4 x 13 tokens a step: on four ranks, 13 each.
SMALL = ["--device", "cpu", "--layers", "1", "--dim", "32", "--hidden-dim", "24", "--experts", "4", "--batch", "4"]
SMALL += ["--seq-len", "13", "--steps", "20", "--log-every", "1"]


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)/\d+  loss (\S+)", output)}


def assert_follows(got, want, steps=range(1, 21)):
    assert list(got) == list(steps)
    assert got == pytest.approx({step: want[step] for step in steps}, abs=1e-3)


def run(*flags, eager=True):
    """The exit status, the output and the errors of a job in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            status = main(["train", *SMALL, *["--eager"] * eager, *map(str, flags)])
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue(), errors.getvalue()


def here(*flags, status=0):
    got, output, errors = run(*flags)
    assert got == status, errors
    return output


def refused(*flags, status=2):
    """The one line of a job that fails."""
    got, _, errors = run(*flags)
    assert got == status and errors.count("\n") == 1, errors
    return errors


def on_rank(rank, flags, fault=None, eager=True):
    cpu = torch.device("cpu")
    with (
        mock.patch.object(ranks, "given_world", dist.get_world_size),
        mock.patch.object(ranks, "run_on_ranks", lambda world, kind, function, *args: function(cpu, *args)),
        fault(rank) if fault else contextlib.nullcontext(),
    ):
        result = run(*flags, eager=eager)
    dist.barrier()
    return result


def on_ranks(world, *flags, fault=None, eager=True):
    """Each rank's status, output and errors. The ranks are joined already, which saves them from importing torch."""
    return run_ranks(world, on_rank, flags, fault, eager)


def start(*flags, launcher=(), command=("train", *SMALL), **environment):
    command = [sys.executable, *launcher, "-m", "ep_ops", *command, *map(str, flags)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_COMPILE_THREADS": "1", **environment}
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def read_until(job, words):
    seen = ""
    while words not in seen:
        line = job.stdout.readline()
        assert line, job.stderr.read()
        seen += line
    return seen


def finish(job):
    try:
        output, errors = job.communicate(timeout=600)
    finally:
        job.kill()
    assert job.returncode == 0, errors
    return output
