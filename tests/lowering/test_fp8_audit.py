"""The FP8 kernels, compiled for real GPUs at a real layer's sizes."""

import functools

import pytest
import torch

import ep_ops
from bench import kernels
from bench.audit import audit, record
from bench.tune import Case
from ep_ops import fp8
from ep_ops.lowering.triton.fp8 import quantize
from ep_ops.meta import fakes, fp8_recipe
from tests.lowering.triton import shapes
from tests.support.oracle import GPT_OSS, fused

INSTRUCTIONS = {"sm_90": r"QGMMA\S*E[45]M[32]", "sm_100": "UTCQMMA", "gfx942": r"v_mfma\w*_fp8", "sm_80": "HMMA"}
E, D, F = 64, 2048, 768


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def is_fp8_product(report):
    return bool(report.constants.get("METHOD"))


def check(reports, target, *, products, tiles_fill_an_instruction=True):
    reports = [report for report in reports if report.name.startswith("fp8_") or is_fp8_product(report)]
    assert {report.name for report in reports if is_fp8_product(report)} == products
    for report in reports:
        is_product = is_fp8_product(report)
        stores = not is_product and not {"row_data", "column_data"} <= report.constants.keys()  # both are None
        assert not report.faults(matmul=is_product and tiles_fill_an_instruction, mover=stores)
        if is_product and tiles_fill_an_instruction and report.constants["METHOD"] != "dequantized":
            assert report.count(INSTRUCTIONS[target]), report


def layer(tokens=8192):
    routing = empty(tokens, 8, dtype=torch.int64), empty(tokens, D), empty(tokens, 8, dtype=torch.float32)
    return *routing, empty(E, 2 * F, D), empty(E, D, F)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_blockwise_product_and_its_gradients(target):
    def product(rows, weight, offsets):
        return ep_ops.grouped_mm(rows, weight, offsets, fp8="blockwise")

    reports = audit(product, empty(65536, D), empty(E, D, D), empty(E, dtype=torch.int32), target=target)
    check(reports, target, products={"grouped_gemm_kernel", "fp8_wgrad_kernel"})


def test_hopper_promotes_a_rowwise_sum_to_fp32_at_each_step():
    def product(rows, weight, offsets):
        return ep_ops.grouped_mm(rows.detach(), weight.detach(), offsets, fp8="rowwise")

    reports = audit(product, empty(65536, D), empty(E, D, D), empty(E, dtype=torch.int32), target="sm_90")
    (gemm,) = [report for report in reports if report.name == "grouped_gemm_kernel"]
    accumulators = gemm.constants["BM"] * gemm.constants["BN"] // (32 * gemm.warps)  # a thread's
    assert gemm.count("FADD") >= accumulators


@pytest.mark.audit
@pytest.mark.versions
def test_blockwise_on_hopper():
    reports = audit(functools.partial(fused, fp8="blockwise"), *shapes.layer(), target="sm_90")
    check(reports, "sm_90", products={"grouped_gemm_kernel", "fp8_wgrad_kernel"})
    products = [report for report in reports if is_fp8_product(report)]
    assert [report.constants.get("EPILOGUE") for report in products].count(None) == 2 and len(products) == 6
    assert {report.constants["KIND"] for report in reports if report.name == "fp8_rows_kernel"} == {"rows"}
    for report in products:
        gathered = report.name == "grouped_gemm_kernel" and "route_of_row" not in report.constants
        assert sum(each.startswith("UTMALDG") for each in report.main_loop) == 2 - gathered, report
        # While one warp group promotes, another's MMAs run. Only the derivative has both in one program.
        assert report.resident == (1 if report.constants.get("EPILOGUE") == "differentiate" else 2), report
        assert report.resident * report.warps == 8


@pytest.mark.audit
@pytest.mark.versions
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_cast_that_fills_the_weight_cache(target):
    weight, fmt = empty(E, 2 * F, D), fp8_recipe.weights(fp8.Recipe("blockwise"))
    with record(target) as reports:
        quantize.quantize_both_ways(weight, fmt, *fakes.quantize(weight, fmt), *fakes.quantize(weight.mT, fmt))
    (report,) = reports
    assert "transposed_data" in report.operands and report.faults(mover=True) == []


def test_the_casts_of_a_blockwise_step():
    tokens, dim, hidden, experts, top_k = shape = kernels.DEFAULT_SHAPE
    weights = 3 * experts * hidden * dim

    def cached(inputs):
        ids, x, topk_weights, w_in, w_out = inputs
        with torch.device("meta"):
            module = ep_ops.nn.Experts(experts, dim, hidden, fp8="blockwise")
        module.w_in, module.w_out = torch.nn.Parameter(w_in), torch.nn.Parameter(w_out)
        module.refresh_fp8_cache()
        torch.autograd.grad(module(x, ids, topk_weights), (x, topk_weights, module.w_in, module.w_out), x)

    # Tokens and their gradients, once by rows and once for each route by columns. Each value takes a byte.
    rest = tokens * dim * (3 + 3 + (1 + top_k) + (2 + top_k))
    assert kernels.cast_bytes(shape, cached) == pytest.approx(4 * weights + rest, rel=0.03)
    assert kernels.cast_bytes(shape, cached) < 12e9
    assert kernels.cast_bytes(shape, Case(shape, fp8="blockwise").run) == pytest.approx(6 * weights + rest, rel=0.03)


@pytest.mark.audit
@pytest.mark.parametrize(
    ("target", "recipe", "mode", "activation"),
    [
        ("sm_90", "blockwise", "dynamic", "swiglu"),
        ("sm_90", fp8.Recipe("rowwise", grad_dtype=torch.float8_e5m2), "eager", GPT_OSS),
        pytest.param("sm_90", "mxfp8", "eager", "swiglu", marks=pytest.mark.versions),
        pytest.param("sm_100", "mxfp8", "eager", "swiglu", marks=pytest.mark.versions),
        ("sm_100", "blockwise", "eager", "swiglu"),
        ("gfx942", "blockwise", "eager", "swiglu"),
        ("gfx942", "rowwise", "eager", "relu2"),
        ("gfx942", "mxfp8", "eager", "swiglu"),
        ("sm_80", "blockwise", "eager", "swiglu"),
    ],
)
def test_a_layer(target, recipe, mode, activation):
    *routing, w_in, w_out = layer()
    w_in = empty(E, F, D) if activation == "relu2" else w_in
    reports = audit(
        lambda *args: fused(*args, activation=activation, fp8=recipe), *routing, w_in, w_out, target=target, mode=mode
    )
    check(reports, target, products={"grouped_gemm_kernel", "fp8_wgrad_kernel"})


@pytest.mark.audit
@pytest.mark.parametrize(("tokens", "block"), [(8, (128, 128)), (512, (128, 128)), (8192, (1, -1))])
def test_quantized_weights(tokens, block):
    def frozen(ids, x, weights, w_in, w_out):
        return fused(ids, x, weights, fp8.quantize(w_in, block), fp8.quantize(w_out, block))

    reports = audit(frozen, *layer(tokens), target="sm_90")
    check(reports, "sm_90", products={"grouped_gemm_kernel"}, tiles_fill_an_instruction=tokens > 8)
