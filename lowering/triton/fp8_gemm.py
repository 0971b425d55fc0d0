"""The grouped FP8 GEMM: persistent, with a left operand whose bytes and scales may be gathered as they are loaded."""

# The lengths of tuples are no types that mypy follows.
# mypy: disable-error-code="assignment, misc"

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.quantized_steps import Quantized
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton.activation import activation_options
from ep_ops.lowering.triton.descriptors import describe_rows, describe_weights, load_weights, suits_rows, weight_layout
from ep_ops.lowering.triton.epilogues import store_tile, stored_columns, unpacked
from ep_ops.lowering.triton.fp8_dots import block_constant, block_dot, dot_options, scaled_dot, unscaled_dot
from ep_ops.lowering.triton.fp8_epilogues import activate_and_quantize, differentiate_and_quantize, packed
from ep_ops.lowering.triton.fp8_forms import parts
from ep_ops.lowering.triton.fp8_numbers import format_options, from_bytes, typed
from ep_ops.lowering.triton.gemm import Gather, persistent_grid, row_sources
from ep_ops.lowering.triton.launch import launch, strides
from ep_ops.lowering.triton.schedule import Schedule, banded_tile, extent, group_lanes, locate, program_rank, zero_tail
from ep_ops.lowering.triton.tiles import Tile
from ep_ops.meta.sizes import cdiv, static


@triton.jit
def block_of(index, BLOCK: tl.constexpr):
    """The block that holds ``index``. A ``BLOCK`` of 0 is the whole dimension."""
    return index * 0 if BLOCK == 0 else index // BLOCK


@triton.jit
def _product(
    a, a_blocks, a_scale, b, b_blocks, b_scales, group, top, routed, first,
    stride_a_k, stride_as_k, stride_b_n, stride_b_k, stride_bs_n, stride_bs_k,
    N: tl.constexpr, K: tl.constexpr, ONE_B_SCALE: tl.constexpr, B_OUTER: tl.constexpr, DTYPE: tl.constexpr,
    A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, METHOD: tl.constexpr, A_INNER: tl.constexpr, B_INNER: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr, A_TMA: tl.constexpr, B_TMA: tl.constexpr,
):  # fmt: skip
    """BN columns from ``first`` on. ``a`` and ``a_scale`` point to each row; ``b`` and ``b_scales`` to an expert."""
    column = (first + tl.arange(0, BN)).to(tl.int64)
    exists, inner = column < N, tl.arange(0, BK)
    a_tile = a[:, None] + inner.to(tl.int64)[None, :] * stride_a_k
    b_tile = b + inner.to(tl.int64)[:, None] * stride_b_k + column[None, :] * stride_b_n
    scaled_column = (first + tl.arange(0, 1)).to(tl.int64) if ONE_B_SCALE else column
    b_scale, has_scale = b_scales + block_of(scaled_column, B_OUTER) * stride_bs_n, scaled_column < N
    acc = tl.zeros([a.shape[0], BN], tl.float32)
    for k in tl.range(0, K, BK, num_stages=STAGES):  # named here, the scales are prefetched too
        a_mask, b_mask = routed[:, None], exists[None, :]
        if K % BK != 0:
            a_mask, b_mask = a_mask & (inner < K - k)[None, :], b_mask & (inner < K - k)[:, None]
        step = tl.cast(k, tl.int64)
        left = a_blocks.load([top, k]) if A_TMA else tl.load(a_tile + step * stride_a_k, mask=a_mask, other=0.0)
        if B_TMA == "none":
            right = tl.load(b_tile + step * stride_b_k, mask=b_mask, other=0.0)
        else:
            right = load_weights(b_blocks, group, k, first, BN, BK, B_TMA)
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
    return acc


@triton.jit(do_not_specialize=["rows", "a_rows"])
def fp8_gemm_kernel(
    a,
    a_scales,
    b,
    b_scales,
    bias,
    out,
    tiles,
    totals,
    offsets,
    rows,
    route_of_row,
    pre,
    topk_weights,
    captured,
    d_captured,
    dots,
    row_data,
    row_scales,
    column_data,
    column_scales,
    hidden_data,
    hidden_scales,
    a_rows,
    stride_a_m,
    stride_a_k,
    stride_as_m,
    stride_as_k,
    stride_b_e,
    stride_b_n,
    stride_b_k,
    stride_bs_e,
    stride_bs_n,
    stride_bs_k,
    stride_bias_e,
    stride_bias_n,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A_OUTER: tl.constexpr,
    B_OUTER: tl.constexpr,
    A_FORMAT: tl.constexpr,
    B_FORMAT: tl.constexpr,
    METHOD: tl.constexpr,
    A_INNER: tl.constexpr,
    B_INNER: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    TOP_K: tl.constexpr = 1,
    EPILOGUE: tl.constexpr = "store",
    ZERO_TAIL: tl.constexpr = False,
    CHIPLETS: tl.constexpr = 1,
    A_TMA: tl.constexpr = False,
    B_TMA: tl.constexpr = "none",
    GATE: tl.constexpr = "none",
    ACTIVATION: tl.constexpr = "",
    LARGEST: tl.constexpr = 0,
    MAX_FACTOR: tl.constexpr = 0,
    HIDDEN_FORMAT: tl.constexpr = "",
    HIDDEN_LARGEST: tl.constexpr = 0,
    HIDDEN_MAX_FACTOR: tl.constexpr = 0,
):
    DTYPE: tl.constexpr = out.dtype.element_ty if EPILOGUE == "store" else tl.bfloat16
    # A block of a gated activation takes 256 columns, which leave promotion no registers. So they take two passes.
    PASSES: tl.constexpr = 2 if EPILOGUE == "activate" and GATE != "none" else 1
    PAIRED: tl.constexpr = PASSES == 2 and GATE == "stacked"
    F: tl.constexpr = N // PASSES
    TILES_N: tl.constexpr = (F + BN - 1) // BN
    ONE_B_SCALE: tl.constexpr = B_OUTER % BN == 0 and METHOD != "scaled" and (F % BN == 0 or not PAIRED)
    SLICE: tl.constexpr = stored_columns(BN // PASSES, DTYPE.primitive_bitwidth, False)
    a_values, b_values = typed(a, A_FORMAT, METHOD), typed(b, B_FORMAT, METHOD)
    a_blocks = describe_rows(a_values, a_rows, stride_a_m, K, BM, BK, A_TMA)
    b_blocks = describe_weights(b_values, stride_b_e, stride_b_k, stride_b_n, E, N, K, BN, BK, B_TMA)
    ends = None if offsets is None else tl.load(offsets + group_lanes(E))
    tiles_m, tail = extent(ends, rows, BM) if tiles is None else (tl.load(totals), tl.load(totals + 1))
    if ZERO_TAIL:
        zero_tail(out, tail, rows, N)

    for index in tl.range(program_rank(CHIPLETS), tiles_m * TILES_N, tl.num_programs(0), disable_licm=True):
        tile_m, tile_n = banded_tile(index, tiles_m, TILES_N, 8)
        if tiles is None:
            group, top, end = locate(ends, rows, tile_m, BM)
        else:
            entry = tiles + tile_m * 3
            group, top, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        source, routed = row_sources(route_of_row, top, end, BM, TOP_K)
        source, expert = source.to(tl.int64), group.to(tl.int64)
        runs = ()
        for i in tl.static_range(PASSES):
            first = tile_n * BN + i * F if PAIRED else (tile_n * PASSES + i) * BN
            acc = _product(
                a_values + source * stride_a_m, a_blocks, a_scales + block_of(source, A_OUTER) * stride_as_m,
                b_values + expert * stride_b_e, b_blocks, b_scales + expert * stride_bs_e, group, top, routed, first,
                stride_a_k, stride_as_k, stride_b_n, stride_b_k, stride_bs_n, stride_bs_k,
                N, K, ONE_B_SCALE, B_OUTER, DTYPE, A_FORMAT, B_FORMAT, METHOD, A_INNER, B_INNER,
                BN, BK, STAGES, A_TMA, B_TMA,
            )  # fmt: skip
            if bias is not None:
                column = (first + tl.arange(0, BN)).to(tl.int64)
                shift = tl.load(bias + expert * stride_bias_e + column * stride_bias_n, mask=column < N, other=0.0)
                acc += shift.to(tl.float32)[None, :]
            if EPILOGUE != "store":
                runs += (packed(acc),)
                acc = unpacked(runs[i], DTYPE)
            if out is not None and PAIRED:
                store_tile(out + i * F, acc, top, end, tile_n * BN, F, N, SLICE)
            elif out is not None:
                store_tile(out, acc, top, end, first, N, N, SLICE)

        if EPILOGUE == "activate":
            activate_and_quantize(
                runs, captured, row_data, row_scales, top, end, tile_n * BN,
                F, GATE, ACTIVATION, A_INNER, A_FORMAT, LARGEST, MAX_FACTOR,
            )  # fmt: skip
        elif EPILOGUE == "differentiate":
            row = top + tl.arange(0, BM)
            route = tl.load(route_of_row + row, mask=row < end, other=-1)
            weight = tl.load(topk_weights + route, mask=route >= 0, other=0.0).to(tl.float32)
            dot = differentiate_and_quantize(
                runs[0], weight, pre, captured, d_captured, hidden_data, hidden_scales, row_data, row_scales,
                column_data, column_scales, top, end, route >= 0, tile_m, tile_n * BN,
                N, GATE, ACTIVATION, A_INNER, A_FORMAT, LARGEST, MAX_FACTOR,
                HIDDEN_FORMAT, HIDDEN_LARGEST, HIDDEN_MAX_FACTOR,
            )  # fmt: skip
            if dots is not None:
                tl.store(dots + row.to(tl.int64) * TILES_N + tile_n, dot, mask=row < end)


class Epilogue(NamedTuple):
    """What becomes of a tile of ``a @ b.T``. Any result may be left out.

    - ``"store"``: it is ``out``.
    - ``"activate"``: it is ``out``, and ``rows`` is its activation.
    - ``"differentiate"``: ``rows`` and ``columns`` are the gradient of ``pre``, and ``hidden`` is the column form of
      the weighted activation. The rest is as in ``gemm.Epilogue``.
    """

    kind: str = "store"
    activation: str | None = None
    pre: Tensor | None = None
    topk_weights: Tensor | None = None
    captured: Tensor | None = None
    d_captured: Tensor | None = None
    dots: Tensor | None = None
    rows: Quantized | None = None  # in the format of ``a``, as ``columns`` is
    columns: Quantized | None = None
    hidden: Quantized | None = None


def fp8_gemm(
    a: Quantized,
    b: Quantized,
    bias: Tensor | None,
    out: Tensor | None,
    schedule: Schedule,
    tile: Tile,
    gathered: Gather | None,
    epilogue: Epilogue,
    zero_tail: bool,
    active: int = 1,
) -> None:
    """As ``grouped_gemm``, for ``b [e, N, K]``."""
    route_of_row, top_k = gathered or (None, 1)
    groups, width, depth = map(static, b.data.shape)
    device = a.data.device
    gpu = target_of(device)
    options: dict[str, Any] = dot_options(a.format, b.format, gpu, tile)
    if epilogue.kind != "store":
        options |= activation_options(epilogue.activation, epilogue.kind == "differentiate")
        options |= {name: format_options(a.format, device)[name] for name in ("LARGEST", "MAX_FACTOR")}
    if epilogue.hidden is not None:
        cast = format_options(epilogue.hidden.format, device)
        options |= {f"HIDDEN_{name}": cast[name] for name in ("FORMAT", "LARGEST", "MAX_FACTOR")}
    passes = 2 if epilogue.kind == "activate" and options["GATE"] != "none" else 1
    if tile.tma:
        layout = weight_layout(b.data.mT, paired=False)
        # The second pass may start halfway along N, and TMA starts only at multiples of 16 bytes.
        options["B_TMA"] = "none" if layout == "n" and passes == 2 and width % 32 else layout
        options["A_TMA"] = gathered is None and suits_rows(a.data)
    launch(
        fp8_gemm_kernel,
        persistent_grid(gpu, tile, schedule.capacity * cdiv(width, passes * tile.n), active),
        *(a.data, a.scale, b.data, b.scale, bias, out, *schedule.arguments(), route_of_row, *epilogue[2:7]),
        *(*parts(epilogue.rows), *parts(epilogue.columns), *parts(epilogue.hidden), a.data.shape[0]),
        *(*a.data.stride(), *a.scale.stride(), *b.data.stride(), *b.scale.stride(), *strides(bias, 2)),
        E=groups,
        N=width,
        K=depth,
        TOP_K=max(top_k, 1),
        EPILOGUE=epilogue.kind,
        ZERO_TAIL=zero_tail,
        A_OUTER=block_constant(a.format.rows),
        B_OUTER=block_constant(b.format.rows),
        **options,
    )
