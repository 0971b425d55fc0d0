"""Tools for testing models that use ep_ops, on a machine with no GPU."""

from ep_ops.testing._assertions import assert_no_graph_break, assert_no_host_read, assert_no_recompile
from ep_ops.testing._capture import Graphs, capture, pretend_world
from ep_ops.testing._interpreter import interpret

__all__ = [
    "Graphs",
    "assert_no_graph_break",
    "assert_no_host_read",
    "assert_no_recompile",
    "capture",
    "interpret",
    "pretend_world",
]
