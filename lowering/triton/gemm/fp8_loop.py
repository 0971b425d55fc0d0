"""The inner loop of an FP8 GEMM. It may gather the left operand's bytes and scales as it loads them."""

import triton
import triton.language as tl

from ep_ops.lowering.target import Target
from ep_ops.lowering.triton.fp8.dots import block_dot, dot_options, scaled_dot, unscaled_dot
from ep_ops.lowering.triton.fp8.numbers import block_constant, block_of, cast_limits, from_bytes
from ep_ops.lowering.triton.fp8.operands import output_arguments
from ep_ops.lowering.triton.gemm.descriptors import load_step, suits_rows, weight_layout
from ep_ops.lowering.triton.gemm.problem import Gemm
from ep_ops.lowering.triton.heuristics.config import GemmConfig
from ep_ops.lowering.triton.launch import Arguments, named_strides
from ep_ops.meta.sizes import static


@triton.jit
def fp8_product(
    a, a_blocks, a_scale, b, b_blocks, b_scales, group, top, routed, first,
    stride_a_k, stride_as_k, stride_b_n, stride_b_k, stride_bs_n, stride_bs_k,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PAIRED: tl.constexpr, DTYPE: tl.constexpr,
    METHOD: tl.constexpr, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, A_INNER: tl.constexpr, B_INNER: tl.constexpr,
    B_OUTER: tl.constexpr, STAGES: tl.constexpr, A_TMA: tl.constexpr, B_TMA: tl.constexpr,
):  # fmt: skip
    """The BN columns of ``a @ b`` from ``first`` on, their indices, and which of them exist.

    ``a`` and ``a_scale`` point to the start of each row, and ``b`` and ``b_scales`` to that of an expert.
    """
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


def fp8_arguments(gemm: Gemm, gpu: Target, config: GemmConfig) -> Arguments:
    """The scales, and the quantized results. A block of scales is ``INNER`` long along K, and ``OUTER`` across it."""
    a, b, epilogue = gemm.a, gemm.b, gemm.epilogue
    assert a.format is not None and b.format is not None
    arguments: Arguments = {
        "a_scales": a.scale,
        "b_scales": b.scale,
        **named_strides(a.scale, "stride_as_m", "stride_as_k"),
        **named_strides(b.scale, "stride_bs_e", "stride_bs_k", "stride_bs_n"),
        "A_OUTER": block_constant(a.format.rows),
        "B_OUTER": block_constant(b.format.columns),
        **dot_options(a.format, b.format.transposed(), gpu, config),
    }
    if config.tma:
        layout = weight_layout(b.tensor, paired=False)
        # The second pass may start halfway along N, and TMA starts only at multiples of 16 bytes.
        arguments["B_TMA"] = "none" if layout == "n" and gemm.passes == 2 and static(b.tensor.shape[2]) % 32 else layout
        arguments["A_TMA"] = gemm.routes is None and suits_rows(a.tensor)
    if epilogue.kind != "store":
        arguments |= output_arguments(epilogue.rowwise, epilogue.columnwise)
        arguments["LARGEST"], arguments["MAX_FACTOR"] = cast_limits(a.format)
    if (hidden := epilogue.columnwise_hidden) is not None:
        arguments |= {"hidden_data": hidden.data, "hidden_scales": hidden.scale, "HIDDEN_FORMAT": hidden.format.element}
        arguments["HIDDEN_LARGEST"], arguments["HIDDEN_MAX_FACTOR"] = cast_limits(hidden.format)
    return arguments
