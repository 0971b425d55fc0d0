"""The weight cache changes how often weights are quantized, and nothing else."""

import copy
from unittest import mock

import pytest
import torch

import ep_ops
from ep_ops import fp8
from ep_ops.lowering.reference import casts
from tests.ep_ops.fp8.support import RECIPES, assert_equal
from tests.support.oracle import make_case

CASE = make_case()


def step(experts, call=None):
    """The output and gradients, and how many times a weight was quantized."""
    x = CASE.tensors["x"].clone().requires_grad_()
    experts.zero_grad()
    with mock.patch.object(casts, "_in_blocks", wraps=casts._in_blocks) as blocks:
        y = (experts if call is None else call)(x, CASE.ids, CASE.tensors["weights"])
        y.backward(CASE.dy)
    count = sum(seen.args[0].dim() == 3 for seen in blocks.call_args_list)
    return {"y": y.detach(), "x": x.grad, "w_in": experts.w_in.grad, "w_out": experts.w_out.grad}, count


def assert_current(experts, count, call=None):
    want, uncached = step(copy.deepcopy(experts))  # a copy starts with no cache
    got, counted = step(experts, call)
    assert_equal(got, want)
    assert (counted, uncached) == (count, 4)


@pytest.mark.parametrize("name", RECIPES)
def test_one_refresh_serves_forward_and_backward(name):
    experts = ep_ops.nn.Experts(4, 24, 20, fp8=name)
    assert_current(experts, 4)
    with torch.inference_mode():
        experts.refresh_fp8_cache()
    assert_current(experts, 0)
    assert set(experts.state_dict()) == {"w_in", "w_out"}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.versions)])
def test_it_is_never_stale(compiled):
    experts = ep_ops.nn.Experts(4, 24, 20, fp8="blockwise")
    call = torch.compile(experts, fullgraph=True, backend="aot_eager") if compiled else None
    optimizer = torch.optim.AdamW(experts.parameters(), lr=0.1, fused=True)
    experts.refresh_fp8_cache()
    assert_current(experts, 0, call)
    optimizer.step()  # nothing ties this optimizer to the cache
    assert_current(experts, 4, call)
    optimizer.step(experts.refresh_fp8_cache)  # a closure runs before the update
    assert_current(experts, 4, call)

    handle = fp8.cache_weights(torch.nn.Sequential(experts), optimizer)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for change in (
            optimizer.step,
            lambda: experts.load_state_dict(ep_ops.nn.Experts(4, 24, 20).state_dict()),
            experts.reset_parameters,
            optimizer.step,
        ):
            change()
            assert_current(experts, 0, call)
        handle.remove()
        optimizer.step()
        assert_current(experts, 4, call)

    experts.refresh_fp8_cache()
    experts.w_in = torch.nn.Parameter(torch.randn(4, 40, 24))
    assert_current(experts, 2, call)
    experts.fp8 = fp8.Recipe("mxfp8")
    assert_current(experts, 4, call)


def test_an_edit_in_place_or_a_move_outdates_it():
    experts = ep_ops.nn.Experts(4, 24, 20, fp8="rowwise")
    experts.refresh_fp8_cache()
    with torch.no_grad():
        experts.w_out.mul_(2)
    assert_current(experts, 2)
    assert_current(experts.bfloat16().float(), 4)


def test_it_needs_a_recipe():
    experts = ep_ops.nn.Experts(4, 24, 20)
    with pytest.raises(ValueError, match="has fp8=None"):
        experts.refresh_fp8_cache()
    with pytest.raises(ValueError, match="with an FP8 recipe"):
        fp8.cache_weights(experts, torch.optim.SGD(experts.parameters()))
