"""The inner loop of a GEMM whose weight is packed. Each step widens one tile of codes, in registers.

On sm_100, mxfp4 uses Triton's scaled dot, which widens the codes too: the hardware's block-scaled instruction needs
activations of eight bits or fewer.
"""

import functools
import math
import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.target import Target
from ep_ops.lowering.triton.fp8.numbers import block_of, block_traits, from_bytes, trait
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc
from ep_ops.lowering.triton.launch import Arguments, contiguous, dot_precision
from ep_ops.lowering.triton.tiles import tile_columns, unpack_pairs
from ep_ops.meta import packing
from ep_ops.meta.formats import WHOLE
from ep_ops.meta.operands import Operand
from ep_ops.meta.packing import Element
from ep_ops.meta.sizes import static


@functools.cache
def _described(element: Element) -> str:
    """The traits of ``element`` as text, which :func:`trait` reads."""
    traits = f"per_byte={8 // element.bits} high_first={int(element.high_first)} offset={int(element.offset)}"
    if element.dtype is not None:
        return f"{traits} type={str(element.dtype).removeprefix('torch.').removeprefix('float8_')}"
    # Levels of at most four decimals are held in ten-thousandths, two to a word, which halves the selections.
    steps = [round(level * 10_000) for level in element.levels]
    in_pairs = all(
        step / 10_000 == level and abs(step) < 2**15 for step, level in zip(steps, element.levels, strict=True)
    )
    table = struct.pack("<16h", *steps) if in_pairs else struct.pack("<16f", *element.levels)
    words = ",".join(str(word) for (word,) in struct.iter_unpack("<i", table))
    return f"{traits} type=table per_word={2 if in_pairs else 1} words={words}"


@triton.jit
def _table_words(code, FORMAT: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """The word that holds each code's level, for the ``COUNT`` codes from ``FIRST`` on.

    It is a tree of selections, since a table in memory would cost a load for each value.
    """
    if trait(FORMAT, "per_word") == COUNT:
        word = tl.full(code.shape, trait(FORMAT, "words", FIRST // COUNT), tl.int32)
    else:
        upper = _table_words(code, FORMAT, FIRST + COUNT // 2, COUNT // 2)
        lower = _table_words(code, FORMAT, FIRST, COUNT // 2)
        word = tl.where(code & (COUNT // 2) != 0, upper, lower)
    return word


@triton.jit
def _nibble_levels(code, FORMAT: tl.constexpr):
    """The levels of the low four bits of ``code``, in fp32."""
    if trait(FORMAT, "type") == "float4_e2m1fn_x2":  # as the bits of an fp16, whose subnormal numbers match e2m1's
        level = ((code & 7) << 9 | (code & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        level *= 2.0**14
    elif trait(FORMAT, "type") == "int4":  # as the low bits of 2**23: integers are converted at a quarter of the rate
        level = ((code & 15) ^ 0x4B000008).to(tl.float32, bitcast=True) - 8388616.0
    elif trait(FORMAT, "type") == "uint4":
        level = ((code & 15) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    elif trait(FORMAT, "per_word") == 2:
        word = _table_words(code, FORMAT, 0, 16)
        level = tl.where(code & 1 != 0, word >> 16, word << 16 >> 16).to(tl.float32) * 1e-4
    else:
        level = _table_words(code, FORMAT, 0, 16).to(tl.float32, bitcast=True)
    return level


@triton.jit
def _levels(codes, FORMAT: tl.constexpr):
    wide = codes.to(tl.int32)
    if trait(FORMAT, "high_first") == 1:
        level = tl.interleave(_nibble_levels(wide >> 4, FORMAT), _nibble_levels(wide, FORMAT))
    elif trait(FORMAT, "per_byte") == 2:
        level = tl.interleave(_nibble_levels(wide, FORMAT), _nibble_levels(wide >> 4, FORMAT))
    elif trait(FORMAT, "type") == "int8":
        level = (wide ^ 0x4B000080).to(tl.float32, bitcast=True) - 8388736.0
    else:
        level = from_bytes(codes, FORMAT).to(tl.float32)
    return level


@triton.jit
def _bf16_levels(codes, FORMAT: tl.constexpr):
    """The levels of e2m1 or int4 codes in bf16, two at a time, which takes half the instructions."""
    both = codes.to(tl.uint32) * 0x1001  # puts a byte's two codes into the two halves of a word
    if trait(FORMAT, "type") == "float4_e2m1fn_x2":
        level = unpack_pairs(both << 6 & 0x01C001C0 | both << 12 & 0x80008000, tl.bfloat16) * tl.full(
            [1, 1], 2.0**126, tl.bfloat16
        )
    else:
        level = unpack_pairs(both & 0x000F000F ^ 0x43084308, tl.bfloat16) - tl.full([1, 1], 136.0, tl.bfloat16)
    return level


@triton.jit
def _scale_values(stored, FORMAT: tl.constexpr):
    if stored.dtype != tl.uint8:
        value = stored.to(tl.float32)
    elif trait(FORMAT, "pow2") == 1:  # the least is the subnormal 2**-127
        bits = tl.maximum(stored.to(tl.int32) << 23, 0x400000)
        value = tl.where(stored == 255, 0x7FC00000, bits).to(tl.float32, bitcast=True)
    else:
        value = from_bytes(stored, "type=e4m3fn").to(tl.float32)
    return value


@triton.jit
def _column_runs(STEP: tl.constexpr, k, tile_n, N, K, BN, BK, PAIRED, TRANSPOSED):
    """A step's stored columns, counted in runs of ``STEP``, and which exist."""
    if TRANSPOSED:
        run, exists = tile_columns(tile_n, (N + STEP - 1) // STEP, BN // STEP, PAIRED)
    else:
        run = k // STEP + tl.arange(0, BK // STEP)
        exists = (run < (K + STEP - 1) // STEP) | (K % BK == 0)
    return run, exists


@triton.jit
def packed_product(
    a_tile, routed, stride_a_k, data, stride_row, stride_column, scale, zero_point, expert_scale, group, tile_n,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PAIRED: tl.constexpr,
    PRECISION: tl.constexpr, FORMAT: tl.constexpr, TRANSPOSED: tl.constexpr, SPAN: tl.constexpr,
    SCALE_E: tl.constexpr, SCALE_ROW: tl.constexpr, SCALE_COLUMN: tl.constexpr,
    SCALED_DOT: tl.constexpr, IN_BF16: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    """A tile of ``a @ weight``. One expert's ``data`` is ``[N, K]`` or, if ``TRANSPOSED``, ``[K, N]``."""
    BM: tl.constexpr = a_tile.shape[0]
    EXPERT_SCALES: tl.constexpr = trait(FORMAT, "expert_scales")  # one, or one for each stored row
    whole = 1.0 if expert_scale is None else tl.load(expert_scale + group * EXPERT_SCALES)
    if EXPERT_SCALES > 1 and not TRANSPOSED:
        feature, exists = tile_columns(tile_n, N, BN, PAIRED)
        whole = tl.load(expert_scale + group * EXPERT_SCALES + feature, mask=exists, other=1.0)[:, None]
    factor = whole
    if IN_BF16 and expert_scale is not None:
        # bf16 would round a scale times the expert's. So scales take only its power of two, and the sums the rest.
        exponent = tl.cast(whole, tl.int32, bitcast=True) & 0x7F800000
        factor = tl.maximum(exponent, 0x800000).to(tl.float32, bitcast=True)
    first_scale, inner = group.to(tl.int64) * SCALE_E, tl.arange(0, BK)
    acc = tl.zeros([BN, BM] if SWAP else [BM, BN], tl.float32)
    for k in range(0, K, BK):
        inside = (inner < K - k) | (K % BK == 0)
        left = tl.load(a_tile + tl.cast(k, tl.int64) * stride_a_k, mask=routed[:, None] & inside[None, :], other=0.0)
        row, live = (k + inner, inside) if TRANSPOSED else tile_columns(tile_n, N, BN, PAIRED)
        byte, stored = _column_runs(trait(FORMAT, "per_byte"), k, tile_n, N, K, BN, BK, PAIRED, TRANSPOSED)
        places = row.to(tl.int64)[:, None] * stride_row + byte.to(tl.int64)[None, :] * stride_column
        codes = tl.load(data + places, mask=live[:, None] & stored[None, :], other=0)
        span, spanned = _column_runs(SPAN, k, tile_n, N, K, BN, BK, PAIRED, TRANSPOSED)
        down, across = block_of(row, trait(FORMAT, "rows")), block_of(span, trait(FORMAT, "columns") // SPAN)
        blocks = first_scale + down[:, None] * SCALE_ROW + across[None, :] * SCALE_COLUMN
        known = live[:, None] & spanned[None, :]
        scales = tl.load(scale + blocks, mask=known, other=0)
        if SCALED_DOT:
            acc = tl.dot_scaled(left, None, "bf16", tl.trans(codes), scales, "e2m1", acc)
        else:
            level = _bf16_levels(codes, FORMAT) if IN_BF16 else _levels(codes, FORMAT)
            by_span = tl.reshape(level, [level.shape[0], level.shape[1] // SPAN, SPAN])
            if zero_point is not None:
                shift = tl.load(zero_point + blocks, mask=known, other=0).to(level.dtype)[:, :, None]
            if zero_point is not None and trait(FORMAT, "offset") == 0:
                by_span -= shift
            if EXPERT_SCALES > 1 and TRANSPOSED:
                of_step = tl.load(expert_scale + group * EXPERT_SCALES + row, mask=live, other=1.0)[:, None]
            else:
                of_step = factor
            by_span *= (_scale_values(scales, FORMAT) * of_step).to(level.dtype)[:, :, None]
            if zero_point is not None and trait(FORMAT, "offset") == 1:
                by_span += shift
            values = tl.reshape(by_span, level.shape)
            if left.dtype == tl.float16:  # see describe_packed
                left = left.to(tl.float32)
                if PRECISION == "tf32":  # the instruction itself would truncate
                    values = tl.inline_asm_elementwise(
                        "cvt.rna.tf32.f32 $0, $1;", "=r,r", [values], tl.float32, True, 1
                    )
            values = values.to(left.dtype)
            if SWAP:
                acc = tl.dot(tl.trans(values) if TRANSPOSED else values, tl.trans(left), acc, input_precision=PRECISION)
            else:
                acc = tl.dot(left, values if TRANSPOSED else tl.trans(values), acc, input_precision=PRECISION)
    if IN_BF16 and expert_scale is not None:
        acc *= tl.trans(whole / factor) if EXPERT_SCALES > 1 and not SWAP else whole / factor
    return tl.trans(acc) if SWAP else acc


def _is_transposed(b: Operand) -> bool:
    """Whether the codes of ``b [e, K, N]`` run along N."""
    assert b.format is not None and b.data is not None
    return packing.is_transposed(b.data.mT.stride(), b.format.transposed())


def describe_packed(gemm: GemmDesc, b: Operand) -> GemmDesc:
    """``gemm``, for the packed weight ``b``."""
    assert b.format is not None
    # Scaled values can pass fp16's range. So fp16 tokens multiply in TF32, which has their precision and fp32's range.
    dtype = torch.float32 if gemm.dtype == torch.float16 else gemm.dtype
    return gemm._replace(dtype=dtype, packed=b.format.element, packed_transposed=_is_transposed(b))


def packed_arguments(a: Tensor, b: Operand, paired: bool, gpu: Target, config: GemmConfig) -> Arguments:
    """The weight's scales and their layout, and the fastest way to widen its codes."""
    assert b.format is not None and b.scale is not None
    dtype, transposed = a.dtype, _is_transposed(b)
    scale, zero_point = b.scale, b.zero_point
    if zero_point is not None and list(map(static, zero_point.stride())) != list(map(static, scale.stride())):
        scale, zero_point = scale.contiguous(), zero_point.contiguous()
    fmt, (by_expert, by_k, by_n) = b.format if transposed else b.format.transposed(), map(static, scale.stride())
    # SPAN is the number of adjacent stored columns that are sure to share a scale.
    span = math.gcd(0 if fmt.columns == WHOLE else fmt.columns, config.n if transposed else config.k)
    if transposed and paired:  # each half of a tile lies in its own half of the weight
        span = math.gcd(span, config.n // 2, static(b.tensor.shape[2]) // 2)
    element = packing.ELEMENTS[fmt.element]
    low_first = None if element.high_first else element.dtype  # the two fast paths read a byte's low half first
    has_mx_scales = (fmt.rows, fmt.columns, fmt.pow2) == (1, 32, True) and scale.dtype == torch.uint8
    suits_scaled_dot = low_first == packing.E2M1.dtype and has_mx_scales and not transposed
    has_bf16_levels = low_first in (packing.E2M1.dtype, packing.INT4.dtype)
    # Whether bf16 holds the scales, and each level less its zero point.
    exact = scale.dtype in (torch.uint8, dtype) and (zero_point is None or zero_point.dtype == torch.int8)
    expert_scales = 1 if b.expert_scale is None else math.prod(map(static, b.expert_scale.shape[1:]))
    exact &= expert_scales == 1 or not transposed  # the sums cannot take a factor that changes along K
    uses_scaled_dot = config.scaled_dot and not config.swap and config.k >= 64
    return {
        "packed_scale": scale,
        "zero_point": zero_point,
        "expert_scale": contiguous(b.expert_scale),
        "PRECISION": "tf32" if dtype == torch.float16 and not gpu.is_amd else dot_precision(a),
        "B_FORMAT": f"{_described(element)} {block_traits(fmt)} expert_scales={expert_scales}",
        "TRANSPOSED": transposed,
        "SPAN": span,
        "SCALE_E": by_expert,
        "SCALE_ROW": by_k if transposed else by_n,
        "SCALE_COLUMN": by_n if transposed else by_k,
        "SCALED_DOT": suits_scaled_dot and dtype == torch.bfloat16 and uses_scaled_dot,
        "IN_BF16": dtype == torch.bfloat16 and exact and has_bf16_levels and not gpu.is_amd,
        "SWAP": config.swap,
    }
