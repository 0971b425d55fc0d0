"""What the grouped GEMM does with a finished tile: store it, or activate or differentiate it first.

A wide tile and its temporaries do not fit in the registers together, so each epilogue works on slices of its columns.
"""

import triton
import triton.language as tl

from ep_ops.lowering.triton.activation import activate, differentiate
from ep_ops.lowering.triton.tiles import (
    column_slices,
    describe_output,
    gate_and_up,
    load_pre,
    load_tile,
    store_rows,
    unpack_pairs,
)


@triton.jit
def add_lora(acc, narrow, factor, exists, top, end, RANK: tl.constexpr, STRIDE: tl.constexpr, PRECISION: tl.constexpr):
    """``acc + narrow [R, RANK] @ factor``. ``factor`` points to the tile's columns in the first of its RANK rows."""
    row = top + tl.arange(0, acc.shape[0])
    for first in range(0, RANK, 16):
        rank = first + tl.arange(0, 16)
        left = load_tile(narrow, row, row < end, first, 16, RANK, RANK)
        right = tl.load(factor + rank[:, None] * STRIDE, mask=(rank < RANK)[:, None] & exists[None, :], other=0.0)
        acc = tl.dot(left, right, acc, input_precision=PRECISION)
    return acc


@triton.constexpr_function
def activated_features(columns, gate, bf16, specialized):
    """The width of a slice of the activation. Specialized warps have fewer registers, and other dtypes need more."""
    wide = gate == "stacked" and bf16 and not specialized
    return min(columns if gate == "none" else columns // 2, 64 if wide else 32)


@triton.jit
def activation_outputs(
    hidden, pre, rows, N: tl.constexpr, BM: tl.constexpr, SLICE: tl.constexpr, GATE: tl.constexpr, TMA: tl.constexpr
):
    """What :func:`activate_tile` stores to: ``hidden``, then ``pre`` if it is given, whole or as its two halves."""
    F: tl.constexpr = N if GATE == "none" else N // 2
    outputs = (describe_output(hidden, rows, F, F, BM, SLICE, TMA),)
    if pre is not None and GATE == "stacked":
        outputs += (describe_output(pre, rows, F, N, BM, SLICE, TMA),)
        outputs += (describe_output(pre + F, rows, F, N, BM, SLICE, TMA),)
    elif pre is not None:
        outputs += (describe_output(pre, rows, N, N, BM, SLICE if GATE == "none" else 2 * SLICE, TMA),)
    return outputs


@triton.jit
def rounded(values, DTYPE: tl.constexpr, NVIDIA: tl.constexpr):
    """``values.to(DTYPE)``. If arithmetic follows, ptxas would convert the values singly, at a quarter of the rate."""
    if NVIDIA and tl.bfloat16 == DTYPE:
        result = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [values], tl.bfloat16, True, 2)
    else:
        result = values.to(DTYPE)
    return result


@triton.constexpr_function
def slice_barrier(specialize, flatten, high_register_pressure):
    """ptxas interleaves an epilogue's slices until the registers run out, unless a branch stands between them.

    Triton cannot flatten a loop that holds an ``"if"``, but it does not see a branch in inline ``"assembly"``.
    """
    return "" if specialize else "assembly" if flatten else "if" if high_register_pressure else ""


@triton.jit
def _slice_start(first, SLICE: tl.constexpr, SLICE_BARRIER: tl.constexpr):
    """Returns ``first``. It is never negative, so the assembly's branch is never taken."""
    if SLICE_BARRIER == "assembly":
        first = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.lt.s32 p, $1, 0; @p trap; mov.b32 $0, $1; }", "=r,r", [first], tl.int32, True, 1
        )
        first = tl.multiple_of(first, SLICE)
    return first


@triton.jit
def activate_tile(
    acc, outputs, captured, top, end, tile_n,
    N: tl.constexpr, SLICE: tl.constexpr, DTYPE: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr,
    SLICE_BARRIER: tl.constexpr,
):  # fmt: skip
    """Store the activation of ``acc``, which is rounded first, because backward recomputes it from ``pre``."""
    BM: tl.constexpr = acc.shape[0]
    BN: tl.constexpr = acc.shape[1]
    F: tl.constexpr = N if GATE == "none" else N // 2
    COUNT: tl.constexpr = (BN if GATE == "none" else BN // 2) // SLICE
    slices = column_slices(acc, 2 * SLICE if GATE == "interleaved" else SLICE)
    NVIDIA: tl.constexpr = isinstance(outputs[0], tl.tensor_descriptor)
    for i in tl.static_range(COUNT):
        first = _slice_start((tile_n * COUNT + i) * SLICE, SLICE, SLICE_BARRIER)
        if SLICE_BARRIER != "if" or first < F:
            values = rounded(slices[i], DTYPE, NVIDIA)
            # With either layout, one thread already holds a gate value and its up value.
            if GATE == "interleaved":
                gate, up = tl.split(tl.reshape(values, [BM, SLICE, 2]))
            else:
                gate, up = values, values if GATE == "none" else rounded(slices[COUNT + i], DTYPE, NVIDIA)
            if len(outputs) == 3:
                store_rows(outputs[1], gate, top, end, first, F, N)
                store_rows(outputs[2], up, top, end, first, F, N)
            elif len(outputs) == 2:
                store_rows(outputs[1], values, top, end, first if GATE == "none" else 2 * first, N, N)
            feature, in_group = first + tl.arange(0, SLICE), top + tl.arange(0, BM) < end
            value = activate(gate.to(tl.float32), up.to(tl.float32), captured, feature, in_group, F, CODE)
            store_rows(outputs[0], value, top, end, first, F, F)


@triton.constexpr_function
def _differentiated_features(columns):
    """The width of a slice of the derivative. Each of its columns needs six temporaries."""
    return min(columns, 32)


@triton.jit
def prefetch_pre(
    pre, route_of_row, tile, exists, BM: tl.constexpr, BN: tl.constexpr, F: tl.constexpr, GATE: tl.constexpr
):
    """Start to load a tile's routes, and :func:`load_pre` of each of its slices.

    The values stay in 32-bit words, because unpacking a pair would wait for its load.
    """
    _, tile_n, _, top, end = tile
    top, end = tl.where(exists, top, 0), tl.where(exists, end, 0)
    row = top + tl.arange(0, BM)
    route, first = tl.load(route_of_row + top + tl.arange(0, BM), mask=row < end, other=-1), tile_n * BN
    SLICE: tl.constexpr = _differentiated_features(BN)
    words, slices = pre.to(tl.pointer_type(tl.int32)), ()
    for i in tl.static_range(BN // SLICE):
        slices += (load_pre(words, row, row < end, first // 2 + i * SLICE // 2, SLICE // 2, F // 2, GATE),)
    return route, slices


@triton.jit
def differentiate_tile(
    d_hidden, weight, pre, prefetched, d_pre, scaled_hidden, captured, d_captured, top, end, routed, tile_m, left,
    F: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr, SLICE_BARRIER: tl.constexpr,
):  # fmt: skip
    """From a tile of ``dy @ w_out``, store the pre-activation's gradient and the weighted activation.

    Returns this tile's partial sum of each routing weight's gradient, ``<dy @ w_out, activation>``.
    """
    BM: tl.constexpr = d_hidden.shape[0]
    SLICE: tl.constexpr = _differentiated_features(d_hidden.shape[1])
    slices = column_slices(d_hidden, SLICE)
    dot = tl.zeros([BM], tl.float32)
    for i in tl.static_range(len(slices)):
        first = _slice_start(left + i * SLICE, SLICE, SLICE_BARRIER)
        if SLICE_BARRIER != "if" or first < F:
            if prefetched is None:
                pieces = load_pre(pre, top + tl.arange(0, BM), routed, first, SLICE, F, GATE)
            else:
                pieces = ()
                for j in tl.static_range(len(prefetched[i])):
                    pieces += (unpack_pairs(tl.where(routed[:, None], prefetched[i][j], 0), pre.dtype.element_ty),)
            gate, up = gate_and_up(pieces, GATE)
            grad, feature = slices[i] * weight[:, None], first + tl.arange(0, SLICE)
            hidden, d_gate, d_up = differentiate(gate, up, grad, captured, d_captured, tile_m, feature, routed, F, CODE)
            d_gate, d_up = d_gate.to(d_pre.dtype.element_ty), d_up.to(d_pre.dtype.element_ty)
            if GATE == "none":
                store_rows(d_pre, d_gate, top, end, first, F, F)
            elif GATE == "interleaved":
                store_rows(d_pre, tl.interleave(d_gate, d_up), top, end, 2 * first, 2 * F, 2 * F)
            else:
                store_rows(d_pre, d_gate, top, end, first, F, 2 * F)
                store_rows(d_pre + F, d_up, top, end, first, F, 2 * F)
            if scaled_hidden is not None:
                store_rows(scaled_hidden, hidden * weight[:, None], top, end, first, F, F)
            dot += tl.sum(slices[i] * hidden, 1)
    return dot
