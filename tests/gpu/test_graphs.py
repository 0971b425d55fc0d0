"""CUDA graphs. A capture also fails on any host read, and on any launch outside the current stream."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager

import ep_ops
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


def across_a_group(device, *, bounded, **options):
    """The layer on a group of one rank, because NCCL takes no two on one card."""
    plan = {"group": dist.new_group(backend="nccl" if device.type == "cuda" else "gloo"), "transport": "collective"}
    bound = {"capacity_factor": 1.0, "max_tokens": SIZES["T"]} if bounded else {}
    return functools.partial(fused, plan=plan | bound, **options)


def _bounded_step(rank, device, fp8):
    layer, case = across_a_group(device, bounded=True, fp8=fp8), case_on(device, **SIZES)
    assert_near(case.run(layer), case.run(fused, fp8=fp8), torch.bfloat16)
    assert_replays_follow_their_inputs(layer, device)


@pytest.mark.parametrize("fp8", [None, "blockwise"])
def test_a_captured_step_in_bounded_mode(device, fp8):
    """In FP8, the assertion that the ranks agree has its longest message."""
    run_ranks(1, _bounded_step, device, fp8, forked=device.type == "cpu")


def assert_reduce_overhead(device, compiled, eager, *, captures):
    """``compiled`` follows ``eager`` over several routings. On a GPU, it ``captures`` CUDA graphs or skips them."""
    counters.clear()
    for seed in range(4):  # a warm-up, a recording and two replays
        torch.compiler.cudagraph_mark_step_begin()
        case = case_on(device, seed, **SIZES)
        case.ids[: seed * len(case.ids) // 4] = -1  # so that the number of rows changes too
        assert_near(case.run(compiled), case.run(eager), torch.bfloat16)
    assert counters["stats"]["unique_graphs"] == 1
    if device.type == "cuda":
        manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
        recorded = manager is not None and any(manager.roots.values())
        assert (recorded, counters["inductor"]["cudagraph_skips"] == 0) == (captures, captures)


def reduce_overhead(function):
    return torch.compile(function, fullgraph=True, mode="reduce-overhead")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused", "composed"])
def test_reduce_overhead_captures_the_whole_layer(device, name):
    assert_reduce_overhead(device, reduce_overhead(LAYERS[name]), LAYERS[name], captures=True)


def _reduce_overhead_across_a_group(rank, device, bounded):
    assert_reduce_overhead(device, reduce_overhead(across_a_group(device, bounded=bounded)), fused, captures=bounded)


@pytest.mark.slow
@pytest.mark.parametrize("bounded", [False, True], ids=["dropless", "bounded"])
def test_reduce_overhead_captures_bounded_mode_and_skips_dropless_mode(device, bounded):
    run_ranks(1, _reduce_overhead_across_a_group, device, bounded, forked=device.type == "cpu")


def _given_a_plan(plan, x, weights, w_in, w_out, activation, *, wrap, fp8):
    return wrap(ep_ops.fused_moe)(x, plan, weights, w_in, w_out, activation=activation, fp8=fp8)


def _given_offsets(plan, x, weights, w_in, w_out, activation, *, wrap, fp8):
    def experts(rows, w_in, w_out, offsets):
        gate, up = ep_ops.grouped_mm(rows, w_in.mT, offsets, fp8=fp8).chunk(2, 1)
        return ep_ops.grouped_mm(gate + up, w_out.mT, offsets, bias=w_out[:, :, 0], fp8=fp8)

    return ep_ops.combine(wrap(experts)(ep_ops.dispatch(x, plan), w_in, w_out, plan.offsets), plan, weights)


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [None, "blockwise"])
@pytest.mark.parametrize("given", [_given_a_plan, _given_offsets], ids=["plan", "offsets"])
def test_reduce_overhead_captures_a_routing_that_is_an_input(device, given, fp8):
    """Inductor skips CUDA graphs if it takes an input for written."""

    def layer(ids, *, wrap, **operands):
        return given(ep_ops.make_plan(ids, len(operands["w_in"])), **operands, wrap=wrap, fp8=fp8)

    compiled, eager = (functools.partial(layer, wrap=wrap) for wrap in (reduce_overhead, lambda function: function))
    assert_reduce_overhead(device, compiled, eager, captures=True)
