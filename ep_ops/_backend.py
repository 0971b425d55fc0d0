"""The override of kernel selection."""

import os

from ep_ops.lowering.select import BACKENDS


class _Override:
    # An attribute, not a ContextVar: Dynamo guards on it, and autograd's threads see it when they recompute.
    def __init__(self) -> None:
        self.name: str | None = None


_override = _Override()
_VARIABLE = os.environ.encodekey("EP_OPS_BACKEND")


class backend:
    """Context manager that runs every op inside it on one backend: ``"triton"``, ``"cpu"`` or ``"reference"``.

    It takes precedence over the ``EP_OPS_BACKEND`` environment variable, and ``"auto"`` restores the selection.
    It holds for the whole process. A compiled function recompiles when it changes, and a backward pass uses the
    backend of its forward.
    """

    def __init__(self, name: str) -> None:
        self._name = _checked("backend", name)
        self._outer: list[str | None] = []

    def __enter__(self) -> None:
        self._outer.append(_override.name)
        _override.name = self._name

    def __exit__(self, *exception: object) -> None:
        _override.name = self._outer.pop()


def current_backend() -> str:
    """The last argument of every op."""
    if _override.name is not None:
        return _override.name
    # Dynamo guards on a key's absence from a dict, but not from os.environ itself: setting it would not recompile.
    if _VARIABLE not in os.environ._data:  # type: ignore[attr-defined]
        return "auto"
    return _checked("EP_OPS_BACKEND", os.environ["EP_OPS_BACKEND"] or "auto")


def _checked(source: str, name: str) -> str:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"{source} is {name!r}; use 'triton', 'cpu', 'reference' or 'auto'.")
    return name
