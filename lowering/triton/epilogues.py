"""What the grouped GEMM does with a finished tile when an activation is fused in."""

import triton
import triton.language as tl

from ep_ops.lowering.triton.activation import activate, differentiate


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
def store_tile(out, values, row, in_group, first, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    """Store ``values`` from column ``first`` on, as far as ``WIDTH``, in rows that are ``STRIDE`` apart."""
    column = (first + tl.arange(0, values.shape[1]))[None, :]
    tl.store(out + row[:, None] * STRIDE + column, values, mask=in_group[:, None] & (column < WIDTH))


@triton.jit
def load_tile(source, row, wanted, first, BN: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    column = (first + tl.arange(0, BN))[None, :]
    return tl.load(source + row[:, None] * STRIDE + column, mask=wanted[:, None] & (column < WIDTH), other=0.0)


@triton.jit
def column_halves(tile):
    """The left and right halves of ``tile``. A thread holds the same places in both, so the split moves no data."""
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def activate_tile(
    acc, pre, hidden, captured, row, in_group, tile_n, N: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr
):
    """Store the activation of ``acc [BM, BN]`` and, if ``pre`` is given, ``acc`` itself."""
    BM: tl.constexpr = acc.shape[0]
    BN: tl.constexpr = acc.shape[1]
    rounded = acc.to(hidden.dtype.element_ty)  # backward recomputes the activation from these very values
    # A wide tile and its temporaries fit in the registers only slice by slice.
    WIDEST: tl.constexpr = 128 if GATE == "stacked" else 64 if GATE == "interleaved" else 32
    if BN > WIDEST:
        if GATE == "stacked":
            quarters = tl.permute(tl.reshape(rounded, [BM, 2, 2, BN // 4]), [0, 1, 3, 2])
            left, right = tl.split(tl.reshape(quarters, [BM, BN // 2, 2]))
        else:
            left, right = column_halves(rounded)
        activate_tile(left, pre, hidden, captured, row, in_group, 2 * tile_n, N, GATE, CODE)
        activate_tile(right, pre, hidden, captured, row, in_group, 2 * tile_n + 1, N, GATE, CODE)
    else:
        if pre is not None and GATE != "stacked":
            store_tile(pre, rounded, row, in_group, tile_n * BN, N, N)
        if GATE == "none":
            x = rounded.to(tl.float32)
            value = activate(x, x, captured, tile_n * BN + tl.arange(0, BN), in_group, N, CODE)
            store_tile(hidden, value, row, in_group, tile_n * BN, N, N)
        else:
            # Either way, one thread already holds a gate value and its up value, so the split moves no data.
            first = tile_n * (BN // 2)
            if GATE == "interleaved":
                gate, up = tl.split(tl.reshape(rounded, [BM, BN // 2, 2]))
            else:
                gate, up = column_halves(rounded)
                if pre is not None:
                    store_tile(pre, gate, row, in_group, first, N // 2, N)
                    store_tile(pre + N // 2, up, row, in_group, first, N // 2, N)
            feature = first + tl.arange(0, BN // 2)
            value = activate(gate.to(tl.float32), up.to(tl.float32), captured, feature, in_group, N // 2, CODE)
            store_tile(hidden, value, row, in_group, first, N // 2, N // 2)


@triton.jit
def gate_and_up(pre, row, wanted, first, COUNT: tl.constexpr, F: tl.constexpr, GATE: tl.constexpr):
    """Both inputs of ``COUNT`` features from ``first`` on, in fp32. Without a gate, the one input twice."""
    if GATE == "none":
        gate = load_tile(pre, row, wanted, first, COUNT, F, F)
        up = gate
    elif GATE == "interleaved":
        pairs = load_tile(pre, row, wanted, 2 * first, 2 * COUNT, 2 * F, 2 * F)
        gate, up = tl.split(tl.reshape(pairs, [row.shape[0], COUNT, 2]))
    else:
        gate = load_tile(pre, row, wanted, first, COUNT, F, 2 * F)
        up = load_tile(pre + F, row, wanted, first, COUNT, F, 2 * F)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def differentiate_tile(
    d_hidden, weight, pre, d_pre, scaled_hidden, captured, d_captured, row, in_group, routed, tile_m, first,
    F: tl.constexpr, GATE: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    """From a tile of ``dy @ w_out``, store the pre-activation's gradient and the weighted activation.

    Returns this tile's partial sum of each routing weight's gradient, ``<dy @ w_out, activation>``.
    """
    BM: tl.constexpr = d_hidden.shape[0]
    BN: tl.constexpr = d_hidden.shape[1]
    if BN > 32:  # each column takes six values more, so a wide tile fits in the registers only slice by slice
        left, right = column_halves(d_hidden)
        dot = differentiate_tile(
            left, weight, pre, d_pre, scaled_hidden, captured, d_captured, row, in_group, routed, tile_m, first,
            F, GATE, CODE,
        )  # fmt: skip
        dot += differentiate_tile(
            right, weight, pre, d_pre, scaled_hidden, captured, d_captured, row, in_group, routed, tile_m,
            first + BN // 2, F, GATE, CODE,
        )  # fmt: skip
    else:
        gate, up = gate_and_up(pre, row, routed, first, BN, F, GATE)
        hidden, d_gate, d_up = differentiate(
            gate,
            up,
            d_hidden * weight[:, None],
            captured,
            d_captured,
            tile_m,
            first + tl.arange(0, BN),
            routed,
            F,
            CODE,
        )
        d_gate, d_up = d_gate.to(d_pre.dtype.element_ty), d_up.to(d_pre.dtype.element_ty)
        if GATE == "none":
            store_tile(d_pre, d_gate, row, in_group, first, F, F)
        elif GATE == "interleaved":
            store_tile(d_pre, tl.reshape(tl.join(d_gate, d_up), [BM, 2 * BN]), row, in_group, 2 * first, 2 * F, 2 * F)
        else:
            store_tile(d_pre, d_gate, row, in_group, first, F, 2 * F)
            store_tile(d_pre + F, d_up, row, in_group, first, F, 2 * F)
        if scaled_hidden is not None:
            store_tile(scaled_hidden, hidden * weight[:, None], row, in_group, first, F, F)
        dot = tl.sum(d_hidden * hidden, 1)
    return dot
