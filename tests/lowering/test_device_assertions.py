"""Bad ids and offsets stay errors in compiled code, also where Triton compiles without assertions."""

import re

import pytest
import torch
from torch._inductor import config

import ep_ops
from bench.audit import audit
from ep_ops.lowering import values
from ep_ops.meta import checks
from ep_ops.testing._codegen import launch_lines, lower
from ep_ops.testing._tracing import Call
from tests.lowering.triton.shapes import meta


def step(ids, rows, weight):
    return ep_ops.grouped_mm(rows, weight, ep_ops.make_plan(ids, 8).offsets)


def lowered(target, **settings):
    arguments = meta(50, 2, dtype=torch.int64), meta(100, 64, grad=False), meta(8, 64, 64, grad=False)
    with config.patch({"triton.cudagraphs": True, "graph_partition": True, **settings}):
        (part,) = lower(Call(step, arguments), target)
    return part


MESSAGES = {checks.bad_id_message(8), checks.BAD_OFFSETS_MESSAGE}


def test_assertions_are_in_the_kernels_where_they_are_compiled():
    source = lowered("sm_90").source
    assert set(re.findall(r"'MESSAGE': '(?!constexpr)(.+?)'", source)) == MESSAGES
    assert "opaque_assert" not in source
    assert not any(line.startswith("inductor.") for line in launch_lines(source))


@pytest.mark.audit
@pytest.mark.versions
@pytest.mark.parametrize("mode", ["eager", "dynamic"])
def test_triton_keeps_them(mode):
    arguments = meta(5000, 2, dtype=torch.int64), meta(100, 64, grad=False), meta(8, 64, 64, grad=False)
    reports = audit(step, *arguments, target="sm_90", mode=mode)
    checking = [report for report in reports if report.constants.get("MESSAGE")]
    assert len(checking) == (2 if mode == "eager" else 3)
    for report in checking:
        assert re.findall(r'tt\.assert %\w+, "(.*?)"', report.ir) == [report.constants["MESSAGE"]]


@pytest.mark.versions
@pytest.mark.parametrize(("target", "settings"), [("gfx942", {}), ("sm_90", {"assert_indirect_indexing": False})])
def test_assertions_are_calls_where_they_would_be_dropped(target, settings):
    part = lowered(target, **settings)
    calls = list(re.finditer(r"torch\.ops\.ep_ops\.opaque_assert\.default\((\w+), '(.*)'\)", part.source))
    assert {call[2] for call in calls} == MESSAGES and len(calls) == 2
    assert launch_lines(part.source).count("ep_ops.opaque_assert") == 2
    for call in calls:  # after the kernel that writes its condition
        writer = "schedule_kernel" if call[2] == checks.BAD_OFFSETS_MESSAGE else "sort_few_routes_kernel"
        assert re.search(rf"{writer}_\d+\.run\(.*\b{call[1]}\b", part.source[: call.start()])
    assert len(part.graph.partition_maps) == 1 and not part.graph.mutated_inputs
    assert part.graph.disable_cudagraphs_reason is None


def test_the_call_asserts():
    values.opaque_assert(torch.ones(1), "fine")
    with pytest.raises(RuntimeError, match=r"^x{254}$"):
        values.opaque_assert(torch.zeros(1), "x" * 300)
