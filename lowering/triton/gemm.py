"""The grouped GEMM: one persistent loop, with an optionally gathered left operand and a choice of epilogue.

Where it can, it loads the weights through TMA, which takes their addresses and masks off the threads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from ep_ops.lowering import compat
from ep_ops.lowering.target import target_of
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.activation import activation_options
from ep_ops.lowering.triton.epilogues import activate_tile, column_halves, differentiate_tile, store_tile, tile_columns
from ep_ops.lowering.triton.launch import launch, strides
from ep_ops.lowering.triton.schedule import Schedule
from ep_ops.lowering.triton.tiles import Tile, dot_precision, gemm_tile
from ep_ops.meta.sizes import cdiv, static


def is_aligned(tensor: Tensor) -> bool:
    """Whether one dimension is contiguous, and the start and every other stride are positive multiples of 16 bytes."""
    if not all(map(is_concrete_int, tensor.stride())):
        return False
    inner, *outer = sorted(map(int, tensor.stride()))
    size = tensor.element_size()
    # A traced tensor has only an offset. Inductor keeps the buffers that such offsets count from aligned.
    start = tensor.storage_offset() * size if isinstance(tensor, compat.FakeTensor) else tensor.data_ptr()
    return inner == 1 and all(stride * size % 16 == 0 for stride in outer) and statically_known_true(start % 16 == 0)


def weight_layout(b: Tensor, paired: bool) -> str:
    """How a descriptor can see ``b [e, K, N]``: by its contiguous dimension, or ``"none"`` if it cannot."""
    if 0 in b.shape or not is_aligned(b) or not compat.provide_scratch():
        return "none"
    if b.stride(1) == 1:
        return "paired" if paired else "k"
    return "n" if b.stride(2) == 1 and not paired else "none"


@triton.jit
def describe_weights(
    b,
    stride_e,
    stride_k,
    stride_n,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    LAYOUT: tl.constexpr,
):
    if LAYOUT == "paired":
        half = tl.cast(stride_n, tl.int64) * (N // 2)
        blocks = tl.make_tensor_descriptor(b, [E, 2, N // 2, K], [stride_e, half, stride_n, 1], [1, 2, BN // 2, BK])
    elif LAYOUT == "k":
        blocks = tl.make_tensor_descriptor(b, [E, N, K], [stride_e, stride_n, 1], [1, BN, BK])
    else:
        blocks = tl.make_tensor_descriptor(b, [E, K, N], [stride_e, stride_k, 1], [1, BK, BN])
    return blocks


@triton.jit
def load_weights(blocks, group, k, tile_n, BN: tl.constexpr, BK: tl.constexpr, LAYOUT: tl.constexpr):
    """``[BK, BN]`` of one expert's weight. The hardware fills what lies past an edge with zeros."""
    if LAYOUT == "paired":
        tile = tl.trans(tl.reshape(blocks.load([group, 0, tile_n * (BN // 2), k]), [BN, BK]))
    elif LAYOUT == "k":
        tile = tl.trans(tl.reshape(blocks.load([group, tile_n * BN, k]), [BN, BK]))
    else:
        tile = tl.reshape(blocks.load([group, k, tile_n * BN]), [BK, BN])
    return tile


class Gather(NamedTuple):
    """Says that an operand holds tokens, and that its rows are gathered as they are loaded."""

    route_of_row: Tensor  # contiguous
    top_k: int


@triton.jit
def banded_tile(index, tiles_m, tiles_n, BAND: tl.constexpr):
    """Walk bands of row tiles column by column, so that the programs running together share operands in L2."""
    first = index // (BAND * tiles_n) * BAND
    height = tl.minimum(tiles_m - first, BAND)
    inside = index % (BAND * tiles_n)
    return first + inside % height, inside // height


@triton.jit
def grouped_gemm_kernel(
    a,
    b,
    bias,
    out,
    tiles,
    totals,
    route_of_row,
    pre,
    topk_weights,
    scaled_hidden,
    dots,
    captured,
    d_captured,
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
    TMA: tl.constexpr = "none",
    TOP_K: tl.constexpr = 1,
    EPILOGUE: tl.constexpr = "store",
    ZERO_TAIL: tl.constexpr = 0,
    PRECISION: tl.constexpr = "ieee",
    GATE: tl.constexpr = "none",
    ACTIVATION: tl.constexpr = "",
):
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    PAIRED: tl.constexpr = EPILOGUE == "activate" and GATE == "stacked"
    if TMA != "none":
        blocks = describe_weights(b, stride_b_e, stride_b_k, stride_b_n, E, N, K, BN, BK, TMA)
    tiles_m = tl.load(totals + ZERO_TAIL)
    for index in range(tl.program_id(0), tiles_m * TILES_N, tl.num_programs(0)):
        tile_m, tile_n = banded_tile(index, tiles_m, TILES_N, 8)
        group = tl.load(tiles + tile_m * 3).to(tl.int64)
        row = tl.load(tiles + tile_m * 3 + 1) + tl.arange(0, BM)
        in_group = row < tl.load(tiles + tile_m * 3 + 2)
        row = row.to(tl.int64)  # row * stride passes 2**31 at 512k rows of 4096
        if route_of_row is None:
            source, routed = row, in_group
        else:
            route = tl.load(route_of_row + row, mask=in_group, other=-1)
            source, routed = (route // TOP_K).to(tl.int64), route >= 0
        column, exists = tile_columns(tile_n, N, BN, PAIRED)

        inner = tl.arange(0, BK)
        a_tile = a + source[:, None] * stride_a_m + inner.to(tl.int64)[None, :] * stride_a_k
        b_tile = b + group * stride_b_e + inner.to(tl.int64)[:, None] * stride_b_k + column[None, :] * stride_b_n
        acc = tl.zeros([BM, BN], tl.float32)
        for k in range(0, tl.where(group < E, K, 0), BK):  # the tail reads nothing, and its tiles stay zero
            a_mask, b_mask = routed[:, None], exists[None, :]
            if K % BK != 0:
                a_mask, b_mask = a_mask & (inner < K - k)[None, :], b_mask & (inner < K - k)[:, None]
            step = tl.cast(k, tl.int64)
            left = tl.load(a_tile + step * stride_a_k, mask=a_mask, other=0.0)
            if TMA == "none":
                right = tl.load(b_tile + step * stride_b_k, mask=b_mask, other=0.0)
            else:
                right = load_weights(blocks, group.to(tl.int32), k, tile_n, BN, BK, TMA)
            acc = tl.dot(left, right, acc, input_precision=PRECISION)

        if bias is not None:
            shift = tl.load(bias + group * stride_bias_e + column * stride_bias_n, mask=exists & (group < E), other=0.0)
            acc += shift.to(tl.float32)[None, :]
        if EPILOGUE == "activate":
            activate_tile(acc, pre, out, captured, row, in_group, tile_n, N, GATE, ACTIVATION)
        elif EPILOGUE == "differentiate":
            weight = tl.load(topk_weights + route, mask=routed, other=0.0).to(tl.float32)
            dot = differentiate_tile(
                acc, weight, pre, out, scaled_hidden, captured, d_captured, row, in_group, routed, tile_m, tile_n * BN,
                N, GATE, ACTIVATION,
            )  # fmt: skip
            if dots is not None:
                tl.store(dots + row * TILES_N + tile_n, dot, mask=in_group)
        elif out.dtype.element_ty == tl.float32 and BN > 64:
            # Each half takes the registers and the shared memory of a 16-bit tile, which is what tiles are sized for.
            first_half, second_half = column_halves(acc)
            store_tile(out, first_half, row, in_group, tile_n * BN, N, N)
            store_tile(out, second_half, row, in_group, tile_n * BN + BN // 2, N, N)
        else:
            store_tile(out, acc, row, in_group, tile_n * BN, N, N)


def _site(b: Tensor, schedule: Schedule, epilogue: str) -> str:
    _, depth, width = map(static, b.shape)
    return f"gemm {epilogue} {schedule.height}x{width}x{depth}"


def tile_for(a: Tensor, b: Tensor, schedule: Schedule, epilogue: str) -> Tile:
    """The tile that :func:`grouped_gemm` uses for these operands."""
    _, depth, width = map(static, b.shape)
    return tuning.winner(_site(b, schedule, epilogue)) or gemm_tile(a, schedule.height, width, depth, epilogue=epilogue)


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    schedule: Schedule,
    *,
    out: Tensor,
    bias: Tensor | None = None,
    gathered: Gather | None = None,
    zero_tail: bool = False,
    epilogue: str = "store",
    activation: str | None = None,
    captured: Tensor | None = None,
    pre: Tensor | None = None,
    topk_weights: Tensor | None = None,
    scaled_hidden: Tensor | None = None,
    dots: Tensor | None = None,
    d_captured: Tensor | None = None,
) -> Tensor:
    """``a [R, K] @ b [e, K, N]`` by groups, into a contiguous ``out``.

    - ``"store"``: ``out`` is ``a @ b``.
    - ``"activate"``: ``out`` is its activation, and ``pre``, if given, ``a @ b``.
    - ``"differentiate"``: the GEMM is ``dy @ w_out``. ``out`` is the gradient of ``pre``, ``scaled_hidden`` the
      activation times ``topk_weights``, and ``dots [R, column tiles]`` sums to the gradient of ``topk_weights``.
      ``d_captured [row tiles, n, F]``, which must start as zeros, sums to the gradient of ``captured``.
    """
    groups, depth, width = map(static, b.shape)
    route_of_row, top_k = gathered or (None, 1)
    constants = activation_options(activation, backward=epilogue == "differentiate")
    paired = epilogue == "activate" and constants["GATE"] == "stacked"

    def run(tile: Tile, dots: Tensor | None) -> None:
        resident = target_of(a.device).processors * tile.per_processor
        launch(
            grouped_gemm_kernel,
            (torch.sym_min(schedule.tiles.shape[0] * cdiv(width, tile.n), resident),),
            *(a, b, bias, out, schedule.tiles, schedule.totals, route_of_row, pre, topk_weights, scaled_hidden, dots),
            *(captured, d_captured, *a.stride(), *b.stride(), *strides(bias, 2)),
            E=groups,
            N=width,
            K=depth,
            TMA=weight_layout(b, paired) if tile.tma else "none",
            TOP_K=max(top_k, 1),
            EPILOGUE=epilogue,
            ZERO_TAIL=int(zero_tail),
            PRECISION=dot_precision(a),
            **constants,
            **tile.options(),
        )

    def trial(tile: Tile) -> None:
        run(tile, None if dots is None else dots.new_empty(schedule.rows, cdiv(width, tile.n)))

    tile = tile_for(a, b, schedule, epilogue)
    tuning.offer(_site(b, schedule, epilogue), a, tile, trial)
    run(tile, dots)
    return out
