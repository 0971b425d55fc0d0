"""Inductor's modes, through its own launchers, its CUDA graphs and its C++ wrapper."""

import math
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config

import ep_ops
from ep_ops.lowering.triton import autotune, tuning
from tests.cuda import mock
from tests.cuda.steps import gemms, inputs, on_gpu, step
from tests.lowering.gpu_steps import D, E, F, K, T, packed
from tests.support.gates import soft_capped
from tests.support.oracle import fused


def module():
    block = ep_ops.nn.MoE(D, F, E, K, activation=soft_capped, device="cuda", dtype=torch.bfloat16)
    return block, inputs()[1:2], {}


def under_lora():
    call = packed(None)
    return call.fn, *on_gpu((call.args, call.kwargs))


@pytest.mark.parametrize(
    ("make", "count"),
    [(module, 6), (lambda: (fused, inputs(), {"fp8": "blockwise"}), 6), (under_lora, 14)],
    ids=["module", "fp8", "packed"],
)
def test_reduce_overhead_captures_the_whole_step_and_then_only_replays(make, count):
    (fn, args, kwargs), skips = make(), counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(fn, mode="reduce-overhead", fullgraph=True)
    steps = []
    for _ in range(3):
        steps.append(step(compiled, *args, **kwargs))
        for parameter in fn.parameters() if isinstance(fn, torch.nn.Module) else kwargs.get("lora", ())[:4]:
            parameter.grad = None
    warm_up, recording, replay = steps
    assert len(gemms(warm_up)) == count and not any(call.captured for call in gemms(warm_up))
    assert len(gemms(recording)) == count and all(call.captured for call in recording if call.kind == "kernel")
    assert len(mock.names(replay, "graph")) == 2 and not mock.names(replay, "kernel") and not mock.names(replay, "wait")
    assert counters["inductor"]["cudagraph_skips"] == skips


def test_one_graph_serves_every_number_of_tokens():
    compiled = torch.compile(fused, dynamic=True, fullgraph=True)
    step(compiled, *inputs())
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (2, 77, 2**20):  # the last would pass 65,535 programs, on an axis that allows no more
            calls = step(compiled, *inputs(tokens))
            assert len(gemms(calls)) == 6 and not mock.names(calls, "wait")


@pytest.mark.parametrize("torch_wins", [False, True])
def test_max_autotune_times_candidates_and_runs_the_one_that_it_checked(torch_wins, monkeypatch):
    """Under max-autotune Inductor has templates for ``F.grouped_mm``, whose values ep_ops has not checked."""
    monkeypatch.setenv("MOCK_CUDA_ZEROS", "1")  # the reference reads its offsets
    _, rows, _, weight, _ = inputs(grad=False)
    arguments = rows, weight.mT, torch.tensor([T] * E, dtype=torch.int32, device="cuda")
    compete, candidates, timed = autotune._compete, tuning.candidates, []
    contests = counters["inductor"]["select_algorithm_autotune"]

    def with_a_winner(*args):
        with mock.log() as calls:
            tiles, _ = compete(*args)
        timed.extend(calls)
        return tiles, torch_wins

    with (
        config.patch(force_disable_caches=True),
        patch.object(autotune, "_compete", with_a_winner),
        patch.object(autotune, "_recall", return_value=None),
        patch.object(tuning, "candidates", lambda *args: list(candidates(*args))[:2]),
        patch.object(tuning, "agree", return_value=True),
    ):
        compiled = torch.compile(ep_ops.grouped_mm, mode="max-autotune-no-cudagraphs", fullgraph=True)
        step(compiled, *arguments)
    calls = step(compiled, *arguments)
    assert len(gemms(timed)) > 20 and any("cutlass" in name for name in mock.names(timed, "aten"))
    assert len(gemms(calls)) == (not torch_wins)
    assert any("cutlass" in name for name in mock.names(calls, "aten")) == torch_wins
    assert counters["inductor"]["select_algorithm_autotune"] == contests  # Inductor has timed no template


class Layer(torch.nn.Module):
    forward = staticmethod(fused)


def through_aot_inductor(arguments, folder):
    tokens = torch.export.Dim("tokens", min=2, max=2**20)
    program = torch.export.export(Layer(), arguments, dynamic_shapes=[{0: tokens}] * 3 + [None] * 2)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    return torch._inductor.aoti_load_package(path)


def through_cpp_wrapper(arguments, folder):
    return torch.compile(fused, fullgraph=True, options={"cpp_wrapper": True})


@pytest.mark.parametrize("build", [through_aot_inductor, through_cpp_wrapper])
def test_a_cpp_wrapper_has_room_for_the_descriptors_of_every_program(build, tmp_path):
    arguments = inputs(grad=False)
    compiled = build(arguments, tmp_path)
    compiled(*arguments)
    torch.cuda.memory.caching_allocator_enable(False)  # so that the mock knows where each buffer ends
    try:
        launches = gemms(step(compiled, *arguments))
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    assert len(launches) == 2
    for launch in launches:  # Triton's scratch is the last parameter but one, and a descriptor has 128 bytes
        assert math.prod(launch.grid) > 3 and launch.room[-2] >= 2 * 128 * math.prod(launch.grid)


def test_a_cuda_graph_adds_to_the_users_own_buffers():
    """Inductor runs a CUDA graph on copies of its inputs, unless they are marked as static."""
    ids, x, weights, *_ = inputs()
    masters = inputs(dtype=torch.float32)[3:]
    memory = torch.zeros(2**26, device="cuda")  # the log tells a tensor by its distance from its allocation's end
    starts = 0, masters[0].numel() + 4
    buffers = tuple(memory[at : at + each.numel()].view_as(each) for at, each in zip(starts, masters, strict=True))
    compiled, skips = (
        torch.compile(fused, mode="reduce-overhead", fullgraph=True),
        counters["inductor"]["cudagraph_skips"],
    )
    _, recording, replay = (
        step(torch.autocast("cuda", torch.bfloat16)(compiled), ids, x, weights, *masters, grad_into=buffers)
        for _ in range(3)
    )
    rooms = {call.room[2] for call in gemms(recording) if "_wgrad_" in call.name}
    segments = [range(each["address"], each["address"] + each["total_size"]) for each in torch.cuda.memory_snapshot()]
    (end,) = [each.stop for each in segments if memory.data_ptr() in each]
    assert rooms == {end - buffer.data_ptr() for buffer in buffers}
    assert len(mock.names(replay, "graph")) == 2 and counters["inductor"]["cudagraph_skips"] == skips
