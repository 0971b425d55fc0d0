"""The GEMM of packed weights and of LoRA: each form in the interpreter, and the machine code at production shapes."""

import functools
from unittest import mock

import pytest
import torch
import triton.language as tl

import ep_ops
from bench.audit import audit
from ep_ops import quant
from tests.lowering.test_fp8_kernels import dot_scaled
from tests.lowering.triton.shapes import layer, meta
from tests.lowering.triton.test_audit import GPT_OSS, faults
from tests.lowering.triton.test_candidates import on
from tests.support.candidates import each_round
from tests.support.oracle import assert_near, fused
from tests.support.packed import FORMATS, STORED, adapted, frozen_case


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "pack", "tokens"),
    [("sm_90", "nvfp4", 60), ("sm_100", "mxfp4", 170), ("gfx942", "int4", 5), ("sm_90", None, 60)],
)
def test_every_candidate_in_the_interpreter(gpu, pack, tokens):
    case = frozen_case(pack, tokens, 128, 64, 2, ranks=(16, 4), dtype=torch.bfloat16)
    emulated = mock.Mock(side_effect=dot_scaled)
    with ep_ops.testing.interpret(), on(gpu, processors=11), mock.patch.object(tl, "dot_scaled", emulated):
        assert each_round(case.case, functools.partial(adapted, **case.weights), None) > 2
    assert emulated.called == (gpu == "sm_100")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_code_and_scale_is_read_as_it_is(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(1, 8, 32)
    exponents = torch.tensor([2, 100, 127, 128, 200, 235, 255, 126], dtype=torch.uint8).view(1, 8, 1).expand(1, 8, 2)
    e4m3 = torch.tensor([1, 7, 8, 56, 126, 127, 0, 77], dtype=torch.uint8).view(1, 8, 1).expand(1, 8, 4)
    one = torch.ones(1, 8, 1, dtype=dtype)
    for format, scale in zip(FORMATS, (exponents, e4m3, one, one, one), strict=True):
        weight = quant.PackedTensor(codes, scale, format)
        rows, offsets = torch.eye(weight.shape[2], dtype=dtype), torch.tensor([weight.shape[2]])
        for backend in (ep_ops.testing.interpret(), ep_ops.backend("cpu")):
            with backend:
                got = ep_ops.grouped_mm(rows, weight.mT, offsets)
            torch.testing.assert_close(got, weight.dequantize(dtype)[0].T, rtol=2e-7, atol=1e-36, equal_nan=True)


def test_blocks_that_no_tile_is_a_multiple_of():
    case = frozen_case(functools.partial(quant.quantize, format="int4", block=24), 70, 168, 72, 2, dtype=torch.float16)
    with ep_ops.testing.interpret():
        assert_near(case.run(), case.expected(), torch.float16)


def audited(format, target, *shape, rank=0, mode="eager", activation="swiglu", **options):
    ids, x, weights, w_in, w_out, *biases = layer(*shape, **options)
    pair = [STORED[format](w) if format else w.detach() for w in (w_in, w_out)]
    factors = [
        meta(w.shape[0], *each, dtype=x.dtype) for w in pair for each in ((rank, w.shape[2]), (w.shape[1], rank))
    ]
    step = functools.partial(fused, activation=activation, lora=ep_ops.LoRA(*factors, 2.0) if rank else None)
    reports = audit(step, ids, x, weights, *pair, *biases, target=target, mode=mode)
    assert [fault for report in reports for fault in faults(report)] == []
    main = [report for report in reports if report.constants.get("B_FORMAT") or report.constants.get("RANK")]
    assert len(main) == (4 if x.requires_grad else 2) and all(each.count("[HQ]G?MMA|UTC|v_mfma") for each in main)
    return main


LONGEST_LOOP = {"mxfp4": 240, "nvfp4": 280, "nf4": 620, "int4": 280, "int8": 340}


@pytest.mark.audit
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_on_hopper(format):
    for report in audited(format, "sm_90"):
        assert report.count("HGMMA") and 0 < len(report.main_loop) <= LONGEST_LOOP[format], report
    audited(format, "sm_90", 8, grad=False)


@pytest.mark.audit
@pytest.mark.parametrize("format", ["uint4", "uint5", "iq4", "mxfp8", "nvfp4, a scale for each half"])
def test_the_formats_that_checkpoints_bring(format):
    audited(format, "sm_90")
    audited(format, "sm_90", 8, grad=False)


@pytest.mark.audit
def test_fp8_weights_on_a_gpu_without_fp8():
    audited("fp8 in blocks of rows", "sm_80")


@pytest.mark.audit
@pytest.mark.parametrize("mode", ["eager", "static"])
def test_fp16_tokens_multiply_in_tf32(mode):
    assert all(report.count(r"HGMMA\S*TF32") for report in audited("int4", "sm_90", dtype=torch.float16, mode=mode))


@pytest.mark.audit
@pytest.mark.parametrize(("target", "format"), [("sm_80", "nf4"), ("sm_100", "int8"), ("gfx942", "nvfp4")])
def test_with_lora_on_other_gpus(target, format):
    audited(format, target, rank=16)


@pytest.mark.audit
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_gpt_oss(target):
    main = audited("mxfp4", target, 16384, 2880, 2880, 32, 4, bias=True, activation=GPT_OSS)
    assert [each.constants["SCALED_DOT"] for each in main] == [target == "sm_100"] * 2 + [False] * 2


@pytest.mark.audit
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_lora_on_plain_weights(target):
    main = audited(None, target, rank=16)
    assert all(each.count("UTMALDG") and each.constants["FLATTEN"] == (target == "sm_90") for each in main)


@pytest.mark.audit
@pytest.mark.versions
def test_inductor_launches_them():
    audited("nf4", "sm_90", rank=16, mode="static")
