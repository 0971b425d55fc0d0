"""Tiles of the matrices that are quantized as they are computed: gathered rows, the activation and its gradient."""

import triton
import triton.language as tl

from ep_ops.lowering.triton.activation import gated_and_derivatives, value_and_derivative
from ep_ops.lowering.triton.fp8_numbers import from_bytes


@triton.jit
def load_columns(source, row, wanted, column, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    mask = wanted[:, None] & (column < WIDTH)[None, :]
    return tl.load(source + row[:, None] * STRIDE + column[None, :], mask=mask, other=0.0)


@triton.jit
def rows_tile(
    values, scales, row, wanted, first, stride_r, stride_c, C: tl.constexpr, BLOCK: tl.constexpr, FORMAT: tl.constexpr
):
    """128 columns of ``values``. With contiguous ``scales``, they are bytes in blocks of ``BLOCK``, or 0 for a row."""
    column = (first + tl.arange(0, 128)).to(tl.int64)
    mask = wanted[:, None] & (column < C)[None, :]
    tile = tl.load(values + row[:, None] * stride_r + column[None, :] * stride_c, mask=mask, other=0)
    if scales is None:
        result = tile.to(tl.float32)
    elif BLOCK == 0:
        result = from_bytes(tile, FORMAT).to(tl.float32) * tl.load(scales + row, mask=wanted, other=0.0)[:, None]
    else:
        BLOCKS: tl.constexpr = (C + BLOCK - 1) // BLOCK
        scale = load_columns(scales, row, wanted, first // BLOCK + tl.arange(0, 128 // BLOCK), BLOCKS, BLOCKS)
        blocks = tl.reshape(from_bytes(tile, FORMAT).to(tl.float32), [row.shape[0], 128 // BLOCK, BLOCK])
        result = tl.reshape(blocks * scale[:, :, None], [row.shape[0], 128])
    return result


@triton.jit
def gate_and_up(pre, row, wanted, first, COUNT: tl.constexpr, F: tl.constexpr, GATE: tl.constexpr):
    """Both inputs of ``COUNT`` features from ``first`` on."""
    if GATE == "interleaved":
        pairs = load_columns(pre, row, wanted, 2 * first + tl.arange(0, 2 * COUNT), 2 * F, 2 * F)
        gate, up = tl.split(tl.reshape(pairs, [row.shape[0], COUNT, 2]))
    else:
        gate = load_columns(pre, row, wanted, first + tl.arange(0, COUNT), F, 2 * F)
        up = load_columns(pre + F, row, wanted, first + tl.arange(0, COUNT), F, 2 * F)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def hidden_tile(
    pre,
    row,
    wanted,
    first,
    F: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_BIAS: tl.constexpr,
):
    """128 columns of the activation. Every activation of zeros is zero, so what is not loaded stays zero."""
    if GATE == "none":
        x = load_columns(pre, row, wanted, first + tl.arange(0, 128), F, F)
        hidden, _ = value_and_derivative(x.to(tl.float32), FUNCTION, ALPHA)
    else:
        gate, up = gate_and_up(pre, row, wanted, first, 128, F, GATE)
        hidden, _, _ = gated_and_derivatives(gate, up, FUNCTION, ALPHA, LIMIT, UP_BIAS)
    return hidden


@triton.jit
def d_pre_tile(
    pre,
    d_hidden,
    weight,
    row,
    wanted,
    first,
    C: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_BIAS: tl.constexpr,
):
    """128 columns of the gradient of ``pre [R, C]``."""
    column = first + tl.arange(0, 128)
    F: tl.constexpr = C if GATE == "none" else C // 2
    if GATE == "none":
        _, derivative = value_and_derivative(
            load_columns(pre, row, wanted, column, C, C).to(tl.float32), FUNCTION, ALPHA
        )
        d_pre = load_columns(d_hidden, row, wanted, column, F, F).to(tl.float32) * weight[:, None] * derivative
    elif GATE == "interleaved":
        gate, up = gate_and_up(pre, row, wanted, first // 2, 64, F, GATE)
        _, by_gate, by_up = gated_and_derivatives(gate, up, FUNCTION, ALPHA, LIMIT, UP_BIAS)
        grad = load_columns(d_hidden, row, wanted, first // 2 + tl.arange(0, 64), F, F).to(tl.float32) * weight[:, None]
        d_pre = tl.reshape(tl.join(grad * by_gate, grad * by_up), [row.shape[0], 128])
    else:
        # A block may straddle gate and up, so each column finds its own feature.
        feature = column % (F if F > 0 else 1)
        mask = wanted[:, None] & (column < C)[None, :]
        gates = pre + row[:, None] * C + feature[None, :]
        gate = tl.load(gates, mask=mask, other=0.0).to(tl.float32)
        up = tl.load(gates + F, mask=mask, other=0.0).to(tl.float32)
        _, by_gate, by_up = gated_and_derivatives(gate, up, FUNCTION, ALPHA, LIMIT, UP_BIAS)
        grad = tl.load(d_hidden + row[:, None] * F + feature[None, :], mask=mask, other=0.0).to(tl.float32)
        d_pre = grad * weight[:, None] * tl.where((column < F)[None, :], by_gate, by_up)
    return d_pre
