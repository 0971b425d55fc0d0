"""The named activations. Each is a plain function, which becomes a program as any other does."""

import dataclasses
import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.meta import program

NAMES = ("swiglu", "geglu", "relu2", "gelu")


@dataclasses.dataclass(frozen=True)
class Activation:
    """A named activation with options. A ``gated`` one is ``f(gate) * (up + up_bias)``.

    Args:
        name: ``"swiglu"`` or ``"geglu"`` (gated), ``"relu2"`` or ``"gelu"``.
        alpha: swiglu's ``f`` is ``gate * sigmoid(alpha * gate)``.
        limit: first clamps ``gate`` from above, and ``up`` both ways.
        interleaved: gate and up alternate.
        approximate: as in ``F.gelu``.
    """

    name: str = "swiglu"
    _: dataclasses.KW_ONLY
    alpha: float = 1.0
    limit: float | None = None
    up_bias: float = 0.0
    interleaved: bool = False
    approximate: str = "none"

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(f"activation is {self.name!r}; use one of {NAMES}, an Activation or a callable.")
        if self.alpha != 1.0 and self.name != "swiglu":
            raise ValueError(f"alpha applies to 'swiglu' only, but the activation is {self.name!r}.")
        if self.approximate not in ("none", "tanh"):
            raise ValueError(f"approximate is {self.approximate!r}; use 'none' or 'tanh'.")
        if self.approximate == "tanh" and self.name not in ("geglu", "gelu"):
            raise ValueError(f"approximate applies to 'geglu' and 'gelu' only, but the activation is {self.name!r}.")
        if not self.gated and (self.limit is not None or self.up_bias != 0.0 or self.interleaved):
            raise ValueError(f"limit, up_bias and interleaved need a gated activation, but {self.name!r} has no gate.")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit is {self.limit}; it must be positive, or None for no clamp.")

    @property
    def gated(self) -> bool:
        """Whether the input is twice as wide as the output."""
        return self.name in ("swiglu", "geglu")


def apply(activation: Activation, pre: Tensor) -> Tensor:
    """``[R, 2F] -> [R, F]``, or ``[R, F] -> [R, F]`` without a gate."""
    layout = "interleaved" if activation.interleaved else "stacked" if activation.gated else "none"
    gate, up = program.gate_and_up(pre, layout)
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    if activation.name == "swiglu":
        value = F.silu(gate) if activation.alpha == 1.0 else gate * torch.sigmoid(activation.alpha * gate)
    elif activation.name == "relu2":
        value = F.relu(gate).square()
    else:
        value = F.gelu(gate, approximate=activation.approximate)
    if not activation.gated:
        return value
    return value * (up + activation.up_bias if activation.up_bias else up)


def encode(activation: Activation) -> str:
    """Spell an activation as one op argument, such as ``"swiglu limit=7.0"``."""
    words = [activation.name]
    if activation.alpha != 1.0:
        words.append(f"alpha={float(activation.alpha)}")
    if activation.limit is not None:
        words.append(f"limit={float(activation.limit)}")
    if activation.up_bias != 0.0:
        words.append(f"up_bias={float(activation.up_bias)}")
    if activation.interleaved:
        words.append("interleaved")
    if activation.approximate == "tanh":
        words.append("tanh")
    return " ".join(words)


@functools.cache
def decode(text: str) -> Activation:
    """The inverse of :func:`encode`."""
    name, *words = text.split()
    numbers = {key: float(value) for key, _, value in (word.partition("=") for word in words) if value}
    approximate = "tanh" if "tanh" in words else "none"
    return Activation(name, **numbers, interleaved="interleaved" in words, approximate=approximate)
