"""``explain``: each op's kernel, and what was fused."""

import collections
import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from ep_ops.lowering import select
from ep_ops.lowering.torch_private.compat import Args, Kwargs, Params, Result, pytree
from ep_ops.lowering.walk import autograd_sources, with_ancestors


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> str:
    """Run ``fn(*args, **kwargs)`` eagerly, forward and backward. No ``.grad`` changes. All ranks call it.

    Returns a table, as text, of each op's kernel or transport, and what was fused.
    """
    choices: list[select.Choice] = []
    with select.observe(choices.append, fusions=True), torch.compiler.set_stance("force_eager"):
        results = pytree.tree_leaves(fn(*args, **kwargs))
        passes = ["forward"] * len(choices)
        outputs = [out for out in results if isinstance(out, Tensor) and out.grad_fn is not None]
        nodes = with_ancestors([out.grad_fn for out in outputs if out.grad_fn is not None], autograd_sources)
        if leaves := [node.variable for node in nodes if hasattr(node, "variable")]:
            # The graph may reach back into one that the caller still needs.
            gradients = [torch.ones_like(out) for out in outputs]
            torch.autograd.grad(outputs, leaves, gradients, allow_unused=True, retain_graph=True)
    if not choices:
        return "The call runs no ep_ops op."
    ops = {choice.op for choice in choices[: len(passes)] if choice.backend != "reference"}
    passes += ["backward"] * (len(choices) - len(passes))
    if "grouped_mm" in ops and not ops.isdisjoint(("gather", "gather_sum", "gather_sum_into")):
        choices += _rewrites(fn, args, kwargs)
    passes += ["compiled"] * (len(choices) - len(passes))
    uses = collections.Counter(
        (direction, choice.op, choice.backend, choice.reason) for direction, choice in zip(passes, choices, strict=True)
    )
    rows = [("pass", "op", "calls", "kernel", "why")]
    rows += [(direction, op, str(count), backend, reason) for (direction, op, backend, reason), count in uses.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _rewrites(fn: Callable[..., object], args: Args, kwargs: Kwargs) -> list[select.Choice]:
    """What ``torch.compile`` would fuse of the separate ops."""
    choices: list[select.Choice] = []
    with select.observe(choices.append, fusions=True):
        try:
            trace(fn, args, kwargs, lambda *_: None)
        except Exception as error:  # the call has run eagerly, so the error is the compiler's
            reason = f"the call does not trace as one graph: {str(error).strip().splitlines()[0]}"
            return [select.Choice("separate ops", "unknown", reason, None)]
    return [choice for choice in choices if choice.kernel is None]


class _Traced(Exception):
    """Raised in place of running the graph."""


def isolated(fn: Callable[Params, Result]) -> Callable[Params, Result]:
    """``fn`` behind a code object of its own. Dynamo caches by code object, so nothing compiled elsewhere counts."""

    def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        return fn(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return call


def trace(
    fn: Callable[..., object], args: Args, kwargs: Kwargs, visit: Callable[..., object], dynamic: bool = False
) -> None:
    """Hand the call's one Dynamo graph, and its inputs, to ``visit``. Nothing runs."""

    def stop(*_: object) -> None:
        raise _Traced

    def backend(graph: torch.fx.GraphModule, inputs: Args) -> Callable[..., None]:
        visit(graph, inputs)
        return stop

    with contextlib.suppress(_Traced):
        torch.compile(isolated(fn), backend=backend, fullgraph=True, dynamic=dynamic)(*args, **kwargs)
        raise ValueError("fn gave no graph: it computes nothing on tensors, or torch.compile is disabled.")
