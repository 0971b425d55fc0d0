"""The machine code of every kernel, as eager calls and Inductor launch it, at production shapes."""

import functools
import re

import pytest
import torch

import ep_ops
from bench import kernels, tune
from bench.audit import MODES, audit, record
from ep_ops.lowering.target import KNOWN
from tests.lowering.triton.shapes import layer, meta
from tests.support.gates import normed, separate, soft_capped
from tests.support.oracle import fused

MOVERS = {"gather_kernel", "gather_sum_kernel", "combine_backward_kernel"}
PRODUCTS = {"grouped_gemm_kernel", "grouped_wgrad_kernel"}
PLANNERS = {"count_routes_kernel", "scan_chunks_kernel", "lay_out_groups_kernel", "place_routes_kernel"}
GPT_OSS = ep_ops.Activation("swiglu", alpha=1.702, limit=7.0, up_bias=1.0, interleaved=True)


def with_a_vector(ids, x, weights, w_in, w_out, beta):
    def swish(pre):
        gate, up = pre.chunk(2, 1)
        return gate * torch.sigmoid(beta * gate) * up

    return fused(ids, x, weights, w_in, w_out, activation=swish)


VARIANTS = {
    "narrow experts": (fused, layer(24576, 1536, 256)),
    "64 rows an expert": (fused, layer(1024)),
    "decode": (fused, layer(8, grad=False)),
    "fp32": (fused, layer(4096, 1024, 512, 32, dtype=torch.float32)),
    "fp16": (fused, layer(dtype=torch.float16)),
    "gpt-oss": (functools.partial(fused, activation=GPT_OSS), layer(16384, 2880, 2880, 32, 4, bias=True)),
    "geglu, training": (functools.partial(fused, activation="geglu"), layer()),
    "a trained vector": (with_a_vector, (*layer(), torch.empty(1024, device="meta", requires_grad=True))),
    "geglu": (functools.partial(fused, activation="geglu"), layer(dtype=torch.float16, grad=False)),
}


def step(ids, x, weights, w_in, w_out):
    """The fused layer, and the row movers that only the composed form uses."""
    plan = ep_ops.make_plan(ids, w_in.shape[0])
    return ep_ops.fused_moe(x, plan, weights, w_in, w_out), ep_ops.combine(ep_ops.dispatch(x, plan), plan, weights)


def faults(report):
    c, gpu = report.constants, report.target
    # Tensor cores have no exact fp32 product, 16 rows are too few for wgmma, and one column is no matrix.
    matmul = report.name in PRODUCTS and c["BM"] >= 64 and c["N"] > 1 and report.count("[HQ]G?MMA|UTC|v_mfma") > 0
    found = report.faults(matmul=matmul, mover=report.name in MOVERS and c["D"] > 1)
    if report.name == "grouped_gemm_kernel" and report.grid and report.grid[0] > gpu.processors * report.resident:
        found.append(f"{report} launches {report.grid[0]} persistent programs, and {report.resident} fit a processor")
    return found


def loads_through_tma(report):
    """Each operand that is not gathered. On sm_100, a GEMM gathers through it too."""
    wgrad = report.name == "grouped_wgrad_kernel"
    gathered = report.constants["GATHERED"] != "" if wgrad else "route_of_row" not in report.constants
    by_threads = gathered and (wgrad or report.target.name == "sm_90")
    descriptors = set(re.findall(r"ttng\.async_tma_(?:copy_global_to_local|gather) (%\w+)", report.ir))
    assert len(descriptors) == 2 - by_threads and report.count("UTMALDG") and min(report.buffers) >= 3, report


def on_hopper(report):
    loads_through_tma(report)
    assert 0 < len(report.main_loop) <= 170, report
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x0" not in report.main_loop, f"{report} waits for each step's MMAs"
    if report.name == "grouped_gemm_kernel":
        assert len(report.matmul_loops) == 1, f"{report} drains its pipeline after each tile"
    if report.constants.get("EPILOGUE") == "differentiate":
        # The epilogue has no load of the pre-activation before its last store. Those after it are the next tile's.
        epilogue = report.ir.partition("ttng.warp_group_dot ")[2]
        loads = [each.start() for each in re.finditer(r"tt\.load .* tensor<128x\d+x", epilogue)]
        assert loads and min(loads) > epilogue.rindex("tt.store"), report


def on_blackwell(report):
    loads_through_tma(report)
    if report.name == "grouped_gemm_kernel":
        assert "ttg.warp_specialize" in report.ir and report.count("USETMAXREG"), report
        assert re.search(r"ttng\.tmem_alloc.* !ttg\.memdesc<2x128x\d+xf32", report.ir), f"{report} has one accumulator"
        # Four warps share the gather of a tile's 128 tokens, and an instruction takes four.
        assert report.count(r"UTMALDG\S*GATHER4") == (0 if "route_of_row" in report.constants else 8), report


def on_mi300(report):
    assert report.count("v_mfma_f32_16x16") and not report.count("v_mfma_f32_32x32"), report
    dropped = not report.grid and torch.__version__.startswith("2.11.")  # its Inductor does not pass kpack on
    assert (report.options.kpack, report.constants["CHIPLETS"]) == (1 if dropped else 2, 8), report


FORMS = {"sm_90": on_hopper, "sm_100": on_blackwell, "gfx942": on_mi300}


def check_step(target, mode):
    reports = audit(step, *layer(), target=target, mode=mode)
    assert {report.name for report in reports} >= MOVERS | PRODUCTS | PLANNERS | {"schedule_kernel"}
    products = [report for report in reports if report.name in PRODUCTS]
    assert [fault for report in reports for fault in faults(report)] == []
    assert [fault for report in products for fault in report.faults(matmul=True)] == []
    if target in FORMS:
        for report in products:
            FORMS[target](report)


EVERY_RUN = [("sm_90", "eager")]
EVERY_VERSION = [*((target, "eager") for target in FORMS), ("sm_90", "static"), ("gfx942", "static")]
# Inductor launches the same kernels with other integer arguments, which the remaining cases cover on each target.
LEFT_OUT = [("sm_80", "static"), ("sm_100", "static"), ("gfx942", "dynamic")]


@pytest.mark.parametrize(
    ("target", "mode"),
    [
        pytest.param(
            target,
            mode,
            marks=[pytest.mark.audit] * ((target, mode) not in EVERY_RUN)
            + [pytest.mark.versions] * ((target, mode) in EVERY_VERSION),
        )
        for target in KNOWN
        for mode in MODES
        if (target, mode) not in LEFT_OUT
    ],
)
def test_training_step(target, mode):
    check_step(target, mode)


@pytest.mark.audit
@pytest.mark.parametrize(
    ("variant", "target"),
    [(variant, "sm_90") for variant in VARIANTS if variant != "fp16"]  # "geglu" is in fp16 too
    + [("decode", target) for target in ("sm_80", "sm_100", "gfx942")]
    + [
        ("fp16", "sm_100"),
        ("gpt-oss", "sm_100"),
        ("geglu, training", "sm_100"),
        ("fp32", "gfx942"),
        ("gpt-oss", "gfx942"),
    ],
)
def test_other_shapes_and_activations(variant, target):
    fn, args = VARIANTS[variant]
    reports = audit(fn, *args, target=target)
    assert [fault for report in reports for fault in faults(report)] == []
    if variant != "fp32":
        assert all(report.count("[HQ]G?MMA|UTC|v_mfma") for report in reports if report.name in PRODUCTS)


@pytest.mark.audit
@pytest.mark.parametrize(
    ("function", "activation", "mode", "target"),
    [(fused, soft_capped, "eager", target) for target in KNOWN if target != "sm_90"]
    + [(separate, activation, "static", "sm_90") for activation in (soft_capped, normed)],
)
def test_a_users_own_activation(function, activation, mode, target):
    reports = audit(functools.partial(function, activation=activation), *layer(), target=target, mode=mode)
    assert sum("tanh" in report.constants.get("ACTIVATION", "") for report in reports) == 2 * (
        activation is soft_capped
    )
    assert [fault for report in reports for fault in faults(report)] == []
    assert [fault for report in reports if report.name in PRODUCTS for fault in report.faults(matmul=True)] == []


@pytest.mark.audit
@pytest.mark.parametrize("mode", ["eager", "static"])
def test_what_an_activation_rounds_is_first_computed_as_torch_computes_it(mode):
    def quantized(pre):
        gate, up = pre.chunk(2, 1)
        return (gate * 0.7 + 0.5).floor() * (up / 49).floor() * up.exp2()

    step = functools.partial(fused, activation=quantized)
    reports = audit(step, *layer(1, 64, 64, 8, grad=False), target="sm_90", mode=mode)
    (ptx,) = [report.ptx for report in reports if "floor" in report.constants.get("ACTIVATION", "")]
    assert "div.rn.f32" in ptx and "div.full.f32" not in ptx
    addends = re.findall(r"fma\.rn\.f32\s.*, 0f3F333333, (\w+);", ptx)  # of 0.7 times the gate
    assert set(addends) == {"0f00000000"}


@pytest.mark.audit
@pytest.mark.parametrize(
    ("target", "mode", "tokens", "top_k", "ranks", "room"),
    [(target, "eager", 65536, 8, 8, (None, None)) for target in KNOWN]
    + [(target, "eager", 4096, 6, 1024, (30, 30)) for target in ("sm_90", "gfx942")]
    + [
        ("sm_90", "eager", 4096, 1024, 2, (None, 4096)),
        ("sm_90", "eager", 0, 0, 2, (0, 0)),
        ("sm_90", "static", 1, 1, 1, (1, 1)),
        ("sm_90", "dynamic", 4096, 8, 8, (5120, 4096)),
    ],
)
def test_a_plan_across_ranks(target, mode, tokens, top_k, ranks, room):
    def plan(ids, ends):
        sent = torch.ops.ep_ops.plan_sends(ids, 4 * ranks, ranks, ranks - 1, *room, "triton")
        return *sent, *torch.ops.ep_ops.plan_received(ids, ends, 4 * ranks, ranks - 1, 1, False, ids.numel(), "triton")

    inputs = meta(tokens, top_k, dtype=torch.int64), meta(ranks, dtype=torch.int64)
    reports = audit(plan, *inputs, target=target, mode=mode)
    assert {report.name for report in reports} >= {"count_sends_kernel", "place_sends_kernel", "count_sources_kernel"}
    assert [fault for report in reports for fault in report.faults()] == []


@pytest.mark.audit
def test_rows_that_are_not_aligned_fit_the_registers():
    assert [fault for report in audit(fused, *layer(D=4100, F=1028), target="sm_90") for fault in report.faults()] == []


@pytest.mark.audit
@pytest.mark.versions
def test_a_derivative_of_one_step_compiles_for_blackwell():
    reports = audit(fused, *layer(4096, 64, 32, 8, 2), target="sm_100")
    assert "differentiate" in {report.constants.get("EPILOGUE") for report in reports}
    assert [fault for report in reports for fault in faults(report)] == []


@pytest.mark.long
@pytest.mark.versions
def test_inductor_can_launch_an_activation_that_has_a_string_argument():
    def scaled_gelu(pre):
        return torch.nn.functional.gelu(pre[:, :64], approximate="tanh") * pre[:, 64:] * 1.5

    step = functools.partial(fused, activation=scaled_gelu)
    reports = audit(step, *layer(1, 64, 64, 8, grad=False), target="sm_90", mode="static")
    assert any("approximate=tanh" in report.constants.get("ACTIVATION", "") for report in reports)


@pytest.mark.audit
@pytest.mark.parametrize("target", KNOWN)
def test_bias_gradient_and_fp8_rows(target):
    def rows_and_bias(ids, x, weight, bias):
        plan = ep_ops.make_plan(ids, 128)
        rows = ep_ops.dispatch(x, plan)
        return rows, ep_ops.grouped_mm(rows.to(weight.dtype), weight, plan.offsets, bias=bias)

    ids, x, _, w_in, _, b_in, _ = layer(bias=True, grad=False)
    reports = audit(rows_and_bias, ids, x.to(torch.float8_e4m3fn), w_in.mT, b_in.requires_grad_(), target=target)
    assert "group_sum_kernel" in {report.name for report in reports}
    assert [fault for report in reports for fault in faults(report)] == []


@pytest.mark.audit
@pytest.mark.versions
def test_a_weight_gradient_without_a_gather_is_one_flat_loop():
    rows, offsets = meta(262144, 4096, grad=False), meta(128, dtype=torch.int32)
    reports = audit(ep_ops.grouped_mm, rows, meta(128, 4096, 1024), offsets, target="sm_90")
    (wgrad,) = [report for report in reports if report.name == "grouped_wgrad_kernel"]
    on_hopper(wgrad)
    assert len(wgrad.matmul_loops) == 1 and faults(wgrad) == []


@pytest.mark.audit
def test_every_candidate_on_hopper():
    """Those that ``make gpu-report`` times first. One that spills would be timed for nothing."""
    with record("sm_90") as reports, ep_ops.backend("triton"):
        case = tune.Case(kernels.DEFAULT_SHAPE)
        timings = case.sweep(
            kernels.layer_inputs(case.shape, case.dtype, "cpu", random=False),
            lambda runs: [(run(), 1)[1] for run in runs],
        )
    assert len(timings) == 6 and all(len(times) > 3 and max(times.values()) == 1 for times in timings.values())
    assert [fault for report in reports for fault in faults(report)] == []


@pytest.mark.audit
def test_fp32_weights_are_rounded_by_wide_loads_and_get_fp32_gradients():
    def mixed(ids, x, weights, w_in, w_out):
        return fused(ids, x, weights, w_in.bfloat16(), w_out.bfloat16())

    reports = audit(mixed, *layer()[:3], *layer(dtype=torch.float32)[3:], target="sm_90")
    rounding = [report for report in reports if report.name == "round_weight_kernel"]
    assert rounding and [fault for report in rounding for fault in report.faults(mover=True)] == []
    assert [fault for report in reports for fault in faults(report)] == []


@pytest.mark.audit
@pytest.mark.parametrize(("target", "fp8"), [*((target, None) for target in KNOWN), ("sm_90", "blockwise")])
def test_weight_gradients_that_add_to_a_buffer(target, fp8):
    buffers = tuple(weight.detach() for weight in layer(dtype=torch.float32)[3:])

    def accumulate(*args):
        return fused(*args, grad_into=buffers, fp8=fp8)

    reports = [report for report in audit(accumulate, *layer(), target=target, mode="eager") if "wgrad" in report.name]
    assert len(reports) == 2 and all(report.constants["ADD"] == 1 for report in reports)
    assert [fault for report in reports for fault in report.faults(matmul=True)] == []
