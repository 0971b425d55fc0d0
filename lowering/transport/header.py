"""The header of a step that the ranks take together: what they must agree on, and the error that names a difference."""

import collections
import functools
import hashlib
import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.groups import name_ranks
from ep_ops.meta.exchange import pack_header, unpack_header

# The columns with which a header ends a message. The first is the sender's own, and the others must be equal.
SERIAL, DIGEST, LAYER, FORWARD = range(-4, 0)
COMPARED = slice(DIGEST, None)

_serials = itertools.count()


class Header(NamedTuple):
    """What the ranks compare. The fields travel as a digest, and the tensors are scalars on the step's device.

    Attributes:
        fields: as ``pack_header`` makes them.
        plan: the identity of the plan.
        layer: the layer's number. As a constant, it would give each layer a compiled graph of its own.
        forward: in a backward pass, the serial number of the exchange that it differentiates. It tells apart two
            calls whose routings are equal.
    """

    fields: tuple[str, ...]
    plan: Tensor | None = None
    layer: Tensor | None = None
    forward: Tensor | None = None

    @classmethod
    def of(
        cls, call: str, fields: dict[str, object], plan: Tensor | None = None, layer: Tensor | None = None
    ) -> "Header":
        return cls(tuple(pack_header(call, fields)), plan, layer)

    @property
    def digest(self) -> int:
        """A hash of the fields, which leaves out the tensors."""
        return _digest(self.fields)

    def message(self, like: Tensor, ranks: int, width: int) -> Tensor:
        """``[ranks, width + 4]`` int64: zeros for the caller to fill, and then this header's columns."""
        message = like.new_zeros((ranks, width - SERIAL), dtype=torch.int64)
        message[:, SERIAL].fill_(_next_serial())  # a CUDA graph can capture a fill, but no copy from the host
        digests = message[:, DIGEST].fill_(self.digest)
        if self.plan is not None:
            digests.add_(self.plan)
        for column, value in ((LAYER, self.layer), (FORWARD, self.forward)):
            if value is not None:
                message[:, column].copy_(value)
        return message

    def numbers(self) -> list[int]:
        """This header's columns as a list, for a host that can read the tensors."""
        return [_next_serial(), wrapped(self.digest + _read(self.plan)), _read(self.layer), _read(self.forward)]

    def __str__(self) -> str:
        return "; ".join(f"{name}={value}" for name, value in unpack_header(self.fields).items())


def _next_serial() -> int:
    """A number for an exchange, small enough for its fp32 handle. All ranks then use the one that rank 0 drew.

    Their own counters may differ, because a CUDA graph replays its numbers without running Python.
    """
    return next(_serials) % 2**24


@functools.lru_cache(maxsize=1024)
def _digest(fields: tuple[str, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(fields).encode(), digest_size=6).digest(), "little")


def _read(number: Tensor | None) -> int:
    return 0 if number is None else int(number)


def wrapped(number: int) -> int:
    """``number`` after the overflow that an int64 tensor would have."""
    return (number + 2**63) % 2**64 - 2**63


def differ(messages: list[list[int]]) -> bool:
    """Whether the ranks' messages hold different headers."""
    return any(row[COMPARED] != messages[0][COMPARED] for row in messages)


def disagreement(group: "dist.ProcessGroup", header: Header) -> ValueError:
    """The error for headers that differ. All ranks call this together."""
    groups.held(group).clear()
    fields = unpack_header(header.fields)
    if header.layer is not None:
        fields["the layer"] = f"number {int(header.layer)}"
    if header.plan is not None:
        fields["the plan"] = f"{int(header.plan) % 2**32:08x}"
    if header.forward is not None:
        fields["the forward call"] = f"exchange {int(header.forward)}"
    everyone: list[dict[str, str]] = [{}] * group.size()
    dist.all_gather_object(everyone, fields, group=group)
    same_call = len({each["the call"] for each in everyone}) == 1
    clauses = []
    for name in dict.fromkeys(name for each in everyone for name in each) if same_call else ["the call"]:
        holders = collections.defaultdict(list)
        for rank, each in enumerate(everyone):
            holders[each.get(name)].append(rank)
        if len(holders) > 1:
            clauses.append(f"{name}: " + ", ".join(f"{value} on {name_ranks(r)}" for value, r in holders.items()))
    where = f" in {fields['the call']}" if same_call else ""
    return ValueError(
        f"The ranks disagree{where} on {'; and on '.join(clauses) or 'the sizes of an exchange'}. All ranks must make "
        "the same calls in the same order, forward and backward, with plans from the same call of make_plan."
    )
