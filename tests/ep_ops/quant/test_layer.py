"""A packed layer equals the same layer on its dequantized weights, on every backend."""

import functools

import pytest
import torch

import ep_ops
from bench.measure import Suite
from ep_ops import fp8, quant
from tests.support.gates import normed, separate, soft_capped
from tests.support.oracle import assert_near, fused
from tests.support.packed import STORED, adapted, frozen_case

GPT_OSS = ep_ops.Activation("swiglu", alpha=1.702, limit=7.0, up_bias=1.0, interleaved=True)


@pytest.mark.parametrize("name", STORED)
def test_every_format(backend, name):
    for dtype in (torch.float32, torch.bfloat16):
        case = frozen_case(name, 7, 64, 64, 2, dtype=dtype)
        assert_near(case.run(), case.expected(), dtype)


@pytest.mark.parametrize(
    ("pack", "options"),
    [
        ("mxfp4", {"activation": GPT_OSS, "bias": True, "dtype": torch.bfloat16}),
        ("nvfp4", {"activation": "relu2", "dtype": torch.float16}),
        ("int4", {"activation": soft_capped, "names": ("w_out",)}),
        ("int8", {"activation": normed, "names": ("w_in",), "bias": True}),
        (lambda weight: quant.quantize(weight.mT, "int4", block=8).mT, {}),
    ],
)
def test_other_activations_one_packed_weight_and_blocks_along_the_outputs(backend, pack, options):
    case = frozen_case(pack, 7, 96, 32, 2, **options)
    for recompute in (False, True):
        assert_near(case.run(recompute=recompute), case.expected(), options.get("dtype", torch.float32))


def test_int8_takes_any_width_and_no_tokens(backend):
    case = frozen_case("int8", 5, 21, 11, 2)
    assert_near(case.run(), case.expected(), torch.float32)
    assert frozen_case("int8", 0, 21, 11, 2).run()["x"].shape == (0, 21)


@pytest.mark.versions
@pytest.mark.parametrize(("backend", "dynamic"), [("cpu", True), ("triton", False)], indirect=["backend"])
def test_compiled(backend, dynamic):
    case = frozen_case("int4, zero point", 7, 32, 16, 2, ranks=(2, 3), activation=soft_capped)
    assert_near(case.run(torch.compile(adapted, fullgraph=True, dynamic=dynamic)), case.expected(), torch.float32)


@pytest.mark.parametrize(("activation", "op"), [(soft_capped, "moe_forward"), (normed, "gather_mm")])
def test_the_compiler_fuses_the_separate_ops_around_packed_weights(activation, op):
    case = frozen_case("nvfp4", activation=activation)
    assert_near(case.run(torch.compile(separate, fullgraph=True, backend="aot_eager")), case.expected(), torch.float32)
    step = functools.partial(separate, activation=activation, **case.weights)
    graphs = ep_ops.testing.capture(step, case.case.ids, *(t.requires_grad_() for t in case.case.tensors.values()))
    assert f"ep_ops.{op}" in graphs.forward and "grouped_mm" not in graphs.forward


@pytest.mark.parametrize("compiled", [False, True])
def test_no_weight_is_widened_in_memory(compiled):
    case = frozen_case("mxfp4", 4, 1024, 1024, 2)
    layer = torch.compile(fused, fullgraph=True) if compiled else fused
    case.run(layer)
    assert Suite(torch.device("cpu"), True).peak_mib(lambda: case.run(layer)) < 0.5  # one expert's codes take 1.5


def test_gradients_of_any_order_and_transforms():
    case = frozen_case("nf4", 3, 64, 64, 7, holes=False, dtype=torch.float64)
    x, weights = (case.case.tensors[name].requires_grad_() for name in ("x", "weights"))

    def layer(x, weights):
        return fused(case.case.ids, x, weights, **case.weights)

    # First, so that no later call may find anything of these levels.
    torch.func.grad(lambda x: torch.func.grad(lambda x: layer(x, weights).sum())(x).sum())(x)
    assert torch.autograd.gradcheck(layer, (x, weights), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, (x, weights), fast_mode=True)
    assert_near(torch.func.grad(lambda x: (layer(x, weights) * case.case.dy).sum())(x), case.run()["x"])


def test_autocast_sets_the_activations_dtype_and_explain_names_the_format():
    case = frozen_case("nf4")
    with torch.autocast("cpu", dtype=torch.bfloat16):
        got = case.run()
    assert got["y"].dtype == torch.bfloat16
    assert_near(got, case.expected(), torch.bfloat16)
    assert "the weights are packed, as nf4" in ep_ops.explain(fused, case.case.ids, **case.case.tensors, **case.weights)


def test_a_token_has_the_same_bits_in_any_batch(backend, poisoned_memory):
    case = frozen_case("mxfp4", 40, 64, 32, 2, ranks=(4, 4), dtype=torch.bfloat16)
    ids, given = case.case.ids, case.case.tensors | case.weights
    alone = adapted(ids[:1], **given | {name: given[name][:1] for name in ("x", "weights")})
    assert torch.equal(alone, adapted(ids, **given)[:1])


def test_packed_weights_do_not_go_with_fp8():
    case = frozen_case("int8")
    with pytest.raises(ValueError, match="w_in is packed, so it multiplies plain activations"):
        case.run(fp8="rowwise")
    case.weights["w_in"] = fp8.quantize(case.weights["w_in"].dequantize(), (1, -1))
    with pytest.raises(ValueError, match=r"w_out is packed.* nor a QuantizedTensor"):
        case.run()


@pytest.mark.versions
def test_a_compiled_quantize_stores_the_same_bytes():
    def pack_all(weight):
        return [pack(weight) for pack in STORED.values()]

    weight = torch.randn(3, 8, 64).bfloat16()
    compiled = torch.compile(pack_all, fullgraph=True, dynamic=True, backend="aot_eager")
    for got, want in zip(compiled(weight), pack_all(weight), strict=True):
        assert repr(got) == repr(want) and got.__tensor_flatten__() == want.__tensor_flatten__()
        assert all(torch.equal(getattr(got, name), getattr(want, name)) for name in want.__tensor_flatten__()[0])
