"""A weight as the fields of ``Weight`` in ``csrc/weight.h``."""

import functools

import torch
from torch import Tensor

from ep_ops.lowering.cpu.library import Argument, fields
from ep_ops.lowering.reference.packing import levels
from ep_ops.meta import packing
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.operands import Operand

_CODES = {"nf4": 0, "e2m1": 1, "int4": 1, "int8": 2, "e4m3fn": 3}  # `Code` in csrc/codes.h
_ANY_BYTES = 4
_WHOLE_BLOCK = 2**40  # a power of two that no dimension reaches
_NOT_PACKED = fields([None] * 5 + [0] * 6)
_tables: dict[str, Tensor] = {}  # they must outlive the fields that point to them, whichever thread made those


def weight_fields(weight: Operand) -> tuple[Argument, ...]:
    """Its values, or its bytes and their scales."""
    fmt, data = weight.format, weight.data
    if fmt is None:
        return weight.tensor, _NOT_PACKED
    assert data is not None
    parts = [data, weight.scale, weight.zero_point, weight.expert_scale]
    if turned := packing.is_turned(data.stride(), fmt):
        parts, data = [None if part is None else part.mT for part in parts], data.mT
    return weight.tensor, data if data.stride(2) == 1 else data.contiguous(), *parts[1:], _description(fmt, turned)


@functools.cache
def _description(fmt: Format, turned: bool) -> bytes:
    """The fields from ``levels`` on."""
    table, stored = _tables.setdefault(fmt.element, _table(fmt.element)), fmt.transposed() if turned else fmt
    block = [_WHOLE_BLOCK if size == WHOLE else size for size in (stored.rows, stored.columns)]
    flags = (fmt.pow2, fmt.element == packing.HIGH_FIRST, turned)
    return fields([table, _CODES.get(fmt.element, _ANY_BYTES), *block, *flags])


def _table(element: str) -> Tensor:
    """The bytes of ``Levels`` in ``csrc/isa.h``."""
    values = levels(element, "cpu")
    first = values[:16].repeat(2)
    parts = (values.repeat(256 // len(values)), first.view(torch.uint8).view(-1, 4).T, (2 * first).to(torch.int8))
    return torch.cat([part.flatten().view(torch.uint8) for part in parts])
