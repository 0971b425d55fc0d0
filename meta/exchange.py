"""What describes an exchange: an all-to-all that takes tokens to their experts' ranks, or brings results back.

A *send* is one token's trip to one rank. A rank's sends are ordered by destination, then by token.
``send_of_token [T, K]`` lists a token's sends in rank order, with -1 between them, and ``token_of_send`` is its
inverse, as flat indices. The pair works like ``row_of_route`` and ``route_of_row``, so one set of kernels serves both.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.meta.sizes import static

REPORT_FIELDS = 5  # for each destination: tokens, routes, one bad id or else -1, T, and a hash of the ids


class Exchange(NamedTuple):
    """How a plan's tokens cross ranks, in both directions. The start op and the finish op take these fields."""

    send_of_token: Tensor
    token_of_send: Tensor
    splits: Tensor | None  # on the host: tokens sent, then received, by rank. None in bounded mode
    received: int  # N, which may exceed what arrives; the rest is zeros
    group: str
    transport: str
    backend: str
    identity: Tensor | None = None  # [] int64, the plan's: the same on every rank
    # With two levels, a token goes to one rank of each node, its relay, and from there to the node's other ranks.
    # The indices and splits above then describe the first hop, and these the second.
    ranks_per_node: int = 0  # zero is one level
    relay_send_of_token: Tensor | None = None
    relay_token_of_send: Tensor | None = None
    relay_splits: Tensor | None = None
    relay_order: Tensor | None = None  # [N, 2]: where each of the plan's tokens arrives, and the inverse
    forward_handle: Tensor | None = None  # in a backward pass, the handle of the exchange that it differentiates


EXCHANGE_SCHEMA = (
    "Tensor send_of_token, Tensor token_of_send, Tensor? splits, SymInt received, str group, str transport,"
    " str backend, Tensor? identity, int ranks_per_node, Tensor? relay_send_of_token, Tensor? relay_token_of_send,"
    " Tensor? relay_splits, Tensor? relay_order, Tensor? forward_handle"
)


class Payload(NamedTuple):
    """What one exchange carries: the rows ``x``, and tensors that are piggybacked on them, with a row for each."""

    x: Tensor
    weights: Tensor | None = None  # the routing weights
    data: Tensor | None = None  # the FP8 bytes of x. They travel in its place, and x only gets the gradient
    scale: Tensor | None = None
    ids: Tensor | None = None


class Contents(NamedTuple):
    """A :class:`Payload` without its values, as the finish op is told of it."""

    parts: list[str]  # the fields that are present
    widths: list[int]
    dtypes: list[str]
    frozen: list[str]  # the parts whose gradients need not come back

    @staticmethod
    def of(payload: Payload, frozen: Sequence[str] = ()) -> "Contents":
        present = {name: part for name, part in payload._asdict().items() if part is not None}
        widths = [static(part.shape[1]) for part in present.values()]
        dtypes = [str(part.dtype).removeprefix("torch.") for part in present.values()]
        return Contents(list(present), widths, dtypes, list(frozen))

    def layout(self, part: str) -> tuple[int, torch.dtype]:
        """Its width and dtype."""
        index = self.parts.index(part)
        return self.widths[index], getattr(torch, self.dtypes[index])

    def returning(self) -> list[str]:
        """The parts whose gradients come back."""
        return [part for part in ("x", "weights") if part in self.parts and part not in self.frozen]


def travelling(parts: Sequence[str]) -> list[str]:
    """Those of a payload's ``parts`` that cross ranks, in their order within a row. The GEMMs read the first."""
    return [part for part in ("data" if "data" in parts else "x", "weights", "scale", "ids") if part in parts]


class Report(NamedTuple):
    """What a rank tells the others about its routing, and the limits that every rank's report is checked against."""

    report: Tensor  # [W, REPORT_FIELDS]; row r goes to rank r
    num_experts: int
    capacity_factor: float | None = None
    max_tokens: int | None = None
    layer: Tensor | None = None


REPORT_SCHEMA = (
    "Tensor? report=None, int num_experts=0, float? capacity_factor=None, int? max_tokens=None, Tensor? layer=None"
)


class SumGroup(NamedTuple):
    """A group whose ranks each compute a part of one sum."""

    name: str
    identity: Tensor | None = None  # if they do so by one plan, that plan's


def level_name(group: str, level: str, ranks_per_node: int) -> str:
    """The name of this rank's ``"node"`` or ``"rail"`` within ``group``."""
    return f"ep_ops:{level}:{ranks_per_node}:{group}"


def read_level_name(name: str) -> tuple[str, str, int] | None:
    if not name.startswith("ep_ops:"):
        return None
    _, level, ranks_per_node, group = name.split(":", 3)
    return group, level, int(ranks_per_node)


def pack_header(call: str, fields: Mapping[str, object]) -> list[str]:
    """What all ranks must agree on in a ``call``, as an op argument."""
    return pack_fields({"the call": call, **fields})


def pack_fields(fields: Mapping[str, object]) -> list[str]:
    """Each name, then its value. Errors show both as they are."""
    return [text for name, value in fields.items() for text in (name, f"{value}")]


def unpack_header(header: Sequence[str]) -> dict[str, str]:
    return dict(zip(header[::2], header[1::2], strict=True))
