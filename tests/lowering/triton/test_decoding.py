"""Few tokens: four launches that fill the GPU, their own tiles under dynamic shapes, and little Python."""

import dataclasses
import functools
import re
import sys
import uuid
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.jit import JITFunction

import ep_ops
from bench import host
from bench.audit import audit
from ep_ops.lowering.target import KNOWN
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.launch import logged
from ep_ops.testing import _fake_gpu, _interpreter, _memory
from ep_ops.testing._codegen import generated_source, launch_lines
from ep_ops.testing._tracing import Call
from tests.lowering.triton.shapes import layer
from tests.support.oracle import assert_near, composed, fused, make_case

LAUNCHES = ["sort_few_routes_kernel", "grouped_gemm_kernel", "grouped_gemm_kernel", "gather_sum_kernel"]


@pytest.mark.versions
def test_one_token_takes_four_launches_that_fill_the_gpu():
    arguments = layer(1, 2048, 768, grad=False)
    reports = audit(fused, *arguments, target="sm_90")
    assert [report.name for report in reports] == LAUNCHES
    assert [fault for report in reports for fault in report.faults()] == []
    assert "tt.assert" in reports[0].ir
    for report in reports[1:3]:
        with_work = 8 * report.constants["N"] // report.constants["BN"]  # one token has 8 experts
        assert min(report.grid[0], with_work) >= 2 * 132 and report.grid[0] <= 132 * report.resident
    (source,) = generated_source(Call(fused, arguments), "sm_90")
    assert [line.partition("[")[0] for line in launch_lines(source)] == LAUNCHES


@pytest.fixture
def started(monkeypatch):
    """In the interpreter, the kernel and the tile's rows of each launch that has any program."""
    with ep_ops.testing.interpret():
        seen, launch = [], _interpreter._launch

        def spy(kernel, *args, grid, **options):
            seen.extend([(re.sub(r"_kernel.*", "", kernel.__name__), options.get("BM"))] * all(grid))
            launch(kernel, *args, grid=grid, **options)

        monkeypatch.setattr(_interpreter, "_launch", spy)
        yield seen


@pytest.mark.versions
@pytest.mark.parametrize("fp8", [None, pytest.param("blockwise", marks=pytest.mark.slow)])
def test_one_dynamic_graph_takes_small_tiles_for_few_tokens(started, fp8):
    compiled = torch.compile(fused, fullgraph=True, dynamic=True)
    for tokens, height in ((45, 64 if fp8 else 128), (5, 16), (1100, 64 if fp8 else 128)):
        case = make_case(T=tokens, E=3, K=2, dtype=torch.bfloat16)
        started.clear()
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = compiled(case.ids, **case.tensors, fp8=fp8)
        assert {rows for name, rows in started if name.endswith("gemm")} == {height}
        assert (started[0][0] == "sort_few_routes") == (tokens <= 1024)
        assert tokens > 5 or fp8 or len(started) == 4
        assert_near(got, fused(case.ids, **case.tensors, fp8=fp8), torch.bfloat16)


@pytest.mark.versions
def test_a_steady_eager_call_does_little_on_the_host():
    run, calls = host.one_token(), []
    with host.stand_in_driver() as launches:
        for _ in range(3):
            launches.clear()
            run()
        assert launches == LAUNCHES
        sys.setprofile(lambda frame, event, arg: calls.append(frame.f_code) if event == "call" else None)
        try:
            run()
        finally:
            sys.setprofile(None)
    stand_ins = (host.__file__, _fake_gpu.__file__)
    assert sum(code.co_filename not in stand_ins for code in calls) < 200 and JITFunction.run.__code__ not in calls


@pytest.mark.versions
def test_a_repeat_passes_what_triton_would():
    run = host.one_token()
    with host.stand_in_driver(lambda name, *args: [name, *map(described, args)]) as launches:
        for _ in range(3):
            run()
    assert launches[:4] == launches[4:8] == launches[8:]


def described(arg):
    if torch.is_tensor(arg):
        return arg.numel(), arg.dtype
    return arg if isinstance(arg, (int, str, tuple, type(None))) else type(arg)


@pytest.fixture
def repeats(monkeypatch):
    """The interpreter, as a compiler whose kernels can be launched again. Gives the names of those that were."""
    again, poisoned = [], _memory._poisoned

    def poisoned_unseen(tensor):  # a call that fills a buffer is not repeated
        with _disable_current_modes():
            return poisoned(tensor)

    monkeypatch.setattr(_memory, "_poisoned", poisoned_unseen)

    @dataclasses.dataclass
    class Compiled:
        kernel: JITFunction
        debug: bool

        def __getitem__(self, grid):
            def start(*args):
                again.append(self.kernel.__name__)
                run(self.kernel, *args, grid=grid, warmup=False, debug=self.debug)

            return start

    def run(kernel, *args, **options):
        with _disable_current_modes():  # the interpreter converts to FP8 with torch
            _interpreter._launch(kernel, *args, **options)
        return Compiled(kernel, options.get("debug", False))

    gpu = dataclasses.replace(KNOWN["sm_90"], processors=3, model=uuid.uuid4().hex)  # no other test repeats these
    with ep_ops.testing.interpret(), _fake_gpu.pretend(gpu), mock.patch.object(JITFunction, "run", run):
        yield again


@pytest.mark.parametrize(("form", "count"), [(fused, 4), (composed, 7), (functools.partial(fused, fp8="blockwise"), 8)])
def test_repeats_follow_new_values(repeats, form, count):
    for seed in range(4):
        case = make_case(T=3, E=3, dtype=torch.bfloat16, seed=seed)
        repeats.clear()
        got = form(case.ids, **case.tensors)
        with ep_ops.backend("reference"):
            assert_near(got, form(case.ids, **case.tensors), torch.bfloat16)
    assert len(repeats) == count
    with pytest.raises(RuntimeError, match="topk_ids"):
        ep_ops.make_plan(case.ids + 9, 3)


def test_a_repeat_needs_the_same_layouts_sharing_and_settings(repeats):
    offsets, square = torch.tensor([4, 32]), torch.randn(2, 16, 16)

    def repeated(rows, weight):
        repeats.clear()
        got = ep_ops.grouped_mm(rows, weight, offsets)
        assert_near(got, torch.cat([rows[:4] @ weight[0], rows[4:] @ weight[1]]))
        return bool(repeats)

    assert [repeated(square.view(32, 16), square) for _ in range(3)] == [False, False, True]
    rows = torch.randn(32, 16)
    assert [repeated(rows, square) for _ in range(3)] == [False, False, True]
    assert not repeated(rows, square.mT) and not repeated(torch.randn(513)[1:].view(32, 16), square)
    assert not any(repeated(rows.view(16, 32).mT, square) for _ in range(3))  # its copy is no launch
    with mock.patch.object(torch._C, "_get_sm_carveout_experimental", lambda: 1):
        assert not repeated(rows, square)
    for context in (tuning.using({}), logged()):
        with context:
            assert not repeated(rows, square)
    assert repeated(rows, square)
