"""Tools for testing models that use ep_ops, on a machine with no GPU."""

from ep_ops.testing._interpreter import interpret

__all__ = ["interpret"]
