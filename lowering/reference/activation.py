"""Activations and their derivatives in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.meta.activation import Activation, function_of

aten = torch.ops.aten


class Function(NamedTuple):
    value: Callable[[Tensor, float], Tensor]  # of x and alpha
    backward: Callable[[Tensor, Tensor, float], Tensor]  # of the gradient, x and alpha


def _gelu(approximate: str) -> Function:
    return Function(
        lambda x, _: F.gelu(x, approximate=approximate),
        lambda grad, x, _: aten.gelu_backward(grad, x, approximate=approximate),
    )


FUNCTIONS = {
    # x * sigmoid(alpha * x) is silu(alpha * x) / alpha, so its derivative is silu's at alpha * x.
    "silu": Function(
        lambda x, alpha: F.silu(x) if alpha == 1.0 else x * torch.sigmoid(alpha * x),
        lambda grad, x, alpha: aten.silu_backward(grad, alpha * x),
    ),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "relu2": Function(lambda x, _: F.relu(x).square(), lambda grad, x, _: grad * (2 * F.relu(x))),
}


def activate(pre: Tensor, activation: Activation) -> Tensor:
    """``[R, 2F] -> [R, F]``, or ``[R, F] -> [R, F]`` without a gate. Autograd can differentiate it."""
    value = FUNCTIONS[function_of(activation)].value
    if not activation.gated:
        return value(pre, activation.alpha)
    gate, up = _clamped(*_gate_and_up(pre, activation), activation)
    return value(gate, activation.alpha) * up


def activate_backward(d_hidden: Tensor, pre: Tensor, activation: Activation) -> Tensor:
    function = FUNCTIONS[function_of(activation)]
    if not activation.gated:
        return function.backward(d_hidden, pre, activation.alpha)
    raw_gate, raw_up = _gate_and_up(pre, activation)
    gate, up = _clamped(raw_gate, raw_up, activation)
    d_gate, d_up = (
        function.backward(d_hidden * up, gate, activation.alpha),
        d_hidden * function.value(gate, activation.alpha),
    )
    if activation.limit is not None:
        d_gate.masked_fill_(raw_gate > activation.limit, 0)
        d_up.masked_fill_(raw_up.abs() > activation.limit, 0)
    return torch.stack([d_gate, d_up], 2 if activation.interleaved else 1).flatten(1)


def _gate_and_up(pre: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if activation.interleaved:
        return pre[:, 0::2], pre[:, 1::2]
    width = pre.shape[1] // 2
    return pre[:, :width], pre[:, width:]


def _clamped(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate, up + activation.up_bias if activation.up_bias else up
