"""CUDA graphs. A capture also fails on any host read, and on any launch outside the current stream."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from tests.gpu.cases import LAYERS, assert_same_bits, case_on
from tests.support.oracle import assert_near, fused
from tests.support.ranks import run_ranks

SIZES = {"T": 300, "D": 256, "F": 128, "E": 8, "K": 3}


def captured(step, device):
    """A function that replays ``step``, and returns its results."""
    if device.type == "cpu":
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # compiles the kernels
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay


def assert_replays_follow_their_inputs(layer, device):
    held = case_on(device, **SIZES)
    replay = captured(lambda: held.run(layer), device)
    for seed in (1, 2):
        case = case_on(device, seed, **SIZES)
        if seed == 2:
            case.ids.clamp_(max=0)  # one expert takes all
        held.ids.copy_(case.ids)
        held.dy.copy_(case.dy)
        for name, tensor in case.tensors.items():
            held.tensors[name].copy_(tensor)
        assert_same_bits(replay(), case.run(layer))


@pytest.mark.parametrize("name", LAYERS)
def test_a_captured_step_follows_a_new_routing(device, name):
    assert_replays_follow_their_inputs(LAYERS[name], device)


def _bounded_step(rank, device):
    group = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    plan = {"group": group, "capacity_factor": 1.0, "max_tokens": SIZES["T"], "transport": "collective"}
    assert_replays_follow_their_inputs(functools.partial(fused, plan=plan), device)


def test_a_captured_step_in_bounded_mode(device):
    """On one rank, because NCCL takes no two on one card."""
    run_ranks(1, _bounded_step, device, forked=device.type == "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused", "composed"])
def test_reduce_overhead_captures_the_whole_layer(device, name):
    counters.clear()
    compiled = torch.compile(LAYERS[name], fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # a warm-up, a recording and two replays
        torch.compiler.cudagraph_mark_step_begin()
        case = case_on(device, seed, **SIZES)
        assert_near(case.run(compiled), case.run(LAYERS[name]), torch.bfloat16)
    assert counters["stats"]["unique_graphs"] == 1
    assert (counters["inductor"]["cudagraph_skips"] == 0) == (device.type == "cuda")
