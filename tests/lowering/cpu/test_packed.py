"""Packed weights and LoRA in every form of the C++ kernels, at sizes that cross each of their edges."""

import pytest
import torch
import torch.nn.functional as F

import ep_ops
from ep_ops import fp8, quant
from tests.lowering.cpu.conftest import on_each_form, on_each_width
from tests.support.oracle import GPT_OSS, assert_near
from tests.support.packed import STORED, frozen_case

pytestmark = pytest.mark.usefixtures("variant", "poisoned_results")
ROWS = [1, 2, 3, 0, 4, 7, 9, 29]  # each height of the kernel for few rows, and the tiles


def check_both_directions(weight, dtype):
    """``weight [e, out, in]``. Its values are exact in fp32, so sums differ by fp32's rounding alone."""
    offsets, values = torch.tensor(ROWS).cumsum(0), weight.dequantize().double()
    for packed, wide in ((weight.mT, values.mT), (weight, values)):
        rows = torch.randn(sum(ROWS), wide.shape[1]).to(dtype)
        want = torch.cat([some.double() @ each for some, each in zip(rows.split(ROWS), wide, strict=True)])
        got = ep_ops.grouped_mm(rows, packed, offsets)
        for group, wanted in zip(got.split(ROWS), want.split(ROWS), strict=True):
            assert_near(group, wanted)


@pytest.mark.parametrize("name", STORED)
def test_a_gemm_in_each_direction(name):
    for out, width, dtype in ((70, 704, torch.float32), (531, 64, torch.float32), (37, 576, torch.bfloat16)):
        check_both_directions(STORED[name](torch.randn(len(ROWS), out, width).to(dtype) + 0.3), dtype)


@pytest.mark.parametrize(
    ("format", "width", "block"), [("int8", 1, None), ("int8", 67, None), ("int8", 300, 12), ("int4", 312, 24)]
)
def test_widths_and_blocks_that_are_no_powers_of_two(format, width, block):
    for dtype in (torch.float32, torch.bfloat16):
        weight = torch.randn(len(ROWS), 19, width).to(dtype)
        check_both_directions(quant.quantize(weight, format, block=block, zero_point=True), dtype)


def test_parts_with_any_strides():
    weight = STORED["int4, zero point"](torch.randn(len(ROWS), 40, 256))
    data, scale, zero_point = (p.mT.contiguous().mT for p in (weight.qdata, weight.scale.half(), weight.zero_point))
    check_both_directions(quant.PackedTensor(data, scale, "int4", zero_point=zero_point.float()), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2])
def test_every_fp8_byte_is_read_as_it_is(dtype):
    data = torch.zeros(1, 256, 32, dtype=torch.uint8)
    data[0, torch.arange(256), torch.arange(256) % 32] = torch.arange(256, dtype=torch.uint8)
    weight = fp8.QuantizedTensor(data.view(dtype), torch.full((1, 2, 1), 3.0), (128, 128))
    want = 3 * torch.arange(256, dtype=torch.uint8).view(dtype).float()
    turned = fp8.QuantizedTensor(weight.qdata.mT.contiguous(), weight.scale.mT, (128, 128))
    for count in (1, 3, 20):
        for right in (weight.mT, turned):
            got = ep_ops.grouped_mm(torch.ones(count, 32), right, torch.tensor([count]))
            torch.testing.assert_close(got, want.expand(count, -1), equal_nan=True, rtol=1e-6, atol=0)


@on_each_form(torch.float32, torch.bfloat16)
@pytest.mark.parametrize(
    ("pack", "shape", "ranks", "options"),
    [
        ("mxfp4", (3, 96, 160), (16, 16), {"activation": GPT_OSS, "bias": True}),
        ("nf4", (70, 320, 192, 2), (16, 70), {}),
        (None, (40, 33, 21), (261, 1), {"names": ()}),
    ],
)
def test_the_layer_with_lora(pack, shape, ranks, options, dtype):
    case = frozen_case(pack, *shape, ranks=ranks, dtype=dtype, **options)
    want = case.expected()
    for recompute in (False, True):
        assert_near(case.run(recompute=recompute), want, dtype)


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("block", [(1, -1), (1, 32), (1, 5)])
@on_each_width
def test_rows_are_cast_to_the_references_bytes(block, pow2):
    every_bf16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    finite = every_bf16[every_bf16.isfinite()]
    inside = F.pad(finite[finite.abs() <= 448].float()[:, None], (0, 1), value=448)
    for x in (inside, finite.view(-1, 51), torch.randn(2, 37, 70).half().mT, torch.ones(0, 4), torch.ones(3, 0)):
        got = fp8.quantize(x, block, pow2_scale=pow2)
        with ep_ops.backend("reference"):
            want = fp8.quantize(x, block, pow2_scale=pow2)
        assert torch.equal(got.qdata.view(torch.uint8), want.qdata.view(torch.uint8))
        assert torch.equal(got.scale, want.scale)
    for bad in (torch.nan, torch.inf):
        got = fp8.quantize(torch.tensor([[1, bad], [1, 2]]), block, pow2_scale=pow2)
        assert got.scale[0].isnan().all() and got.dequantize()[0].isnan().all() and got.dequantize()[1, 1] == 2
