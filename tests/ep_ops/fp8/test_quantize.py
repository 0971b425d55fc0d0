"""``quantize``: its bytes and scales, on every backend."""

import pytest
import torch

import ep_ops
from ep_ops import fp8
from tests.ep_ops.fp8.support import E4M3, assert_same_parts, wide_range

FORMATS = (*E4M3, torch.float8_e5m2, torch.float8_e5m2fnuz)


@pytest.fixture(params=["reference", "triton"])
def kernels(request):
    with ep_ops.testing.interpret() if request.param == "triton" else ep_ops.backend("reference"):
        yield


@pytest.mark.parametrize("dtype", E4M3)
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32])
def test_bytes_and_scales_equal_torchao(kernels, dtype, source):
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.prototype.blockwise_fp8_training import kernels as oracle

    x = wide_range(128, 256, dtype=source)
    x[3], x[4] = 0, 1e-20
    if source == torch.float32:  # torchao's 128 x 1 quantizer alone rounds its floor of 1e-12 to the input's dtype
        x[:, 5] = 0
    for block, quantizer in (
        ((1, 128), oracle.torch_blockwise_scale_act_quant_lhs),
        ((128, 1), oracle.torch_blockwise_scale_act_quant_rhs),
        ((128, 128), oracle.torch_blockwise_scale_weight_quant),
    ):
        assert_same_parts(fp8.quantize(x, block, dtype=dtype), *quantizer(x, dtype=dtype))
    for block, dim in (((1, -1), -1), ((-1, 1), 0)):
        options = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": dim}
        want = hp_tensor_to_float8_dynamic(x, dtype, LinearMMConfig(), **options)
        assert_same_parts(fp8.quantize(x, block, dtype=dtype), want._data, want._scale.reciprocal())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_powers_of_two_equal_torchao(kernels, dtype):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    x = wide_range(64, 128, dtype=torch.bfloat16)
    x[3], x[4], x[5] = 0, torch.finfo(dtype).max / 4, 1e-20
    scale, qdata = to_mx(x, dtype, 32, ScaleCalculationMode.RCEIL)
    assert_same_parts(fp8.quantize(x, (1, 32), dtype=dtype, pow2_scale=True), qdata, scale.float())


@pytest.mark.parametrize("block", [(1, 32), (16, 1), (5, 24), (-1, -1), (1, -1), (1000, 1000)])
def test_edge_blocks_follow_the_definition(kernels, block):
    x = wide_range(2, 1, 70, 19).mT
    q = fp8.quantize(x, block)
    values = q.dequantize()
    assert q.block == block and q.shape == x.shape and q.qdata.stride()[-2:] == x.stride()[-2:]
    rows, columns = (size if along == -1 else along for size, along in zip(x.shape[2:], block, strict=True))
    for i in range(0, 19, rows):
        for j in range(0, 70, columns):
            place = (1, 0, slice(i, i + rows), slice(j, j + columns))
            factor = (448 / x[place].abs().max().double()).float()
            assert q.scale[1, 0, i // rows, j // columns] == 1 / factor
            want = (x[place] * factor).clamp(-448, 448).to(torch.float8_e4m3fn).float()
            assert torch.equal(q.qdata[place].float(), want)
            assert torch.equal(values[place], want * (1 / factor))


@pytest.mark.parametrize("dtype", FORMATS)
def test_every_bf16_value_rounds_as_torch_does(kernels, dtype):
    largest = torch.finfo(dtype).max
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)
    values = values.where(values.abs() <= largest, 0).view(128, 512)
    q = fp8.quantize(values, (-1, -1), dtype=dtype)
    assert_same_parts(q, values.to(dtype), torch.ones(1, 1))


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("dtype", E4M3)
def test_zeros_and_extremes_stay_finite_and_a_nan_stays_in_its_block(kernels, dtype, pow2):
    x = torch.randn(7, 64)
    x[0], x[1], x[2], x[3] = 0, 1e-44, 1e-30, 1e38
    x[4, 3], x[5, 40], x[6, 0] = torch.nan, torch.inf, -torch.inf
    q = fp8.quantize(x, (1, 32), dtype=dtype, pow2_scale=pow2)
    spoiled = torch.zeros(7, 2, dtype=torch.bool)
    spoiled[4, 0] = spoiled[5, 1] = spoiled[6, 0] = True
    values = q.dequantize()
    assert torch.equal(q.scale.isnan(), spoiled) and (q.scale[~spoiled] > 0).all()
    assert torch.equal(values.isnan(), spoiled.repeat_interleave(32, 1)) and not values.isinf().any()
    assert not values[0].any() and torch.allclose(values[3], x[3], rtol=0.07)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 4, 8)])
@pytest.mark.parametrize("block", [(1, -1), (4, 4), (-1, 1)])
def test_empty_tensors(kernels, shape, block):
    q = fp8.quantize(torch.empty(shape), block)
    assert q.dequantize().shape == shape and q.scale.isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.ones(4)}, ValueError, r"x must have shape \[..., M, N\]"),
        ({"x": torch.ones(4, 4).int()}, ValueError, "x has dtype torch.int32"),
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"block": 128}, TypeError, "block must be two ints"),
        ({"block": (1, 1.5)}, TypeError, "block must be two ints"),
        ({"block": (0, 128)}, ValueError, r"block is \(0, 128\)"),
        ({"dtype": torch.int8}, ValueError, "dtype is torch.int8"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        fp8.quantize(**{"x": torch.ones(4, 4), "block": (1, 2), **arguments})
