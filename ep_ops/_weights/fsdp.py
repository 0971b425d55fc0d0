"""How FSDP gathers a quantized weight: as one tensor of bytes, in which a row holds all the parts of one expert."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ep_ops.meta.sizes import round_up

_ALIGN = 16  # bytes; each part of a record is viewed in its own dtype, and kernels load it by vectors


def to_records(parts: Sequence[Tensor]) -> Tensor:
    width = sum(round_up(_bytes_per_expert(part), _ALIGN) for part in parts)
    records = parts[0].new_empty(len(parts[0]), width, dtype=torch.uint8)
    for place, part in zip(from_records(records, parts), parts, strict=True):
        place.copy_(part)
    return records


def from_records(records: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of ``records``, each with the dtype and the shape per expert of its counterpart in ``like``."""
    widths = [round_up(_bytes_per_expert(part), _ALIGN) for part in like]
    columns = records.view(-1, sum(widths)).split(widths, 1)
    return [
        each[:, : _bytes_per_expert(part)].view(part.dtype).unflatten(1, part.shape[1:])
        for each, part in zip(columns, like, strict=True)
    ]


def _bytes_per_expert(part: Tensor) -> int:
    return math.prod(part.shape[1:]) * part.element_size()
