"""What a device can do in FP8, and so how it multiplies two quantized operands."""

import enum

import torch

from ep_ops.lowering import target
from ep_ops.lowering.target import Target
from ep_ops.meta.fp8_recipe import DEVICE_FORMAT, WHOLE, Cast, decode

# For each op, the pairs of its casts that meet in a product.
_PRODUCTS = {
    "fp8_grouped_mm": ((0, 1),),
    "fp8_grouped_wgrad": ((0, 1),),
    "fp8_moe_forward": ((0, 1), (0, 2)),
    "fp8_moe_backward": ((1, 4), (1, 3), (1, 0)),
}


class Method(enum.Enum):
    SCALED = "scaled"  # the matrix instruction applies the scales itself
    NATIVE = "native"  # FP8 matrix instructions, promoted to fp32 and scaled at each block
    WIDENED = "widened"  # the same, on the values widened to fp16, which holds them exactly
    DEQUANTIZED = "dequantized"  # a scale changes inside one instruction, so scales are applied first


def gpu_of(device: torch.device) -> Target | None:
    return target.target_of(device) if device.type == "cuda" or target.pretended() else None


def native_formats(gpu: Target | None) -> tuple[str, ...]:
    """The formats that ``gpu`` converts to and multiplies in hardware."""
    if gpu is None:
        return ()
    if gpu.name == "gfx942":
        return ("e4m3fnuz", "e5m2fnuz")
    return ("e4m3fn", "e5m2") if gpu.capability >= 89 or gpu.name.startswith(("gfx95", "gfx12")) else ()


def on_device(casts: str, device: torch.device) -> tuple[Cast, ...]:
    """An op's casts, with the device's own format filled in."""
    return _settled(casts, gpu_of(device))


def _settled(casts: str, gpu: Target | None) -> tuple[Cast, ...]:
    own = (*native_formats(gpu), "e4m3fn")[0]
    return tuple(cast._replace(format=own) if cast.format == DEVICE_FORMAT else cast for cast in decode(casts))


def inner_step(a: Cast, b: Cast) -> int | None:
    """The longest stretch of the inner dimension, in whole matrix instructions, over which no scale changes."""
    blocks = [cast.columns for cast in (a, b) if cast.columns != WHOLE]
    return next((step for step in (128, 64, 32) if all(block % step == 0 for block in blocks)), None)


def method(a: Cast, b: Cast, gpu: Target) -> Method:
    if inner_step(a, b) is None:
        return Method.DEQUANTIZED
    if not {a.format, b.format} <= set(native_formats(gpu)):
        return Method.WIDENED
    has_scaled_dot = gpu.capability >= 100 or gpu.name.startswith("gfx95")
    return Method.SCALED if has_scaled_dot and all(c.pow2 and c.columns == 32 for c in (a, b)) else Method.NATIVE


def describe(op: str, casts: str, backend: str, gpu: Target | None) -> tuple[str, bool]:
    """How ``op`` computes, in words, and whether any of its products misses the FP8 matrix instructions."""
    settled = _settled(casts, gpu)
    formats = " and ".join(dict.fromkeys(cast.format for cast in settled))
    if op not in _PRODUCTS:
        return f"the values are {formats}", False
    if backend != "triton" or gpu is None:
        return f"the quantized {formats} values are multiplied in higher precision, fp32", True
    words = {
        Method.SCALED: f"{formats} on the FP8 scaled dot",
        Method.NATIVE: f"{formats} on FP8 matrix instructions, promoted to fp32 at each block",
        Method.WIDENED: f"{gpu.name} cannot multiply {formats}, so the quantized values are multiplied in higher "
        "precision, fp16",
        Method.DEQUANTIZED: "an operand's blocks do not run along the inner dimension in multiples of 32, so the "
        "quantized values are multiplied in higher precision",
    }
    used = dict.fromkeys(method(settled[i], settled[j], gpu) for i, j in _PRODUCTS[op])
    return "; ".join(words[each] for each in used), Method.WIDENED in used or Method.DEQUANTIZED in used
