"""In deterministic mode, a token's result on a CPU has the same bits in any batch."""

import functools

import pytest
import torch

import ep_ops
from tests.lowering.cpu.conftest import on_each_form
from tests.support.oracle import GPT_OSS, fused, make_case

pytestmark = pytest.mark.usefixtures("poisoned_memory")  # which is deterministic mode


def linear(ids, x, weights, w_in, b_in, **_):
    plan = ep_ops.make_plan(ids, len(w_in))
    return ep_ops.combine(ep_ops.grouped_mm(ep_ops.dispatch(x, plan), w_in.mT, plan.offsets, bias=b_in), plan, weights)


def assert_invariant(layer, case):
    def run(tokens):
        own = {name: case.tensors[name][tokens] for name in ("x", "weights")}
        return layer(case.ids[tokens], **case.tensors | own, activation=case.activation)

    count = len(case.ids)
    whole = run(torch.arange(count))
    for size in (1, 2, 7, 40, count):
        tokens = torch.randperm(count)[:size]
        assert torch.equal(run(tokens), whole[tokens]), size


@pytest.mark.slow
@on_each_form(torch.float32, torch.bfloat16, torch.float16)
@pytest.mark.parametrize("activation", ["swiglu", GPT_OSS], ids=["stacked", "interleaved"])
def test_the_compiled_kernels(variant, threads, activation, dtype):
    threads(3)
    case = make_case(T=600, D=600, F=150, E=4, K=3, dtype=dtype, activation=activation, bias=True)
    for layer in (fused, linear):
        assert_invariant(layer, case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_reference(dtype):
    case = make_case(T=90, D=301, F=77, K=3, dtype=dtype, activation="gelu", bias=True)
    with ep_ops.backend("reference"):
        for layer in (fused, linear):
            assert_invariant(layer, case)


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
def test_fp8(name, recipe):
    with ep_ops.backend(name):
        assert_invariant(functools.partial(fused, fp8=recipe), make_case(T=90, D=301, F=77, K=3, bias=True))
