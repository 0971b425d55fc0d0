"""Activations and their derivatives, on fp32 tiles, for the epilogues."""

from typing import Any

import triton
import triton.language as tl

from ep_ops.meta.activation import Activation


def activation_options(activation: Activation | None) -> dict[str, Any]:
    """The constants that tell a kernel which activation to apply."""
    if activation is None:
        return {"CURVE": "none", "HALVES": "none", "ALPHA": 1.0, "LIMIT": 0.0, "UP_BIAS": 0.0}
    curve = {"swiglu": "silu", "relu2": "relu2"}.get(activation.name, "gelu")
    return {
        "CURVE": "gelu_tanh" if activation.approximate == "tanh" else curve,
        "HALVES": "interleaved" if activation.interleaved else "stacked" if activation.gated else "none",
        "ALPHA": float(activation.alpha),
        "LIMIT": min(float(activation.limit or 0.0), 3e38),  # finite, so that generated source can spell it
        "UP_BIAS": float(activation.up_bias),
    }


@triton.jit
def curve_and_slope(x, CURVE: tl.constexpr, ALPHA: tl.constexpr):
    """``f(x)`` and ``f'(x)``. The compiler drops whichever the caller does not use."""
    if CURVE == "silu":
        share = 1.0 / (1.0 + tl.exp(-ALPHA * x))
        value, slope = x * share, share * (1.0 + ALPHA * x * (1.0 - share))
    elif CURVE == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * share, share + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif CURVE == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        share = 1.0 / (1.0 + tl.exp(-1.5957691216057308 * x * (1.0 + 0.044715 * x * x)))
        inner_slope = 1.5957691216057308 * (1.0 + 0.134145 * x * x)
        value, slope = x * share, share + x * share * (1.0 - share) * inner_slope
    else:
        positive = tl.where(x < 0.0, 0.0, x)  # unlike tl.maximum, this keeps a NaN
        value, slope = positive * positive, 2.0 * positive
    return value, slope


@triton.jit
def gated_and_slopes(gate, up, CURVE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_BIAS: tl.constexpr):
    """The gated activation, and its derivatives by ``gate`` and by ``up``."""
    if LIMIT > 0.0:
        gate_cut = gate > LIMIT
        up_cut = tl.abs(up) > LIMIT
        gate = tl.where(gate_cut, LIMIT, gate)
        up = tl.where(up_cut, tl.where(up > 0.0, LIMIT, -LIMIT), up)
    if UP_BIAS != 0.0:
        up += UP_BIAS
    value, slope = curve_and_slope(gate, CURVE, ALPHA)
    by_gate = slope * up
    by_up = value
    if LIMIT > 0.0:
        by_gate = tl.where(gate_cut, 0.0, by_gate)
        by_up = tl.where(up_cut, 0.0, by_up)
    return value * up, by_gate, by_up
