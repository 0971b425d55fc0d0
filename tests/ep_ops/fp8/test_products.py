"""``fp8.mm``, and ``grouped_mm`` and ``fused_moe`` with a recipe, on one rank."""

import dataclasses
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ep_ops
from ep_ops import fp8
from tests.ep_ops.fp8.support import E4M3, RECIPES, assert_equal, assert_sqnr, sqnr
from tests.support.gates import swiglu, unfused
from tests.support.oracle import GPT_OSS, fused, make_case

SHAPES = [
    (2, 512, 128),
    (2, 5120, 1280),
    (3, 2048, 2048),
    (4, 3584, 640),
    (13, 8704, 8576),
    (26, 18944, 1664),
    (67, 6656, 1408),
]
BLOCKS = {"rowwise": (-1, 1), "blockwise": (128, 128), "mxfp8": (32, 1)}  # inner, and a weight's outer


@pytest.mark.parametrize(("shape", "dtype"), list(zip(SHAPES, itertools.cycle(E4M3))), ids=str)
def test_blockwise_mm_reaches_28_db(shape, dtype):
    M, N, K = shape
    a, b = torch.randn(M, K), torch.randn(N, K)
    got = fp8.mm(fp8.quantize(a, (1, 128), dtype=dtype), fp8.quantize(b, (128, 128), dtype=dtype).mT)
    assert got.dtype == torch.bfloat16 and sqnr(got, a @ b.T) >= 28


def grouped(rows, weight, offsets, dy, bias=None, **options):
    leaves = {"rows": rows, "weight": weight, **({} if bias is None else {"bias": bias})}
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in leaves.items()}
    out = ep_ops.grouped_mm(offsets=offsets, **leaves, **options)
    return {"out": out.detach(), **dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), dy), strict=True))}


@pytest.mark.parametrize("dtype", E4M3)
def test_blockwise_grouped_mm_reaches_27_26_26_db(dtype):
    operands = torch.randn(700, 384), torch.randn(4, 384, 256), torch.tensor([300, 300, 301, 690])
    dy = torch.randn(700, 256)
    want = grouped(*operands, dy)
    got = grouped(*(t.bfloat16() for t in operands[:2]), operands[2], dy.bfloat16(), fp8=fp8.Recipe(dtype=dtype))
    for name, least in (("out", 27), ("rows", 26), ("weight", 26)):
        assert sqnr(got[name], want[name]) >= least


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_each_product_has_the_blocks_of_its_recipe(backend, name, transposed):
    (inner, outer), ends = BLOCKS[name], [3, 3, 140]
    rows, dy, bias = torch.randn(145, 130), torch.randn(145, 40), torch.randn(3, 40)
    weight = torch.randn(3, 40, 130).mT if transposed else torch.randn(3, 130, 40)
    rows[140:] = dy[140:] = torch.nan
    recipe = fp8.Recipe(name, grad_dtype=torch.float8_e5m2)
    got = grouped(rows, weight, torch.tensor(ends), dy, bias, fp8=recipe)

    def rounded(x, block, dtype=torch.float8_e4m3fn):
        return fp8.quantize(x, block, dtype=dtype, pow2_scale=name == "mxfp8").dequantize()

    want = {key: torch.zeros_like(value) for key, value in got.items()}
    with ep_ops.backend("reference"):
        for group, part in enumerate(map(slice, [0, *ends], ends)):
            x, w, g = rows[part], weight[group], dy[part]
            want["out"][part] = rounded(x, (1, inner)) @ rounded(w, (inner, outer)) + bias[group]
            want["rows"][part] = rounded(g, (1, inner), recipe.grad_dtype) @ rounded(w.T, (inner, outer))
            want["weight"][group] = rounded(x, (inner, 1)).T @ rounded(g, (inner, 1), recipe.grad_dtype)
            want["bias"][group] = g.sum(0)
    assert_sqnr(got, want, 110)
    assert got["weight"].stride() == weight.stride() and not got["weight"][1].any()


@pytest.mark.parametrize("name", RECIPES)
def test_a_layer_reaches_21_db(name):
    case = make_case(T=200, D=256, F=160, dtype=torch.bfloat16)
    want = dataclasses.replace(case, tensors={k: v.float() for k, v in case.tensors.items()}).run(fused)
    for dtype in E4M3:
        assert_sqnr(case.run(fused, fp8=fp8.Recipe(name, dtype=dtype)), want, 21)
    for activation in (swiglu, unfused(swiglu)):
        assert_sqnr(dataclasses.replace(case, activation=activation).run(fused, fp8=name), want, 21)


@pytest.mark.parametrize("activation", ["geglu", "relu2", "gelu", dataclasses.replace(GPT_OSS, limit=7.0)])
def test_other_activations_and_biases_against_the_loop(activation):
    case = make_case(T=40, D=64, F=48, activation=activation, bias=True)
    assert_sqnr(case.run(fused, fp8="blockwise"), case.expected(), 21)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("activation", ["swiglu", swiglu, unfused(swiglu)])
def test_results_depend_neither_on_align_nor_on_recompute(name, activation):
    case = make_case(T=60, bias=True, activation=activation)
    want = case.run(fused, fp8=name)
    assert_sqnr(case.run(fused, fp8=name, plan={"align": 48, "pad_empty": True}), want, 120)  # sums differ in order
    assert_equal(case.run(fused, fp8=name, recompute=True), want)


@pytest.mark.parametrize("name", RECIPES)
def test_one_expert_never_changes_another(backend, name):
    case = make_case(T=12, E=3, K=1, holes=False)
    mine = case.ids[:, 0] == 1
    want = case.run(fused, fp8=name)
    case.tensors["x"][~mine] *= 1e6
    case.tensors["w_in"][0], case.dy[case.ids[:, 0] == 2] = torch.nan, torch.inf
    got = case.run(fused, fp8=name)
    for key in want:
        part = 1 if key.startswith("w_") else mine
        assert torch.equal(got[key][part], want[key][part]), key


@pytest.mark.parametrize("name", RECIPES)
def test_zeros_tiny_values_padding_and_idle_experts_stay_finite(backend, name):
    case = make_case(T=4, E=4, K=1)
    case.ids[:, 0], case.tensors["weights"][:] = torch.tensor([0, 1, 1, 2]), 1
    case.tensors["x"][0], case.tensors["x"][1], case.tensors["w_out"][2], case.dy[2] = 0, 1e-40, 0, 1e-35
    got = case.run(fused, fp8=name, plan={"align": 128})
    assert all(value.isfinite().all() for value in got.values())
    assert not any(part.any() for part in (got["y"][0], got["y"][3], got["w_in"][0], got["w_in"][3], got["w_out"][3]))


@pytest.mark.parametrize("sizes", [{"T": 0}, {"K": 0}, {"F": 0}, {"D": 0}])
@pytest.mark.parametrize("name", ["rowwise", "mxfp8"])
def test_sizes_of_zero(backend, name, sizes):
    case = make_case(**{"T": 3, "E": 2, **sizes}, bias=True)
    assert_sqnr(case.run(fused, fp8=name), case.expected(), 110)


@pytest.mark.parametrize("name", RECIPES)
def test_quantized_weights_are_frozen_and_the_input_gradient_uses_their_values(backend, name):
    (inner, outer), pow2 = BLOCKS[name], name == "mxfp8"
    x, dy = torch.randn(9, 160, requires_grad=True), torch.randn(9, 136)
    weight = torch.nn.Parameter(fp8.quantize(torch.randn(1, 136, 160), (outer, inner), pow2_scale=pow2))
    out = ep_ops.grouped_mm(x, weight.mT, torch.tensor([9]))
    out.backward(dy)
    x_q, dy_q = (fp8.quantize(t, (1, inner), pow2_scale=pow2).dequantize() for t in (x, dy))
    values = weight.dequantize()[0]
    assert weight.grad is None and sqnr(out, x_q @ values.T) > 110 and sqnr(x.grad, dy_q @ values) > 110


@pytest.mark.parametrize("name", RECIPES)
def test_a_layer_on_quantized_weights(name):
    case = make_case(T=40, D=64, F=48)
    want, (inner, outer) = case.run(fused, fp8=name), BLOCKS[name]
    frozen = {
        k: fp8.quantize(case.tensors.pop(k), (outer, inner), pow2_scale=name == "mxfp8") for k in ("w_in", "w_out")
    }
    got = case.run(fused, **frozen)
    assert torch.equal(got["y"], want["y"])
    assert_sqnr(got, {key: want[key] for key in got}, 21)


def test_backward_keeps_fp8_tokens_and_the_pre_activation():
    case, saved = make_case(T=64, D=128, F=16, dtype=torch.bfloat16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        case.run(fused, fp8="blockwise")
    large = [(tuple(t.shape), t.dtype) for t in saved if t.dim() == 2 and t.shape[1] > 2]
    assert large == [((128, 32), torch.bfloat16), ((64, 128), torch.uint8)]


@pytest.mark.parametrize("needed", ["x", "weights", "w_in", "w_out", "b_in", "b_out"])
def test_one_gradient_at_a_time(needed):
    case = make_case(bias=True)
    want = case.run(fused, fp8="rowwise")[needed]
    leaf = case.tensors[needed].requires_grad_()
    fused(case.ids, **case.tensors, fp8="rowwise").backward(case.dy)
    assert torch.equal(leaf.grad, want)


def test_autocast_quantizes_the_weights_as_they_are():
    case = make_case()
    with torch.autocast("cpu", torch.bfloat16):
        got = case.run(fused, fp8="blockwise")
    case.tensors["x"] = case.tensors["x"].bfloat16()
    assert got["y"].dtype == torch.bfloat16 and got["w_in"].dtype == torch.float32
    assert_equal({**got, "x": got["x"].bfloat16()}, case.run(fused, fp8="blockwise"))


def test_flops_are_those_of_the_unquantized_layer():
    for activation in ("swiglu", swiglu, unfused(swiglu)):
        totals = []
        for recipe in (None, "mxfp8"):
            with FlopCounterMode(display=False) as counter:
                make_case(activation=activation).run(fused, fp8=recipe)
            totals.append(counter.get_total_flops())
        assert totals[0] == totals[1] > 0


@pytest.mark.parametrize("activation", ["swiglu", pytest.param(swiglu, marks=pytest.mark.versions), unfused(swiglu)])
def test_compiled_with_dynamic_shapes_and_a_checkpoint(activation):
    def layer(*args, **options):
        return checkpoint(fused, *args, **options, fp8="blockwise", use_reentrant=False)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (13, 30):
        case = make_case(T=tokens, bias=True, activation=activation)
        with torch._dynamo.config.patch(error_on_recompile=tokens == 30):
            assert_equal(case.run(compiled), case.run(fused, fp8="blockwise"))


def test_bad_arguments():
    case, q = make_case(), fp8.quantize(torch.ones(4, 6), (1, 2))
    for error, message, call in [
        (ValueError, "recipe is 'int8'; use 'rowwise'", lambda: case.run(fused, fp8="int8")),
        (TypeError, "fp8 must be .* but it is True", lambda: case.run(fused, fp8=True)),
        (ValueError, "grad_dtype is torch.float16", lambda: fp8.Recipe(grad_dtype=torch.float16)),
        (ValueError, "x is torch.float64", lambda: make_case(dtype=torch.float64).run(fused, fp8="mxfp8")),
        (TypeError, "b must be a QuantizedTensor", lambda: fp8.mm(q, torch.ones(6, 4))),
        (ValueError, "b has 4 rows, but the width of a is 6", lambda: fp8.mm(q, q)),
        (ValueError, "out_dtype is torch.int32", lambda: fp8.mm(q, q.mT, out_dtype=torch.int32)),
        (ValueError, "weight must have shape", lambda: ep_ops.grouped_mm(torch.ones(2, 4), q, torch.tensor([2]))),
    ]:
        with pytest.raises(error, match=message):
            call()
    x = case.tensors["x"].requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(fused(case.ids, **case.tensors, fp8="mxfp8").sum(), x, create_graph=True)


def test_bad_offsets_are_an_error(backend):
    with pytest.raises((ValueError, RuntimeError), match="offsets must not"):
        ep_ops.grouped_mm(torch.ones(4, 8), torch.ones(2, 8, 8), torch.tensor([3, 9]), fp8="blockwise")


@pytest.mark.parametrize("activation", [swiglu, unfused(swiglu)])
def test_a_compiled_callable_saves_the_tokens_and_not_their_rows(activation):
    case = make_case(T=13, D=24, activation=swiglu)
    arguments = case.ids, *(tensor.requires_grad_() for tensor in case.tensors.values())
    graphs = ep_ops.testing.capture(fused, *arguments, kwargs={"activation": activation, "fp8": "blockwise"})
    saved = [line.partition(": ")[2] for line in graphs.backward.splitlines() if " = " not in line]
    assert "f32[13, 24]" in saved and "f32[26, 24]" not in saved
