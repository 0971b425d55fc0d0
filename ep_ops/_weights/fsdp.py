"""How FSDP gathers a packed weight: as one tensor of bytes, with a row for each expert."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_ops._weights.base import PartedTensor, parts_of
from ep_ops.meta.sizes import round_up

_ALIGN = 16  # bytes, of each part: it must be viewed in its dtype, and loaded by vectors


class Gatherable(PartedTensor):
    """FSDP's two hooks for a tensor subclass."""

    _is_gathered = False

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> tuple[Any, Any]:
        if size[0] % mesh.size():
            raise ValueError(f"FSDP divides packed weights by expert, and {mesh.size()} ranks do not divide {size[0]}.")
        return (_as_records(parts_of(self)),), None

    def fsdp_post_all_gather(self, gathered: Sequence[Tensor], _: Any, dtype: torch.dtype, *, out: Any = None) -> Any:
        if out is not None:  # its parts are views of FSDP's own buffer, so a later gather has nothing to add
            return None
        whole = self._with_parts(_from_records(gathered[0], parts_of(self)), dtype)
        whole._is_gathered = True
        return whole, ()


def _bytes(part: Tensor) -> int:
    return math.prod(part.shape[1:]) * part.element_size()


def _as_records(parts: Sequence[Tensor]) -> Tensor:
    width = sum(round_up(_bytes(part), _ALIGN) for part in parts)
    records = parts[0].new_empty(len(parts[0]), width, dtype=torch.uint8)
    for place, part in zip(_from_records(records, parts), parts, strict=True):
        place.copy_(part)
    return records


def _from_records(records: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views, each with the dtype and the expert's shape of its counterpart in ``like``."""
    widths = [round_up(_bytes(part), _ALIGN) for part in like]
    columns = records.view(-1, sum(widths)).split(widths, 1)
    return [
        each[:, : _bytes(part)].view(part.dtype).unflatten(1, part.shape[1:])
        for each, part in zip(columns, like, strict=True)
    ]
