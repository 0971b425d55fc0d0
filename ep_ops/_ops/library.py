"""Defines an op from its schema, its fake implementation and its autograd formula."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ep_ops.lowering import effects, inductor, select

LIBRARY = torch.library.Library("ep_ops", "DEF")

# Kernels take any strides, so Inductor need not reproduce the eager ones.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)


def define(schema: str, fake: Callable[..., Any]) -> torch._ops.OpOverload:
    """An op that runs the kernel that selection picks. ``schema`` ends with ``str backend``, which ``fake`` omits."""
    name = schema.partition("(")[0]
    op = define_call(schema, lambda *args: fake(*args[:-1]), functools.partial(select.run, name))
    inductor.lower(op)
    return op


def define_call(schema: str, fake: Callable[..., Any], kernel: Callable[..., Any]) -> torch._ops.OpOverload:
    """An op with one kernel, which stays a call under Inductor."""

    def traced(*args: Any) -> Any:
        inductor.on_trace()
        return fake(*args)

    name = LIBRARY.define(schema, tags=_TAGS)
    LIBRARY.impl(name, functools.partial(_call_kernel, kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"ep_ops::{name}", traced, lib=LIBRARY)
    op: torch._ops.OpOverload = getattr(torch.ops.ep_ops, name).default
    return op


def define_ordered(
    schema: str, fake: Callable[..., Any], kernel: Callable[..., Any], reads_host: inductor.ReadsHost = lambda _: True
) -> torch._ops.OpOverload:
    """An op that communicates: the compiler may not drop, merge, reorder or repeat it.

    No CUDA graph holds a call for whose arguments ``reads_host`` is true.
    """
    op = define_call(schema, fake, kernel)
    effects.keep_in_order(LIBRARY, op)
    inductor.lower_in_order(op, reads_host)
    return op


def _without_autocast(kernel: Callable[..., Any], *args: Any) -> Any:
    # The public functions have already cast what autocast should. A kernel's own fp32 products must stay fp32.
    device = "cpu" if args[0].is_cpu else args[0].device.type
    if (device == "cpu" or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return kernel(*args)
    return kernel(*args)


def _hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    # After a graph break, Dynamo would compile the Python of an eagerly called kernel. torch.compiler.disable prevents
    # that too, but it imports Dynamo and adds to every call.
    try:
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

        set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    except (ImportError, TypeError):
        return torch.compiler.disable(function)
    return function


_call_kernel = _hidden_from_dynamo(_without_autocast)


def differentiate(op: torch._ops.OpOverload, backward: Callable[..., Any], save: Callable[..., None]) -> None:
    """Register ``op``'s autograd formula. ``save(ctx, output, *inputs)`` keeps what ``backward`` needs."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.backend = inputs[-1]  # backward uses the forward's choice
        save(ctx, output, *inputs)

    def padded(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        leading = backward(ctx, *grads)
        return (*leading, *[None] * (len(ctx.needs_input_grad) - len(leading)))

    torch.library.register_autograd(op, padded, setup_context=setup, lib=LIBRARY)
