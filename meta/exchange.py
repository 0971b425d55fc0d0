"""What describes an exchange between ranks.

A *send* is one token's trip to one rank. A rank's sends are ordered by destination, then token.
``send_of_token [T, K]`` lists a token's sends in rank order, with -1 between them; ``token_of_send`` is its inverse, as
flat indices. The pair works like ``row_of_route`` and ``route_of_row``, so the row movers serve exchanges too.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

REPORT_FIELDS = 5  # for each destination: tokens, routes, one bad id or else -1, T, and a hash of the ids


class Exchange(NamedTuple):
    """How a plan's tokens cross ranks, in both directions. These are the last arguments of every exchange op."""

    send_of_token: Tensor
    token_of_send: Tensor
    splits: Tensor | None  # on the host: tokens sent, then received, by rank. None in bounded mode
    received: int  # N, which may exceed what arrives; the rest is zeros
    group: str
    transport: str
    backend: str
    identity: Tensor | None = None  # [] int64, the plan's: the same on every rank
    # In two levels, the fields above are about the way to the relays, but for N. These are about the way on from there.
    ranks_per_node: int = 0  # zero is one level
    relay_send_of_token: Tensor | None = None
    relay_token_of_send: Tensor | None = None
    relay_splits: Tensor | None = None
    relay_order: Tensor | None = None  # [N, 2]: where each of the plan's tokens arrives, and the inverse
    forward_handle: Tensor | None = None  # in a backward pass, that of the exchange which it differentiates

    def backward_of(self, handle: Tensor) -> "Exchange":
        """The exchange that carries the gradient of the one with ``handle``."""
        return Exchange(*self[:-1], handle.detach())


class SameTokens(NamedTuple):
    """A group whose ranks hold the same tokens, and each compute a partial sum by one plan."""

    group: str
    identity: Tensor | None  # the plan's


EXCHANGE_SCHEMA = (
    "Tensor send_of_token, Tensor token_of_send, Tensor? splits, SymInt received, str group, str transport,"
    " str backend, Tensor? identity, int ranks_per_node, Tensor? relay_send_of_token, Tensor? relay_token_of_send,"
    " Tensor? relay_splits, Tensor? relay_order, Tensor? forward_handle"
)


class Terms(NamedTuple):
    """What a rank's report is checked against."""

    num_experts: int
    capacity_factor: float | None
    max_tokens: int | None


class Home(NamedTuple):
    """How a layer's tokens came from other ranks. With it, the layer's backward pass itself sends their gradient home.

    The exchange that it starts is then the gradient of ``handle``.
    """

    handle: Tensor
    exchange: Exchange
    compiled: bool = False  # the tokens come from a graph, whose backward pass sends a gradient even if it gets none

    def flatten(self) -> dict[str, Any]:
        fields = zip(HOME_NAMES, (self.handle, *self.exchange[:-1]), strict=True)
        return {name: field for name, field in fields if field is not None}


HOME_NAMES = ("home", *(f"home_{name}" for name in Exchange._fields[:-1]))
_ABSENT = {"Tensor": "Tensor? {}=None", "Tensor?": "Tensor? {}=None", "str": 'str {}=""', "int": "int {}=0"}
HOME_SCHEMA = ", ".join(
    _ABSENT.get(argument.split()[0], "SymInt {}=0").format(name)
    for argument, name in zip(["Tensor", *EXCHANGE_SCHEMA.split(",")], HOME_NAMES, strict=False)
)


def read_home(args: Any) -> Home | None:
    if getattr(args, "home", None) is None:
        return None
    return Home(args.home, Exchange(*[getattr(args, name) for name in HOME_NAMES[1:]]))


def level_name(group: str, level: str, ranks_per_node: int) -> str:
    """The name of this rank's ``"node"`` or ``"rail"`` within ``group``."""
    return f"ep_ops:{level}:{ranks_per_node}:{group}"


def read_level_name(name: str) -> tuple[str, str, int] | None:
    if not name.startswith("ep_ops:"):
        return None
    _, level, ranks_per_node, group = name.split(":", 3)
    return group, level, int(ranks_per_node)


def pack_header(call: str, fields: Mapping[str, object]) -> list[str]:
    """What all ranks must agree on, as an op argument: each name, then its value. Errors show both as they are."""
    return [text for name, value in {"the call": call, **fields}.items() for text in (name, f"{value}")]


def unpack_header(header: Sequence[str]) -> dict[str, str]:
    return dict(zip(header[::2], header[1::2], strict=True))
