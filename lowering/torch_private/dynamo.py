"""The private names by which ep_ops gets to rewrite a graph of Dynamo's, before any backend sees it.

This uses a finalizer, which belongs to one graph, serves every backend and sets no option. Inductor's
``pre_grad_custom_pass`` would not do: it takes the place of the user's pass, or loses its own to it.
"""

import functools
import sys
from collections.abc import Callable

import torch
from torch.fx import GraphModule

from ep_ops.lowering.torch_private import compat

Rewrite = Callable[[GraphModule, bool], None]  # takes the graph, and whether Dynamo has compiled its frame before


def is_tracing() -> bool:
    """Whether Dynamo is building a graph on this thread. A fake implementation also runs later, in the backend."""
    state = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    tracer = getattr(state, "current_tx", None)
    return tracer is not None and not tracer.output.should_exit


def rewrite_when_traced(rewrite: Rewrite) -> None:
    """Have Dynamo call ``rewrite`` once on the graph that it is building. Warns if that cannot be arranged."""
    try:
        from torch._dynamo.symbolic_convert import tls

        output = tls.current_tx.output
        if output.should_exit:  # the graph is with its backend already
            warn_unfused()
        elif _finalizer(rewrite) not in output.register_finalizer_fns:
            output.add_graph_finalizer(_finalizer(rewrite))
    except (ImportError, AttributeError, TypeError):
        warn_unfused()


def warn_unfused(*_: object) -> None:
    compat.warn_once(
        f"ep_ops cannot rewrite Dynamo's graphs in torch {torch.__version__}. Under torch.compile, callable "
        "activations and the separate ops run unfused. Upgrade ep_ops to restore the fusion."
    )


@functools.cache
def _finalizer(rewrite: Rewrite) -> Callable[[GraphModule], None]:
    # The private names are looked up now, while a missing one can still lead to the fallback.
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing as without_hooks
    from torch._guards import CompileContext

    current_compile_id = CompileContext.current_compile_id

    def finalize(root: GraphModule) -> None:
        compile_id = current_compile_id()
        with without_hooks():  # a rewrite runs ops on fake tensors, which the user's hooks must not get
            rewrite(root, bool(compile_id and compile_id.frame_compile_id))

    return finalize
