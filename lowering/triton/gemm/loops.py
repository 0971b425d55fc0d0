"""The inner loops of the GEMMs on plain operands and on FP8 ones. Each may gather the left operand as it loads it."""

import triton
import triton.language as tl

from ep_ops.lowering.triton.fp8.numbers import block_of, from_bytes, trait
from ep_ops.lowering.triton.tiles import column_slices


@triton.jit
def load_step(
    a_tile, a_blocks, b_tile, b_blocks, token, routed, exists, group, top, first, inner, k, stride_a_k, stride_b_k,
    K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, A_TMA: tl.constexpr, B_TMA: tl.constexpr,
):  # fmt: skip
    """Both operands of the step at ``k``, for the tile at row ``top`` and column ``first``. Past an edge are zeros.

    Each operand comes as the pointers of its first step, and as a descriptor. TMA gathers the rows in ``token``.
    """
    a_mask, b_mask = routed[:, None], exists[None, :]
    if K % BK != 0:
        a_mask, b_mask = a_mask & (inner < K - k)[None, :], b_mask & (inner < K - k)[:, None]
    step = tl.cast(k, tl.int64)
    if not A_TMA:
        left = tl.load(a_tile + step * stride_a_k, mask=a_mask, other=0.0)
    elif token is None:
        left = a_blocks.load([top, k])  # rows past the group's end give results that are not stored
    else:
        left = a_blocks.gather(token, k)
    if B_TMA == "none":
        right = tl.load(b_tile + step * stride_b_k, mask=b_mask, other=0.0)
    elif B_TMA == "paired":
        right = tl.trans(tl.reshape(b_blocks.load([group, 0, first // 2, k]), [BN, BK]))
    elif B_TMA == "k":
        right = tl.trans(tl.reshape(b_blocks.load([group, first, k]), [BN, BK]))
    else:
        right = tl.reshape(b_blocks.load([group, k, first]), [BK, BN])
    return left, right


@triton.jit
def _with_four_warps(token):
    """Returns ``token``, in a way that gives a specialized gather four warps. Two would hold 64 tokens each, and spill.

    Triton has no option for this. It counts the warps from their largest tensor, so this passes through a large one,
    whose copies LLVM drops. A reduction would do too, but Triton 3.6 cannot specialize one.
    """
    return tl.reshape(column_slices(tl.broadcast_to(token[:, None], [token.shape[0], 64]), 1)[0], token.shape)


@triton.jit
def plain_product(
    a_tile, a_blocks, b_tile, b_blocks, source, routed, exists, group, top, tile_n, stride_a_k, stride_b_k,
    K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GATHERED: tl.constexpr, PRECISION: tl.constexpr,
    A_TMA: tl.constexpr, B_TMA: tl.constexpr, SPECIALIZE: tl.constexpr,
):  # fmt: skip
    """A tile of ``a @ b``, from the operands that :func:`load_step` takes."""
    token = tl.where(routed, source, -1) if GATHERED else None
    if SPECIALIZE and GATHERED:
        token = _with_four_warps(token)
    acc, inner = tl.zeros([a_tile.shape[0], BN], tl.float32), tl.arange(0, BK).to(tl.int64)
    for k in range(0, K, BK):
        left, right = load_step(
            a_tile, a_blocks, b_tile, b_blocks, token, routed, exists, group, top, tile_n * BN, inner, k,
            stride_a_k, stride_b_k, K, BN, BK, A_TMA, B_TMA,
        )  # fmt: skip
        acc = tl.dot(left, right, acc, input_precision=PRECISION)
    return acc


@triton.jit
def unscaled_dot(left, right, acc, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, METHOD: tl.constexpr):
    """``acc + left @ right``, for values that share their scales."""
    if METHOD == "native":
        # Hopper's FP8 instructions accumulate in about 14 bits, so each step's sum is promoted to fp32.
        result = tl.dot(left, right, acc, max_num_imprecise_acc=left.shape[1])
    else:
        result = tl.dot(from_bytes(left, A_FORMAT), from_bytes(right, B_FORMAT), acc)
    return result


@triton.jit
def block_dot(left, by_a, right, by_b, acc, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, METHOD: tl.constexpr):
    """``acc + left @ right``, given the scale of each row of ``left``, and of each column of ``right`` or of all."""
    if METHOD == "native":
        partial = tl.dot(left, right)
    else:
        partial = tl.dot(from_bytes(left, A_FORMAT), from_bytes(right, B_FORMAT))
    if by_b.shape[0] == 1:
        by_a *= by_b
    else:  # the scales' outer product would take as many registers as the accumulator
        partial *= by_b[None, :]
    return tl.fma(partial, tl.broadcast_to(by_a[:, None], acc.shape), acc)


@triton.jit
def scaled_dot(left, a_scale, right, b_scale, acc, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr):
    """The hardware applies ``a_scale [BM, BK / 32]`` and ``b_scale [BN, BK / 32]``, given as their exponents."""
    a_exponent = (a_scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    b_exponent = (b_scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    A: tl.constexpr = "e4m3" if trait(A_FORMAT, "type") == "e4m3fn" else "e5m2"
    B: tl.constexpr = "e4m3" if trait(B_FORMAT, "type") == "e4m3fn" else "e5m2"
    return tl.dot_scaled(left, a_exponent, A, right, b_exponent, B, acc)


@triton.jit
def fp8_product(
    a, a_blocks, a_scale, b, b_blocks, b_scales, group, top, routed, first,
    stride_a_k, stride_as_k, stride_b_n, stride_b_k, stride_bs_n, stride_bs_k,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PAIRED: tl.constexpr, DTYPE: tl.constexpr,
    METHOD: tl.constexpr, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, STAGES: tl.constexpr,
    A_TMA: tl.constexpr, B_TMA: tl.constexpr,
):  # fmt: skip
    """The BN columns of ``a @ b`` from ``first`` on, their indices, and which of them exist.

    ``a`` and ``a_scale`` point to the start of each row, and ``b`` and ``b_scales`` to that of an expert.
    """
    # A block of scales is INNER long along K, and OUTER across it.
    A_INNER: tl.constexpr = trait(A_FORMAT, "columns")
    B_INNER: tl.constexpr = trait(B_FORMAT, "columns")
    B_OUTER: tl.constexpr = trait(B_FORMAT, "rows")
    ONE_B_SCALE: tl.constexpr = B_OUTER % BN == 0 and METHOD != "scaled" and (N // 2 % BN == 0 or not PAIRED)
    column = (first + tl.arange(0, BN)).to(tl.int64)
    exists, inner = column < N, tl.arange(0, BK)
    a_tile = a[:, None] + inner.to(tl.int64)[None, :] * stride_a_k
    b_tile = b + inner.to(tl.int64)[:, None] * stride_b_k + column[None, :] * stride_b_n
    scaled_column = (first + tl.arange(0, 1)).to(tl.int64) if ONE_B_SCALE else column
    b_scale, has_scale = b_scales + block_of(scaled_column, B_OUTER) * stride_bs_n, scaled_column < N
    acc = tl.zeros([a.shape[0], BN], tl.float32)
    for k in tl.range(0, K, BK, num_stages=STAGES):  # with the stages given here, the scales are prefetched too
        step = tl.cast(k, tl.int64)
        left, right = load_step(
            a_tile, a_blocks, b_tile, b_blocks, None, routed, exists, group, top, first, inner, k,
            stride_a_k, stride_b_k, K, BN, BK, A_TMA, B_TMA,
        )  # fmt: skip
        if METHOD == "scaled":
            block = (step // 32 + tl.arange(0, BK // 32))[None, :]
            by_a = tl.load(a_scale[:, None] + block * stride_as_k, routed[:, None] & (block * 32 < K), other=1.0)
            by_b = tl.load(b_scale[:, None] + block * stride_bs_k, exists[:, None] & (block * 32 < K), other=1.0)
            acc = scaled_dot(left, by_a, right, by_b, acc, A_FORMAT, B_FORMAT)
        elif METHOD == "dequantized":
            place = tl.minimum(step + inner, K - 1)
            a_block = block_of(step if A_INNER % BK == 0 else place[None, :], A_INNER)
            b_block = block_of(step if B_INNER % BK == 0 else place[:, None], B_INNER)
            by_a = tl.load(a_scale[:, None] + a_block * stride_as_k, mask=routed[:, None], other=0.0)
            by_b = tl.load(b_scale[None, :] + b_block * stride_bs_k, mask=has_scale[None, :], other=0.0)
            wide_a = from_bytes(left, A_FORMAT).to(tl.float32) * by_a
            wide_b = from_bytes(right, B_FORMAT).to(tl.float32) * by_b
            if tl.float32 == DTYPE:
                acc = tl.dot(wide_a, wide_b, acc, input_precision="ieee")
            else:
                acc = tl.dot(wide_a.to(tl.bfloat16), wide_b.to(tl.bfloat16), acc)
        elif A_INNER == 0 and B_INNER == 0:
            acc = unscaled_dot(left, right, acc, A_FORMAT, B_FORMAT, METHOD)
        else:
            by_a = tl.load(a_scale + block_of(step, A_INNER) * stride_as_k, mask=routed, other=0.0)
            by_b = tl.load(b_scale + block_of(step, B_INNER) * stride_bs_k, mask=has_scale, other=0.0)
            acc = block_dot(left, by_a, right, by_b, acc, A_FORMAT, B_FORMAT, METHOD)

    if A_INNER == 0 and B_INNER == 0:
        acc *= tl.load(a_scale, mask=routed, other=0.0)[:, None] * tl.load(b_scale, has_scale, other=0.0)[None, :]
    return acc, column, exists
