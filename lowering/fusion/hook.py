"""Has Dynamo call the rewrites on each graph that holds a plan's ops. Its private names that this takes are all here.

A graph's own finalizer serves every backend and sets no option. Inductor's ``pre_grad_custom_pass`` would not do: it
takes the place of the user's pass, or loses its own to it.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

_warned = False


def on_trace() -> None:
    """The fake implementations of the notes call this, and Dynamo runs those as it builds its graph."""
    try:
        from torch._dynamo.symbolic_convert import tls

        output: Any = tls.current_tx.output
        if output.should_exit:  # the graph is with its backend already
            warn_unfused()
        elif _finalizer() not in output.register_finalizer_fns:
            output.add_graph_finalizer(_finalizer())
    except (ImportError, AttributeError, TypeError):
        warn_unfused()


def warn_unfused(*_: object) -> None:
    """Also the kernel of a note, which runs only if no rewrite has taken it out."""
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"ep_ops cannot rewrite Dynamo's graphs in torch {torch.__version__}. Under torch.compile, callable "
            "activations and the separate ops run unfused. Upgrade ep_ops to restore the fusion.",
            stacklevel=2,
        )


@functools.cache
def _finalizer() -> Callable[[GraphModule], None]:
    """It takes its private names now, while a missing one can still lead to the fallback."""
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing as without_hooks

    from ep_ops.lowering.fusion.rewrite import rewrite

    current_compile_id = torch._guards.CompileContext.current_compile_id

    def finalize(root: GraphModule) -> None:
        # A float is symbolic at the first compile only because of dynamic=True. Later, it is because it has changed.
        compile_id = current_compile_id()
        with without_hooks():  # the rewrites run ops on fake tensors, which the user's hooks must not get
            rewrite(root, floats_change=bool(compile_id and compile_id.frame_compile_id))

    return finalize
