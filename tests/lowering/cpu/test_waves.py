"""Where a layer is cut into waves changes no bit of any result."""

import functools

import pytest
import torch

import ep_ops
from bench.measure import Suite
from ep_ops.lowering import select
from ep_ops.lowering.cpu import waves
from tests.support.backward import backward_arguments
from tests.support.oracle import fused, make_case
from tests.support.packed import adapted, frozen_case

pytestmark = pytest.mark.usefixtures("poisoned_results")


@pytest.fixture
def small_waves(monkeypatch, threads):
    """After ``small_waves()``, a wave has up to 30 rows, or one expert."""

    def shrink():
        threads(1)
        monkeypatch.setattr(waves, "WAVE_VALUES", 1)
        monkeypatch.setattr(waves, "_ROWS_PER_THREAD", 30)

    return shrink


def test_a_wave_ends_before_the_expert_that_would_overfill_it(small_waves):
    small_waves()
    cuts = waves.cut(torch.tensor([0, 50, 50, 60, 80, 81, 81]), 1)
    assert list(cuts) == [(slice(0, 3), slice(0, 50)), (slice(3, 5), slice(50, 80)), (slice(5, 7), slice(80, 81))]


def with_slope(ids, slope, activation, **given):
    return adapted(ids, activation=lambda pre: torch.where(pre > 0, pre, slope * pre), **given)


@pytest.mark.parametrize(
    ("pack", "dtype", "recompute"),
    [(None, torch.float32, False), (None, torch.float16, True), ("nvfp4", torch.bfloat16, True)],
)
def test_every_gradient_has_the_bits_of_one_wave(small_waves, pack, dtype, recompute):
    names = () if pack is None else ("w_in", "w_out")
    frozen = frozen_case(pack, 70, 32, 320, 9, ranks=(3, 5), names=names, dtype=dtype, activation="relu2", bias=True)
    frozen.case.ids[frozen.case.ids % 4 == 0] = -1
    frozen.case.tensors["slope"] = torch.rand(320)
    run = functools.partial(frozen.run, with_slope, plan={"align": 4}, recompute=recompute)
    want, ops = run(), set()
    small_waves()
    with select.observe(lambda choice: ops.add(choice.op)):
        torch.testing.assert_close(run(), want, rtol=0, atol=0)
    assert ops == {"sort_routes", "moe_forward", "moe_backward"}  # the activation was fused


def test_all_of_the_saved_pre_activation_is_written(small_waves):
    case = make_case(T=70, E=5, bias=True)
    _, _, want, *_ = backward_arguments(case, plan={"align": 8})
    small_waves()
    _, _, got, *_ = backward_arguments(case, plan={"align": 8})
    assert got.isfinite().all() and torch.equal(got, want)


@pytest.mark.parametrize("field", ["counts", "offsets", "_route_of_row"])
@pytest.mark.parametrize("value", [2**30, -(2**31), -1])
@pytest.mark.parametrize("place", [0, 2, -1])
def test_a_plan_that_was_written_to_is_refused(small_waves, field, value, place):
    small_waves()
    case = make_case(T=70, E=5, holes=False)
    x, weights, w_in, w_out = (tensor.requires_grad_() for tensor in case.tensors.values())
    plan = ep_ops.make_plan(case.ids, 5)
    y = ep_ops.fused_moe(x, plan, weights, w_in, w_out)
    getattr(plan, field).data[place] = value
    for call in (lambda: ep_ops.fused_moe(x, plan, weights, w_in, w_out), y.sum().backward):
        with pytest.raises(ValueError, match="plan's tensors do not fit"):
            call()


def test_the_backward_pass_holds_one_wave(threads):
    threads(2)
    case = make_case(4096, D=8, F=256, E=32, K=8, holes=False)
    y = fused(case.ids, **case.tensors | {"w_out": case.tensors["w_out"].requires_grad_()})
    assert Suite(torch.device("cpu"), True).peak_mib(lambda: y.backward(case.dy)) < 17  # all rows would take 96 MiB
