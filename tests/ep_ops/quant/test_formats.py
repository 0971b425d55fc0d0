"""What ``quantize`` stores: torchao's bytes where it has the format, and the nearest level everywhere."""

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import to_nf4

from ep_ops import quant
from ep_ops.lowering.reference import packing as rounding
from ep_ops.meta import packing
from ep_ops.nn import Experts
from tests.support.oracle import relative_error
from tests.support.packed import FORMATS, PACKINGS

DTYPES = [torch.float32, torch.bfloat16]


def weights(dtype):
    """Rows of very different sizes, ties, a block of zeros and one of negative zeros."""
    weight = torch.randn(3, 64, 256) * torch.logspace(-6, 3, 64)[:, None]
    weight[0, 1, :32] = torch.arange(-16, 16) / 4
    weight[0, 2, :32] = torch.arange(32) / 4
    weight[1, 5, :32], weight[1, 5, 64:96] = 0, -0.0
    return weight.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_mxfp4_has_torchaos_bytes(dtype):
    weight = weights(dtype)
    got, want = quant.quantize(weight, "mxfp4"), MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32)
    assert torch.equal(got.qdata, want.qdata) and torch.equal(got.scale, want.scale.view(torch.uint8))
    assert torch.equal(got.dequantize(), want.dequantize(torch.float32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_nvfp4_has_torchaos_bytes(dtype):
    weight = weights(dtype)
    whole = per_tensor_amax_to_scale(weight.abs().amax((1, 2), keepdim=True))
    got, want = quant.quantize(weight, "nvfp4"), NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=whole)
    assert torch.equal(got.qdata, want.qdata) and torch.equal(got.scale, want.scale.view(torch.uint8))
    assert torch.equal(got.expert_scale, whole) and torch.equal(got.dequantize(), want.dequantize(torch.float32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_nf4_has_torchaos_values(dtype):
    """torchao rounds the scales once more, to 8 bits. Ours are the exact ones that it starts from."""
    weight = torch.randn(2, 64, 256).to(dtype)
    got, want = quant.quantize(weight, "nf4"), to_nf4(weight.flatten(0, 1))
    assert torch.equal(got.qdata.flatten(), want.quantized_data)
    assert torch.equal(got.scale, weight.view(2, 64, 4, 64).abs().amax(-1))
    rounded = want.dequantize_scalers(want.quantized_scalers, want.quantization_factor, want.scaler_block_size)
    same_scales = quant.PackedTensor(got.qdata, rounded.view_as(got.scale), "nf4").dequantize(dtype)
    theirs = want.get_original_weight().view_as(weight)
    torch.testing.assert_close(same_scales, theirs, rtol=0 if dtype == torch.float32 else 2**-7, atol=0)
    assert relative_error(got.dequantize(), weight) <= relative_error(theirs, weight) * 1.001


def test_the_bytes_mean_what_the_manual_says():
    data, one = torch.tensor([[[0x21, 0xF7] * 16]], dtype=torch.uint8), torch.ones(1, 1, 1)
    cases = {
        "mxfp4": (torch.tensor([[[128, 127]]], dtype=torch.uint8), {}, [1, 2, 12, -12]),
        "nvfp4": (one.expand(1, 1, 4).to(torch.float8_e4m3fn), {"expert_scale": torch.tensor([2.0])}, [1, 2, 12, -12]),
        "nf4": (one, {}, [-0.5251, -0.6962, 1, 0]),
        "int4": (one * 2, {"zero_point": one}, [0, 2, 12, -4]),
        "int8": (one[0], {}, [33, -9, 33, -9]),
    }
    for format, (scale, options, want) in cases.items():
        assert torch.equal(
            quant.PackedTensor(data, scale, format, **options).dequantize()[0, 0, :4], torch.tensor(want)
        )


@pytest.mark.parametrize(
    ("name", "error", "bits"),
    [("mxfp4", 0.12, 4.25), ("nvfp4", 0.1, 4.5), ("nf4", 0.095, 4.25), ("int4", 0.09, 4.5), ("int8", 0.008, 8.06)],
)
def test_each_formats_error_and_size(name, error, bits):
    weight = torch.randn(2, 64, 512, dtype=torch.bfloat16)
    packed = quant.quantize(weight, name)
    assert error * 0.8 < relative_error(packed.dequantize(), weight) < error
    assert 8 * (packed.qdata.nbytes + packed.scale.nbytes) / weight.numel() == pytest.approx(bits, abs=0.01)
    assert (packed.shape, packed.dtype, packed.format) == (weight.shape, weight.dtype, name)


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_a_zero_point_serves_weights_that_are_not_centred(format):
    weight = torch.rand(2, 8, 64)
    errors = [relative_error(quant.quantize(weight, format, zero_point=z).dequantize(), weight) for z in (False, True)]
    assert errors[1] < 0.6 * errors[0]


@pytest.mark.parametrize("name", PACKINGS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_zeros_stay_zeros_and_what_is_not_finite_spoils_only_its_block(name, dtype):
    weight = torch.zeros(3, 4, 128, dtype=dtype)
    weight[1:] = torch.randn(2, 4, 128)
    weight[1, 0, 0], weight[1, 1, 0], weight[1, 2, 0] = torch.nan, torch.inf, -torch.inf
    values = PACKINGS[name](weight).dequantize()
    assert (values[0] == 0).all() and values[1, :3, 0].isnan().all()
    assert relative_error(values[1:, 3], weight[1:, 3]) < 0.15


@pytest.mark.parametrize("format", FORMATS[:4])
def test_a_width_that_the_block_does_not_divide_is_refused_by_name(format):
    with pytest.raises(ValueError, match=rf"weight has 72 input features, which {format}'s block of \d+ does not"):
        quant.quantize(torch.randn(2, 4, 72), format)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("fp4", {}, "format is 'fp4'; use 'mxfp4'"),
        ("nf4", {"block": 32}, "that of nf4 is always 64"),
        ("int4", {"block": 4}, "must be a multiple of 8"),
        ("int8", {"block": 0}, "block is 0"),
        ("mxfp4", {"zero_point": True}, "zero_point is for 'int4' and 'int8'"),
    ],
)
def test_bad_options(format, options, message):
    with pytest.raises(ValueError, match=message):
        quant.quantize(torch.randn(2, 4, 64), format, **options)


def test_bad_weights():
    for weight, message in (
        (torch.randn(4, 64), r"shape \[e, out, in\]"),
        (torch.ones(2, 4, 64, dtype=torch.int8), "dtype torch.int8"),
        (torch.ones(2, 0, 64), "no weights"),
        (quant.quantize(torch.randn(2, 4, 64), "nf4"), "already quantized"),
    ):
        with pytest.raises(ValueError, match=message):
            quant.quantize(weight, "int4")


def test_tied_experts_stay_tied_and_a_tie_to_another_module_is_refused():
    model = torch.nn.ModuleList([Experts(2, 32, 32), Experts(2, 32, 32), torch.nn.Identity()])
    model[1].w_in = model[2].weight = model[0].w_in
    with pytest.raises(ValueError, match=r"2\.weight is tied to an expert weight"):
        quant.quantize_experts(model, "int4")
    assert not any(isinstance(parameter, quant.PackedTensor) for parameter in model.parameters())
    del model[2]
    quant.quantize_experts(model, "int4")
    assert model[1].w_in is model[0].w_in and isinstance(model[0].w_in, quant.PackedTensor)
    assert model[1].w_out is not model[0].w_out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("element", [packing.NF4, packing.E2M1], ids=lambda element: element.name)
def test_looking_a_code_up_gives_what_searching_for_it_does(element, dtype):
    levels = torch.tensor(element.levels).sort().values
    ties = ((levels[1:] + levels[:-1]) / 2).view(torch.int32)[:, None] + torch.arange(-4, 5, dtype=torch.int32)
    any_bits = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32)
    ratio = torch.cat([ties.flatten().view(torch.float32), any_bits.view(torch.float32), torch.randn(2**16)]).to(dtype)
    assert torch.equal(rounding._nearest_codes(ratio.clone(), element), rounding._searched_codes(ratio, element))


@pytest.mark.parametrize("name", packing.FORMATS)
def test_packing_a_few_rows_at_a_time_changes_no_byte(name, monkeypatch):
    weight = torch.randn(2, 7, 64)
    whole = quant.quantize(weight, name).dequantize()
    monkeypatch.setattr(rounding, "CACHED_VALUES", 3 * 64)
    assert torch.equal(quant.quantize(weight, name).dequantize(), whole)
