"""Where the products of tokens and dequantized weights fit, so does every step of a kernel."""

import functools

import pytest
import torch

import ep_ops
from ep_ops import fp8, quant
from tests.conftest import kernels, on_backend
from tests.lowering.cpu.conftest import on_each_width, variant  # noqa: F401
from tests.support.oracle import assert_near
from tests.support.packed import PACKINGS

# The dtype and size of the tokens, and the size of the weights.
EXTREMES = [
    (torch.float32, 1e37, 1e-3),
    (torch.float32, 1e30, 1e-37),
    (torch.float32, 1e-30, 1e37),
    (torch.bfloat16, 1e37, 1e-30),
    (torch.bfloat16, 1e-30, 1e36),
    (torch.float16, 1e4, 1e-8),
    (torch.float16, 1e-3, 1e6),
]
FP8 = {"rowwise": (1, -1), "blockwise": (128, 128), "mxfp8": (1, 32)}


def check_products(name, rows_by_group):
    """Forward and the tokens' gradient, which reads the weight the other way."""
    offsets = torch.tensor(rows_by_group).cumsum(0)
    for dtype, tokens, weights in EXTREMES:
        weight = PACKINGS[name]((torch.randn(len(offsets), 16, 64) + 0.3) * weights)
        rows, dy = ((torch.rand(sum(rows_by_group), width) * tokens).to(dtype) for width in (64, 16))
        out = ep_ops.grouped_mm(rows.requires_grad_(), weight.mT, offsets)
        values = weight.dequantize().double()
        for got, given, right in ((out, rows, values.mT), (torch.autograd.grad(out, rows, dy)[0], dy, values)):
            for some, left, each in zip(got.split(rows_by_group), given.split(rows_by_group), right, strict=True):
                assert_near(some, left.double() @ each, name=f"{dtype} tokens of {tokens}, weights of {weights}")


@on_each_width
@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("name", PACKINGS)
def test_on_the_cpu_for_one_row_a_few_and_many(name):
    check_products(name, [1, 3, 20])


@pytest.mark.parametrize("name", [name for name in PACKINGS if name not in ("int8, zero point", "int8 in blocks")])
def test_in_triton(name):
    with ep_ops.testing.interpret():
        check_products(name, [17 if name in ("mxfp4", "nf4", "int8") else 2])


@kernels
@pytest.mark.parametrize(("dtype", "token", "byte"), [(torch.float16, 2e4, 98), (torch.float32, 1e37, 0)])
def test_small_mxfp4_scales(backend, dtype, token, byte):
    codes, scale = torch.full((1, 8, 32), 0x35, dtype=torch.uint8), torch.full((1, 8, 2), byte, dtype=torch.uint8)
    rows = torch.full((1, 64), token, dtype=dtype)
    with on_backend(backend):
        got = ep_ops.grouped_mm(rows, quant.PackedTensor(codes, scale, "mxfp4").mT, torch.tensor([1]))
    assert_near(got, torch.full((1, 8), 32 * (3 + 1.5) * 2.0 ** (byte - 127) * token, dtype=torch.float64))


@kernels
@pytest.mark.parametrize("recipe", FP8)
def test_fp8_scales(backend, recipe):
    quantize = functools.partial(fp8.quantize, pow2_scale=recipe == "mxfp8")
    for dtype, tokens, weights in EXTREMES:
        if (backend, recipe) == ("triton", "mxfp8"):
            weights = min(weights, 1e33)  # a block's sum meets one scale before the other, as docs/gpu.md says
        rows = quantize((torch.rand(3, 128) * tokens).to(dtype), (1, FP8[recipe][1]))
        weight = quantize(torch.randn(16, 128) * weights, FP8[recipe])
        with on_backend(backend):
            got = fp8.mm(rows, weight.T, out_dtype=torch.float32)
        want = rows.dequantize(torch.float32).double() @ weight.dequantize(torch.float32).double().T
        assert_near(got, want, name=f"tokens of {tokens}, weights of {weights}")
