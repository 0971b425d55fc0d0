"""Offsets past 2**31 elements. The tensors are mostly untouched, so they take no memory."""

import functools

import pytest
import torch

import ep_ops
from tests.support.oracle import composed, fused, make_case


def far_apart(tensor):
    """The same values, with a stride that fits 32 bits and a last offset that does not."""
    assert len(tensor) == 3
    room = torch.empty(2**31 + tensor[0].numel(), dtype=tensor.dtype)
    return room.as_strided(tensor.shape, (2**30, *tensor.stride()[1:])).copy_(tensor)


def product(ids, x, weights, w_in, w_out, activation):
    return ep_ops.grouped_mm(x, w_in.mT, torch.arange(1, 4))


def weighted_sum(ids, x, weights, w_in, w_out, activation):
    return ep_ops.combine(x, ep_ops.make_plan(ids, 3), weights)


@pytest.mark.parametrize(
    "layer",
    [fused, composed, product, weighted_sum, functools.partial(fused, fp8="blockwise")],
    ids=["fused", "composed", "product", "weighted_sum", "fp8"],
)
def test_every_operand_past_2_31_elements(backend, layer):
    case = make_case(T=3, D=16, F=8, E=3, K=1, dtype=torch.bfloat16, holes=False)

    def run(place):
        leaves = [place(tensor.bfloat16()).requires_grad_() for tensor in case.tensors.values()]
        y = layer(torch.tensor([[1], [2], [0]]), *leaves, activation="swiglu")
        return y, torch.autograd.grad(y, leaves, place(case.dy), allow_unused=True)

    torch.testing.assert_close(run(far_apart), run(torch.clone), rtol=0, atol=0)


def test_offsets_past_2_31_elements(backend):
    huge = torch.empty(2**19 + 1, 4096, dtype=torch.bfloat16)  # untouched, so it takes no memory
    huge[0], huge[-1] = 1.0, 2.0
    ends = huge[:: 2**19]  # its first and last rows, 2**31 elements apart
    plan = ep_ops.make_plan(torch.tensor([[1], [0]]), 2)
    assert ep_ops.dispatch(ends, plan)[:, -1].tolist() == [2, 1]
    assert ep_ops.combine(ends, plan)[:, -1].tolist() == [2, 1]
    assert ep_ops.grouped_mm(ends[:, :16], torch.ones(2, 16, 1).bfloat16(), plan.offsets)[:, 0].tolist() == [16, 32]
    last = torch.tensor([2**19], dtype=torch.int32)  # and an index that large, with an ordinary stride
    inverse = torch.full((2**19 + 1,), -1, dtype=torch.int32).index_fill(0, last.long(), 0)
    assert torch.ops.ep_ops.gather(huge, inverse[:, None], last, backend).unique().item() == 2
    assert torch.ops.ep_ops.gather_sum(huge, None, last[:, None], inverse, backend).unique().item() == 2
