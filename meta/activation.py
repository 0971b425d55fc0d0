"""The activations that the fused kernels know."""

import dataclasses
import functools

# Each name's function, and whether it has a gate. A kernel lists the functions that it knows, and is given no other.
_KINDS = {"swiglu": ("silu", True), "geglu": ("gelu", True), "relu2": ("relu2", False), "gelu": ("gelu", False)}
NAMES = tuple(_KINDS)


@dataclasses.dataclass(frozen=True)
class Activation:
    """An expert's activation, in a form that the kernels can fuse.

    ``"swiglu"`` and ``"geglu"`` are gated, ``f(gate) * (up + up_bias)``; ``"relu2"`` and ``"gelu"`` are not.
    GPT-OSS uses ``Activation("swiglu", alpha=1.702, limit=7.0, up_bias=1.0, interleaved=True)``.

    Args:
        name: ``"swiglu"``, ``"geglu"``, ``"relu2"`` or ``"gelu"``.
        alpha: swiglu's ``f`` is ``gate * sigmoid(alpha * gate)``.
        limit: first clamps ``gate`` to at most ``limit``, and ``up`` to ``[-limit, limit]``.
        up_bias: added to ``up`` after the clamp.
        interleaved: gate and up alternate, instead of the gate half coming first.
        approximate: ``"none"`` or ``"tanh"``, as in ``F.gelu``.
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
        return _KINDS[self.name][1]


def function_of(activation: Activation) -> str:
    """The function that is applied to the gate, or without one to the input."""
    return _KINDS[activation.name][0] + ("_tanh" if activation.approximate == "tanh" else "")


def gate_layout(activation: Activation) -> str:
    return "interleaved" if activation.interleaved else "stacked" if activation.gated else "none"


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
    return Activation(
        name,
        alpha=numbers.get("alpha", 1.0),
        limit=numbers.get("limit"),
        up_bias=numbers.get("up_bias", 0.0),
        interleaved="interleaved" in words,
        approximate="tanh" if "tanh" in words else "none",
    )
