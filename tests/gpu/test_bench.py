"""The benchmark's CUDA graphs. A rehearsal takes a stand-in, whose replay does nothing."""

import contextlib
from unittest import mock

import torch

from bench import layer
from bench.measure import Result, Suite
from bench.workloads import Shape, Workload, ours


def test_replays_are_timed_and_a_peer_that_reads_the_host_is_skipped(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock)
        monkeypatch.setattr(torch.cuda, "graph", contextlib.nullcontext)

    def reads_the_host(ids, *rest):
        ids.max().item()
        return ours(ids, *rest)

    work = Workload(Shape(4, 64, 32, dtype=torch.bfloat16, routing="uniform"), device)
    result = Result("sizes", "", {"ep_ops": {}, "peer": {}, "bound": {}})
    layers = {"ep_ops": ours, "peer": reads_the_host}
    layer._time_replays(Suite(device, quick=True), work, layers, work.dy.neg, result)
    assert "graph ms" in result.rows["ep_ops"] and "graph ms" in result.rows["bound"]
    assert list(result.skipped) == (["peer in a CUDA graph"] if device.type == "cuda" else [])
