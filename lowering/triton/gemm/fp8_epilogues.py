"""Activates or differentiates a finished tile of an FP8 GEMM, and quantizes the result before it leaves the registers.

The values are those of ``fp8/rows.py``, which does the same from memory. A tile covers 128 features, so it holds whole
blocks. These epilogues need bf16 tokens and an NVIDIA GPU.

``fp8/rows.py`` serves the other cases: rowwise scales, where a row's scale depends on all of its tiles, and a
derivative with an interleaved gate, a stacked one whose F is no multiple of 128, or a trained bias.
"""

import triton
import triton.language as tl

from ep_ops.lowering.triton.activation import activate, differentiate
from ep_ops.lowering.triton.fp8.numbers import factor_and_scale, magnitude, to_bytes, trait
from ep_ops.lowering.triton.fp8.rows import store_columnwise, store_rowwise
from ep_ops.lowering.triton.tiles import (
    column_slices,
    gate_and_up,
    load_pre,
    store_rows,
    store_tile,
    stored_columns,
    unpack_pairs,
)


@triton.jit
def pack_pairs(acc):
    """``acc`` in bf16, two columns to a 32-bit word. Held singly, the values would take twice the registers."""
    low, high = tl.split(tl.reshape(acc, [acc.shape[0], acc.shape[1] // 2, 2]))
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], tl.int32, True, 1)


@triton.jit
def store_pass(pre, words, top, end, tile_n, first, index, N: tl.constexpr, PASSES: tl.constexpr, PAIRED: tl.constexpr):
    """Store the columns of ``pre`` that one pass has made. With a stacked gate, each pass stays in its half."""
    values = unpack_pairs(words, tl.bfloat16)
    SLICE: tl.constexpr = stored_columns(values.shape[1] // PASSES, 16, False)
    if PAIRED:
        store_tile(pre + index * (N // 2), values, top, end, tile_n * values.shape[1], N // 2, N, SLICE)
    else:
        store_tile(pre, values, top, end, first, N, N, SLICE)


@triton.jit
def activate_and_quantize(
    passes, captured, data, scales, top, end, first,
    F: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """``passes`` hold the pre-activation of 128 features from ``first`` on, each from :func:`pack_pairs`."""
    row, halves = top + tl.arange(0, passes[0].shape[0]), ()
    for i in tl.static_range(2):
        half, feature = tl.zeros([row.shape[0], 64], tl.float32), first + i * 64 + tl.arange(0, 64)
        if first + i * 64 < F:  # without a branch, ptxas interleaves both halves, and spills
            if GATE == "interleaved":
                gate, up = gate_and_up((unpack_pairs(passes[i], tl.bfloat16),), GATE)
            else:
                gate = unpack_pairs(column_slices(passes[0], 32)[i], tl.bfloat16).to(tl.float32)
                up = unpack_pairs(column_slices(passes[-1], 32)[i], tl.bfloat16).to(tl.float32)
            half = activate(gate, up, captured, feature, row < end, F, CODE)
            if GATE == "stacked" and F % 64 != 0:  # past F, the gate's tile holds up's columns
                half = tl.where((feature < F)[None, :], half, 0.0)
        halves += (half,)
    hidden = tl.reshape(tl.permute(tl.join(halves[0], halves[1]), [0, 2, 1]), [row.shape[0], 128])
    store_rowwise(hidden, data, scales, None, row.to(tl.int64), row < end, first, F, FORMAT)


@triton.jit
def _slice_of_gradient(
    slices, column, weight, pre, captured, d_captured, row, routed, tile_m, first,
    F: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    """``d_hidden``, the activation, and the gradients of gate and up, for a tile's 32 features from ``column`` on."""
    early, late = tl.where(column == 0, slices[0], slices[1]), tl.where(column == 64, slices[2], slices[3])
    grad = unpack_pairs(tl.where(column < 64, early, late), tl.bfloat16).to(tl.float32)  # registers cannot be indexed
    gate, up = gate_and_up(load_pre(pre, row, routed, first, 32, F, GATE), GATE)
    hidden, d_gate, d_up = differentiate(
        gate, up, grad * weight[:, None], captured, d_captured, tile_m, first + tl.arange(0, 32), routed, F, CODE
    )
    return grad, hidden, (d_gate, d_up)


@triton.jit
def differentiate_and_quantize(
    d_hidden, weight, pre, captured, d_captured, hidden_data, hidden_scales, row_data, row_scales, column_data,
    column_scales, top, end, routed, tile_m, left,
    F: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr, FORMAT: tl.constexpr, HIDDEN_FORMAT: tl.constexpr,
):  # fmt: skip
    """As ``differentiate_tile``. The weighted activation is stored by columns, and the gradient of ``pre`` both ways.

    The slices take turns in a loop: unrolled, it would outgrow the registers and the instruction cache.
    """
    tl.static_assert(GATE == "none" or (GATE == "stacked" and F % 128 == 0))
    HALVES: tl.constexpr = 1 if GATE == "none" else 2
    C: tl.constexpr = HALVES * F
    BLOCK: tl.constexpr = trait(FORMAT, "columns")
    row, tile_m = top + tl.arange(0, 128), tile_m.to(tl.int64)
    slices = column_slices(d_hidden, 16)
    dot, gate_amax, up_amax = tl.zeros([128], tl.float32), tl.zeros([128], tl.int32), tl.zeros([128], tl.int32)
    for first in tl.range(left, left + 128, 32, num_stages=2, disable_licm=True):
        grad, hidden, d_pre = _slice_of_gradient(
            slices, first - left, weight, pre, captured, d_captured, row, routed, tile_m, first, F, GATE, CODE
        )
        dot += tl.sum(hidden * grad, 1)
        d_gate, d_up = d_pre
        gate_amax = tl.maximum(gate_amax, tl.max(magnitude(d_gate), 1))
        up_amax = tl.maximum(up_amax, tl.max(magnitude(d_up), 1))
        if hidden_data is not None:
            weighted, feature = hidden * weight[:, None], first + tl.arange(0, 32)
            store_columnwise(weighted, hidden_data, hidden_scales, None, tile_m, 0, feature, F, HIDDEN_FORMAT)
        for j in tl.static_range(HALVES):
            if column_data is not None:
                store_columnwise(
                    d_pre[j], column_data, column_scales, None, tile_m, 0, j * F + first + tl.arange(0, 32), C, FORMAT
                )
            if row_data is not None and BLOCK == 32:
                store_rowwise(
                    d_pre[j], row_data, row_scales, None, row.to(tl.int64), row < end, j * F + first, C, FORMAT
                )

    if row_data is not None and BLOCK == 128:  # a row's scales are known only now, so its gradient is computed again
        factors = ()
        for j in tl.static_range(HALVES):
            factor, scale = factor_and_scale(gate_amax if j == 0 else up_amax, FORMAT)
            tl.store(row_scales + row.to(tl.int64) * ((C + 127) // 128) + (j * F + left) // 128, scale, mask=row < end)
            factors += (factor[:, None],)
        for first in tl.range(left, left + 128, 32, num_stages=2, disable_licm=True):
            _, _, d_pre = _slice_of_gradient(
                slices, first - left, weight, pre, captured, None, row, routed, tile_m, first, F, GATE, CODE
            )
            for j in tl.static_range(HALVES):
                store_rows(row_data, to_bytes(d_pre[j] * factors[j], FORMAT), top, end, j * F + first, C, C)
    return dot
