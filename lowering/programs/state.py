"""The state of an activation that is a module, so that a call which is abandoned half-way leaves no trace in it."""

from collections.abc import Callable

import torch
from torch import nn

from ep_ops.lowering.torch_private.versions import version


def saved_state(activation: nn.Module) -> Callable[[], None]:
    """A function that gives ``activation`` the attributes and buffers that it has now."""
    attributes = [(module, vars(module).copy()) for module in activation.modules()]
    buffers = [
        (module, name, buffer, version(buffer), buffer.detach().clone())
        for module, _ in attributes
        for name, buffer in module.named_buffers(recurse=False)
    ]

    def restore() -> None:
        for module, before in attributes:
            vars(module).update(before)
        with torch.no_grad():  # as a decorator, it would be built on each call of a layer
            for module, name, buffer, written, values in buffers:
                setattr(module, name, buffer if version(buffer) == written else buffer.copy_(values))

    return restore
