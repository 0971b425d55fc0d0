"""Two hosts of two ranks, each host in its own network namespace with its own torchrun."""

import functools
import os
import pathlib
import re
import signal
import socket
import subprocess
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import ep_ops
from bench import links
from bench.hosts import HostsError, two_hosts

pytestmark = pytest.mark.hosts

EXPERTS, TOP_K, HIDDEN = 16, 4, 16
OPTIONS = {
    "flat": {},
    "chunks": {"chunks": 3},
    "two_levels": {"ranks_per_node": 2},
    "both": {"chunks": 3, "ranks_per_node": 2},
}


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as made:
        yield made


def inputs(rank, tokens, dim):
    generator = torch.Generator().manual_seed(rank)
    weights, ids = torch.randn(tokens, EXPERTS, generator=generator).softmax(1).topk(TOP_K)
    x, dy = torch.randn(2, tokens, dim, generator=generator)
    return x, ids, weights, dy


def experts(dim, **options):
    torch.manual_seed(0)
    module = ep_ops.nn.Experts(EXPERTS, dim, HIDDEN)
    if options:
        parallelize_module(module, init_device_mesh("cpu", (4,)), ep_ops.parallel.ExpertParallel(**options))
    return module


def step(module, x, ids, weights, dy):
    y = module(x.requires_grad_(), ids, weights.requires_grad_())
    return [y.detach(), *torch.autograd.grad(y, (x, weights, module.w_in, module.w_out), dy)]


def _equals_one_process(rank, options):
    tokens = (37, 0, 5, 64)
    batches = [inputs(each, count, 32) for each, count in enumerate(tokens)]
    whole = step(experts(32), *map(torch.cat, zip(*batches, strict=True)))
    want = [each.split(tokens)[rank] for each in whole[:3]] + [each.chunk(4)[rank] for each in whole[3:]]
    for mode in ({}, {"capacity_factor": 4.0, "max_tokens": 64}):
        for transport in ("auto", "collective"):
            got = step(experts(32, grad_reduce="sum", transport=transport, **mode, **options), *batches[rank])
            torch.testing.assert_close(got[:3] + [each.to_local() for each in got[3:]], want, rtol=1e-4, atol=1e-5)
    return socket.gethostname()


@pytest.mark.parametrize("name", OPTIONS)
def test_outputs_and_gradients_equal_one_process(hosts, name):
    names = hosts.call(2, _equals_one_process, OPTIONS[name])
    assert names[0] == names[1] != names[2] == names[3]


def _forward_bytes(rank, link, options):
    module, (x, ids, weights, _) = experts(1024, transport="auto", **options), inputs(rank, 512, 1024)
    module(x, ids, weights)  # the first call makes groups and connections
    return links.bytes_sent(link, functools.partial(module, x, ids, weights))


def remote_pairs(ranks_per_target):
    """The distinct pairs of a token and a target on the other host, a target being one rank or a node of two."""
    return sum(
        len({expert // 4 // ranks_per_target for expert in token if expert // 8 != rank // 2})
        for rank in range(4)
        for token in inputs(rank, 512, 1024)[1].tolist()
    )


@pytest.mark.parametrize("name", ["flat", "two_levels", "both"])
def test_the_link_carries_one_row_for_each_token_and_remote_target(hosts, name):
    # A host sends its own tokens out, and the other host's sums home: one row for each pair of either host.
    rows = remote_pairs(OPTIONS[name].get("ranks_per_node", 1))
    for sent in hosts.call(2, _forward_bytes, hosts.link, OPTIONS[name])[0]:
        assert 1 <= sent / (rows * 1024 * 4) < 1.08
        assert name == "flat" or sent < 0.8 * remote_pairs(1) * 1024 * 4


@pytest.mark.parametrize("flags", ["", "--chunks 2 --ranks-per-node 2"], ids=["flat", "both"])
def test_train_runs(hosts, flags):
    command = f"-m ep_ops train --device cpu --eager --steps 20 --log-every 1 --dim 32 --hidden-dim 32 {flags}"
    losses = [float(loss) for loss in re.findall(r"\bloss +(\d+\.\d+)", hosts.torchrun(2, *command.split())[0])]
    assert len(losses) >= 20 and losses[-1] < losses[0]


def _lose_a_rank(rank, options):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun ends a dead rank's neighbour before it can see an error
    module, batch = experts(32, transport="auto", **options), inputs(rank, 64, 32)
    step(module, *batch)
    dist.barrier()
    if rank == 3:
        time.sleep(0.5)  # the others are inside the next exchange by then
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        step(module, *batch)
    return "error"


@pytest.mark.parametrize("name", ["flat", "two_levels", "both"])
def test_a_killed_rank_gives_every_other_an_error(hosts, name):
    # With two levels, rank 2 loses its peer inside the node and rank 1 its peer between nodes. Rank 0 has neither.
    results = hosts.call(2, _lose_a_rank, OPTIONS[name], group_timeout=20, timeout=150, check=False)
    assert results == ["error", "error", "error", None]


def _seconds_to_swap(rank, link, size):
    sent, seconds = torch.zeros(2, size, dtype=torch.uint8), []
    for rate in (2e6, 8e6, None):
        links.set_rate(link, rate)
        swap = functools.partial(dist.all_to_all_single, torch.empty_like(sent), sent)
        seconds.append(links.SlowestRank(links.CPU, quick=True).seconds(swap))
    return seconds


def test_the_rate_can_be_set_changed_and_lifted(hosts):
    slow, faster, free = hosts.call(1, _seconds_to_swap, hosts.link, 4_000_000)[0]
    assert slow > 1.9 and slow > faster > 0.47 and free < faster


def test_a_job_that_hangs_leaves_no_process_and_no_namespace(tmp_path):
    script = f"echo $$ > {tmp_path}/$RANK; exec sleep 600"
    with pytest.raises(HostsError, match="did not end within 20 s"), two_hosts() as own:
        own.torchrun(1, "--no-python", "sh", "-c", script, timeout=20)
    for rank in "01":
        status = pathlib.Path("/proc", (tmp_path / rank).read_text().strip(), "status")
        assert not status.exists() or "zombie" in status.read_text()
    listed = subprocess.run(["ip", "netns", "list"], capture_output=True, text=True, check=True).stdout
    assert not any(name in listed for name in own.link.namespaces)


def test_a_missing_tool_or_privilege_is_named(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(SystemExit, match="need root"):
        links.main([])
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match=r"iproute2.* no ip, tc"):
        links.main([])


def test_the_benchmark_runs(capsys):
    links.main(["--quick"])
    output = capsys.readouterr().out
    assert output.count("chunks=4") == 2 and "ranks_per_node=2" in output
