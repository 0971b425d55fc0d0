"""An op's activation in plain PyTorch, and its gradient by autograd."""

import torch
from torch import Tensor

from ep_ops.meta import activation as named
from ep_ops.meta import program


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
