"""Ranks that disagree, or bring bad input, all raise and name the cause. The group stays usable afterwards."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import ep_ops
from ep_ops.lowering import values
from tests.support.ranks import TRANSPORTS, run_ranks

DEFAULTS = {
    "width": 8,
    "dtype": torch.float32,
    "top_k": 2,
    "experts": 4,
    "tokens": 3,
    "bad_id": None,
    "grad": True,
    "weights_grad": True,
    "experts_grad": True,
    "bound": {},
}
BOUND = {"capacity_factor": 1.0, "max_tokens": 4}
FAULTS = [  # what every rank uses, what the last rank uses instead, and the message
    ({}, {"width": 6}, "the width: 8 on ranks? 0.*, 6 on rank {last}"),
    ({}, {"dtype": torch.bfloat16}, "the dtype: torch.float32 on ranks? 0.*, torch.bfloat16 on rank {last}"),
    ({}, {"top_k": 1}, "top-k: 2 on ranks? 0.*, 1 on rank {last}"),
    ({}, {"experts": 8}, "num_experts: 4 on ranks? 0.*, 8 on rank {last}"),
    ({}, {"experts": 5}, "num_experts: 4 on ranks? 0.*, 5 on rank {last}"),
    ({}, {"grad": False}, "x needs a gradient: True on ranks? 0.*, False on rank {last}"),
    ({}, {"weights_grad": False}, "topk_weights needs a gradient: True on ranks? 0.*, False on rank {last}"),
    (
        {"grad": False, "weights_grad": False},
        {"experts_grad": False},
        "gradients?: True on ranks? 0.*, False on rank {last}",
    ),
    ({}, {"bound": BOUND}, "capacity_factor: None on ranks? 0.*, 1.0 on rank {last}"),
    ({"bound": BOUND}, {"bound": {**BOUND, "capacity_factor": 2.0}}, "capacity_factor: 1.0 on .*, 2.0 on rank {last}"),
    ({"bound": BOUND}, {"bound": {**BOUND, "max_tokens": 5}}, "max_tokens: 4 on .*, 5 on rank {last}"),
    ({"bound": BOUND}, {"width": 6}, "the width: 8 on .*, 6 on rank {last}"),
    ({"bound": BOUND}, {"tokens": 9}, "9 tokens on rank {last}, but max_tokens is 4"),
    ({"bound": BOUND}, {"bad_id": -2}, r"topk_ids .* \[0, 4\): -2 on rank {last}"),
    ({}, {"bad_id": 4}, r"topk_ids .* \[0, 4\): 4 on rank {last}"),
]


def _layer(ids, x, weights, w_in, w_out, experts, is_fused, options):
    plan = ep_ops.make_plan(ids, experts, group=dist.group.WORLD, **options)
    if is_fused:
        return ep_ops.fused_moe(x, plan, weights, w_in, w_out, activation="gelu")
    return ep_ops.combine(ep_ops.grouped_mm(ep_ops.dispatch(x, plan), w_in, plan.offsets), plan, weights)


def step(transport, is_fused=True, layer=_layer, **changes):
    s = {**DEFAULTS, **changes}
    ids = torch.randint(4, (s["tokens"], s["top_k"]))
    if s["bad_id"] is not None:
        ids[1, 0] = s["bad_id"]
    x = torch.randn(s["tokens"], s["width"], dtype=s["dtype"], requires_grad=s["grad"])
    weights = torch.rand(ids.shape, requires_grad=s["weights_grad"])
    shape = (s["experts"] // dist.get_world_size(), s["width"], s["width"])
    w = torch.randn(shape, dtype=s["dtype"], requires_grad=s["experts_grad"])
    layer(ids, x, weights, w, w, s["experts"], is_fused, {"transport": transport, **s["bound"]}).sum().backward()


def _disagreements(rank, transport):
    last = dist.get_world_size() - 1
    for is_fused in (True, False):
        for common, odd, message in FAULTS:
            with pytest.raises(ValueError, match=message.format(last=last)):
                step(transport, is_fused, **{**common, **(odd if rank == last else {})})
            step(transport, is_fused)
    with pytest.raises(ValueError, match=f"the call: fused_moe on .*, dispatch on rank {last}"):
        step(transport, rank != last)
    with pytest.raises(ValueError, match=f"num_experts is 5.* {last + 1} ranks"):
        step(transport, experts=5)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_disagreements_raise_on_every_rank(ranks, transport):
    run_ranks(ranks, _disagreements, transport)


def _compiled_disagreements(rank):
    layer = torch.compile(_layer, fullgraph=True, dynamic=False)
    for odd, message in (({"bad_id": 9}, "9 on rank 1"), ({"width": 6}, "the width: 8 on rank 0, 6 on rank 1")):
        with pytest.raises(ValueError, match=message):
            step("auto", layer=layer, **(odd if rank else {}))
    step("auto", layer=layer)


@pytest.mark.versions
def test_disagreements_raise_under_inductor():
    run_ranks(2, _compiled_disagreements)


def _as_on_a_gpu(rank):
    """Where the host must not read, checks become device assertions. On CPU those raise at once."""
    with mock.patch.object(values, "host_can_read", return_value=False):
        step("collective", bound=BOUND)
        for odd, message in (
            ({"width": 6}, "disagree"),
            ({"bad_id": 7}, "On some rank"),
            ({"tokens": 9}, "max_tokens"),
        ):
            with pytest.raises((RuntimeError, ValueError), match=message):
                step("collective", bound=BOUND, **(odd if rank else {}))
        # A dropless plan reads its reports anyway, so what differs there is named on every rank.
        with pytest.raises(ValueError, match="top-k: 2 on rank 0, 1 on rank 1"):
            step("collective", top_k=1 if rank else 2)
        step("collective")
        with pytest.raises(RuntimeError, match=f"rank {rank} has .*width={10 if rank else 8}"):
            step("collective", width=10 if rank else 8)


def test_device_assertions_stand_in_where_the_host_cannot_read():
    run_ranks(2, _as_on_a_gpu)


class SmallPlans(TorchDispatchMode):
    """Stops a plan that is about to allocate room for many tokens."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.ep_ops.plan_sends.default or args[5] < 100, f"room for {args[5]} tokens a rank"
        return op(*args, **(kwargs or {}))


def _huge_bounds(rank):
    def plan(top_k, capacity_factor, max_tokens, **options):
        ids, bound = torch.zeros(3, top_k).long(), {"capacity_factor": capacity_factor, "max_tokens": max_tokens}
        with SmallPlans():
            return ep_ops.make_plan(ids, 2**16, group=dist.group.WORLD, **bound, **options)

    with pytest.raises(ValueError, match=f"max_tokens={2**30} with capacity_factor=1.0 needs {2**32} rows"):
        plan(2, 1.0, 2**30)
    with pytest.raises(ValueError, match=f"needs {2**32} rows"):  # the routes fit, but not the ids that travel
        plan(8, 0.25, 2**28)
    with pytest.raises(ValueError, match=f"needs {2**31} rows"):
        plan(1, 1.0, 1000, align=2**16, pad_empty=True)
    with pytest.raises(ValueError, match=f"max_tokens: 4 on rank 0, {2**30} on rank 1"):
        plan(2, 1.0, 2**30 if rank else 4)
    for factor in (float("inf"), float("nan"), 10**400):
        with pytest.raises(ValueError, match="positive and finite"):
            plan(2, factor, 4)
    assert plan(2, 1e308, 4).num_rows == plan(2, 2.0, 4).num_rows == 16


def test_bounds_that_cannot_be_met_raise_on_every_rank_before_they_are_allocated():
    run_ranks(2, _huge_bounds)


def _lose_a_peer(rank, how, transport):
    step(transport)
    if rank == 1:
        time.sleep(0 if how == "dies" else 6)
        os._exit(0)
    with pytest.raises(RuntimeError) as error:
        step(transport)
    return str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_a_lost_peer_is_an_error_within_the_timeout(how, transport):
    message, _ = run_ranks(2, _lose_a_peer, how, transport, group_timeout=4, timeout=60, may_die={1})
    assert how == "dies" or "time" in message.lower()
