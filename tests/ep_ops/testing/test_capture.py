import re

import pytest
import torch
import torch.distributed as dist
from torch._inductor.codecache import CacheBase

import ep_ops
from ep_ops.lowering.cpu import build
from ep_ops.testing import capture, pretend_world
from tests.support.oracle import composed, fused, make_case


def arguments(**sizes):
    case = make_case(**sizes)
    return case.ids, *(tensor.requires_grad_() for tensor in case.tensors.values())


@pytest.mark.slow
def test_the_text_does_not_depend_on_what_came_before():
    with pretend_world(2) as group:
        first = capture(fused, *arguments(), dynamic=True, kwargs={"experts": 8, "plan": {"group": group}})
    capture(fused, *arguments(T=5))
    with pretend_world(2):
        options = {"experts": 8, "plan": {"group": dist.new_group([0, 1])}}
        assert capture(fused, *arguments(seed=1), dynamic=True, kwargs=options) == first
    assert "[s0, 24]" in first.forward and "[u0, 24]" in first.backward
    assert not re.search(r"0x|[0-9a-f]{12}|/\w+/|\.py", str(first))


def test_nothing_runs_and_any_number_of_captures_works():
    counter = torch.zeros(())
    for size in range(2, 12):  # more than Dynamo compiles for one function
        graphs = capture(lambda x: x + counter.add_(1), torch.ones(size))
    assert counter == 0 and "f32[11]" in graphs.forward and graphs.backward == ""


@pytest.mark.long
@pytest.mark.versions
def test_a_module_on_the_meta_device():
    with torch.device("meta"):
        moe, x = ep_ops.nn.MoE(512, 256, 16, 4).bfloat16(), torch.empty(2, 1024, 512, dtype=torch.bfloat16)
    graphs = capture(moe, x, stage="lowered", target="sm_80")
    assert "EPILOGUE='activate'" in graphs.forward and "grouped_wgrad_kernel" in graphs.backward
    assert "ep_ops.moe" not in str(graphs) and "TMA" not in str(graphs)


@pytest.mark.versions
def test_the_fake_gpu_goes_away():
    CacheBase.get_system.cache_clear()
    capture(fused, *arguments(), stage="lowered", target="sm_80")
    assert "sm_80" not in str(CacheBase.get_system())  # part of the key of every later compile
    capture(lambda x: x * torch.tensor([1.0, 2.0, 3.0]), torch.ones(3), stage="lowered", target="gfx942")
    assert torch.version.hip is None or torch.cuda.is_available()
    assert "on the CPU" in ep_ops.explain(fused, *arguments())


def test_bad_arguments():
    x = torch.ones(3)
    with pytest.raises(ValueError, match="stage is 'inductor'; use 'aot' or 'lowered'"):
        capture(torch.sin, x, stage="inductor")
    with pytest.raises(ValueError, match=r"target is 'h100'.*'sm_90'"):
        capture(torch.sin, x, target="h100")
    with pytest.raises(TypeError, match="fn must be a function or a module"):
        capture(x)
    with pytest.raises(ValueError, match="no graph"):
        capture(lambda: 1)
    with pytest.raises(ValueError, match="rank"), pretend_world(2, rank=2):
        pass
    with pretend_world(2), pytest.raises(RuntimeError, match="already has"), pretend_world(2):
        pass


def test_explain():
    args = arguments()
    rows = [re.split(r"\s{2,}", line) for line in ep_ops.explain(torch.compile(composed), *args).splitlines()]
    why = f"the tensors are on the CPU; C++ compiled for {build.host_isa()}"
    assert ["forward", "grouped_mm", "2", "cpu", why] in rows
    assert ["backward", "grouped_wgrad", "2", "cpu", why] in rows
    assert all(tensor.grad is None for tensor in args)
    assert "only the reference computes in float64" in ep_ops.explain(fused, *arguments(dtype=torch.float64))
    with ep_ops.testing.interpret(), torch.no_grad():
        text = ep_ops.explain(fused, *args)
    assert "set to 'triton'" in text and "backward" not in text
    assert ep_ops.explain(torch.sin, args[1]) == "The call runs no ep_ops op."
