"""The compiled kernels against fp64, at sizes on either side of each vector, tile, block and wave."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

import ep_ops
from ep_ops.lowering import layer as algorithm
from ep_ops.lowering.cpu import kernels as cpu
from ep_ops.lowering.cpu.plain_steps import PlainSteps, group_sum
from ep_ops.lowering.reference import casts
from ep_ops.lowering.reference import plan as reference
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Operand
from tests.ep_ops.fp8.support import assert_sqnr
from tests.ep_ops.test_grad_into import accumulate
from tests.ep_ops.test_mixed_precision import WEIGHTS, mixed_case
from tests.lowering.cpu.conftest import on_each_form, on_each_width, on_the_host
from tests.support.oracle import GPT_OSS, activate, assert_near, composed, fused, make_case

pytestmark = pytest.mark.usefixtures("variant", "poisoned_results")

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ACTIVATIONS = ["swiglu", "geglu", "relu2", "gelu", ep_ops.Activation("geglu", approximate="tanh"), GPT_OSS]
SHAPES = {
    "one token": {"T": 1, "D": 200, "F": 70, "E": 5, "K": 3, "holes": False},
    "every height of few rows": {"T": 45, "D": 97, "F": 33, "E": 12, "K": 2},
    "narrower than a vector": {"T": 60, "D": 3, "F": 1, "E": 2, "K": 2},
    "several blocks": {"T": 450, "D": 530, "F": 201, "E": 2, "K": 2},
    "several pieces in a span": {"T": 40, "D": 1100, "F": 64, "E": 2, "K": 2},
}

grouped_wgrad = functools.partial(algorithm.grouped_wgrad, PlainSteps)


def in_fp64(case, layer=fused):
    return dataclasses.replace(case, tensors={name: t.double() for name, t in case.tensors.items()}).run(layer)


def stored(case, layout):
    def relaid(tensor):
        if layout == "transposed":
            return tensor.mT.contiguous().mT
        return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0] if layout == "strided" else tensor

    return dataclasses.replace(case, tensors={name: relaid(tensor) for name, tensor in case.tensors.items()})


@on_each_form(*DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_sizes_and_strides(shape, dtype):
    case = make_case(**SHAPES[shape], dtype=dtype, bias=True)
    want = in_fp64(case)
    for layout in ("dense", "transposed", "strided"):
        for layer in (fused, composed):
            assert_near(stored(case, layout).run(layer, plan={"align": 4}), want, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("tokens", [2, 50])
@on_each_width
def test_activations_over_several_strips(activation, tokens):
    case = make_case(tokens, D=40, F=139, E=2, activation=activation, bias=True)
    for recompute in (False, True):
        assert_near(case.run(fused, recompute=recompute), in_fp64(case))


def test_several_waves_with_idle_experts_and_padding_between():
    case = make_case(T=1300, D=8, F=1100, E=9, K=2, dtype=torch.bfloat16, bias=True)
    case.ids[case.ids % 4 == 0] = -1
    for recompute in (False, True):
        got = case.run(fused, plan={"align": 8, "pad_empty": True}, recompute=recompute)
        assert_near(got, in_fp64(case), torch.bfloat16)


def test_a_weight_gradient_over_very_many_rows_keeps_its_digits():
    a, b, offsets = torch.rand(200_000, 3), torch.rand(200_000, 5), torch.tensor([200_000])
    assert_near(grouped_wgrad(Operand(a), Operand(b), offsets, a.dtype)[0], a.double().T @ b.double())
    assert_near(group_sum(a, offsets, torch.float32)[0], a.double().sum(0))
    a, b = a[:5000].bfloat16(), b[:5000].bfloat16()
    assert_near(grouped_wgrad(Operand(a), Operand(b), offsets // 40, a.dtype)[0], a.double().T @ b.double())


def test_a_wider_result_is_not_rounded_on_the_way():
    rows, weight = torch.randn(40, 70).bfloat16(), torch.randn(1, 70, 30).bfloat16()
    got = ep_ops.grouped_mm(rows, weight, torch.tensor([40]), out_dtype=torch.float32)
    assert_near(got, rows.double() @ weight[0].double())


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@on_each_width
def test_each_value_of_an_activation_and_its_derivative(activation):
    """One feature, whose gate is the token. The error is relative, so the tails count."""
    ends = torch.tensor([0, 1e-20, -1e-20, 100, -100, 1e9, -1e9, torch.nan])
    x = torch.cat([torch.linspace(-12, 12, 1001), ends])[:, None]
    gated = getattr(activation, "name", activation) in ("swiglu", "geglu")
    w_in, b_in = torch.tensor([[[1.0], [0.0]]])[:, : 1 + gated], torch.tensor([[0.0, 0.5]])[:, : 1 + gated]
    wide, ids = x.double().requires_grad_(), torch.zeros(len(x), 1, dtype=torch.int64)
    if getattr(activation, "name", activation) in ("geglu", "gelu") and not hasattr(activation, "approximate"):
        want = wide * torch.special.ndtr(wide) * (0.5 if gated else 1)  # F.gelu loses its lower tail
        want = torch.where(wide < -1, wide * torch.special.log_ndtr(wide).exp() * (0.5 if gated else 1), want)
    else:
        want = torch.stack([activate(w_in[0].double() @ token + b_in[0], activation) for token in wide])
    got = fused(ids, x.requires_grad_(), torch.ones_like(x), w_in, torch.ones(1, 1, 1), b_in, None, activation)
    torch.testing.assert_close(got.double(), want, rtol=2e-5, atol=1e-12, equal_nan=True)
    slopes = [torch.autograd.grad(y[:-1].sum(), leaf)[0][:-1].double() for y, leaf in ((got, x), (want, wide))]
    torch.testing.assert_close(*slopes, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_results_round_as_torch_does(dtype):
    """Every 16-bit value, and the ties between them."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    values = torch.stack([values, (values + values.roll(1)) / 2, values * 1.001], 1).view(1, -1)
    values = F.pad(values, (0, 1))
    values[0, -1:].view(torch.int32).fill_(0x7FFFFFFF)  # a NaN that a carry would turn into zero
    got = group_sum(values, torch.tensor([1]), dtype)
    torch.testing.assert_close(got, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (1, 1), (17, 8), (20_000, 3)])
@on_the_host
def test_plans(threads, tokens, top_k, dtype):
    threads(5)
    ids = torch.randint(-dtype.is_signed, 6, (top_k, tokens), dtype=dtype).T
    for align, pad_empty in ((1, False), (8, False), (4, True)):
        arguments = (ids, 7, align, pad_empty, ids.numel() + 60)
        counts, *_ = layout = cpu.sort_routes(*arguments)
        torch.testing.assert_close(layout, reference.sort_routes(*arguments))
        arguments = (counts.cumsum(0), ids.numel(), ids.numel() + 60, align, pad_empty)
        torch.testing.assert_close(cpu.index_padding(*arguments), reference.index_padding(*arguments))


FAR = 2**30


@pytest.mark.parametrize("bad", [-2, 4, FAR])
@on_the_host
def test_a_bad_id_is_named(threads, bad):
    threads(3)
    ids = torch.zeros(20_000, 2, dtype=torch.int64)
    ids[-1, 1] = bad
    with pytest.raises(ValueError, match=rf"topk_ids\[19999, 1\] is {bad}"):
        ep_ops.make_plan(ids, 4)


@pytest.mark.parametrize("offsets", [[-1, 4], [3, 2], [2, 5], [2, FAR], [2**40, 4]], ids=str)
@on_the_host
def test_bad_offsets_are_named(offsets):
    rows, offsets = torch.ones(4, 3), torch.tensor(offsets)
    for call in (
        lambda: ep_ops.grouped_mm(rows, torch.ones(2, 3, 5), offsets),
        lambda: grouped_wgrad(Operand(rows), Operand(rows), offsets, rows.dtype),
        lambda: group_sum(rows, offsets, rows.dtype),
        lambda: ep_ops.pad_groups(rows, offsets, 4),
    ):
        with pytest.raises(ValueError, match=r"offsets\[\d\] is"):
            call()


@pytest.mark.parametrize(
    ("field", "value"),
    [("counts", FAR), ("counts", -1), ("offsets", FAR), ("offsets", -1), ("_route_of_row", FAR), ("_route_of_row", -1)],
)
@on_the_host
def test_a_plan_that_was_written_to_is_refused(field, value):
    case = make_case(holes=False)
    x, weights, w_in, w_out = (tensor.requires_grad_() for tensor in case.tensors.values())
    plan = ep_ops.make_plan(case.ids, 4)
    y = ep_ops.fused_moe(x, plan, weights, w_in, w_out)
    getattr(plan, field).data[1] = value
    for call in (lambda: ep_ops.fused_moe(x, plan, weights, w_in, w_out), y.sum().backward):
        with pytest.raises(ValueError, match="plan's tensors do not fit"):
            call()


@on_the_host
def test_the_row_movers_refuse_an_index_past_the_end():
    x, index = torch.ones(2, 3), torch.tensor([0, 2], dtype=torch.int32)
    for call in (
        lambda: cpu.gather(x, index[:, None], index),
        lambda: cpu.gather_sum(x, None, index[:, None], index),
        lambda: cpu.gather_sum(x, torch.ones(1, 1), index[:, None] * 0, index),
        lambda: cpu.combine_backward(x, x, torch.ones(2, 1), index[:, None], index),
    ):
        with pytest.raises(ValueError, match="plan's tensors do not fit"):
            call()


@on_the_host
def test_float64_results_and_gradients_of_narrower_operands():
    rows, weight, offsets = torch.ones(2, 3), torch.ones(1, 3, 2), torch.tensor([2])
    assert ep_ops.grouped_mm(rows, weight, offsets, out_dtype=torch.float64).tolist() == [[3, 3], [3, 3]]
    bias = torch.zeros(1, 2, dtype=torch.float64, requires_grad=True)
    ep_ops.grouped_mm(rows, weight, offsets, bias=bias).sum().backward()
    assert bias.grad.tolist() == [[2, 2]]


@on_the_host
def test_no_kernel_takes_another_dtype_for_one_of_its_own():
    plan, x = ep_ops.make_plan(torch.tensor([[0, 1], [1, -1]]), 2), torch.ones(2, 3, dtype=torch.complex64)
    ep_ops.dispatch(x.requires_grad_(), plan).backward(torch.full((4, 3), 1 + 2j))
    assert x.grad.tolist() == [[2 + 4j] * 3, [1 + 2j] * 3]
    with pytest.raises(ValueError, match=r"gather_sum takes no torch\.float8_e4m3fn"):
        cpu.gather_sum(torch.ones(4, 3).to(torch.float8_e4m3fn), None, plan._row_of_route, plan._route_of_row)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
def test_an_fp8_layer_against_the_reference(recipe):
    case = make_case(T=170, D=136, F=72, E=2, bias=True, dtype=torch.bfloat16)
    got = case.run(fused, fp8=recipe, plan={"align": 8})
    with ep_ops.backend("reference"):
        # Quantization itself costs 25 dB. A last bit of difference can tip a value over to the next FP8 number.
        assert_sqnr(got, case.run(fused, fp8=recipe), 45)


@on_each_width
@pytest.mark.parametrize(("width", "k"), [(1, 1), (7, 7), (33, 8), (256, 32), (70, 33)])
def test_top_k_is_that_of_a_stable_sort(width, k):
    special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-45, -1e-45, 1.0, -1.0])
    keys = torch.cat([special[torch.randint(len(special), (300, width))], torch.randn(300, width).mul(4).round()])
    for each in (keys, keys.T.contiguous().T, keys.bfloat16(), keys[:0], keys[300:].abs().byte()):
        assert torch.equal(cpu.stable_topk(each, k), reference.stable_topk(each, k))


@on_each_width
@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize(
    "block", [(1, 32), (128, 128), (32, 1), (-1, 1), (1, -1), (-1, -1), (5, 3), (2**30, 2**30)], ids=str
)
def test_fp8_blocks_of_any_shape_have_the_references_bytes(block, pow2):
    x = torch.randn(2, 131, 1100) * torch.logspace(-42, 30, 1100)
    x[1, 7, 5], x[1, 130, 600], x[0, :128, 128:256] = torch.nan, torch.inf, 0
    for each in (x, x.bfloat16()[0], x[:, :9].mT, x[:, :0]):
        fmt = Format("e4m3fn", *block, pow2)
        got, want = cpu.quantize(each, fmt), casts.quantize(each, fmt)
        torch.testing.assert_close(got[1], want[1], rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(
            *(data.view(torch.float8_e4m3fn).float() for data, _ in (got, want)), rtol=0, atol=0, equal_nan=True
        )


@on_each_form(torch.bfloat16, torch.float16)
@pytest.mark.parametrize("shape", SHAPES)
def test_fp32_weights_under_autocast_and_their_buffers(shape, dtype):
    mixed, rounded = mixed_case(dtype, **SHAPES[shape])
    want = in_fp64(rounded)
    for layout in ("dense", "transposed", "strided"):
        assert_near(stored(mixed, layout).run(torch.autocast("cpu", dtype)(fused)), want, dtype)
    buffers = tuple(torch.ones_like(mixed.tensors[name]) for name in WEIGHTS)
    accumulate(mixed, torch.autocast("cpu", dtype)(fused), buffers)
    assert_near(dict(zip(WEIGHTS, buffers, strict=True)), {name: 1 + 2 * want[name] for name in WEIGHTS}, dtype)
