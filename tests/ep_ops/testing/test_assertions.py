import pytest
import torch

import ep_ops
from ep_ops.lowering.triton import steps
from ep_ops.testing import assert_no_graph_break, assert_no_host_read, assert_no_recompile, pretend_world
from tests.support.oracle import composed, fused, make_case


def arguments(**sizes):
    case = make_case(**sizes)
    return case.ids, *(tensor.requires_grad_() for tensor in case.tensors.values())


def test_graph_break():
    def branching(x):
        return x + 1 if x.sum() > 0 else x

    assert_no_graph_break(fused, *arguments())
    with pytest.raises(AssertionError, match="does not trace as one graph"):
        assert_no_graph_break(branching, torch.ones(3))


def test_recompile():
    assert_no_recompile(fused, [arguments(seed=seed) for seed in range(3)])
    lengths = [arguments(T=13), arguments(T=13), arguments(T=17)]
    assert_no_recompile(fused, lengths, dynamic=True)
    with pytest.raises(AssertionError, match=r"(?s)calls\[2\] recompiles.*size mismatch"):
        assert_no_recompile(fused, lengths)
    with pytest.raises(ValueError, match="two or more tuples"):
        assert_no_recompile(fused, arguments())


@pytest.mark.versions
@pytest.mark.parametrize("layer", [fused, composed])
def test_one_rank_reads_nothing(layer):
    assert_no_host_read(layer, *arguments(bias=True), kwargs={"plan": {"align": 8}})


def test_padding_reads_nothing():
    def round_trip(rows, offsets):
        return ep_ops.unpad_groups(ep_ops.pad_groups(rows, offsets, 8)[0], offsets, 8, rows.shape[0])

    assert_no_host_read(round_trip, torch.ones(13, 4, requires_grad=True), torch.tensor([3, 9], dtype=torch.int32))


@pytest.mark.slow
@pytest.mark.parametrize("layer", [fused, composed])
def test_bounded_mode_reads_nothing_and_dropless_once(layer):
    with pretend_world(4) as group:
        bounded = {"group": group, "capacity_factor": 1.5, "max_tokens": 16}
        assert_no_host_read(layer, *arguments(), kwargs={"experts": 16, "plan": bounded})
        with pytest.raises(AssertionError, match=r"value at: ep_ops.exchange_reports in forward\. A dropless"):
            assert_no_host_read(layer, *arguments(), kwargs={"experts": 16, "plan": {"group": group}})


def test_a_dropless_plan_is_used_without_a_read():
    ids, x, *weights = arguments()
    with pretend_world(4) as group:
        assert_no_host_read(ep_ops.fused_moe, x, ep_ops.make_plan(ids, 16, group=group), *weights)


@pytest.mark.parametrize(
    ("fn", "culprit"),
    [
        (lambda x: x * x.sum().item(), "Tensor.item in forward"),
        (lambda x: x.nonzero(), "nonzero in forward"),
        (lambda x: x.cpu() + 1, "Tensor.cpu in forward"),
    ],
)
def test_the_callers_own_reads(fn, culprit):
    with pytest.raises(AssertionError, match=culprit):
        assert_no_host_read(fn, torch.ones(3))


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.cpu])
def test_a_read_inside_a_kernel(monkeypatch, read):
    schedule = steps.make_schedule

    def reading(offsets, *args, **options):
        getattr(offsets, read.__name__)()
        return schedule(offsets, *args, **options)

    monkeypatch.setattr(steps, "make_schedule", reading)
    with pytest.raises(AssertionError, match=r"grouped_mm in forward.*grouped_mm in backward"):
        assert_no_host_read(composed, *arguments())
