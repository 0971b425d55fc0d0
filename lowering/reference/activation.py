"""An op's activation in plain PyTorch, and its gradient by autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering import compat
from ep_ops.meta import activation as named
from ep_ops.meta import program


def fill_padding(rows: Tensor, real: Tensor) -> Tensor:
    """``rows [R, n]`` for a user's function: those that are not ``real [R]`` repeat the first that is, detached.

    A function such as ``h / h.norm() * gain`` is NaN on a row of zeros. That row's result is never read, but backward
    multiplies the NaN by a zero gradient, and adds the product to the gradient of ``gain``.
    """
    (height, width), traced = rows.shape, torch.compiler.is_compiling()
    if not traced and real.is_cpu and compat.is_unobserved([real]) and real.all():
        return rows
    first = F.pad(real.int(), (0, 1), value=1).argmax()  # R if there is none
    copies = rows.detach().index_select(0, first.clamp(max=height - 1).expand(height if traced else min(height, 1)))
    ordinary = torch.linspace(0.25, 0.75, width, device=rows.device).to(rows.dtype)  # for when no row is real
    return torch.where(real[:, None], rows, torch.where(first < height, copies, ordinary))


def activate(pre: Tensor, activation: str, captured: Tensor | None = None) -> Tensor:
    """``[R, 2F] -> [R, F]``, or ``[R, F] -> [R, F]`` without a gate. Autograd can differentiate it."""
    if not program.is_program(activation):
        return named.apply(named.decode(activation), pre)
    function = program.parse(activation)
    gate, up = program.gate_and_up(pre, function.layout)
    rows = () if captured is None else captured.to(pre.dtype).unbind(0)
    return function(gate, up, rows).to(pre.dtype).expand(gate.shape)


def activate_backward(d_hidden: Tensor, pre: Tensor, activation: str, captured: Tensor | None) -> list[Tensor]:
    """The gradient of ``pre`` and, if ``captured [n, F]`` is given, each row's term ``[n, R, F]`` of its gradient."""
    # Leaving inference mode also turns on the autograd that a kernel runs without.
    with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        given = [pre] if captured is None else [pre, captured[:, None].expand(-1, pre.shape[0], -1)]
        leaves = [each.detach().clone().requires_grad_() for each in given]
        hidden = activate(leaves[0], activation, *leaves[1:])
        if not hidden.requires_grad:
            return [torch.zeros_like(leaf) for leaf in leaves]
        return list(torch.autograd.grad(hidden, leaves, d_hidden, materialize_grads=True))
