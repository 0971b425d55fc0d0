"""Activations and their derivatives, on fp32 tiles, for the epilogues."""

from typing import Any

import triton
import triton.language as tl

from ep_ops.meta.activation import Activation, function_of, gate_layout

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2")  # those of _function


def activation_options(activation: Activation | None) -> dict[str, Any]:
    """The constants that tell a kernel which activation to apply."""
    if activation is None:
        return {"FUNCTION": "none", "GATE": "none", "ALPHA": 1.0, "LIMIT": 0.0, "UP_BIAS": 0.0}
    return {
        "FUNCTION": function_of(activation),
        "GATE": gate_layout(activation),
        "ALPHA": float(activation.alpha),
        "LIMIT": min(float(activation.limit or 0.0), 3e38),  # finite, so that generated source can spell it
        "UP_BIAS": float(activation.up_bias),
    }


@triton.jit
def _function(x, FUNCTION: tl.constexpr, ALPHA: tl.constexpr):
    """``f(x)`` and ``f'(x)``."""
    if FUNCTION == "silu":
        factor = 1.0 / (1.0 + tl.exp(-ALPHA * x))
        value, derivative = x * factor, factor * (1.0 + ALPHA * x * (1.0 - factor))
    elif FUNCTION == "gelu":
        factor = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, derivative = x * factor, factor + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        factor = 1.0 / (1.0 + tl.exp(-1.5957691216057308 * x * (1.0 + 0.044715 * x * x)))
        inner_derivative = 1.5957691216057308 * (1.0 + 0.134145 * x * x)
        value, derivative = x * factor, factor + x * factor * (1.0 - factor) * inner_derivative
    else:
        tl.static_assert(FUNCTION == "relu2")
        positive = tl.where(x < 0.0, 0.0, x)  # unlike tl.maximum, this keeps a NaN
        value, derivative = positive * positive, 2.0 * positive
    return value, derivative


@triton.jit
def activate(gate, up, FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_BIAS: tl.constexpr):
    """The activation, and its derivatives by ``gate`` and by ``up``. The compiler drops what the caller does not use.

    Without a gate ``up`` is None. The kernels pass the four constants on as one tuple, ``activation``.
    """
    if LIMIT > 0.0:
        gate_cut = gate > LIMIT
        up_cut = tl.abs(up) > LIMIT
        gate = tl.where(gate_cut, LIMIT, gate)
        up = tl.where(up_cut, tl.where(up > 0.0, LIMIT, -LIMIT), up)
    if UP_BIAS != 0.0:
        up += UP_BIAS
    value, by_gate = _function(gate, FUNCTION, ALPHA)
    by_up = value
    if up is not None:
        by_gate *= up
        if LIMIT > 0.0:
            by_gate = tl.where(gate_cut, 0.0, by_gate)
            by_up = tl.where(up_cut, 0.0, by_up)
        value *= up
    return value, by_gate, by_up
