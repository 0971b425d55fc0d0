"""Has Dynamo call the rewrites on each graph that holds one of the marker ops of ``_ops/notes.py``."""

import warnings

import torch

from ep_ops.lowering.torch_private import dynamo

_warned = False


def on_trace() -> None:
    """The fake implementations of the markers call this, and Dynamo runs those as it builds its graph."""
    from ep_ops.lowering.fusion.rewrite import rewrite  # its table names ops, which are defined after this module

    if not dynamo.rewrite_when_traced(rewrite):
        warn_unfused()


def warn_unfused(*_: object) -> None:
    """This is also the kernel of a marker, which runs only if no rewrite has taken it out."""
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"ep_ops cannot rewrite Dynamo's graphs in torch {torch.__version__}. Under torch.compile, callable "
            "activations and the separate ops run unfused. Upgrade ep_ops to restore the fusion.",
            stacklevel=2,
        )
