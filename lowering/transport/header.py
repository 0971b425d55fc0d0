"""The header of a step that the ranks take together: what they must agree on, and the error that names a difference."""

import collections
import functools
import hashlib
import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.groups import name_ranks
from ep_ops.meta.exchange import pack_header, unpack_header

DIGEST, SERIAL = -2, -1  # the columns that a header adds to a message

_exchanges: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


class Header(NamedTuple):
    """Only its digest travels, unless the ranks disagree.

    Attributes:
        fields: as ``pack_header`` makes them.
        plan: ``[]`` int64 on the device, the identity of the plan.
        serial: in a backward pass, the number of the exchange that it differentiates. It tells apart two calls whose
            routings are equal. Zero is unknown, and agrees with any.
    """

    fields: tuple[str, ...]
    plan: Tensor | None = None
    serial: int = 0

    @classmethod
    def of(cls, call: str, fields: dict[str, object], plan: Tensor | None = None) -> "Header":
        return cls(tuple(pack_header(call, fields)), plan)

    @property
    def digest(self) -> int:
        """Of the fields alone."""
        return _digest(self.fields)

    @property
    def call(self) -> str:
        return self.fields[1]

    def message(self, like: Tensor, ranks: int, width: int) -> Tensor:
        """``[ranks, width + 2]`` int64: zeros for the caller to fill, and then this header's columns."""
        message = like.new_zeros((ranks, width + 2), dtype=torch.int64)
        digests = message[:, DIGEST].fill_(self.digest)  # a CUDA graph can capture a fill, but no copy from the host
        if self.plan is not None:
            digests.add_(self.plan)
        if self.serial:
            message[:, SERIAL].fill_(self.serial)
        return message

    def numbers(self) -> list[int]:
        """Those two columns, where the host can read the plan."""
        return [self.digest if self.plan is None else wrapped(self.digest + int(self.plan)), self.serial]

    def __str__(self) -> str:
        return "; ".join(f"{name}={value}" for name, value in unpack_header(self.fields).items())


@functools.lru_cache(maxsize=1024)
def _digest(fields: tuple[str, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(fields).encode(), digest_size=6).digest(), "little")


def wrapped(number: int) -> int:
    """As an int64."""
    return (number + 2**63) % 2**64 - 2**63


def differ(messages: list[list[int]]) -> bool:
    """Whether the ranks' messages hold different headers."""
    return len({row[DIGEST] for row in messages}) > 1 or len({row[SERIAL] for row in messages} - {0}) > 1


def next_serial(group: "dist.ProcessGroup") -> int:
    """Count an exchange that all ranks have started."""
    serial = _exchanges[group] = _exchanges.get(group, 0) + 1
    return serial


def restart_serials(group: "dist.ProcessGroup") -> None:
    """All ranks call this together after a fault, in which one of them may have missed an exchange."""
    _exchanges.pop(group, None)


def disagreement(group: "dist.ProcessGroup", header: Header) -> ValueError:
    """The error for headers that differ. All ranks call this together."""
    restart_serials(group)
    groups.held(group).clear()
    fields = unpack_header(header.fields)
    if header.plan is not None:
        fields["the plan"] = f"{int(header.plan) % 2**32:08x}"
    if header.serial:
        fields["the forward call"] = f"exchange {header.serial}"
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
