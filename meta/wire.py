"""The rows of an exchange as they travel. One tensor keeps its rows; several share one row of bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops.meta.sizes import round_up

Part = tuple[int, torch.dtype]  # a tensor's width, and its dtype


class PeerRows(NamedTuple):
    """One part of the rows in memory that ranks share: ``counts[r]`` rows start at the byte ``places[r]``."""

    storage: torch.UntypedStorage
    places: list[int]
    counts: list[int]
    pitch: int
    column: int  # where the part starts in a row


def places(parts: Sequence[Part]) -> list[int]:
    """Where each part starts in a shared row, and where the last ends."""
    starts = [0]
    for width, dtype in parts:
        starts.append(starts[-1] + round_up(width * dtype.itemsize, 16))
    return starts


def pitch(parts: Sequence[Part]) -> int:
    """The bytes of a row. The GEMMs read the first part in place, so a shared row is aligned for their loads."""
    width, dtype = parts[0]
    if len(parts) == 1:
        return width * dtype.itemsize
    return round_up(places(parts)[-1], 16 * max(dtype.itemsize, 2))


def columns(rows: Tensor, parts: Sequence[Part]) -> list[Tensor]:
    """Each part of ``rows``, as a view."""
    if len(parts) == 1:
        return [rows]
    return [
        rows.view(dtype).narrow(1, place // dtype.itemsize, width)
        for place, (width, dtype) in zip(places(parts), parts, strict=False)
    ]
