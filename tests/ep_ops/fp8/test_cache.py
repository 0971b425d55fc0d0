"""The weight cache changes how often weights are quantized, and nothing else."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import ep_ops
from ep_ops import fp8
from ep_ops.lowering.cpu import kernels
from tests.ep_ops.fp8.support import RECIPES, assert_equal
from tests.support.gates import swiglu, unfused
from tests.support.oracle import make_case

CASE = make_case()


def casts_of_weights():
    return mock.patch.object(kernels, "quantize_into", wraps=kernels.quantize_into)


def step(experts, call=None):
    """The output and gradients, and how many times a weight was quantized."""
    x = CASE.tensors["x"].clone().requires_grad_()
    experts.zero_grad()
    with casts_of_weights() as forward:
        y = (experts if call is None else call)(x, CASE.ids, CASE.tensors["weights"])
    with casts_of_weights() as backward:
        y.backward(CASE.dy)
    count = sum(
        any(seen.args[0].untyped_storage() is weight.untyped_storage() for seen in blocks.call_args_list)
        for blocks in (forward, backward)
        for weight in (experts.w_in, experts.w_out)
        if not isinstance(weight, fp8.QuantizedTensor)
    )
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


class Proxy:
    def __init__(self, optimizer):
        vars(self)["optimizer"] = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)

    def __setattr__(self, name, value):
        setattr(self.optimizer, name, value)


class Decaying(Proxy):
    """Writes after the step of the optimizer inside it, in a way that no version shows."""

    def step(self):
        self.optimizer.step()
        for weight in self.param_groups[0]["params"]:
            weight.data.mul_(0.5)


def accelerated(optimizer):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(optimizer)


@pytest.mark.parametrize("wrap", [Proxy, accelerated, lambda optimizer: Proxy(accelerated(optimizer))])
def test_a_wrapped_optimizer_refreshes_it(wrap):
    experts = ep_ops.nn.Experts(4, 24, 20, fp8="rowwise")
    optimizer = wrap(torch.optim.AdamW(experts.parameters(), lr=0.1, fused=True))
    attributes = dict(vars(optimizer))
    handle = fp8.cache_weights(experts, optimizer)
    assert vars(optimizer) == attributes
    for _ in range(2):
        assert_current(experts, 0)
        optimizer.step()
    assert_current(experts, 0)
    handle.remove()
    optimizer.step()
    assert_current(experts, 4)


def test_a_wrapper_that_may_write_after_the_hooks_leaves_it_off():
    experts = ep_ops.nn.Experts(4, 24, 20, fp8="rowwise")
    optimizer = Decaying(torch.optim.AdamW(experts.parameters(), lr=0.1, fused=True))
    experts.refresh_fp8_cache()
    with pytest.warns(UserWarning, match=r"Decaying.step runs no hooks.*refresh_fp8_cache\(\) after each step"):
        handle = fp8.cache_weights(experts, optimizer)
    for _ in range(2):
        assert_current(experts, 4)
        optimizer.step()
    experts.refresh_fp8_cache()
    assert_current(experts, 0)
    handle.remove()


def test_accelerates_optimizer_still_accumulates_schedules_and_copies():
    experts = ep_ops.nn.Experts(4, 24, 20, fp8="rowwise")
    optimizer = accelerated(torch.optim.SGD(experts.parameters(), lr=0.1))
    fp8.cache_weights(experts, optimizer)
    step(experts)
    with mock.patch.object(experts, "refresh_fp8_cache") as refresh:
        with mock.patch.object(optimizer.gradient_state, "sync_gradients", False):
            optimizer.step()
        assert refresh.call_count == 0
        optimizer.step()
        assert refresh.call_count == 1
    before = experts.w_in.clone()
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        twin.step()
    assert torch.equal(experts.w_in, before)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # it wraps step too
    optimizer.step()
    assert_current(experts, 0)


def test_an_edit_in_place_or_a_move_outdates_it():
    experts = ep_ops.nn.Experts(4, 24, 20, fp8="rowwise")
    experts.refresh_fp8_cache()
    with torch.no_grad():
        experts.w_out.mul_(2)
    assert_current(experts, 2)
    assert_current(experts.bfloat16().float(), 4)


@pytest.mark.parametrize("name", RECIPES)
def test_with_many_rows_for_every_expert_the_bits_are_the_same_too(name):
    case, experts = make_case(T=60, D=150, F=140, holes=False), ep_ops.nn.Experts(4, 150, 140, fp8=name)

    def gradients():
        x = case.tensors["x"].clone().requires_grad_()
        return torch.autograd.grad(experts(x, case.ids, case.tensors["weights"]), [x, *experts.parameters()], case.dy)

    want = gradients()
    experts.refresh_fp8_cache()
    torch.testing.assert_close(gradients(), want, rtol=0, atol=0)


def test_it_needs_a_recipe():
    experts = ep_ops.nn.Experts(4, 24, 20)
    with pytest.raises(ValueError, match="has fp8=None"):
        experts.refresh_fp8_cache()
    with pytest.raises(ValueError, match="with an FP8 recipe"):
        fp8.cache_weights(experts, torch.optim.SGD(experts.parameters()))
    with pytest.raises(TypeError, match="or a wrapper with step and param_groups, but it is a list"):
        fp8.cache_weights(experts, [])


@pytest.mark.parametrize(
    ("activation", "recompute", "copies"),
    [
        *((activation, False, 2) for activation in ("swiglu", swiglu, unfused(swiglu))),
        *(("swiglu", True, 3), (swiglu, True, 3), (unfused(swiglu), True, 0)),
    ],
)
@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.versions)])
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
