"""The fused layer's backward pass in two steps gives the bits of the one in one step."""

import dataclasses
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ep_ops
from ep_ops._ops.moe import fused_backward
from ep_ops.meta.operands import stand_in
from ep_ops.testing._codegen import generated_source, launch_lines
from ep_ops.testing._tracing import Call
from tests.support.backward import as_call, backward_arguments, in_two_steps
from tests.support.oracle import GPT_OSS, fused, make_case


def assert_same(*args):
    torch.testing.assert_close(in_two_steps(*args), fused_backward(*args), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_each_dtype(backend, dtype, poisoned_memory):
    case = make_case(dtype=dtype, bias=True, activation=GPT_OSS)
    with ep_ops.backend("reference" if dtype == torch.float64 else backend):
        assert_same(*backward_arguments(case, plan={"align": 4}, recompute=dtype == torch.float16))


@pytest.mark.parametrize("weights", [(True, True), (True, False), (False, True), (False, False)], ids=str)
def test_weights_that_are_frozen_or_transposed(backend, weights):
    layer, dy, pre, needs, _, name = backward_arguments(make_case(dtype=torch.bfloat16))
    assert_same(layer, dy[:1, :1].expand(dy.shape), pre, [*needs[:2], *weights, *needs[4:]], [True, True], name)


def test_lora_and_captured_tensors(backend):
    scale = torch.rand(20, requires_grad=True)
    case = dataclasses.replace(make_case(), activation=lambda pre: pre[:, :20].sin() * pre[:, 20:] * scale)
    factors = [torch.randn(4, *shape, requires_grad=True) for shape in ((2, 24), (40, 2), (3, 20), (24, 3))]
    with ep_ops.backend("cpu"):  # the reference would not fuse the activation
        layer, dy, pre, _, transposed, _ = backward_arguments(case, lora=ep_ops.LoRA(*factors, 0.5))
    assert layer.captured is not None and layer.has_lora()
    assert_same(layer, dy, pre, [tensor is not None for tensor in layer.differentiable()], transposed, backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fp8", "sizes", "bias"),
    [
        ("rowwise", {"T": 150, "E": 2, "K": 3}, True),  # groups of more than one tile
        (ep_ops.fp8.Recipe(grad_dtype=torch.float8_e5m2), {"F": 128}, False),  # quantized in the GEMM's epilogue
        ("mxfp8", {"T": 150, "E": 2, "K": 3}, False),
        ("blockwise", {"T": 1}, False),  # empty groups
    ],
    ids=["rowwise", "e5m2", "mxfp8", "idle"],
)
def test_fp8_reads_only_the_bytes_of_the_tokens(backend, fp8, sizes, bias, poisoned_memory):
    case = make_case(**sizes, dtype=torch.bfloat16, bias=bias)
    layer, *rest = backward_arguments(case, fp8=fp8, plan={"align": 4}, recompute=bias)
    x = layer.x._replace(tensor=stand_in(layer.x.data, layer.x.format, torch.bfloat16).fill_(torch.nan))
    assert_same(layer._replace(x=x), *rest)


@pytest.mark.parametrize("fp8", [None, "rowwise"])
def test_no_tokens(backend, fp8):
    assert_same(*backward_arguments(make_case(T=0), fp8=fp8))


def test_several_waves_of_the_cpu_kernel():
    assert_same(*backward_arguments(make_case(T=1024, D=8, F=1024, dtype=torch.bfloat16), plan={"align": 16}))


@pytest.mark.parametrize("fp8", [None, "mxfp8"])
def test_compiled_on_the_cpu(fp8):
    args = backward_arguments(make_case(dtype=torch.bfloat16), fp8=fp8)
    call = as_call(in_two_steps, args)
    got = torch.compile(call.fn, backend="aot_eager", fullgraph=True, dynamic=True)(*call.args)
    torch.testing.assert_close(got, fused_backward(*args), rtol=0, atol=0, check_stride=True)


def test_no_gemm_runs_twice():
    args, flops = backward_arguments(make_case(), recompute=True), []
    for run in (in_two_steps, fused_backward):
        with FlopCounterMode(display=False) as counter:
            run(*args)
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [None, "blockwise"])
def test_on_sm_90_the_launches_are_the_same_and_the_weights_wait_for_their_offsets(fp8):
    args = backward_arguments(make_case(T=256, D=128, F=128, dtype=torch.bfloat16), fp8=fp8)

    def source(backward):
        call = as_call(lambda *given: backward(*given)[:4], args)

        def unbacked(rows, *tensors):  # as across ranks, the number of rows depends on the routing
            count = rows.sum().item()
            torch._check(count >= 2)
            return call.fn(*[t.new_zeros(count, *t.shape[1:]) if t.shape[0] == 512 else t for t in tensors])

        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            (text,) = generated_source(Call(unbacked, (args[0].routes.counts.clone(), *call.args), {}), "sm_90")
        assert re.search(r"\bu0\b", text)
        return text

    def launches(text):
        names = [line.partition("[")[0] for line in launch_lines(text)]
        return sorted(name for name in names if name.endswith("_kernel") and name != "schedule_kernel")

    split = source(lambda layer, *rest: in_two_steps(layer, *rest, offsets=layer.routes.counts.cumsum(0).int()))
    assert not [line for line in launch_lines(split) if line.startswith("ep_ops.moe_backward")]
    assert launches(split) == launches(source(fused_backward))
    offsets = re.findall(rf"wgrad_kernel\w*\.run\((?:[^,]+, ){{{5 if fp8 else 3}}}(\w+)", split)
    assert len(offsets) == 2 and all(name.startswith("buf") for name in offsets)  # the plan's own are an argument


def _as_a_pipeline_does(y, dy, inputs, parameters):
    """First the inputs' gradients, and then, from the gradient that reached the layer, the parameters'."""
    first = torch.autograd.grad(y, inputs, dy, retain_graph=True)
    return *first, *torch.autograd.grad(y, parameters, dy)


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"fp8": "rowwise"}], ids=str)
def test_a_pass_for_the_inputs_and_one_for_the_parameters_compute_each_gradient_once(options):
    case = make_case(bias=True)
    leaves = [tensor.requires_grad_() for tensor in case.tensors.values()]
    results, flops = [], []
    for backward in (_as_a_pipeline_does, lambda y, dy, *parts: torch.autograd.grad(y, leaves, dy)):
        y = fused(case.ids, *leaves, **options)
        with FlopCounterMode(display=False) as counter:
            results.append(backward(y, case.dy, leaves[:2], leaves[2:]))
        flops.append(counter.get_total_flops())
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert flops[0] == flops[1] > 0


def test_a_second_pass_with_another_gradient_or_changed_tokens_does_not_take_what_the_first_left():
    case = make_case()
    x, _, w_in, _ = leaves = [tensor.requires_grad_() for tensor in case.tensors.values()]
    y, dy, want = fused(case.ids, *leaves), case.dy.clone(), case.run(fused)["w_in"]
    for second in (lambda: 2 * dy, lambda: dy.mul_(2)):
        torch.autograd.grad(y, x, dy, retain_graph=True)
        assert torch.equal(torch.autograd.grad(y, w_in, second(), retain_graph=True)[0], 2 * want)
    torch.autograd.grad(y, x, dy, retain_graph=True)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y, w_in, dy)


def test_a_separate_gemm_computes_only_the_gradient_that_a_pass_wants():
    rows, weight = torch.randn(6, 8, requires_grad=True), torch.randn(2, 8, 4, requires_grad=True)
    out = ep_ops.grouped_mm(rows, weight, torch.tensor([2, 6]))
    with FlopCounterMode(display=False) as counter:
        _as_a_pipeline_does(out, torch.ones_like(out), [rows], [weight])
    assert counter.get_total_flops() == 2 * (2 * 6 * 8 * 4)
