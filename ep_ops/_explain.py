"""``explain``: which kernel each op of a call gets, and why."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ep_ops.lowering import select


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Run ``fn(*args, **kwargs)`` eagerly, and its backward pass if it has one, and list each op's kernel.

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
