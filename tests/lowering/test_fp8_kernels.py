"""The FP8 Triton kernels, in the interpreter, against the reference; and what selection says of them."""

import dataclasses
import functools
import re
import warnings
from unittest import mock

import pytest
import torch
import triton.language as tl

import ep_ops
from ep_ops import fp8
from ep_ops.lowering import select, target
from ep_ops.lowering.triton.launch import logged
from ep_ops.meta import formats, fp8_recipe
from ep_ops.testing._fake_gpu import pretend
from tests.ep_ops.fp8.support import E4M3, RECIPES, assert_equal, assert_sqnr, sqnr, wide_range
from tests.support.oracle import GPT_OSS, fused, make_case

# Sums in another order now and then tip a value over to the next FP8 number. Quantization itself is 25 dB or so.
AGREEMENT = 60


def on_gpu(name):
    return pretend(dataclasses.replace(target.KNOWN[name], processors=3))


def agree(case, gpu="sm_90", **options):
    with ep_ops.backend("reference"):
        want = case.run(fused, **options)
    with ep_ops.testing.interpret(), on_gpu(gpu):
        assert_sqnr(case.run(fused, **options), want, AGREEMENT)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_layer_of_several_tiles(name):
    agree(make_case(T=170, D=136, F=72, E=2, holes=False), fp8=name, plan={"align": 8})


@pytest.mark.parametrize(
    ("activation", "dtype", "tokens", "options"),
    [
        (GPT_OSS, torch.bfloat16, 40, {"fp8": "blockwise", "recompute": True}),
        ("relu2", torch.float16, 7, {"fp8": fp8.Recipe("rowwise", grad_dtype=torch.float8_e5m2)}),
        ("geglu", torch.float32, 7, {"fp8": fp8.Recipe(dtype=E4M3[1], grad_dtype=torch.float8_e5m2fnuz)}),
    ],
)
def test_activations_dtypes_and_biases(activation, dtype, tokens, options):
    agree(make_case(T=tokens, F=136, E=2, dtype=dtype, activation=activation, bias=True), **options)


def trained_swish(beta):
    return lambda pre: pre[:, :128] * torch.sigmoid(beta * pre[:, :128]) * pre[:, 128:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "features", "options", "epilogues"),
    [
        ("swiglu", 256, {"fp8": fp8.Recipe(grad_dtype=torch.float8_e5m2)}, {"activate", "differentiate"}),
        ("relu2", 136, {"plan": {"align": 16}}, {"activate", "differentiate"}),
        ("swiglu", 136, {}, {"activate"}),
        (GPT_OSS, 136, {}, {"activate"}),
    ],
)
def test_activation_and_quantization_in_the_epilogue(activation, features, options, epilogues):
    bias = "differentiate" not in epilogues
    case = make_case(T=170, D=144, F=features, E=2, dtype=torch.bfloat16, activation=activation, bias=bias)
    with logged() as launches:
        agree(case, **{"fp8": "blockwise"} | options)
    assert {each.options.get("EPILOGUE") for each in launches} - {None, "store"} == epilogues


def test_a_frozen_weight_whose_up_columns_start_off_a_16_byte_boundary():
    case = make_case(T=80, D=128, F=24, E=1, K=1, dtype=torch.bfloat16)
    case.tensors["w_in"] = fp8.quantize(case.tensors["w_in"].mT.contiguous(), (128, 128)).mT
    want = fused(case.ids, **case.tensors, fp8="blockwise")
    with ep_ops.testing.interpret(), pretend(target.KNOWN["sm_100"]), logged() as launches:
        assert sqnr(fused(case.ids, **case.tensors, fp8="blockwise"), want) > AGREEMENT
    assert [each.options["B_TMA"] for each in launches if each.options.get("EPILOGUE") == "activate"] == ["none"]


def test_the_epilogue_gives_a_trained_vectors_gradient():
    case, grads = make_case(T=170, D=32, F=128, E=2, dtype=torch.bfloat16), []
    for context in (ep_ops.backend("cpu"), ep_ops.testing.interpret()):
        beta = torch.linspace(0.5, 2, 128).requires_grad_()
        with context, logged() as launches:
            y = fused(case.ids, **case.tensors, activation=trained_swish(beta), fp8="blockwise")
            y.backward(case.tensors["x"])
        grads.append(beta.grad)
    assert sqnr(*grads) > AGREEMENT and any(each.options.get("EPILOGUE") == "differentiate" for each in launches)


@pytest.mark.parametrize("name", RECIPES)
def test_the_cache_holds_the_bytes_of_each_direction(name):
    experts = ep_ops.nn.Experts(2, 136, 72, fp8=name)
    weight, fmt = experts.w_in.detach(), formats.encode(fp8_recipe.weights(fp8.Recipe(name)))
    want = [*torch.ops.ep_ops.quantize(weight, fmt, "auto"), *torch.ops.ep_ops.quantize(weight.mT, fmt, "auto")]
    got = [torch.zeros_like(part) for part in want]
    with ep_ops.testing.interpret(), logged() as launches:
        torch.ops.ep_ops.quantize_both_ways(weight, fmt, *got, "triton")
    assert all(map(torch.equal, got, want)) and len(launches) == (1 if name == "blockwise" else 2)


def test_mxfp8_warns_where_the_hardware_does_not_scale():
    def choose(gpu, name):
        fmt = fp8_recipe.activations(fp8.Recipe(name))
        select._choose.__wrapped__(
            "grouped_mm", "triton", torch.device("cuda"), target.KNOWN[gpu], (), ((fmt, fmt),), None
        )

    with pytest.warns(UserWarning, match="gains no speed from FP8.* sm_90 cannot apply scales of 32.* 'blockwise'"):
        choose("sm_90", "mxfp8")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        choose("sm_90", "blockwise")
        choose("sm_100", "mxfp8")


@pytest.mark.parametrize("name", ["rowwise", "mxfp8"])
def test_hardware_without_fp8_multiplies_the_same_values(name):
    agree(make_case(T=20, D=72, E=2), "sm_80", fp8=name)


def dot_scaled(left, a_exponents, a_format, right, b_exponents, b_format, acc):
    """The instruction by its definition, which the interpreter lacks."""

    def widened(values, exponents):
        scale = tl.exp2(exponents.to(tl.float32) - 127.0)[:, :, None]
        return tl.reshape(tl.reshape(values.to(tl.float32), [*exponents.shape, 32]) * scale, values.shape)

    if b_format == "e2m1":
        assert (left.dtype, a_exponents, a_format) == (tl.bfloat16, None, "bf16")
        codes = tl.trans(right).to(tl.int32)
        codes = tl.interleave(codes & 15, codes >> 4)
        size = tl.where(codes & 6 == 0, (codes & 1) * 0.5, (1 + (codes & 1) * 0.5) * (1 << (codes >> 1 & 3)) / 2)
        return tl.dot(left.to(tl.float32), tl.trans(widened(tl.where(codes > 7, -size, size), b_exponents)), acc)
    names = {"e4m3": tl.float8e4nv, "e5m2": tl.float8e5}
    assert (left.dtype, right.dtype) == (names[a_format], names[b_format])
    return tl.dot(widened(left, a_exponents), tl.trans(widened(tl.trans(right), b_exponents)), acc)


def test_the_scaled_dot_gets_the_right_exponents():
    with mock.patch.object(tl, "dot_scaled", mock.Mock(side_effect=dot_scaled)) as instruction:
        agree(make_case(T=40, D=168, E=2), "sm_100", fp8=fp8.Recipe("mxfp8", grad_dtype=torch.float8_e5m2))
    assert instruction.called


@pytest.mark.parametrize(
    ("a_block", "b_block"),
    [((1, 128), (128, 128)), ((1, -1), (64, 1)), ((4, 32), (-1, 24)), ((-1, -1), (-1, -1)), ((-1, 1), (24, 5))],
)
def test_mm_with_any_blocks(a_block, b_block):
    a, b = fp8.quantize(wide_range(150, 19).mT, a_block), fp8.quantize(wide_range(150, 70), b_block)
    want = a.dequantize().double() @ b.dequantize().double()
    assert sqnr(fp8.mm(a, b, out_dtype=torch.float32), want) > 110
    with ep_ops.testing.interpret():
        assert sqnr(fp8.mm(a, b, out_dtype=torch.float32), want) > 110
        assert sqnr(fp8.mm(a, b), want) > 45  # bf16


@pytest.mark.parametrize("dtype", [*E4M3, torch.float8_e5m2, torch.float8_e5m2fnuz])
def test_every_byte_widens_exactly(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)[:, None]
    a, one = (fp8.QuantizedTensor(q, torch.ones(1, 1), (-1, -1)) for q in (codes, torch.ones(1, 1).to(dtype)))
    with ep_ops.testing.interpret(), on_gpu("sm_80"):
        got = fp8.mm(a, one, out_dtype=torch.float32)
    torch.testing.assert_close(got, codes.float(), rtol=0, atol=0, equal_nan=True)


def test_rows_past_two_to_the_31_bytes():
    data = torch.empty(2**19 + 1, 4096, dtype=torch.uint8)[:: 2**19, :32].view(torch.float8_e4m3fn)
    data.copy_(torch.tensor([[1.0], [2.0]]))
    a, b = fp8.QuantizedTensor(data, torch.ones(2, 1), (1, -1)), fp8.quantize(torch.ones(32, 1), (-1, 1))
    with ep_ops.testing.interpret():
        assert fp8.mm(a, b).tolist() == [[32], [64]]


@pytest.mark.long
@pytest.mark.versions
def test_inductor_inlines_the_same_kernels():
    case = make_case(T=9, E=2)
    with ep_ops.testing.interpret():
        want = case.run(fused, fp8="rowwise")
        assert_equal(case.run(torch.compile(fused, fullgraph=True, dynamic=True), fp8="rowwise"), want)


def _arguments():
    case = make_case(D=64, F=32, dtype=torch.bfloat16)
    return case.ids, *(tensor.requires_grad_() for tensor in case.tensors.values())


@pytest.mark.parametrize(
    ("gpu", "name", "words"),
    [
        ("cpu", "blockwise", "e4m3fn values are multiplied in higher precision"),
        ("sm_80", "blockwise", "sm_80 cannot multiply e4m3fn, so the quantized values are multiplied in higher"),
        ("sm_90", "mxfp8", "e4m3fn on FP8 matrix instructions"),
        ("sm_100", "mxfp8", "e4m3fn on the FP8 scaled dot"),
        ("gfx942", "rowwise", "e4m3fnuz on FP8 matrix instructions"),
    ],
)
def test_explain_names_the_format_and_the_method(gpu, name, words):
    case = make_case(T=1, E=1, K=1, holes=False)
    if gpu == "cpu":
        assert words in ep_ops.explain(fused, case.ids, **case.tensors, fp8=name)
    else:
        choices = []
        with select.observe(choices.append):
            ep_ops.testing.capture(
                functools.partial(fused, fp8=name), case.ids, *case.tensors.values(), stage="lowered", target=gpu
            )
        assert any(words in choice.reason for choice in choices)


def test_the_lowering_follows_the_target():
    graphs = ep_ops.testing.capture(
        lambda *args: fused(*args, fp8="blockwise"), *_arguments(), stage="lowered", target="gfx942"
    )
    assert (graphs.forward.count("METHOD='native'"), graphs.backward.count("fp8_wgrad_kernel")) == (2, 2)
    assert "e4m3fnuz" in graphs.forward and not re.search(r"ep_ops\.(?!opaque_assert)", str(graphs))


@pytest.mark.parametrize("name", RECIPES)
def test_no_host_read(name):
    ep_ops.testing.assert_no_host_read(lambda *args: fused(*args, fp8=name), *_arguments())
