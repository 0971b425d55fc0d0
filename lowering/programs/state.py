"""Saves what a call of an activation may change, so that a call which only traces or probes it can be undone."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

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


def saved_random_state(like: Tensor) -> Callable[[], None]:
    """A function that rewinds torch's default generators, of the CPU and of the GPU that holds ``like``, to now."""
    generators = [torch.default_generator]
    # A fake tensor's GPU need not exist. And a CUDA graph that is being captured keeps its own offset of the generator.
    if like.is_cuda and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        generators.append(torch.cuda.default_generators[like.get_device()])
    states = [(generator, generator.get_state()) for generator in generators]

    def restore() -> None:
        for generator, state in states:
            generator.set_state(state)

    return restore
