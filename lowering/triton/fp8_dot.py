"""One step of an FP8 product along its inner dimension, by each of the hardware's methods, and the tiles for them."""

from typing import Any

import triton
import triton.language as tl

from ep_ops.lowering.fp8_hardware import Method, inner_step, method
from ep_ops.lowering.target import Target
from ep_ops.lowering.triton.fp8_numbers import from_bytes
from ep_ops.meta.fp8_recipe import WHOLE, Cast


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
def block_dot(left, right, scale, acc, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, METHOD: tl.constexpr):
    """``acc + scale * (left @ right)``."""
    if METHOD == "native":
        partial = tl.dot(left, right)
    else:
        partial = tl.dot(from_bytes(left, A_FORMAT), from_bytes(right, B_FORMAT))
    return tl.fma(partial, tl.broadcast_to(scale, acc.shape), acc)


@triton.jit
def scaled_dot(left, a_scale, right, b_scale, acc, A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr):
    """The hardware applies ``a_scale [BM, BK / 32]`` and ``b_scale [BN, BK / 32]``, given as their exponents."""
    a_exponent = (a_scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    b_exponent = (b_scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    A: tl.constexpr = "e4m3" if A_FORMAT == "e4m3fn" else "e5m2"
    B: tl.constexpr = "e4m3" if B_FORMAT == "e4m3fn" else "e5m2"
    return tl.dot_scaled(left, a_exponent, A, right, b_exponent, B, acc)


def dot_options(a: Cast, b: Cast, gpu: Target, m: int, n: int) -> dict[str, Any]:
    """The constants of a product whose tiles have ``m`` rows and whose result has ``n`` columns."""
    how = method(a, b, gpu)
    k = 128 if how is Method.SCALED else inner_step(a, b) or 32
    # Promotion holds a second accumulator, which rules out 256 columns. Widening holds both operands in registers.
    widest = 64 if m == 16 or how is Method.DEQUANTIZED else 128
    k = min(k, 64) if how is Method.WIDENED else k
    n = widest if how is Method.SCALED else max(min(triton.next_power_of_2(n), widest), 32)
    stages = max(min(4 if k > 32 else 6, (gpu.shared_memory - 2 * m * n) // ((m + n) * k)), 2)
    stages = 2 if gpu.is_amd else stages
    return {
        "A_FORMAT": a.format,
        "B_FORMAT": b.format,
        "METHOD": how.value,
        "A_INNER": 0 if a.columns == WHOLE else a.columns,
        "B_INNER": 0 if b.columns == WHOLE else b.columns,
        "BM": m,
        "BN": n,
        "BK": k,
        "STAGES": stages,
        "num_warps": 8 if m == 128 else 4,
        "num_stages": stages,
    }
