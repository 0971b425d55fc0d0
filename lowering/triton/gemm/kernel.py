"""The grouped GEMM's kernel: one persistent walk over the tiles, with a choice of inner loop and of epilogue."""

import triton
import triton.language as tl

from ep_ops.lowering.triton.activation import is_short
from ep_ops.lowering.triton.fp8.numbers import block_of, fp8_pointer, trait
from ep_ops.lowering.triton.gemm.epilogues import (
    activate_tile,
    activated_features,
    activation_outputs,
    add_lora,
    differentiate_tile,
    prefetch_pre,
    slice_barrier,
)
from ep_ops.lowering.triton.gemm.fp8_epilogues import (
    activate_and_quantize,
    differentiate_and_quantize,
    pack_pairs,
    store_pass,
)
from ep_ops.lowering.triton.gemm.loops import fp8_product, plain_product
from ep_ops.lowering.triton.gemm.packed_loop import packed_product
from ep_ops.lowering.triton.schedule import (
    banded_tile,
    count_tiles,
    find_tile,
    group_lanes,
    program_rank,
    row_sources,
    zero_tail,
)
from ep_ops.lowering.triton.tiles import (
    describe_output,
    describe_rows,
    describe_weights,
    store_tile,
    stored_columns,
    tile_columns,
)


@triton.jit(do_not_specialize=["rows", "a_rows"])
def grouped_gemm_kernel(
    a, a_scales, b, b_scales, bias, out,
    # The row tiles, as ``Schedule.arguments`` gives them, and each row's route if ``a`` holds tokens.
    tiles, totals, offsets, rows, route_of_row,
    # See ``Epilogue``.
    pre, topk_weights, scaled_hidden, dots, captured, d_captured,
    row_data, row_scales, column_data, column_scales, hidden_data, hidden_scales,
    # The other parts of a packed b, and LoRA's term.
    packed_scale, zero_point, expert_scale,
    lora_rows, lora_factor, alpha,
    # The operands' layouts. "as" and "bs" are their FP8 scales.
    a_rows, stride_a_m, stride_a_k, stride_as_m, stride_as_k,
    stride_b_e, stride_b_k, stride_b_n, stride_bs_e, stride_bs_n, stride_bs_k, stride_bias_e, stride_bias_n,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    TOP_K: tl.constexpr = 1, EPILOGUE: tl.constexpr = "store", ZERO_TAIL: tl.constexpr = False,
    PRECISION: tl.constexpr = "ieee", GATE: tl.constexpr = "none", ACTIVATION: tl.constexpr = "",
    # See ``GemmConfig``.
    CHIPLETS: tl.constexpr = 1, A_TMA: tl.constexpr = False, B_TMA: tl.constexpr = "none",
    OUT_TMA: tl.constexpr = False, FLATTEN: tl.constexpr = False, SPECIALIZE: tl.constexpr = False,
    PREFETCH: tl.constexpr = False,
    # See ``packed_arguments``, which also gives B_FORMAT.
    TRANSPOSED: tl.constexpr = False, SPAN: tl.constexpr = 1,
    SCALE_E: tl.constexpr = 0, SCALE_ROW: tl.constexpr = 0, SCALE_COLUMN: tl.constexpr = 0,
    SCALED_DOT: tl.constexpr = False, IN_BF16: tl.constexpr = False, SWAP: tl.constexpr = False,
    # LoRA's rank, and the strides of ``lora_factor [e, RANK, N]``. ALPHA is for an ``alpha`` that is a number.
    RANK: tl.constexpr = 0, FACTOR_E: tl.constexpr = 0, FACTOR_K: tl.constexpr = 0, FACTOR_N: tl.constexpr = 0,
    ALPHA: tl.constexpr = 1.0,
    # See ``_fp8_arguments``.
    METHOD: tl.constexpr = "", STAGES: tl.constexpr = 0,
    A_FORMAT: tl.constexpr = "", B_FORMAT: tl.constexpr = "", HIDDEN_FORMAT: tl.constexpr = "",
):  # fmt: skip
    FP8: tl.constexpr = METHOD != ""
    PASSES: tl.constexpr = 2 if FP8 and EPILOGUE == "activate" and GATE != "none" else 1  # see ``Gemm.passes``
    PAIRED: tl.constexpr = EPILOGUE == "activate" and GATE == "stacked"  # a tile has columns of both halves of N
    TILES_N: tl.constexpr = (N // PASSES + BN - 1) // BN
    WIDE: tl.constexpr = EPILOGUE == "differentiate" and BN > 128
    HIGH_REGISTER_PRESSURE: tl.constexpr = WIDE or (EPILOGUE != "store" and not is_short(ACTIVATION))
    SLICE_BARRIER: tl.constexpr = slice_barrier(SPECIALIZE, FLATTEN, HIGH_REGISTER_PRESSURE)

    a, b = fp8_pointer(a, A_FORMAT, METHOD), fp8_pointer(b, B_FORMAT, METHOD)
    a_blocks = describe_rows(a, a_rows, stride_a_m, K, BM if route_of_row is None else 1, BK, A_TMA)
    b_blocks = describe_weights(b, stride_b_e, stride_b_k, stride_b_n, E, N, K, BN, BK, B_TMA)
    if EPILOGUE == "store":
        SLICE: tl.constexpr = stored_columns(BN, out.dtype.element_ty.primitive_bitwidth, OUT_TMA)
        outputs = describe_output(out, rows, N, N, BM, SLICE, OUT_TMA)
    elif EPILOGUE == "activate" and not FP8:
        FEATURES: tl.constexpr = activated_features(BN, GATE, out.dtype.element_ty == tl.bfloat16, SPECIALIZE)
        outputs = activation_outputs(out, pre, rows, N, BM, FEATURES, GATE, OUT_TMA)
    ends = None if offsets is None else tl.load(offsets + group_lanes(E))
    tiles_m, tail = count_tiles(ends, rows, BM) if tiles is None else (tl.load(totals), tl.load(totals + 1))
    if ZERO_TAIL:
        zero_tail(pre if EPILOGUE == "activate" else out, tail, rows, N)

    start, programs, total = program_rank(CHIPLETS), tl.num_programs(0), tiles_m * TILES_N
    # In a flattened loop the loads run some steps ahead of the epilogue, so Triton would keep a copy of the tile's
    # position for each of those steps. The epilogue counts its own tiles instead. It looks each one up a tile early,
    # so that its stores wait for no load.
    ahead, last = start, tl.maximum(total - 1, 0)
    if FLATTEN or PREFETCH:
        down, across = banded_tile(tl.minimum(start, last), tl.maximum(tiles_m, 1), TILES_N)
        coming = down, across, tl.load(tiles + down * 3), tl.load(tiles + down * 3 + 1), tl.load(tiles + down * 3 + 2)
    if PREFETCH:
        route, prefetched = prefetch_pre(pre, route_of_row, coming, start < total, BM, BN, N, GATE)

    for index in tl.range(start, total, programs, flatten=FLATTEN, warp_specialize=SPECIALIZE, disable_licm=FP8):
        tile_m, tile_n = banded_tile(index, tiles_m, TILES_N)
        if tiles is None:
            group, top, end = find_tile(ends, rows, tile_m, BM)
        else:
            entry = tiles + tile_m * 3
            group, top, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        source, routed = row_sources(route_of_row, top, end, BM, TOP_K)

        passes = ()
        for i in tl.static_range(PASSES):
            if FP8:
                token, expert = source.to(tl.int64), group.to(tl.int64)
                first = tile_n * BN + i * (N // 2) if PAIRED else (tile_n * PASSES + i) * BN
                acc, column, exists = fp8_product(
                    a + token * stride_a_m, a_blocks, a_scales + block_of(token, trait(A_FORMAT, "rows")) * stride_as_m,
                    b + expert * stride_b_e, b_blocks, b_scales + expert * stride_bs_e, group, top, routed, first,
                    stride_a_k, stride_as_k, stride_b_n, stride_b_k, stride_bs_n, stride_bs_k,
                    N, K, BN, BK, PAIRED, out.dtype.element_ty if EPILOGUE == "store" else tl.bfloat16,
                    METHOD, A_FORMAT, B_FORMAT, STAGES, A_TMA, B_TMA,
                )  # fmt: skip
            else:
                column, exists = tile_columns(tile_n, N, BN, PAIRED)
                inner = tl.arange(0, BK).to(tl.int64)
                a_tile = a + source.to(tl.int64)[:, None] * stride_a_m + inner[None, :] * stride_a_k
                weight = b + group.to(tl.int64) * stride_b_e
                if packed_scale is not None:
                    acc = packed_product(
                        a_tile, routed, stride_a_k, weight, stride_b_k if TRANSPOSED else stride_b_n,
                        stride_b_n if TRANSPOSED else stride_b_k, packed_scale, zero_point, expert_scale, group, tile_n,
                        N, K, BN, BK, PAIRED, PRECISION, B_FORMAT, TRANSPOSED, SPAN,
                        SCALE_E, SCALE_ROW, SCALE_COLUMN, SCALED_DOT, IN_BF16, SWAP,
                    )  # fmt: skip
                else:
                    b_tile = weight + inner[:, None] * stride_b_k + column[None, :] * stride_b_n
                    acc = plain_product(
                        a_tile, a_blocks, b_tile, b_blocks, source, routed, exists, group, top, tile_n, stride_a_k,
                        stride_b_k, K, BN, BK, route_of_row is not None, PRECISION, A_TMA, B_TMA, SPECIALIZE,
                    )  # fmt: skip

            if FLATTEN or PREFETCH:  # only ever with one pass
                tile_m, tile_n, group, top, end = coming
                column, exists = tile_columns(tile_n, N, BN, PAIRED)
                ahead += programs
                next_m, next_n = banded_tile(tl.minimum(ahead, last), tiles_m, TILES_N)
                entry = tiles + next_m * 3
                coming = next_m, next_n, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
            if lora_rows is not None:
                factor = lora_factor + group.to(tl.int64) * FACTOR_E + column[None, :] * FACTOR_N
                acc = add_lora(acc, lora_rows, factor, exists, top, end, RANK, FACTOR_K, PRECISION)
            if alpha is not None:
                acc *= tl.load(alpha).to(tl.float32)
            if ALPHA != 1.0:
                acc *= ALPHA
            if bias is not None:
                shift = tl.load(bias + group.to(tl.int64) * stride_bias_e + column * stride_bias_n, exists, other=0.0)
                acc += shift.to(tl.float32)[None, :]
            if FP8 and EPILOGUE != "store":
                passes += (pack_pairs(acc),)
            if FP8 and EPILOGUE == "activate" and pre is not None:
                store_pass(pre, passes[i], top, end, tile_n, first, i, N, PASSES, PAIRED)

        if EPILOGUE == "store":
            store_tile(outputs, acc, top, end, tile_n * BN, N, N, SLICE)
        elif EPILOGUE == "activate" and FP8:
            activate_and_quantize(
                passes, captured, row_data, row_scales, top, end, tile_n * BN, N // PASSES, GATE, ACTIVATION, A_FORMAT
            )
        elif EPILOGUE == "activate":
            activate_tile(
                acc, outputs, captured, top, end, tile_n,
                N, FEATURES, out.dtype.element_ty, GATE, ACTIVATION, SLICE_BARRIER,
            )  # fmt: skip
        else:
            row = top + tl.arange(0, BM)
            if not PREFETCH:
                route = tl.load(route_of_row + row, mask=row < end, other=-1)
            topk_weight = tl.load(topk_weights + route, mask=route >= 0, other=0.0).to(tl.float32)
            if FP8:
                dot = differentiate_and_quantize(
                    passes[0], topk_weight, pre, captured, d_captured, hidden_data, hidden_scales, row_data, row_scales,
                    column_data, column_scales, top, end, route >= 0, tile_m, tile_n * BN,
                    N, GATE, ACTIVATION, A_FORMAT, HIDDEN_FORMAT,
                )  # fmt: skip
            else:
                dot = differentiate_tile(
                    acc, topk_weight, pre, prefetched if PREFETCH else None, out, scaled_hidden, captured, d_captured,
                    top, end, route >= 0, tile_m, tile_n * BN, N, GATE, ACTIVATION, SLICE_BARRIER,
                )  # fmt: skip
            if dots is not None:
                tl.store(dots + row.to(tl.int64) * TILES_N + tile_n, dot, mask=row < end)
            if PREFETCH:  # into the registers that have just come free; the values arrive during the next tile's MMAs
                route, prefetched = prefetch_pre(pre, route_of_row, coming, ahead < total, BM, BN, N, GATE)
