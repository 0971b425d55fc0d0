"""The weight cache changes how often weights are quantized, and nothing else."""

import copy
from unittest import mock

import pytest
import torch

import ep_ops
from ep_ops import fp8
from ep_ops.lowering.reference import casts
from tests.ep_ops.fp8.support import RECIPES, assert_equal
from tests.ep_ops.fp8.test_products import swiglu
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


@pytest.mark.versions
@pytest.mark.parametrize(
    ("activation", "recompute", "copies"),
    [("swiglu", False, 2), ("swiglu", True, 3), (swiglu, False, 2), (swiglu, True, 0)],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_backward_saves_only_the_bytes_that_it_multiplies(activation, recompute, copies, frozen):
    experts = ep_ops.nn.Experts(4, 24, 20, fp8="blockwise", activation=activation, recompute=recompute)
    if frozen:
        for name in ("w_in", "w_out"):
            setattr(experts, name, torch.nn.Parameter(fp8.quantize(getattr(experts, name), (128, 128)), False))
    want, saved = step(experts)[0], []
    experts.refresh_fp8_cache()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = experts(CASE.tensors["x"].clone().requires_grad_(), CASE.ids, CASE.tensors["weights"])
    weights = [t.dtype for t in saved if t.dim() == 3 and t.shape[1] > 1]
    assert weights == [torch.uint8] * (min(copies, 2) if frozen else copies) and torch.equal(y, want["y"])
    got, _ = step(experts, torch.compile(experts, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
