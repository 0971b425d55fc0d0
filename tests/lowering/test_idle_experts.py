"""An FP8 call quantizes the weights of the experts that have rows, so its cost does not follow E."""

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import ep_ops
from ep_ops.lowering.cpu import kernels
from tests.support.oracle import fused, make_case


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_idle_experts_are_not_read(backend, recipe, monkeypatch):
    read, quantize, load = [], kernels.quantize_into, InterpreterBuilder.create_masked_load

    def counting_load(builder, pointers, mask, *rest, **options):
        read.append(int(mask.data.sum()) * pointers.get_element_ty().is_floating())
        return load(builder, pointers, mask, *rest, **options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting_load)
    monkeypatch.setattr(kernels, "quantize_into", lambda x, *rest: read.append(x.numel()) or quantize(x, *rest))
    case = make_case(T=4, D=32, F=32, E=24, holes=False)
    ids, (x, weights, w_in, w_out) = case.ids % 2 * 2, case.tensors.values()

    def step(experts):
        read.clear()
        y = fused(ids, x.requires_grad_(), weights, w_in[:experts], w_out[:experts], fp8=recipe)
        out = ep_ops.grouped_mm(x, w_out[:experts], torch.tensor([0, 0] + [4] * (experts - 2)), fp8=recipe)
        return y, out, torch.autograd.grad([y, out], x, [case.dy, case.dy]), sum(read)

    few, many = step(8), step(24)  # with fewer experts than routes, the tiles may differ
    assert few[-1] > 0
    torch.testing.assert_close(many, few, rtol=0, atol=0)
