"""How a kernel tells the Inductor lowering that it can be traced into the graph, or captured in a CUDA graph."""

from collections.abc import Callable
from typing import Any, TypeVar

Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)

_forms: dict[Kernel, Kernel] = {}
_capturable: set[Kernel] = set()


def inlined(kernel: K) -> K:
    """Mark a kernel that reads no tensor value on the host."""
    _forms[kernel] = kernel
    return kernel


def inlined_as(form: Kernel) -> Callable[[K], K]:
    """Mark a kernel whose compiled form is ``form``: the same result, written for Inductor to fuse."""

    def mark(kernel: K) -> K:
        _forms[kernel] = form
        return kernel

    return mark


def inline_form(kernel: Kernel) -> Kernel | None:
    """What to trace in place of ``kernel``, or None if it stays a call."""
    return _forms.get(kernel)


def capturable(kernel: K) -> K:
    """Mark a kernel that stays a call, but reads no tensor value on the host."""
    _capturable.add(kernel)
    return kernel


def is_capturable(kernel: Kernel) -> bool:
    """Whether a CUDA graph may hold ``kernel``."""
    return kernel in _capturable or kernel in _forms
