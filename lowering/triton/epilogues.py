"""What the grouped GEMM does with a finished tile: store it, or activate or differentiate it first.

A wide tile and its temporaries fit in the registers only slice by slice.
"""

# The lengths of tuples are no types that mypy follows.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ep_ops.lowering.triton.activation import activate, differentiate
from ep_ops.lowering.triton.descriptors import describe_output, store_rows


@triton.jit
def tile_columns(tile_n, N: tl.constexpr, BN: tl.constexpr, PAIRED: tl.constexpr):
    """A tile's columns, and which exist. A paired tile takes BN / 2 gate columns, then their up columns."""
    lane = tl.arange(0, BN)
    if PAIRED:
        feature = tile_n * (BN // 2) + lane % (BN // 2)
        column, exists = feature + lane // (BN // 2) * (N // 2), feature < N // 2
    else:
        column = tile_n * BN + lane
        exists = column < N
    return column.to(tl.int64), exists


@triton.jit
def load_tile(source, row, wanted, first, BN: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    column = (first + tl.arange(0, BN))[None, :]
    places = row.to(tl.int64)[:, None] * STRIDE + column
    return tl.load(source + places, mask=wanted[:, None] & (column < WIDTH), other=0)


@triton.jit
def column_slices(tile, WIDTH: tl.constexpr):
    """``tile`` as a tuple of slices. A thread holds the same places in each, so the split moves no data."""
    if tile.shape[1] > WIDTH:
        left, right = tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))
        slices = column_slices(left, WIDTH) + column_slices(right, WIDTH)
    else:
        slices = (tile,)
    return slices


@triton.constexpr_function
def stored_columns(columns, bits, tma):
    """The width of a slice of plain results. It passes through shared memory, which tiles leave this much room in."""
    return min(columns, (1024 if tma else 2048) // bits)


@triton.jit
def store_tile(out, values, top, end, first, WIDTH: tl.constexpr, STRIDE: tl.constexpr, SLICE: tl.constexpr):
    slices = column_slices(values, SLICE)
    for i in tl.static_range(len(slices)):
        store_rows(out, slices[i], top, end, first + i * SLICE, WIDTH, STRIDE)


@triton.constexpr_function
def activated_features(columns, gate, bf16, specialized):
    """The width of a slice of the activation. Specialised warps have fewer registers, and other dtypes need more."""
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
    """``values.to(DTYPE)``. Where the results are computed with, ptxas converts them singly, at a quarter the rate."""
    if NVIDIA and tl.bfloat16 == DTYPE:
        result = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [values], tl.bfloat16, True, 2)
    else:
        result = values.to(DTYPE)
    return result


@triton.jit
def _slice_start(first, SLICE: tl.constexpr, PARTING: tl.constexpr):
    """``first``, which is never negative.

    ptxas interleaves an epilogue's slices until the registers run out, unless a branch parts them. ``PARTING`` says
    which: ``"if"`` is the caller's. Triton cannot flatten a loop that has one, but does not see one in ``"assembly"``.
    """
    if PARTING == "assembly":
        first = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.lt.s32 p, $1, 0; @p trap; mov.b32 $0, $1; }", "=r,r", [first], tl.int32, True, 1
        )
        first = tl.multiple_of(first, SLICE)
    return first


@triton.jit
def activate_tile(
    acc, outputs, captured, top, end, tile_n,
    N: tl.constexpr, SLICE: tl.constexpr, DTYPE: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr,
    PARTING: tl.constexpr,
):  # fmt: skip
    """Store the activation of ``acc``, which is rounded first: backward recomputes it from these very values."""
    BM: tl.constexpr = acc.shape[0]
    BN: tl.constexpr = acc.shape[1]
    F: tl.constexpr = N if GATE == "none" else N // 2
    COUNT: tl.constexpr = (BN if GATE == "none" else BN // 2) // SLICE
    slices = column_slices(acc, 2 * SLICE if GATE == "interleaved" else SLICE)
    NVIDIA: tl.constexpr = isinstance(outputs[0], tl.tensor_descriptor)
    for i in tl.static_range(COUNT):
        first = _slice_start((tile_n * COUNT + i) * SLICE, SLICE, PARTING)
        if PARTING != "if" or first < F:
            values = rounded(slices[i], DTYPE, NVIDIA)
            # Either way, one thread already holds a gate value and its up value.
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


@triton.jit
def load_pre(pre, row, wanted, first, COUNT: tl.constexpr, F: tl.constexpr, GATE: tl.constexpr):
    """The pre-activation of ``COUNT`` features from ``first`` on, as a tuple of its contiguous runs."""
    if GATE == "none":
        runs = (load_tile(pre, row, wanted, first, COUNT, F, F),)
    elif GATE == "interleaved":
        runs = (load_tile(pre, row, wanted, 2 * first, 2 * COUNT, 2 * F, 2 * F),)
    else:
        runs = (load_tile(pre, row, wanted, first, COUNT, F, 2 * F),)
        runs += (load_tile(pre + F, row, wanted, first, COUNT, F, 2 * F),)
    return runs


@triton.jit
def gate_and_up(runs, GATE: tl.constexpr):
    """Both inputs of the activation, in fp32, from :func:`load_pre`. Without a gate, the one input twice."""
    if GATE == "interleaved":
        gate, up = tl.split(tl.reshape(runs[0], [runs[0].shape[0], runs[0].shape[1] // 2, 2]))
    else:
        gate, up = runs[0], runs[len(runs) - 1]
    return gate.to(tl.float32), up.to(tl.float32)


@triton.constexpr_function
def _differentiated_features(columns):
    """The width of a slice of the derivative. Each column takes six values more."""
    return min(columns, 32)


@triton.jit
def prefetch_pre(pre, top, end, first, BM: tl.constexpr, BN: tl.constexpr, F: tl.constexpr, GATE: tl.constexpr):
    """:func:`load_pre` of each slice of a tile, as 32-bit words. Unpacking a pair would wait for its load."""
    SLICE: tl.constexpr = _differentiated_features(BN)
    words, row = pre.to(tl.pointer_type(tl.int32)), top + tl.arange(0, BM)
    slices = ()
    for i in tl.static_range(BN // SLICE):
        slices += (load_pre(words, row, row < end, first // 2 + i * SLICE // 2, SLICE // 2, F // 2, GATE),)
    return slices


@triton.jit
def unpacked(words, DTYPE: tl.constexpr):
    """The two 16-bit values of each word, side by side."""
    return tl.interleave(words.to(tl.int16).to(DTYPE, bitcast=True), (words >> 16).to(tl.int16).to(DTYPE, bitcast=True))


@triton.jit
def differentiate_tile(
    d_hidden, weight, pre, prefetched, d_pre, scaled_hidden, captured, d_captured, top, end, routed, tile_m, left,
    F: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr, PARTING: tl.constexpr,
):  # fmt: skip
    """From a tile of ``dy @ w_out``, store the pre-activation's gradient and the weighted activation.

    Returns this tile's partial sum of each routing weight's gradient, ``<dy @ w_out, activation>``.
    """
    BM: tl.constexpr = d_hidden.shape[0]
    SLICE: tl.constexpr = _differentiated_features(d_hidden.shape[1])
    slices = column_slices(d_hidden, SLICE)
    dot = tl.zeros([BM], tl.float32)
    for i in tl.static_range(len(slices)):
        first = _slice_start(left + i * SLICE, SLICE, PARTING)
        if PARTING != "if" or first < F:
            if prefetched is None:
                runs = load_pre(pre, top + tl.arange(0, BM), routed, first, SLICE, F, GATE)
            else:
                runs = ()
                for j in tl.static_range(len(prefetched[i])):
                    runs += (unpacked(tl.where(routed[:, None], prefetched[i][j], 0), pre.dtype.element_ty),)
            gate, up = gate_and_up(runs, GATE)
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
