"""What the FP8 tests share."""

import math

import torch

from tests.support.oracle import relative_error

RECIPES = ("rowwise", "blockwise", "mxfp8")
E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def sqnr(got, want):
    """In dB."""
    return -20 * math.log10(max(relative_error(got, want), 1e-30))


def assert_sqnr(got, want, least):
    """``got`` and ``want`` are dicts of tensors."""
    figures = {name: sqnr(got[name], want[name]) for name in want}
    assert all(figure >= least for figure in figures.values()), figures


def assert_equal(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


def assert_same_parts(q, qdata, scale):
    assert q.qdata.dtype == qdata.dtype
    assert torch.equal(q.qdata.view(torch.uint8), qdata.view(torch.uint8))
    assert torch.equal(q.scale, scale)


def wide_range(*shape, dtype=torch.float32):
    """Magnitudes that span FP8's subnormals within one block."""
    return (torch.randn(shape) * torch.exp(3 * torch.randn(shape))).to(dtype)
