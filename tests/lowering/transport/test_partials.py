"""The sums on either side of the way back, on CPU."""

import pytest
import torch
import torch.distributed as dist

import ep_ops
from ep_ops.lowering.transport import protocol
from tests.support.oracle import TOLERANCE, assert_near
from tests.support.ranks import TRANSPORTS, run_ranks


def summed(rows, weights, index, backend="cpu", count=None):
    out = rows.new_full((count or len(index), rows.shape[1]), torch.nan)
    protocol.Message([rows], True, index.int(), weights).write_sums(out, backend)
    return out


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
def test_a_prefix_of_the_sums_is_written(backend, dtype, weighted):
    rows, index = torch.randn(20, 10).to(dtype), torch.randint(-1, 20, (30, 3))
    weights = torch.randn(30, 3, dtype=torch.promote_types(dtype, torch.float32)) if weighted else torch.ones(30, 3)
    want = (rows.double()[index] * (weights * (index >= 0))[..., None]).sum(1)
    weights = weights.masked_fill(index < 0, torch.nan) if weighted else None
    for layout in (rows, rows.T.contiguous().T):
        assert_near(summed(layout, weights, index, backend, count=25), want[:25])


def test_bf16_rows_are_weighted_by_every_bit_of_an_fp32_weight():
    weights = torch.tensor([[1 + 2**-23, -1], [1 + 2**-12 + 2**-20, -1 - 2**-12], [torch.inf, 0], [torch.nan, 1]])
    got = summed(torch.tensor([[1, torch.inf]]).bfloat16(), weights, torch.zeros(4, 2))[:, 0]
    torch.testing.assert_close(
        got.float(), torch.tensor([2**-23, 2**-20, torch.inf, torch.nan]), rtol=0, atol=0, equal_nan=True
    )
    assert summed(torch.tensor([[torch.inf]]).bfloat16(), torch.tensor([[0.5]]), torch.zeros(1, 1)).item() == torch.inf


def _rounding(rank):
    ids, parts = (
        torch.tensor([[0, 1]] * 50),
        torch.randn(2, 100, 8, generator=torch.Generator().manual_seed(0)).bfloat16(),
    )
    for transport in TRANSPORTS:
        y = ep_ops.combine(parts[rank], ep_ops.make_plan(ids, 2, group=dist.group.WORLD, transport=transport))
        assert torch.equal(y, parts.float().sum(0).bfloat16().chunk(2)[rank])


def test_partial_sums_round_to_nearest_even():
    run_ranks(2, _rounding)


def _second_order(rank):
    plan = ep_ops.make_plan(torch.tensor([[0, 1], [1, -1]]), 2, group=dist.group.WORLD)
    x, weights = (torch.randn(2, width, dtype=torch.float64, requires_grad=True) for width in (3, 2))
    results = []
    for each in (plan, ep_ops.make_plan(torch.tensor([[0, 1], [1, -1]]), 2)):
        y = ep_ops.combine(ep_ops.dispatch(x, each).square(), each, weights)
        first = torch.autograd.grad(y.square().sum(), (x, weights), create_graph=True)
        results.append((*first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), (x, weights))))
    torch.testing.assert_close(*results)


def test_combine_across_ranks_differentiates_twice():
    run_ranks(2, _second_order)
