"""``python -m ep_ops train``, as a user runs it."""

import json
import os
import pathlib
import re
import shutil
import socket
import subprocess
import sys

import pytest

from ep_ops.__main__ import main

ROOT = pathlib.Path(__file__).parents[3]
# 4 x 13 tokens a step: on four ranks, 13 each.
SMALL = ["--device", "cpu", "--layers", "1", "--dim", "32", "--hidden-dim", "24", "--experts", "4", "--batch", "4"]
SMALL += ["--seq-len", "13", "--steps", "20", "--log-every", "1"]


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)/\d+  loss (\S+)", output)}


def start(*flags, launcher=()):
    command = [sys.executable, *launcher, "-m", "ep_ops", "train", *SMALL, *map(str, flags)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(job):
    try:
        output, errors = job.communicate(timeout=600)
    finally:
        job.kill()
    assert job.returncode == 0, errors
    return output


@pytest.fixture
def here(capsys):
    def train(*flags, status=0):
        assert main(["train", *SMALL, "--eager", *map(str, flags)]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else printed.out

    return train


def assert_follows(got, want, steps=range(1, 21)):
    assert list(got) == list(steps)
    assert got == pytest.approx({step: want[step] for step in steps}, abs=1e-3)


def test_two_compiled_ranks_follow_one_process(here):
    want = losses(here())
    assert want[20] < want[1] - 1
    output = finish(start("--ep", 2))
    assert_follows(losses(output), want)
    assert "pydoc_data.topics" in output and re.search(r"kernels  cpu: .*moe_forward.*compiled C\+\+", output)
    assert re.search(r"tokens/s  expert load \d", output)


@pytest.mark.slow
def test_compiled_fsdp_and_bounded_mode_follow_one_process(here):
    want = losses(here())
    assert_follows(losses(finish(start("--ep", 2, "--fsdp", 2))), want)
    output = finish(start("--ep", 2, "--capacity-factor", 2))
    assert_follows(losses(output), want)
    assert "dropped 0.0%" in output


def test_a_killed_run_resumes_on_other_ranks(here, tmp_path):
    want = losses(here())
    job = start(
        "--eager", "--ep", 2, "--fsdp", 2, "--checkpoint-dir", tmp_path, "--checkpoint-every", 5, "--steps", 10**6
    )
    seen = ""
    try:
        while 7 not in losses(seen):
            line = job.stdout.readline()
            assert line, job.stderr.read()
            seen += line
    finally:
        job.kill()
        job.communicate(timeout=60)  # its ranks hold the pipes, so this also shows that they end with it
    assert_follows(losses(seen), want, range(1, 8))
    for later in tmp_path.glob("step-*"):
        if later.name != "step-5":
            shutil.rmtree(later)
    assert_follows(losses(here("--checkpoint-dir", tmp_path)), want, range(6, 21))
    assert "has reached --steps" in here("--checkpoint-dir", tmp_path)


def test_under_torchrun_it_joins_the_given_ranks_and_resumes(here, tmp_path):
    want = losses(here())
    here("--steps", 10, "--checkpoint-dir", tmp_path)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    rendezvous = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    hosts = [start("--eager", "--checkpoint-dir", tmp_path, launcher=[*rendezvous, f"--node-rank={n}"]) for n in (0, 1)]
    try:
        output = finish(hosts[0])
        finish(hosts[1])
    finally:
        hosts[1].terminate()
    assert "(ep 2, fsdp 1)" in output
    assert_follows(losses(output), want, range(11, 21))


def test_a_checkpoint_of_format_1_resumes(here, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/train_format_1", tmp_path, dirs_exist_ok=True)
    tiny = ("--hidden-dim", 2, "--experts", 2, "--steps", 12)
    assert_follows(losses(here(*tiny, "--checkpoint-dir", tmp_path)), losses(here(*tiny)), (11, 12))


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(here, tmp_path):
    saving = ("--checkpoint-dir", tmp_path)
    here("--steps", 1, *saving)
    assert "Pass --experts 4" in here("--experts", 8, *saving, status=2)
    run = tmp_path / "step-1/run.json"
    original = run.read_text()
    run.write_text(json.dumps({**json.loads(original), "format": 2}))
    assert "needs a newer ep_ops" in here(*saving, status=2)
    run.write_text(original)
    next(tmp_path.glob("step-1/*.distcp")).write_bytes(b"cut short")
    assert "is damaged" in here(*saving, status=2)
    assert run.read_text() == original


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ep 3", "--experts 4 does not divide evenly over --ep 3"),
        ("--ep 4 --fsdp 2", "--batch 4 does not divide evenly over 8 ranks"),
        ("--top-k 5", "--top-k 5 is more than --experts 4"),
        ("--dim 48", "--dim 48 is not a multiple of 32"),
        ("--capacity-factor 1", "needs --ep 2 or more"),
        ("--data nowhere.txt", "cannot read --data nowhere.txt: the file does not exist"),
        ("--data .", "cannot read --data .: Is a directory"),
    ],
)
def test_a_mistake_is_one_plain_line(here, flags, message):
    error = here(*flags.split(), status=2)
    assert message in error and error.count("\n") == 1


def test_a_run_that_diverges_stops_without_saving(here, tmp_path):
    assert "no longer finite" in here("--lr", 1e30, "--checkpoint-dir", tmp_path, status=1)
    assert not list(tmp_path.iterdir())
