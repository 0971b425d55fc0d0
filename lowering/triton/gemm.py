"""The grouped GEMM: one persistent loop, with an optionally gathered left operand and a choice of epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.layer import Update
from ep_ops.lowering.target import Target, target_of
from ep_ops.lowering.triton.activation import activation_options, is_brief
from ep_ops.lowering.triton.descriptors import (
    describe_output,
    describe_rows,
    describe_weights,
    load_weights,
    suits_output,
    suits_rows,
    weight_layout,
)
from ep_ops.lowering.triton.epilogues import (
    activate_tile,
    activated_features,
    activation_outputs,
    column_slices,
    differentiate_tile,
    load_tile,
    prefetch_pre,
    store_tile,
    stored_columns,
    tile_columns,
)
from ep_ops.lowering.triton.launch import launch, strides
from ep_ops.lowering.triton.packed import packed_arguments, packed_product
from ep_ops.lowering.triton.schedule import Schedule, banded_tile, extent, group_lanes, locate, program_rank, zero_tail
from ep_ops.lowering.triton.tiles import Tile, dot_precision
from ep_ops.meta.operands import Operand
from ep_ops.meta.sizes import cdiv, least, static


class Gather(NamedTuple):
    """Says that an operand holds tokens, and that its rows are gathered as they are loaded."""

    route_of_row: Tensor  # contiguous
    top_k: int


@triton.jit
def row_sources(route_of_row, top, end, BM: tl.constexpr, TOP_K: tl.constexpr):
    """Where a tile's rows lie in an operand, and which exist: its own rows or, with ``route_of_row``, their tokens."""
    row = top + tl.arange(0, BM)
    if route_of_row is None:
        source, routed = row, row < end
    else:
        route = tl.load(route_of_row + row, mask=row < end, other=-1)
        source, routed = route // TOP_K, route >= 0
    return source, routed


@triton.jit
def _for_four_warps(token):
    """``token``, in a way that gives a specialised gather four warps. Two would hold 64 tokens each, and spill.

    Triton has no option for this. It counts the warps from their largest tensor, so this passes through a large one,
    whose copies LLVM drops. A reduction would do too, but Triton 3.6 cannot specialise one.
    """
    return tl.reshape(column_slices(tl.broadcast_to(token[:, None], [token.shape[0], 64]), 1)[0], token.shape)


@triton.jit
def _prefetch(
    pre, route_of_row, place, exists, BM: tl.constexpr, BN: tl.constexpr, N: tl.constexpr, GATE: tl.constexpr
):
    """Start to load a tile's routes and its pre-activation."""
    _, tile_n, _, top, end = place
    top, end = tl.where(exists, top, 0), tl.where(exists, end, 0)
    route = tl.load(route_of_row + top + tl.arange(0, BM), mask=top + tl.arange(0, BM) < end, other=-1)
    return route, prefetch_pre(pre, top, end, tile_n * BN, BM, BN, N, GATE)


@triton.jit
def _updated(acc, narrow, factor, exists, top, end, RANK: tl.constexpr, STRIDE: tl.constexpr, PRECISION: tl.constexpr):
    """``acc`` plus LoRA's term. ``factor`` points to the first row of the tile's columns."""
    row = top + tl.arange(0, acc.shape[0])
    for first in range(0, RANK, 16):
        rank = first + tl.arange(0, 16)
        left = load_tile(narrow, row, row < end, first, 16, RANK, RANK)
        right = tl.load(factor + rank[:, None] * STRIDE, mask=(rank < RANK)[:, None] & exists[None, :], other=0.0)
        acc = tl.dot(left, right, acc, input_precision=PRECISION)
    return acc


@triton.jit(do_not_specialize=["rows", "a_rows"])
def grouped_gemm_kernel(
    a,
    b,
    bias,
    out,
    tiles,
    totals,
    offsets,
    rows,
    route_of_row,
    pre,
    topk_weights,
    scaled_hidden,
    dots,
    captured,
    d_captured,
    scale,
    zero_point,
    expert_scale,
    narrow,
    factor,
    times,
    a_rows,
    stride_a_m,
    stride_a_k,
    stride_b_e,
    stride_b_k,
    stride_b_n,
    stride_bias_e,
    stride_bias_n,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TOP_K: tl.constexpr = 1,
    EPILOGUE: tl.constexpr = "store",
    ZERO_TAIL: tl.constexpr = False,
    PRECISION: tl.constexpr = "ieee",
    GATE: tl.constexpr = "none",
    ACTIVATION: tl.constexpr = "",
    CHIPLETS: tl.constexpr = 1,
    A_TMA: tl.constexpr = False,
    B_TMA: tl.constexpr = "none",
    OUT_TMA: tl.constexpr = False,
    FLATTEN: tl.constexpr = False,
    SPECIALIZE: tl.constexpr = False,
    PREFETCH: tl.constexpr = False,
    # Of a packed b: see packed_product.
    ELEMENT: tl.constexpr = "",
    TURNED: tl.constexpr = False,
    SPAN: tl.constexpr = 1,
    POW2: tl.constexpr = False,
    BLOCK_ROWS: tl.constexpr = 0,
    BLOCK_COLUMNS: tl.constexpr = 0,
    SCALE_E: tl.constexpr = 0,
    SCALE_ROW: tl.constexpr = 0,
    SCALE_COLUMN: tl.constexpr = 0,
    SCALED_DOT: tl.constexpr = False,
    IN_BF16: tl.constexpr = False,
    SWAP: tl.constexpr = False,
    # Of LoRA: the update narrow [R, RANK] @ factor [e, RANK, N], or the scale of a GEMM that makes narrow rows.
    RANK: tl.constexpr = 0,
    FACTOR_E: tl.constexpr = 0,
    FACTOR_K: tl.constexpr = 0,
    FACTOR_N: tl.constexpr = 0,
    TIMES: tl.constexpr = 1.0,
):
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    PAIRED: tl.constexpr = EPILOGUE == "activate" and GATE == "stacked"
    WIDE: tl.constexpr = EPILOGUE == "differentiate" and BN > 128
    CROWDED: tl.constexpr = WIDE or (EPILOGUE != "store" and not is_brief(ACTIVATION))
    PARTING: tl.constexpr = "" if SPECIALIZE else "assembly" if FLATTEN else "if" if CROWDED else ""
    BITS: tl.constexpr = out.dtype.element_ty.primitive_bitwidth
    a_blocks = describe_rows(a, a_rows, stride_a_m, K, BM if route_of_row is None else 1, BK, A_TMA)
    b_blocks = describe_weights(b, stride_b_e, stride_b_k, stride_b_n, E, N, K, BN, BK, B_TMA)
    if EPILOGUE == "activate":
        SLICE: tl.constexpr = activated_features(BN, GATE, out.dtype.element_ty == tl.bfloat16, SPECIALIZE)
        outputs = activation_outputs(out, pre, rows, N, BM, SLICE, GATE, OUT_TMA)
    else:
        SLICE: tl.constexpr = stored_columns(BN, BITS, OUT_TMA)  # type: ignore[no-redef]
        outputs = describe_output(out, rows, N, N, BM, SLICE, OUT_TMA)
    ends = None if offsets is None else tl.load(offsets + group_lanes(E))
    tiles_m, tail = extent(ends, rows, BM) if tiles is None else (tl.load(totals), tl.load(totals + 1))
    if ZERO_TAIL:
        zero_tail(pre if EPILOGUE == "activate" else out, tail, rows, N)

    first, programs, total = program_rank(CHIPLETS), tl.num_programs(0), tiles_m * TILES_N
    # In a flattened loop the loads run some steps ahead, and the epilogue would need a copy of their place for each.
    # It keeps its own instead, which it looks up a tile early, so that its stores wait for nothing.
    finishing, last = first, tl.maximum(total - 1, 0)
    if FLATTEN or PREFETCH:
        down, across = banded_tile(tl.minimum(first, last), tl.maximum(tiles_m, 1), TILES_N, 8)
        coming = down, across, tl.load(tiles + down * 3), tl.load(tiles + down * 3 + 1), tl.load(tiles + down * 3 + 2)
    if PREFETCH:
        route, prefetched = _prefetch(pre, route_of_row, coming, first < total, BM, BN, N, GATE)
    for index in tl.range(first, total, programs, flatten=FLATTEN, warp_specialize=SPECIALIZE):
        tile_m, tile_n = banded_tile(index, tiles_m, TILES_N, 8)
        if tiles is None:
            group, top, end = locate(ends, rows, tile_m, BM)
        else:
            entry = tiles + tile_m * 3
            group, top, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        source, routed = row_sources(route_of_row, top, end, BM, TOP_K)
        column, exists = tile_columns(tile_n, N, BN, PAIRED)
        inner = tl.arange(0, BK).to(tl.int64)
        a_tile = a + source.to(tl.int64)[:, None] * stride_a_m + inner[None, :] * stride_a_k
        expert = b + group.to(tl.int64) * stride_b_e
        if scale is not None:
            acc = packed_product(
                a_tile, routed, stride_a_k, expert, stride_b_k if TURNED else stride_b_n,
                stride_b_n if TURNED else stride_b_k, scale, zero_point, expert_scale, group, tile_n, N, K, BN, BK,
                PAIRED, PRECISION, ELEMENT, TURNED, SPAN, POW2, BLOCK_ROWS, BLOCK_COLUMNS, SCALE_E, SCALE_ROW,
                SCALE_COLUMN, SCALED_DOT, IN_BF16, SWAP,
            )  # fmt: skip
        else:
            b_tile = expert + inner[:, None] * stride_b_k + column[None, :] * stride_b_n
            token = tl.where(routed, source, -1)
            if SPECIALIZE and route_of_row is not None:
                token = _for_four_warps(token)
            acc = tl.zeros([BM, BN], tl.float32)
            for k in range(0, K, BK):
                a_mask, b_mask = routed[:, None], exists[None, :]
                if K % BK != 0:
                    a_mask, b_mask = a_mask & (inner < K - k)[None, :], b_mask & (inner < K - k)[:, None]
                step = tl.cast(k, tl.int64)
                if not A_TMA:
                    left = tl.load(a_tile + step * stride_a_k, mask=a_mask, other=0.0)
                elif route_of_row is None:
                    left = a_blocks.load([top, k])  # rows past the group's end give results that are not stored
                else:
                    left = a_blocks.gather(token, k)
                if B_TMA == "none":
                    right = tl.load(b_tile + step * stride_b_k, mask=b_mask, other=0.0)
                else:
                    right = load_weights(b_blocks, group, k, tile_n * BN, BN, BK, B_TMA)
                acc = tl.dot(left, right, acc, input_precision=PRECISION)

        if FLATTEN or PREFETCH:
            tile_m, tile_n, group, top, end = coming
            column, exists = tile_columns(tile_n, N, BN, PAIRED)
            finishing += programs
            next_m, next_n = banded_tile(tl.minimum(finishing, last), tiles_m, TILES_N, 8)
            entry = tiles + next_m * 3
            coming = next_m, next_n, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        if narrow is not None:
            own = factor + group.to(tl.int64) * FACTOR_E + column[None, :] * FACTOR_N
            acc = _updated(acc, narrow, own, exists, top, end, RANK, FACTOR_K, PRECISION)
        if times is not None:
            acc *= tl.load(times).to(tl.float32)
        if TIMES != 1.0:
            acc *= TIMES
        if bias is not None:
            shift = tl.load(bias + group.to(tl.int64) * stride_bias_e + column * stride_bias_n, mask=exists, other=0.0)
            acc += shift.to(tl.float32)[None, :]
        if EPILOGUE == "activate":
            activate_tile(
                acc, outputs, captured, top, end, tile_n, N, SLICE, out.dtype.element_ty, GATE, ACTIVATION, PARTING
            )
        elif EPILOGUE == "differentiate":
            row = top + tl.arange(0, BM)
            if not PREFETCH:
                route = tl.load(route_of_row + row, mask=row < end, other=-1)
            weight = tl.load(topk_weights + route, mask=route >= 0, other=0.0).to(tl.float32)
            dot = differentiate_tile(
                acc, weight, pre, prefetched if PREFETCH else None, out, scaled_hidden, captured, d_captured, top, end,
                route >= 0, tile_m, tile_n * BN, N, GATE, ACTIVATION, PARTING,
            )  # fmt: skip
            if dots is not None:
                tl.store(dots + row.to(tl.int64) * TILES_N + tile_n, dot, mask=row < end)
            if PREFETCH:  # into the registers that have just come free; they arrive during the next tile's MMAs
                route, prefetched = _prefetch(pre, route_of_row, coming, finishing < total, BM, BN, N, GATE)
        else:
            store_tile(outputs, acc, top, end, tile_n * BN, N, N, SLICE)


def persistent_grid(gpu: Target, tile: Tile, tiles: int, active: int = 1) -> tuple[int]:
    """As many programs as run at once. Any more would start late, with a full share of the tiles still to do."""
    return (least(tiles, gpu.free_processors * tile.per_processor) * active,)


class Epilogue(NamedTuple):
    """What becomes of a tile of ``a @ b``.

    - ``"store"``: it is ``out``.
    - ``"activate"``: ``out`` is its activation, and ``pre``, if given, the tile itself.
    - ``"differentiate"``: the GEMM is ``dy @ w_out``. ``out`` is the gradient of ``pre``, ``scaled_hidden`` the
      activation times ``topk_weights``, and ``dots [R, column tiles]`` sums to the gradient of ``topk_weights``.
      ``d_captured [row tiles, n, F]``, which must start as zeros, sums to the gradient of ``captured``.

    Before that, the tile gets any ``update`` added, and is multiplied by ``times``.
    """

    kind: str = "store"
    activation: str | None = None
    pre: Tensor | None = None
    topk_weights: Tensor | None = None
    scaled_hidden: Tensor | None = None
    dots: Tensor | None = None
    captured: Tensor | None = None
    d_captured: Tensor | None = None
    update: Update | None = None
    times: Tensor | float = 1.0


def grouped_gemm(
    a: Tensor,
    weight: Operand,
    bias: Tensor | None,
    out: Tensor,
    schedule: Schedule,
    tile: Tile,
    gathered: Gather | None,
    epilogue: Epilogue,
    zero_tail: bool,
    active: int = 1,
) -> None:
    """``a [R, K] @ weight [e, K, N]`` by groups, into a contiguous ``out``. A symbolic ``active`` of 0 does nothing."""
    groups, depth, width = map(static, weight.tensor.shape)
    route_of_row, top_k = gathered or (None, 1)
    gpu, constants = target_of(a.device), activation_options(epilogue.activation, epilogue.kind == "differentiate")
    b, paired = weight.tensor, epilogue.kind == "activate" and constants["GATE"] == "stacked"
    parts: tuple[Tensor | None, ...] = (None, None, None)
    narrow, factor, forms = None, None, dict[str, object]()
    if tile.tma:
        a_tma = suits_rows(a) and (gathered is None or tile.specialize)  # a gather by TMA needs a warp to itself
        b_tma = weight_layout(b, paired)
        forms = {"A_TMA": a_tma, "B_TMA": b_tma, "OUT_TMA": tile.tma_store and suits_output(out, static(out.shape[1]))}
        forms |= {"FLATTEN": tile.flatten, "SPECIALIZE": tile.specialize and a_tma and b_tma != "none"}
        forms["PREFETCH"] = tile.prefetch and width % 8 == 0 and epilogue.pre is not None and suits_rows(epilogue.pre)
    if weight.data is not None:
        b, (parts, forms) = weight.data, packed_arguments(weight, a.dtype, gpu, tile, paired)
    if epilogue.update is not None:
        narrow, factor = epilogue.update
        sizes = map(static, (factor.shape[1], *factor.stride()))
        forms |= dict(zip(("RANK", "FACTOR_E", "FACTOR_K", "FACTOR_N"), sizes, strict=True))
    # With a dimension: Inductor passes a CPU tensor that has none as a number, which the interpreter cannot load.
    times, constant = (epilogue.times.view(1), 1.0) if isinstance(epilogue.times, Tensor) else (None, epilogue.times)
    launch(
        grouped_gemm_kernel,
        persistent_grid(gpu, tile, schedule.capacity * cdiv(width, tile.n), active),
        *(a, b, bias, out, *schedule.arguments(), route_of_row, *epilogue[2:8], *parts, narrow, factor, times),
        *(a.shape[0], *a.stride(), *b.stride(), *strides(bias, 2)),
        E=groups,
        N=width,
        K=depth,
        TOP_K=max(top_k, 1),
        EPILOGUE=epilogue.kind,
        ZERO_TAIL=zero_tail,
        CHIPLETS=tile.chiplets,
        TIMES=constant,
        **constants,
        **{"PRECISION": dot_precision(a)} | forms,
        **tile.options(),
    )
