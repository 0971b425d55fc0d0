"""The user's override of kernel selection."""

import os

from ep_ops.lowering.select import BACKENDS
from ep_ops.lowering.torch_private import compat


class _Block:
    """One ``with`` block. Those of several threads may end in any order, so each takes only itself off the list."""

    def __init__(self, name: str | None) -> None:
        self.name = name


# A global, not a ContextVar: Dynamo guards on it, and autograd's threads see it when they recompute.
_open_blocks = [_Block(None)]
_VARIABLE = os.environ.encodekey("EP_OPS_BACKEND")


class backend:
    """Context manager that runs every op on ``name``: ``"triton"``, ``"cpu"``, ``"reference"`` or ``"auto"``.

    It overrides ``EP_OPS_BACKEND``, in all threads. Backward uses its forward's backend.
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
