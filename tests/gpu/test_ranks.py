"""Two ranks on one card. NCCL refuses that, so gloo carries the collectives; symmetric memory is real."""

import pytest
import torch
import torch.distributed as dist

import ep_ops
from ep_ops.cli import check, check_kernels, check_ranks
from tests.support.oracle import assert_near
from tests.support.ranks import TRANSPORTS, run_ranks


def on_one_card(monkeypatch, function, device, *args):
    monkeypatch.setenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    run_ranks(2, function, device, *args, forked=device.type == "cpu")


def _checks(rank, device, transport):
    checks = [each for each in check_ranks.checks(device, device.type == "cpu") if each.name.startswith(transport)]
    assert checks
    for each in checks:
        if "CUDA graph" not in each.name:  # gloo cannot be captured
            _, error, problem, _ = check._measure(each)
            assert error <= each.limit, f"{each.name}, {each.precision}: {error:.2g} {problem}"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_checks_across_ranks(monkeypatch, device, transport):
    on_one_card(monkeypatch, _checks, device, transport)


def _compiled(rank, device, transport, bounded):
    layer = check_ranks.SpreadLayer(device, torch.bfloat16, 300, 128, 64)
    bound = {"capacity_factor": 2.0, "max_tokens": layer.max_tokens} if bounded else {}

    def step(x, weights, w_in, w_out):
        plan = ep_ops.make_plan(layer.ids, layer.experts, group=dist.group.WORLD, transport=transport, **bound)
        return ep_ops.fused_moe(x, plan, weights, w_in, w_out)

    inputs = (layer.x, layer.weights, layer.w_in[layer.local], layer.w_out[layer.local])
    eager = check_kernels.with_gradients(step, *inputs)
    for got, want in zip(
        check_kernels.with_gradients(torch.compile(step, fullgraph=True), *inputs), eager, strict=True
    ):
        assert_near(got, want, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "bounded"), [("collective", False), ("one_sided", True)])
def test_a_compiled_step(monkeypatch, device, transport, bounded):
    on_one_card(monkeypatch, _compiled, device, transport, bounded)
