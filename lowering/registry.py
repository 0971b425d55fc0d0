"""What a backend registers: a list of :class:`Kernel`, each with the tests that say which calls it supports."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from ep_ops.lowering.target import Target
from ep_ops.meta.formats import Format

Formats = tuple[tuple[Format, ...], ...]  # for each GEMM of an op, its two sides; for a cast, its one format


class Call(NamedTuple):
    """One call of an op: the operands that its kernel takes, and what selection needs to know beside the tensors."""

    operands: tuple[object, ...]
    backend: str
    formats: Formats = ()
    activation: str | None = None  # a name or a program
    packed: tuple[Format, ...] = ()  # of the quantized weights that multiply plain activations


class Signature(NamedTuple):
    """All that a kernel's support may depend on. Choices are cached by it."""

    device: torch.device
    gpu: Target | None
    dtypes: frozenset[torch.dtype]
    formats: Formats
    activation: str | None
    packed: tuple[Format, ...] = ()


Test = Callable[[Signature], str | None]  # why a kernel does not support a call, or None if it does


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One way to run ``op``. A backend's first kernel that passes all of its ``supports`` is chosen.

    Attributes:
        inline: Inductor traces it into the graph, so it must read no tensor value on the host.
        traced: what to trace in place of ``run``: the same result, written for Inductor to fuse.
        capturable: it stays a call, but reads no tensor value on the host, so a CUDA graph may hold it.
    """

    op: str
    run: Callable[..., Any]
    supports: tuple[Test, ...] = ()
    inline: bool = False
    traced: Callable[..., object] | None = None
    capturable: bool = False

    def refusal(self, signature: Signature) -> tuple[int, str] | None:
        """How many tests pass before one fails, and the reason that it gives. None if all pass."""
        return next(((passed, why) for passed, test in enumerate(self.supports) if (why := test(signature))), None)


def unquantized(signature: Signature) -> str | None:
    return "its operands are quantized" if signature.formats else None


def elements(known: Collection[str]) -> Test:
    """The test of a kernel whose operands are quantized, with elements of the ``known`` types."""

    def test(signature: Signature) -> str | None:
        others = {fmt.element for formats in signature.formats for fmt in formats} - set(known)
        if others:
            return f"only the reference computes in {min(others)}"
        return None if signature.formats else "its operands are not quantized"

    return test


def no_float64(signature: Signature) -> str | None:
    return "only the reference computes in float64" if torch.float64 in signature.dtypes else None
