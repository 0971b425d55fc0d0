"""Activates or differentiates a finished tile of an FP8 GEMM, and quantizes the result before it leaves the registers.

The values are those of ``fp8_rows``, which does the same from memory. A tile covers 128 features, so whole blocks.
The tokens are bf16, and the GPU is NVIDIA's.

Rowwise scales have no such epilogue, because a row's scale depends on all of its tiles. The derivative has none with
an interleaved gate, a stacked one whose F is no multiple of 128, or a trained bias. ``fp8_rows`` serves those.
"""

# The lengths of tuples are no types that mypy follows.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from ep_ops.lowering.triton.activation import activate, differentiate
from ep_ops.lowering.triton.descriptors import store_rows
from ep_ops.lowering.triton.epilogues import column_slices, gate_and_up, load_pre, unpacked
from ep_ops.lowering.triton.fp8_forms import store_by_columns, store_by_rows
from ep_ops.lowering.triton.fp8_numbers import factor_and_scale, magnitude, to_bytes


@triton.jit
def packed(acc):
    """``acc`` in bf16, two columns to a 32-bit word. Held singly, the values would take twice the registers."""
    low, high = tl.split(tl.reshape(acc, [acc.shape[0], acc.shape[1] // 2, 2]))
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], tl.int32, True, 1)


@triton.jit
def activate_and_quantize(
    runs, captured, data, scales, top, end, first,
    F: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr,
    BLOCK: tl.constexpr, FORMAT: tl.constexpr, LARGEST: tl.constexpr, MAX_FACTOR: tl.constexpr,
):  # fmt: skip
    """``runs`` are the pre-activation of 128 features from ``first`` on, as ``packed`` tiles of 128 columns."""
    row, halves = top + tl.arange(0, runs[0].shape[0]), ()
    for i in tl.static_range(2):
        half, feature = tl.zeros([row.shape[0], 64], tl.float32), first + i * 64 + tl.arange(0, 64)
        if first + i * 64 < F:  # without a branch, ptxas interleaves both halves, and spills
            if GATE == "interleaved":
                gate, up = gate_and_up((unpacked(runs[i], tl.bfloat16),), GATE)
            else:
                gate = unpacked(column_slices(runs[0], 32)[i], tl.bfloat16).to(tl.float32)
                up = unpacked(column_slices(runs[-1], 32)[i], tl.bfloat16).to(tl.float32)
            half = activate(gate, up, captured, feature, row < end, F, CODE)
            if GATE == "stacked" and F % 64 != 0:  # past F, the gate's tile holds up's columns
                half = tl.where((feature < F)[None, :], half, 0.0)
        halves += (half,)
    hidden = tl.reshape(tl.permute(tl.join(halves[0], halves[1]), [0, 2, 1]), [row.shape[0], 128])
    store_by_rows(
        hidden, data, scales, None, row.to(tl.int64), row < end, first, F, BLOCK, FORMAT, True, LARGEST, MAX_FACTOR
    )


@triton.jit
def _slice_of_gradient(
    slices, column, weight, pre, captured, d_captured, row, routed, tile_m, first,
    F: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    """Of a tile's 32 features from ``column`` on: ``d_hidden``, the activation, and the gradients of gate and up."""
    early, late = tl.where(column == 0, slices[0], slices[1]), tl.where(column == 64, slices[2], slices[3])
    grad = unpacked(tl.where(column < 64, early, late), tl.bfloat16).to(tl.float32)  # registers cannot be indexed
    gate, up = gate_and_up(load_pre(pre, row, routed, first, 32, F, GATE), GATE)
    hidden, d_gate, d_up = differentiate(
        gate, up, grad * weight[:, None], captured, d_captured, tile_m, first + tl.arange(0, 32), routed, F, CODE
    )
    return grad, hidden, (d_gate, d_up)


@triton.jit
def differentiate_and_quantize(
    d_hidden, weight, pre, captured, d_captured, hidden_data, hidden_scales, row_data, row_scales, column_data,
    column_scales, top, end, routed, tile_m, left,
    F: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr,
    BLOCK: tl.constexpr, FORMAT: tl.constexpr, LARGEST: tl.constexpr, MAX_FACTOR: tl.constexpr,
    HIDDEN_FORMAT: tl.constexpr, HIDDEN_LARGEST: tl.constexpr, HIDDEN_MAX_FACTOR: tl.constexpr,
):  # fmt: skip
    """As ``differentiate_tile``. The weighted activation is stored by columns, and the gradient of ``pre`` both ways.

    The slices take turns in a loop: unrolled, it would outgrow the registers and the instruction cache.
    """
    tl.static_assert(GATE == "none" or (GATE == "stacked" and F % 128 == 0))
    HALVES: tl.constexpr = 1 if GATE == "none" else 2
    C: tl.constexpr = HALVES * F
    row, tile_m = top + tl.arange(0, 128), tile_m.to(tl.int64)
    slices = column_slices(d_hidden, 16)
    dot, of_gate, of_up = tl.zeros([128], tl.float32), tl.zeros([128], tl.int32), tl.zeros([128], tl.int32)
    for first in tl.range(left, left + 128, 32, num_stages=2, disable_licm=True):
        grad, hidden, d_pre = _slice_of_gradient(
            slices, first - left, weight, pre, captured, d_captured, row, routed, tile_m, first, F, GATE, CODE
        )
        dot += tl.sum(hidden * grad, 1)
        of_gate = tl.maximum(of_gate, tl.max(magnitude(d_pre[0]), 1))
        of_up = tl.maximum(of_up, tl.max(magnitude(d_pre[1]), 1))
        if hidden_data is not None:
            store_by_columns(
                hidden * weight[:, None], hidden_data, hidden_scales, None, tile_m, 0, first + tl.arange(0, 32),
                F, BLOCK, HIDDEN_FORMAT, True, HIDDEN_LARGEST, HIDDEN_MAX_FACTOR,
            )  # fmt: skip
        for j in tl.static_range(HALVES):
            if column_data is not None:
                store_by_columns(
                    d_pre[j], column_data, column_scales, None, tile_m, 0, j * F + first + tl.arange(0, 32),
                    C, BLOCK, FORMAT, True, LARGEST, MAX_FACTOR,
                )  # fmt: skip
            if row_data is not None and BLOCK == 32:
                store_by_rows(
                    d_pre[j], row_data, row_scales, None, row.to(tl.int64), row < end, j * F + first,
                    C, BLOCK, FORMAT, True, LARGEST, MAX_FACTOR,
                )  # fmt: skip

    if row_data is not None and BLOCK == 128:  # a row's scales are known only now, so its gradient is computed again
        factors = ()
        for j in tl.static_range(HALVES):
            factor, scale = factor_and_scale(of_gate if j == 0 else of_up, LARGEST, MAX_FACTOR)
            tl.store(row_scales + row.to(tl.int64) * ((C + 127) // 128) + (j * F + left) // 128, scale, mask=row < end)
            factors += (factor[:, None],)
        for first in tl.range(left, left + 128, 32, num_stages=2, disable_licm=True):
            _, _, d_pre = _slice_of_gradient(
                slices, first - left, weight, pre, captured, None, row, routed, tile_m, first, F, GATE, CODE
            )
            for j in tl.static_range(HALVES):
                store_rows(row_data, to_bytes(d_pre[j] * factors[j], FORMAT, True), top, end, j * F + first, C, C)
    return dot
