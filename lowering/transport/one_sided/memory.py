"""What ``SharedMemory`` and ``SymmetricMemory`` have in common: a block on each rank that every rank can address.

A *place* is a byte offset. Place p of rank r lies at ``addresses[r] + p`` in this process. This rank's places start at
``origin``, and index ``storage``. ``begin`` starts an exchange, and sets the timeout of its waits. Whatever any rank
did to the memory before its ``barrier`` or ``swap`` comes before what any rank does after its own.
"""

import torch
from torch import Tensor

OFFSET_FIELDS = 5  # the numbers that tell a peer where a buffer is: see the columns in this package's __init__
BY_ADDRESS = "it reaches the peers' memory by address"  # why only Triton has the puts and gets


class Unavailable(RuntimeError):
    """This transport cannot carry an exchange. Where the host can tell, every rank raises this together."""


class AcrossHosts(Unavailable):
    """The ranks are not on one host. That is no fault, so "auto" moves on without a warning."""


class Mismatch(ValueError):
    """The ranks are not making the same exchange. Every rank raises this together."""


def rows_at(storage: torch.UntypedStorage, place: int, rows: int, like: Tensor) -> Tensor:
    """``rows`` rows like those of ``like``, with a storage of their own that lives as long as any view of them."""
    if rows == 0:
        return like.new_empty(0, like.shape[1])
    part = storage[place : place + rows * row_bytes(like)]
    return like.new_empty(0).set_(part, 0, (rows, like.shape[1]), (like.shape[1], 1))


def row_bytes(rows: Tensor) -> int:
    return rows.shape[1] * rows.element_size()


def as_integers(rows: Tensor) -> Tensor:
    """The same bits in an integer dtype, which every backend's kernels can copy."""
    if rows.element_size() > 8:
        rows = rows.clone(memory_format=torch.contiguous_format) if rows.stride(1) != 1 else rows
    return rows.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(rows.element_size(), torch.int64))
