"""What the one-sided transport needs: a block of memory on each rank that every rank can address."""

from typing import Any, Protocol

import torch
from torch import Tensor

ByRank = list[int] | Tensor  # a number for each rank, on the host or on the GPU


class Unavailable(RuntimeError):
    """This transport cannot carry an exchange. Where the host can tell, every rank raises this together."""


class AcrossHosts(Unavailable):
    """The ranks are not on one host. That is no fault, so "auto" moves on without a warning."""


class Mismatch(ValueError):
    """The ranks are not making the same exchange. Every rank raises this together."""


class PeerMemory(Protocol):
    """A *place* is a byte offset: place p of rank r lies at ``addresses[r] + p`` in this process."""

    storage: torch.UntypedStorage  # this rank's places index it
    origin: int  # this rank's first place
    addresses: Tensor  # [W] int64
    on_host: bool  # whether reading what `swap` returns costs no device sync

    def begin(self, timeout: float) -> None:
        """Start an exchange, in which no wait lasts longer than ``timeout`` seconds."""

    def swap(self, table: Any) -> Any:
        """Send row r of ``table [W, n]`` to rank r. This is a barrier too. A table on the host is lists."""

    def barrier(self) -> None:
        """What any rank did to the memory before its barrier comes before what any rank does after its own."""

    def commit(self, start: int, end: int) -> None:
        """Back these places with real memory, or raise ``OSError``."""

    def release(self, start: int, end: int) -> None:
        """Give back the memory behind these places, if it can go in parts."""

    def close(self) -> None:
        """Take part in no more exchanges. ``storage`` stays valid."""


# What a rank tells each peer at the start of an exchange: a buffer offset, and the checks that go with it.
PLACE = 0  # where the peer's part of this rank's buffer starts
ROWS = 1  # in bounded mode, how many real rows the peer will get
CHECK = 2  # these add up to zero over the ranks if each pair expects the same sizes
WANTED = 3  # the size of a buffer that this rank could not get, or else zero
CAUSE = 4  # why not: an errno, or zero for the pool's limit
OFFSET_FIELDS = 5  # on CPU, the columns of the exchange's header follow

BY_ADDRESS = "it reaches the peers' memory by address"  # why only Triton has the puts and gets


def rows_at(storage: torch.UntypedStorage, place: int, rows: int, like: Tensor) -> Tensor:
    """``rows`` rows like those of ``like``, with a storage of their own that lives as long as any view of them."""
    if rows == 0:
        return like.new_empty(0, like.shape[1])
    part = storage[place : place + rows * row_bytes(like)]
    return like.new_empty(0).set_(part, 0, (rows, like.shape[1]), (like.shape[1], 1))


def row_bytes(rows: Tensor) -> int:
    return rows.shape[1] * rows.element_size()


def as_integers(rows: Tensor) -> Tensor:
    """The same bits in an integer dtype, which every mover can copy."""
    if rows.element_size() > 8:
        rows = rows.clone(memory_format=torch.contiguous_format) if rows.stride(1) != 1 else rows
    return rows.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(rows.element_size(), torch.int64))
