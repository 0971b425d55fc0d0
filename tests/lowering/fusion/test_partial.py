"""Other code between the GEMMs runs as written, between one that gathers and one that combines."""

import dataclasses
import functools
import re

import pytest
import torch
import torch.nn.functional as F

import ep_ops
from ep_ops.testing import capture
from ep_ops.testing._codegen import generated_source, kernel_sources
from ep_ops.testing._tracing import Call
from tests.conftest import kernels, on_backend
from tests.lowering.fusion.test_layer import compiled, large
from tests.support.gates import fusions, normed, separate, swiglu
from tests.support.oracle import assert_near, fused, make_case, relative_error

BOTH_EXPERTS = torch.tensor([[0, 1]])
BOTH_ENDS = [("combine", "fused"), ("dispatch", "fused")]


def lora(ids, x, weights, w_in, w_out, a_in, b_in, a_out, b_out, activation=swiglu):
    plan = ep_ops.make_plan(ids, w_in.shape[0])

    def linear(rows, weight, a, b):
        narrow = ep_ops.grouped_mm(rows, a, plan.offsets)
        return ep_ops.grouped_mm(rows, weight.mT, plan.offsets) + 0.5 * ep_ops.grouped_mm(narrow, b, plan.offsets)

    hidden = activation(linear(ep_ops.dispatch(x, plan), w_in, a_in, b_in))
    return ep_ops.combine(linear(hidden, w_out, a_out, b_out), plan, weights)


def adapters(experts, dim, hidden, **options):
    shapes = {"a_in": (dim, 8), "b_in": (8, 2 * hidden), "a_out": (hidden, 8), "b_out": (8, dim)}
    return {name: torch.randn(experts, *shape, **options) / 4 for name, shape in shapes.items()}


def saved_shapes(graphs):
    return re.findall(r"^(?!grad_)\S+: \w+(\[[\d, ]*\])$", graphs.backward, re.MULTILINE)


@pytest.mark.parametrize(
    ("layer", "fp8"), [pytest.param(separate, None, marks=pytest.mark.versions), (separate, "blockwise"), (fused, None)]
)
def test_with_a_norm_in_the_middle_nothing_of_rows_by_dim_is_saved(layer, fp8):
    graphs = capture(layer, *large(), kwargs={"activation": normed, "fp8": fp8})
    assert "[32768, 768]" in saved_shapes(graphs) and "[32768, 2048]" not in str(graphs)
    with ep_ops.backend("reference"):  # which leaves the graph as it was written
        assert "[32768, 2048]" in saved_shapes(capture(layer, *large(), kwargs={"activation": normed, "fp8": fp8}))


@kernels
@pytest.mark.parametrize(
    ("layer", "dtype"), [pytest.param(separate, torch.float32, marks=pytest.mark.versions), (fused, torch.float16)]
)
def test_values(layer, backend, dtype, poisoned_memory):
    case = make_case(activation=normed, bias=True, dtype=dtype)
    with on_backend(backend):
        got, notes = fusions(case.run, compiled(layer), plan={"align": 4})
    assert_near(got, case.expected(), dtype)
    assert [note[:2] for note in notes[1:]] == BOTH_ENDS


@kernels
def test_code_that_mixes_rows_sees_the_padding_as_it_would(backend):
    case = make_case(activation=lambda pre: swiglu(pre - pre.mean(0)), bias=True)
    with on_backend(backend):
        got = case.run(compiled(separate), plan={"align": 8})
    assert_near(got, case.run(separate, plan={"align": 8}))


@kernels
@pytest.mark.parametrize(
    ("layer", "fp8"), [(separate, "rowwise"), pytest.param(fused, "blockwise", marks=pytest.mark.versions)]
)
def test_fp8_is_as_accurate_as_the_separate_ops(layer, backend, fp8):
    case = make_case(T=40, activation=normed, bias=True)
    with on_backend(backend):
        got, notes = fusions(case.run, compiled(layer), fp8=fp8)
    written, exact = case.run(layer, fp8=fp8), case.expected()
    assert [note[:2] for note in notes[1:]] == BOTH_ENDS
    assert_near(got["y"], written["y"], torch.float16)
    for name, want in exact.items():
        assert relative_error(got[name], want) <= 1.2 * relative_error(written[name], want) + 1e-6, name


def one_gemm(x, weight, ids=BOTH_EXPERTS, before=lambda dispatch: dispatch(), after=lambda out: out):
    plan = ep_ops.make_plan(ids, 2)
    rows = before(lambda: ep_ops.dispatch(x, plan))
    return ep_ops.combine(after(ep_ops.grouped_mm(rows, weight, plan.offsets)), plan)


@pytest.mark.versions
def test_rows_that_were_dispatched_without_gradients_pass_none_on():
    def frozen(dispatch):
        with torch.no_grad():
            return dispatch()

    x, weight = torch.ones(1, 1, requires_grad=True), torch.ones(2, 1, 1, requires_grad=True)
    compiled(one_gemm)(x, weight, before=frozen).sum().backward()
    assert x.grad is None and weight.grad.flatten().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("dtype", "terms", "after", "total"),
    [
        (torch.float16, (40000, 40000), lambda out: out.float(), 80000),
        (torch.float16, (40000, 40000), lambda out: 0.5 * out, 40000),
        (torch.bfloat16, (256, 1), lambda out: out.float(), 257),
    ],
)
def test_a_sum_keeps_the_range_and_the_precision_that_the_code_asked_for(dtype, terms, after, total):
    x, weight = torch.ones(1, 1, dtype=dtype), torch.tensor(terms, dtype=dtype).view(2, 1, 1)
    y, notes = fusions(compiled(one_gemm), x, weight, after=after)
    assert y.item() == total and notes[1][:2] == ("combine", "fused")


def test_float16_gradients_keep_the_range_of_the_written_ops():
    def layer(x, weight, routing):
        plan = ep_ops.make_plan(BOTH_EXPERTS[:, :1], 1)
        return ep_ops.combine(ep_ops.grouped_mm(ep_ops.dispatch(x, plan), weight, plan.offsets), plan, routing)

    x, weight = torch.tensor([[40000.0]]).half(), torch.full((1, 1, 1), 0.25).half().requires_grad_()
    y, notes = fusions(compiled(layer), x, weight, torch.tensor([[2.0]]))
    y.backward(torch.full_like(y, 0.25))
    assert weight.grad.item() == 20000  # the token times its routing weight is past the range
    assert notes == [
        ("separate ops", "unfused", "in float16, the fused backward pass has another range than these ops")
    ]


@pytest.mark.versions
def test_dropout_draws_the_same_numbers():
    case = make_case(activation=lambda pre: F.dropout(swiglu(pre), 0.5))
    results = []
    for layer in (compiled(separate), separate):
        torch.manual_seed(0)
        results.append(case.run(layer))
    assert_near(*results)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.versions)])
def test_lora_under_inductor(backend):
    case = make_case(activation=swiglu)
    case = dataclasses.replace(case, tensors=case.tensors | adapters(4, 24, 20))
    with on_backend(backend):
        got, notes = fusions(case.run, compiled(lora, "inductor"))
    assert_near(got, case.run(lora))
    assert notes[1:] == [(*end, "into 2 grouped_mm") for end in BOTH_ENDS]


def test_lora_saves_no_rows_and_makes_one_schedule_a_graph():
    factors = adapters(32, 2048, 768, device="meta", dtype=torch.bfloat16).values()
    arguments = (*large(), *(each.requires_grad_() for each in factors))
    assert "[32768, 2048]" not in saved_shapes(capture(lora, *arguments))
    graphs = capture(lora, *arguments, stage="lowered", target="sm_90")
    assert graphs.forward.count("schedule_kernel") == graphs.backward.count("schedule_kernel") == 1


@pytest.mark.versions
def test_gemms_on_the_same_offsets_check_them_once_and_others_again():
    def chain(rows, weight, offsets):
        for _ in range(3):
            rows = ep_ops.grouped_mm(rows, weight, offsets)
        offsets.sub_(1)
        return ep_ops.grouped_mm(rows, weight, offsets)

    rows, weight = torch.randn(20, 16), torch.randn(2, 16, 16) / 4
    graphs = capture(chain, rows, weight, torch.tensor([7, 20]), stage="lowered", target="sm_90")
    assert graphs.forward.count("schedule_kernel") == 2
    (source,) = generated_source(Call(chain, (rows, weight, torch.tensor([7, 20]))), "sm_90")
    checking = [name for name, text in kernel_sources(source).items() if "'MESSAGE': 'offsets must" in text]
    assert sum(source.count(f"{name}.run(") for name in checking) == 2
    with on_backend("triton"):
        got = compiled(chain, "inductor")(rows, weight, torch.tensor([7, 20]))
    assert_near(got, chain(rows, weight, torch.tensor([7, 20])))


@pytest.mark.versions
def test_a_norm_after_the_last_gemm_leaves_combine_alone():
    def run(ids, x, weights, w_in, w_out, activation):
        plan = ep_ops.make_plan(ids, 4)
        hidden = activation(ep_ops.grouped_mm(ep_ops.dispatch(x, plan), w_in.mT, plan.offsets))
        return ep_ops.combine(ep_ops.grouped_mm(hidden, w_out.mT, plan.offsets).softmax(1), plan, weights)

    case = make_case(activation=swiglu)
    got, notes = fusions(case.run, compiled(run))
    assert_near(got, case.run(run))
    assert notes[1] == ("combine", "unfused", "softmax: it comes between grouped_mm and combine")
    assert notes[2][:2] == ("dispatch", "fused")


@pytest.mark.versions
def test_gradients_of_any_order_and_tangents():
    case = make_case(T=3, D=3, F=2, E=3, dtype=torch.float64, bias=True, holes=False)
    leaves = [tensor.requires_grad_() for tensor in case.tensors.values()]
    graphs = []
    torch.compile(separate, backend=lambda graph, inputs: (graphs.append((graph, inputs)), graph)[1])(
        case.ids, *leaves, activation=normed, plan={"align": 2}
    )
    graph, inputs = graphs[0]
    assert "gather_mm" in graph.code and "combine_mm" in graph.code
    assert torch.autograd.gradcheck(graph, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(graph, inputs, fast_mode=True)


@pytest.mark.versions
def test_recompute_with_a_norm():
    case, layer = make_case(activation=normed, bias=True), functools.partial(fused, recompute=True)
    assert_near(case.run(compiled(layer)), case.expected())
    assert capture(layer, *large(), kwargs={"activation": normed}).saved_bytes // 2**20 == 32  # the tokens
