"""``python -m ep_ops train``, as a user runs it."""

import contextlib
import errno
import io
import re
import shutil
import socket
from unittest import mock

import pytest
import torch

from ep_ops.__main__ import main
from ep_ops.cli import memory, train
from ep_ops.cli.model import Transformer
from tests.ep_ops.cli.job import SMALL, assert_follows, finish, here, losses, on_ranks, refused, start


@pytest.mark.slow
def test_two_compiled_ranks_follow_one_process():
    want = losses(here())
    assert want[20] < want[1] - 1
    output = finish(start("--ep", 2))
    assert_follows(losses(output), want)
    assert "pydoc_data.topics" in output and re.search(r"kernels  cpu: .*moe_forward.*compiled C\+\+", output)
    assert re.search(r"tokens/s  expert load \d", output)


@pytest.mark.slow
def test_compiled_fsdp_and_bounded_mode_follow_one_process():
    status, output, errors = on_ranks(4, "--ep", 2, "--fsdp", 2, "--capacity-factor", 2, eager=False)[0]
    assert status == 0, errors
    assert_follows(losses(output), losses(here()))
    assert "dropped 0.0%" in output


@pytest.mark.slow
def test_chunks_and_two_levels_follow_one_process():
    status, output, errors = on_ranks(4, "--ep", 4, "--chunks", 2, "--ranks-per-node", 2)[0]
    assert status == 0, errors
    assert_follows(losses(output), losses(here()))


@pytest.mark.slow
def test_a_killed_run_resumes_on_other_ranks(tmp_path):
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


@pytest.mark.slow
def test_under_torchrun_it_joins_the_given_ranks_and_resumes(tmp_path):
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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ep 3", "--experts 4 does not divide evenly over --ep 3"),
        ("--ep 4 --fsdp 2", "--batch 4 does not divide evenly over 8 ranks"),
        ("--top-k 5", "--top-k 5 is more than --experts 4"),
        ("--dim 48", "--dim 48 is not a multiple of 32"),
        ("--capacity-factor 1", "needs --ep 2 or more"),
        ("--chunks 2", "--chunks overlaps the exchange, so it needs --ep 2 or more"),
        ("--ep 2 --chunks 65", "--chunks 65 is more than the limit, 64"),
        ("--ep 4 --ranks-per-node 3", "--ranks-per-node 3 does not divide --ep 4"),
        ("--data nowhere.txt", "cannot read --data nowhere.txt: the file does not exist"),
        ("--data .", "cannot read --data .: Is a directory"),
        ("--lr 1e39", "--lr 1e+39 is more than the limit"),
        ("--lr nan", "--lr: must be positive and finite"),
        ("--steps 0", "--steps: must be positive"),
        ("--batch many", "--batch: invalid int value"),
        ("--device tpu", "--device: invalid choice"),
        ("--bogus", "unrecognized arguments: --bogus"),
        ("--experts 65537", "--experts 65537 is more than the limit, 65536"),
        ("--experts 2048 --top-k 1025", "--top-k 1025 is more than the limit, 1024"),
        (f"--seed {2**64}", f"--seed {2**64} is not between"),
        (f"--seed {-(2**63) - 1}", f"--seed {-(2**63) - 1} is not between"),
        (f"--batch {2**40}", f"--batch {2**40} x --seq-len 13 x --top-k 2 is more than the limit"),
        (f"--seq-len {2**40}", "routes on each rank"),
        (f"--batch {2**26} --layers 1000", "GB of memory"),
        (f"--dim {2**26}", "GB of memory"),
        (f"--dim {2**26} --ep 2", "the 2 ranks of this job need at least"),
        (f"--hidden-dim {2**40}", "GB of memory"),
        pytest.param(f"--layers {10**400}", "GB of memory", id="more layers than a float holds"),
        (f"--fsdp {2**20} --batch {2**20}", f"the {2**20} ranks of this job need at least"),
        ("--checkpoint-dir /dev/null/a", "cannot write to --checkpoint-dir /dev/null/a: Not a directory"),
    ],
)
def test_a_mistake_is_one_plain_line(flags, message):
    assert message in refused(*flags.split())


@pytest.mark.parametrize(
    "flags", [f"--seed {2**64 - 1}", f"--seed {-(2**63)}", "--lr 1e-320", "--batch 1 --seq-len 1 --hidden-dim 1"]
)
def test_a_flag_at_its_limit_trains(flags):
    assert 4 < losses(here(*flags.split(), "--steps", 2))[2] < 7


def test_the_largest_rate_gets_through_the_warm_up():
    assert "no longer finite" in here("--lr", 1e38, "--log-every", 20, status=1)


@pytest.mark.parametrize("flags", ["", "--dtype bf16", "--fp8 rowwise"])
def test_the_memory_estimate_is_below_what_a_step_holds(monkeypatch, flags):
    held = {}

    def keep(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    monkeypatch.setattr(memory, "_PROCESS_BYTES", 0)
    with mock.patch.object(memory, "check") as check, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        here("--steps", 1, "--batch", 64, "--layers", 2, *flags.split())
    args = check.call_args.args[0]
    assert memory.parameter_count(args) == sum(
        p.numel() for p in Transformer(train.model_shape(args), None).parameters()
    )
    assert sum(held.values()) / 4 < memory.least_bytes(*check.call_args.args) < sum(held.values())


def _wrapping(cause):
    error = RuntimeError("the compiler failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "this machine is out of memory. Lower --batch"),
        (torch.OutOfMemoryError(), "the GPU is out of memory. Lower --batch"),
        (_wrapping(OSError(errno.ENOSPC, "No space left on device", "cache/a.cpp")), "on device: 'cache/a.cpp'"),
    ],
    ids=["host memory", "GPU memory", "the compiler's disk"],
)
def test_running_out_in_mid_step_is_one_line(error, message):
    with mock.patch.object(Transformer, "forward", side_effect=error):
        assert message in refused(status=1)


def test_a_bug_keeps_its_traceback():
    with mock.patch.object(Transformer, "forward", side_effect=_wrapping(KeyError())), pytest.raises(RuntimeError):
        here()


def test_a_file_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    (tmp_path / "żółw.txt").write_text("some plain text\n" * 4)
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        assert main(["train", *SMALL, "--eager", "--steps", "1", "--data", str(tmp_path / "żółw.txt")]) == 0
    assert rb"\u017c\xf3\u0142w.txt" in terminal.buffer.getvalue()
