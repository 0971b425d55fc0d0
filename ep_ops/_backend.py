"""The user's view of kernel selection: ``backend`` overrides it, and ``explain`` reports it."""

import collections
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops.lowering import compat, select
from ep_ops.lowering.compat import pytree
from ep_ops.lowering.select import BACKENDS


class _Block:
    """One ``with`` block. Those of several threads may end in any order, so each takes only itself off the list."""

    def __init__(self, name: str | None) -> None:
        self.name = name


# A global, not a ContextVar: Dynamo guards on it, and autograd's threads see it when they recompute.
_open_blocks = [_Block(None)]
_VARIABLE = os.environ.encodekey("EP_OPS_BACKEND")


class backend:
    """Context manager that runs every op inside it on one backend: ``"triton"``, ``"cpu"`` or ``"reference"``.

    It takes precedence over the ``EP_OPS_BACKEND`` environment variable, and ``"auto"`` restores the selection.
    It holds for the whole process: of the blocks that are open in any thread, the latest counts. A compiled function
    recompiles when it changes, and a backward pass uses the backend of its forward.
    """

    def __init__(self, name: str) -> None:
        self._name = _checked("backend", name)
        self._blocks: list[_Block] = []

    def __enter__(self) -> None:
        block = _Block(self._name)
        self._blocks.append(block)
        _open_blocks.append(block)

    def __exit__(self, *exception: object) -> None:
        _open_blocks.remove(self._blocks.pop())


def current_backend() -> str:
    """The ``backend`` argument of every op."""
    name = _open_blocks[-1].name
    if name is not None:
        return name
    if not compat.in_environment(_VARIABLE):
        return "auto"
    return _checked("EP_OPS_BACKEND", os.environ["EP_OPS_BACKEND"] or "auto")


def _checked(source: str, name: str) -> str:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"{source} is {name!r}; use {', '.join(map(repr, BACKENDS))} or 'auto'.")
    return name


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Run ``fn(*args, **kwargs)`` eagerly, and any backward pass, and list each op's kernel or transport.

    Compiled code makes the same choices. No ``.grad`` changes. With a group, every rank must call this.
    """
    choices: list[select.Choice] = []
    with select.observe(choices.append), torch.compiler.set_stance("force_eager"):
        results = pytree.tree_leaves(fn(*args, **kwargs))
        in_forward = len(choices)
        outputs = [out for out in results if isinstance(out, Tensor) and out.grad_fn is not None]
        if leaves := _leaves(outputs):
            # The graph may reach back into one that the caller still needs.
            gradients = [torch.ones_like(out) for out in outputs]
            torch.autograd.grad(outputs, leaves, gradients, allow_unused=True, retain_graph=True)
    if not choices:
        return "The call runs no ep_ops op."
    uses = collections.Counter(
        ("forward" if index < in_forward else "backward", choice.op, choice.backend, choice.reason)
        for index, choice in enumerate(choices)
    )
    rows = [("pass", "op", "calls", "kernel", "why")]
    rows += [(direction, op, str(count), backend, reason) for (direction, op, backend, reason), count in uses.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _leaves(outputs: list[Tensor]) -> list[Tensor]:
    """The tensors that ``backward()`` would give a gradient."""
    waiting: list[Any] = [out.grad_fn for out in outputs]
    seen = {}
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen[node] = getattr(node, "variable", None)
            waiting.extend(source for source, _ in node.next_functions)
    return [leaf for leaf in seen.values() if leaf is not None]
