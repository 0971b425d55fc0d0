"""``nn.Experts`` on one rank."""

import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ep_ops
from tests.support.oracle import assert_near, make_case


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_matches_the_loop(activation):
    case = make_case(activation=activation, bias=True)
    experts = ep_ops.nn.Experts(4, 24, 20, activation=activation, bias=True)
    experts.load_state_dict({name: case.tensors[name] for name in ("w_in", "w_out", "b_in", "b_out")})
    y = experts(case.tensors["x"], case.ids, case.tensors["weights"])
    y.backward(case.dy)
    want = case.expected()
    assert_near(y, want["y"])
    for name, parameter in experts.named_parameters():
        assert_near(parameter.grad, want[name])


def test_initial_weights_follow_the_seed_and_differ_by_expert():
    torch.manual_seed(1)
    first, second = ep_ops.nn.Experts(4, 64, 16), ep_ops.nn.Experts(4, 64, 16)
    torch.manual_seed(1)
    assert torch.equal(ep_ops.nn.Experts(4, 64, 16).w_in, first.w_in)
    assert len(torch.cat([first.w_in, second.w_in]).flatten(1).unique(dim=0)) == 8
    assert 0.12 < first.w_in.abs().max() <= 64**-0.5 and 0.24 < first.w_out.abs().max() <= 16**-0.5


def test_counts_accumulate_once_a_step_until_reset():
    experts, x = ep_ops.nn.Experts(4, 8, 4), torch.randn(6, 8, requires_grad=True)
    ids, weights = torch.randint(4, (6, 2)), torch.rand(6, 2)
    for _ in range(2):
        checkpoint(experts, x, ids, weights, use_reentrant=False).sum().backward()
    assert torch.equal(experts.recv_counts[:, 0], 2 * ids.flatten().bincount(minlength=4))
    experts.reset_counts()
    assert not experts.recv_counts.any()


def test_a_whole_module_copies_and_pickles():
    experts, file = ep_ops.nn.Experts(4, 8, 4, activation="geglu"), io.BytesIO()
    torch.save(experts, file)
    inputs = torch.randn(6, 8), torch.randint(4, (6, 2)), torch.rand(6, 2)
    for twin in (copy.deepcopy(experts), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(twin(*inputs), experts(*inputs))
