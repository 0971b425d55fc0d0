"""Tensors that an activation captures, in an eager call."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

import ep_ops
from tests.conftest import kernels, on_backend
from tests.support.gates import fusions, separate, swiglu
from tests.support.oracle import assert_near, fused, make_case, per_token


def with_captured(layer, split):
    def run(ids, beta, both, cap, activation, **tensors):
        def function(pre):
            gate, up = split(pre * both)
            return gate * torch.sigmoid(F.softplus(beta) * gate) * up.clamp(max=cap) + 1

        return layer(ids, **tensors, activation=function)

    return run


def captured_case(**options):
    case = make_case(bias=True, **options)
    width = case.tensors["w_out"].shape[2]
    more = {"beta": torch.randn(width), "both": torch.rand(2 * width) + 0.5, "cap": torch.tensor(0.7)}
    return dataclasses.replace(case, tensors=case.tensors | more)


SPLITS = {"stacked": lambda pre: pre.chunk(2, 1), "interleaved": lambda pre: (pre[:, ::2], pre[:, 1::2])}


@kernels
@pytest.mark.parametrize(
    ("layout", "fp8"),
    [
        pytest.param("stacked", None, marks=pytest.mark.versions),
        ("interleaved", None),
        ("interleaved", "rowwise"),
        ("stacked", "blockwise"),
    ],
)
def test_captured_tensors_are_trained(backend, layout, fp8, poisoned_memory):
    case, options = captured_case(F=139, E=2), {"plan": {"align": 8}, "fp8": fp8}
    with on_backend(backend):
        got, notes = fusions(case.run, with_captured(fused, SPLITS[layout]), **options)
    assert notes[0][2].startswith(layout)
    if fp8 is None:
        assert_near(got, case.run(with_captured(separate, SPLITS[layout]), **options))
        return
    # The reference rounds the same values as the kernels only in the fused op.
    with pytest.MonkeyPatch.context() as patch:
        choose = ep_ops.lowering.select._choose
        patch.setattr(ep_ops.lowering.select, "_choose", lambda op, _, *rest: choose(op, "reference", *rest))
        assert_near(got, case.run(with_captured(fused, SPLITS[layout]), **options), torch.float16)


@pytest.mark.versions
def test_only_a_captured_tensor_is_trained():
    case, scale = make_case(), torch.tensor(1.5, requires_grad=True)
    y = fused(case.ids, **case.tensors, activation=lambda pre: swiglu(pre) * scale)
    assert_near(torch.autograd.grad(y, scale, case.dy)[0], (case.expected()["y"] * case.dy).sum())


@pytest.mark.parametrize("compiled", [False, True])
def test_what_autograd_does_not_reach_gets_no_gradient_and_not_zeros(compiled):
    case, threshold = make_case(), torch.zeros(20, requires_grad=True)
    w_in, w_out = (case.tensors[name].requires_grad_() for name in ("w_in", "w_out"))
    layer = torch.compile(fused, backend="eager", fullgraph=True) if compiled else fused

    def reached(activation):
        y, notes = fusions(layer, case.ids, **case.tensors, activation=activation)
        grads = torch.autograd.grad(y.sum(), (threshold, w_in, w_out), allow_unused=True)
        return notes[0][1], [grad is not None for grad in grads]

    assert reached(lambda pre: swiglu(pre) * (pre[:, :20] > threshold)) == ("fused", [False, True, True])
    assert reached(lambda pre: swiglu(pre.detach()) + threshold) == ("unfused", [True, False, True])


def unit_length(layer, compiled=False):
    """Its activation is NaN on a row of zeros."""

    def run(ids, gain, activation, **tensors):
        return layer(ids, **tensors, activation=lambda pre: swiglu(pre) / swiglu(pre).norm(dim=1, keepdim=True) * gain)

    return torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run


@pytest.mark.parametrize(
    ("options", "compiled"), [({}, False), ({"plan": {"align": 8}, "recompute": True}, False), ({}, True)]
)
def test_padding_does_not_spoil_the_gradients_of_an_unfused_callable(options, compiled):
    case, layer = make_case(), unit_length(functools.partial(fused, **options), compiled)
    case.tensors["gain"] = torch.rand(20)
    assert (case.ids < 0).any()
    assert_near(case.run(layer), case.run(unit_length(per_token)))
    case.ids.fill_(-1)
    assert not any(each.any() for each in case.run(layer).values())


@pytest.mark.parametrize("tokens", [5, 0])
def test_a_masked_token_does_not_spoil_the_gradients_of_a_module(tokens):
    gain = torch.rand(4, requires_grad=True)

    def activation(pre):
        return swiglu(pre) / swiglu(pre).norm(dim=1, keepdim=True) * gain

    moe, x = ep_ops.nn.MoE(8, 4, 4, 2, activation=activation, shared_hidden_dim=4), torch.randn(tokens, 8)
    got, want = (
        torch.autograd.grad(y.square().sum(), [gain, *moe.parameters()])
        for y in (moe(x, mask=torch.arange(tokens) > 0), moe(x[1:]))
    )
    torch.testing.assert_close(got, want)


def test_padding_does_not_spoil_the_second_order_gradients_of_a_program():
    case, gain = make_case(), torch.rand(20, requires_grad=True)

    def second_order(layer):
        y = layer(case.ids, **case.tensors, activation=lambda pre: pre[:, :20].square().log() * gain)
        (first,) = torch.autograd.grad(y.square().sum(), gain, create_graph=True)
        return {"first": first, "second": torch.autograd.grad(first.sum(), gain)[0]}

    assert_near(second_order(fused), second_order(per_token))


@pytest.mark.versions
def test_a_captured_tensor_is_read_when_the_callable_reads_it():
    case, scale = make_case(), torch.tensor(1.0)
    y = fused(case.ids, **case.tensors, activation=lambda pre: (swiglu(pre) * scale, scale.add_(1))[0])
    assert_near(y, case.expected()["y"])
    assert scale == 2


@pytest.mark.versions
def test_second_order_gradients_and_tangents():
    case = captured_case()

    def results(layer):
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in case.tensors.items()}
        run = with_captured(layer, SPLITS["stacked"])
        (dx,) = torch.autograd.grad(run(case.ids, **leaves, activation=None), leaves["x"], case.dy, create_graph=True)
        with torch.autograd.forward_ad.dual_level():
            beta = torch.autograd.forward_ad.make_dual(case.tensors["beta"], torch.ones(20))
            tangent = torch.autograd.forward_ad.unpack_dual(
                run(case.ids, **case.tensors | {"beta": beta}, activation=None)
            )
        return {"second": torch.autograd.grad(dx.square().sum(), leaves["beta"])[0], "tangent": tangent[1]}

    assert_near(results(fused), results(separate))
