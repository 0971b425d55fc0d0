"""FP8 numbers and their scales, on tiles. A format that the hardware lacks is converted with integer arithmetic."""

import functools

import torch
import triton
import triton.language as tl

from ep_ops.lowering.target import Target, native_elements
from ep_ops.meta.formats import DEVICE_E4M3, DTYPES, MIN_AMAX, WHOLE, Format

ELEMENTS = (DEVICE_E4M3, "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")  # those that the functions below convert


@functools.cache
def format_constant(fmt: Format, gpu: Target) -> str:
    """All that a kernel must know of an FP8 format, for :func:`trait` to read."""
    largest = torch.finfo(DTYPES[fmt.element]).max
    cast = f"native={int(fmt.element in native_elements(gpu))} largest={largest} max_factor={largest / MIN_AMAX}"
    return f"type={fmt.element} {block_traits(fmt)} {cast}"


def block_traits(fmt: Format) -> str:
    """The blocks that share a scale, and whether it is a power of two. A block of 0 is the whole dimension."""
    rows, columns = (0 if block == WHOLE else block for block in (fmt.rows, fmt.columns))
    return f"rows={rows} columns={columns} pow2={int(fmt.pow2)}"


@triton.constexpr_function
def trait(fmt, name, index=0):
    """One ``name=value`` of a format's text, or one item of a value that is a list.

    A format comes as text because Inductor can pass no object to a kernel, and copies its source away from any table.
    """
    value = dict([each.split("=") for each in fmt.split()])[name].split(",")[index]
    return value if name == "type" else float(value) if name in ("largest", "max_factor") else int(value)


@triton.jit
def block_of(index, BLOCK: tl.constexpr):
    """The block that holds ``index``. A ``BLOCK`` of 0 is the whole dimension."""
    return index * 0 if BLOCK == 0 else index // BLOCK


@triton.jit
def magnitude(x):
    """The bits of ``|x|``. They order as the values do, with NaN last, so their maximum keeps a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def factor_and_scale(amax_bits, FORMAT: tl.constexpr):
    """What a block is multiplied by, and its reciprocal."""
    amax = amax_bits.to(tl.float32, bitcast=True)
    largest = tl.full(amax.shape, trait(FORMAT, "largest"), tl.float32)
    if trait(FORMAT, "pow2") == 1:
        ratio = tl.div_rn(amax, largest).to(tl.int32, bitcast=True)
        exponent = tl.where(ratio <= 0x400000, 0, ((ratio - 1) >> 23) + 1)  # 0x400000 is 2**-127, the least scale
        factor, scale = (254 - exponent) << 23, tl.maximum(exponent << 23, 0x400000)
    else:
        # A correctly rounded fp32 quotient equals the fp64 quotient rounded to fp32.
        quotient = tl.minimum(tl.div_rn(largest, amax), trait(FORMAT, "max_factor"))
        factor = quotient.to(tl.int32, bitcast=True)
        scale = tl.div_rn(tl.full(amax.shape, 1.0, tl.float32), quotient).to(tl.int32, bitcast=True)
    finite = amax_bits < 0x7F800000
    factor, scale = tl.where(finite, factor, 0x7FC00000), tl.where(finite, scale, 0x7FC00000)
    return factor.to(tl.float32, bitcast=True), scale.to(tl.float32, bitcast=True)


@triton.constexpr_function
def _triton_type(element):
    types = {"e4m3fn": tl.float8e4nv, "e4m3fnuz": tl.float8e4b8, "e5m2": tl.float8e5, "e5m2fnuz": tl.float8e5b16}
    return types[element]


@triton.jit
def to_bytes(x, FORMAT: tl.constexpr):
    """Round fp32 values to nearest even. They are NaN or, to within an fp32 rounding, inside the format's range."""
    TYPE: tl.constexpr = trait(FORMAT, "type")
    if trait(FORMAT, "native") == 1:
        code = x.to(_triton_type(TYPE)).to(tl.uint8, bitcast=True)
    else:
        FNUZ: tl.constexpr = TYPE == "e4m3fnuz" or TYPE == "e5m2fnuz"
        DROPPED: tl.constexpr = 20 if TYPE == "e4m3fn" or TYPE == "e4m3fnuz" else 21  # bits of fp32's mantissa
        BIAS: tl.constexpr = (7 if DROPPED == 20 else 15) + (1 if FNUZ else 0)
        bits = magnitude(x)
        normal = (bits + (((BIAS - 127) << 23) + (1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
        # Adding a number whose last place is the least subnormal makes the adder do the rounding.
        aligned = bits.to(tl.float32, bitcast=True) + 2.0 ** (DROPPED + 1 - BIAS)
        subnormal = aligned.to(tl.int32, bitcast=True) - ((DROPPED + 128 - BIAS) << 23)
        wide = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        if FNUZ:  # it has no negative zero: that byte is its NaN
            code = tl.where(bits >= 0x7F800000, 0x80, tl.where(wide == 0, 0, wide | sign)).to(tl.uint8)
        else:
            code = tl.where(bits >= 0x7F800000, 0x7F, wide | sign).to(tl.uint8)
    return code


@triton.jit
def from_bytes(code, FORMAT: tl.constexpr):
    """The values in fp16, which holds every format exactly."""
    TYPE: tl.constexpr = trait(FORMAT, "type")
    bits = code.to(tl.uint16)
    if TYPE == "e5m2":
        value = (bits << 8).to(tl.float16, bitcast=True)
    elif TYPE == "e5m2fnuz":  # its top exponent is finite, and in fp16 it is not, so this goes through fp32
        wide = code.to(tl.int32)
        wide = tl.where(wide == 0x80, 0x7FC00000, ((wide & 0x80) << 24) | ((wide & 0x7F) << 21))
        value = (wide.to(tl.float32, bitcast=True) * 2.0**111).to(tl.float16)
    else:
        is_nan = bits == 0x80 if TYPE == "e4m3fnuz" else (bits & 0x7F) == 0x7F
        moved = tl.where(is_nan, 0x7E00, ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
        value = moved.to(tl.float16, bitcast=True) * (128.0 if TYPE == "e4m3fnuz" else 256.0)
    return value


@triton.jit
def fp8_pointer(pointer, FORMAT: tl.constexpr, METHOD: tl.constexpr):
    """Give a pointer to bytes the type that the MMAs take. A cast after the load would go through registers."""
    TYPED: tl.constexpr = METHOD == "native" or METHOD == "scaled"
    return pointer.to(tl.pointer_type(_triton_type(trait(FORMAT, "type")))) if TYPED else pointer
