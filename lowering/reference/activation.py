"""Activations and their derivatives in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.meta.activation import Activation


def activate(pre: Tensor, activation: Activation) -> Tensor:
    """``[R, 2F] -> [R, F]``, or ``[R, F] -> [R, F]`` without a gate. Autograd can differentiate it."""
    if not activation.gated:
        return _curve(pre, activation)
    gate, up = _clamped(*halves(pre, activation), activation)
    return _curve(gate, activation) * up


def activate_backward(d_hidden: Tensor, pre: Tensor, activation: Activation, *, d_pre: Tensor) -> Tensor:
    """Write the gradient of ``pre`` to ``d_pre``, and return the activation, which falls out on the way."""
    if not activation.gated:
        _curve_backward(d_hidden, pre, activation, d_pre)
        return _curve(pre, activation)
    raw_gate, raw_up = halves(pre, activation)
    d_gate, d_up = halves(d_pre, activation)
    gate, up = _clamped(raw_gate, raw_up, activation)
    curve = _curve(gate, activation)
    torch.mul(d_hidden, curve, out=d_up)
    _curve_backward(d_hidden * up, gate, activation, d_gate)
    if activation.limit is not None:
        d_gate.masked_fill_(raw_gate > activation.limit, 0)
        d_up.masked_fill_(raw_up.abs() > activation.limit, 0)
    return curve.mul_(up)


def halves(pre: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """Views of the gate and up columns."""
    if activation.interleaved:
        return pre[:, 0::2], pre[:, 1::2]
    width = pre.shape[1] // 2
    return pre[:, :width], pre[:, width:]


def _clamped(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate, up + activation.up_bias if activation.up_bias else up


def _curve(x: Tensor, activation: Activation) -> Tensor:
    if activation.name == "swiglu":
        return F.silu(x) if activation.alpha == 1.0 else x * torch.sigmoid(activation.alpha * x)
    if activation.name == "relu2":
        return F.relu(x).square()
    return F.gelu(x, approximate=activation.approximate)


def _curve_backward(grad: Tensor, x: Tensor, activation: Activation, out: Tensor) -> None:
    if activation.name == "swiglu":
        # x * sigmoid(alpha * x) is silu(alpha * x) / alpha, so its slope is silu's at alpha * x.
        torch.ops.aten.silu_backward(grad, x if activation.alpha == 1.0 else activation.alpha * x, grad_input=out)
    elif activation.name == "relu2":
        torch.mul(grad, F.relu(x).mul_(2), out=out)
    else:
        out.copy_(torch.ops.aten.gelu_backward(grad, x, approximate=activation.approximate))
