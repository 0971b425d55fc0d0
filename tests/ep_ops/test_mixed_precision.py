"""fp32 weights beside 16-bit tokens: the GEMMs round the weights, and give their gradients in fp32."""

import dataclasses

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import ep_ops
from tests.support.gates import fusions, separate, swiglu, unfused
from tests.support.oracle import assert_near, composed, fused, make_case, relative_error
from tests.support.ranks import run_ranks

WEIGHTS = ("w_in", "w_out")


def mixed_case(dtype=torch.bfloat16, **options):
    """With weights that ``dtype`` cannot hold, and the same case with those rounded."""
    case = make_case(dtype=dtype, **options)
    wide = make_case(**options).tensors
    return dataclasses.replace(case, tensors=case.tensors | {name: wide[name] for name in WEIGHTS}), case


def under_autocast(layer, dtype=torch.bfloat16):
    return torch.autocast("cpu", dtype)(layer)


def check(got, want, dtype, exact=True):
    for name in want:
        if name in WEIGHTS:
            assert got[name].dtype == torch.float32
            assert relative_error(got[name], got[name].to(dtype)) > 0, f"{name} has passed through {dtype}"
            assert_near(got[name], want[name], dtype)
        elif exact:
            torch.testing.assert_close(got[name], want[name], rtol=0, atol=0)
        else:
            assert_near(got[name], want[name], dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("layer", "activation", "options"),
    [
        (fused, "swiglu", {}),
        (fused, "swiglu", {"recompute": True}),
        (fused, unfused(swiglu), {}),
        (composed, "swiglu", {}),
    ],
    ids=["fused", "recompute", "unfused", "separate"],
)
def test_the_bits_are_those_of_the_rounded_weights(backend, dtype, layer, activation, options, poisoned_memory):
    mixed, rounded = mixed_case(dtype, activation=activation, bias=True)
    check(mixed.run(under_autocast(layer, dtype), **options), rounded.run(layer, **options), dtype)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_kernel_rounds_the_weight(backend, dtype, rows, transposed):
    """Rows of the identity pick single weights, and an fp32 result shows them as they were multiplied."""
    weight = torch.randn(2, 72, 83) if not transposed else torch.randn(2, 83, 72).mT
    picks = torch.eye(72, dtype=dtype)[-rows:]
    with torch.autocast("cpu", dtype):
        out = ep_ops.grouped_mm(picks, weight, torch.tensor([0, rows]), out_dtype=torch.float32)
    assert torch.equal(out, weight[1, -rows:].to(dtype).float())


def test_the_gradient_is_the_fp32_sum(backend):
    rows, dy, weight = torch.randn(30, 16).bfloat16(), torch.randn(30, 24).bfloat16(), torch.randn(1, 16, 24)
    with torch.autocast("cpu"):
        out = ep_ops.grouped_mm(rows, weight.requires_grad_(), torch.tensor([30]))
    assert_near(torch.autograd.grad(out, weight, dy)[0][0], rows.double().T @ dy.double(), torch.float32)


def test_fp32_rows_with_a_16_bit_result_leave_the_weight_as_it_is():
    def layer(rows, weight):
        plan = ep_ops.make_plan(torch.zeros(20, 1, dtype=torch.int64), 1)
        return ep_ops.combine(ep_ops.grouped_mm(rows, weight, plan.offsets, out_dtype=torch.bfloat16), plan)

    rows, weight = torch.tensor([[1.0, -1.0]] * 20), torch.tensor([[[1 + 2**-12], [1.0]]])
    y, reports = fusions(torch.compile(layer, backend="aot_eager", fullgraph=True), rows, weight)
    assert ("combine", "fused", "into 1 grouped_mm") in reports and (y == 2**-12).all()


def test_no_copy_of_a_weight_is_made_or_kept():
    mixed, _ = mixed_case()
    shapes, made, kept = {mixed.tensors[name].shape for name in WEIGHTS}, [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            made.extend(torch.utils._pytree.tree_leaves(result := op(*args, **(kwargs or {}))))
            return result

    with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        mixed.run(under_autocast(fused))
    assert kept and not [t for t in made + kept if t.shape in shapes and t.dtype == torch.bfloat16]


def test_without_autocast_the_dtypes_must_still_agree():
    mixed, _ = mixed_case()
    with pytest.raises(ValueError, match=r"w_in has dtype torch\.float32, but x has torch\.bfloat16"):
        mixed.run(fused)


def with_casts(layer):
    def run(ids, x, weights, w_in, w_out, **options):
        return layer(ids, x, weights, w_in.bfloat16(), w_out.to(x.dtype), **options)

    return run


@pytest.mark.versions
@pytest.mark.parametrize(
    ("layer", "activation"),
    [(fused, "swiglu"), (fused, swiglu), (separate, swiglu), (composed, "swiglu")],
    ids=["named", "callable", "separate", "left separate"],
)
def test_the_compiler_treats_an_explicit_cast_as_autocast(layer, activation):
    mixed, rounded = mixed_case(activation=activation)
    got, reports = fusions(mixed.run, torch.compile(with_casts(layer), backend="aot_eager", fullgraph=True))
    assert reports.count(("cast", "fused", "the GEMM rounds the weight")) == 2
    check(got, rounded.run(layer), torch.bfloat16, exact=False)


@pytest.mark.slow
def test_inductor_lowers_the_triton_kernel_that_rounds():
    mixed, rounded = mixed_case()
    with ep_ops.testing.interpret():
        compiled = torch.compile(with_casts(fused), fullgraph=True)
        got, sources = torch._inductor.utils.run_and_get_code(mixed.run, compiled)
    assert len(sources) == 2 and all("round_weight_kernel" in source for source in sources)
    check(got, rounded.run(fused), torch.bfloat16, exact=False)


def _cast_of_a_dtensor(rank):
    rows, offsets, local = torch.randn(6, 8).bfloat16(), torch.tensor([2, 6]), torch.randn(2, 8, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        ep_ops.grouped_mm(rows, local.mT, offsets).backward(rows)
    for cast in (lambda w: w.bfloat16().to_local(), lambda w: w.to_local().bfloat16()):
        weight = torch.nn.Parameter(DTensor.from_local(local.detach(), init_device_mesh("cpu", (2,)), [Shard(0)]))
        layer = torch.compile(lambda w, cast: ep_ops.grouped_mm(rows, cast(w).mT, offsets), backend="aot_eager")
        layer(weight, cast).backward(rows)
        assert torch.equal(weight.grad.to_local(), local.grad) and relative_error(local.grad, local.grad.bfloat16()) > 0


@pytest.mark.versions
def test_so_it_does_before_or_after_to_local():
    run_ranks(2, _cast_of_a_dtensor)


def _also_read(rows, weight, offsets):
    cast = weight.bfloat16()
    return ep_ops.grouped_mm(rows, cast, offsets) + cast.sum()


def _cast_written(rows, weight, offsets):
    cast = weight.bfloat16()
    cast.mT.mul_(2)
    return ep_ops.grouped_mm(rows, cast, offsets)


def _weight_written(rows, weight, offsets):
    cast = weight.bfloat16()
    weight.detach().neg_()
    y = ep_ops.grouped_mm(rows, cast, offsets)
    weight.detach().neg_()
    return y


def _computed(rows, weight, offsets):
    return ep_ops.grouped_mm(rows, (weight * 2).bfloat16(), offsets)


def _without_grad(rows, weight, offsets):
    with torch.no_grad():
        cast = weight.bfloat16()
    return ep_ops.grouped_mm(rows, cast, offsets)


def _quantized(rows, weight, offsets):
    return ep_ops.grouped_mm(rows, weight.bfloat16(), offsets, fp8="rowwise") + ep_ops.grouped_mm(
        rows, weight.detach().bfloat16() * 2, offsets
    )


@pytest.mark.parametrize("function", [_also_read, _cast_written, _weight_written, _computed, _without_grad, _quantized])
def test_a_cast_that_matters_stays(function):
    leaves = torch.randn(6, 8).bfloat16().requires_grad_(), torch.randn(2, 8, 8, requires_grad=True)

    def step(fn):
        y = fn(*leaves, torch.tensor([2, 6]))
        return y, *torch.autograd.grad(y.sum(), leaves, materialize_grads=True)

    got, reports = fusions(step, torch.compile(function, backend="aot_eager", fullgraph=True))
    assert ("cast", "fused") not in [report[:2] for report in reports]
    torch.testing.assert_close(got, step(function), rtol=0, atol=0)
