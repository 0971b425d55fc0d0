"""A weight as the fields of ``Weight`` in ``csrc/weight.h``."""

import functools

import torch
from torch import Tensor

from ep_ops.lowering.cpu.library import Argument, fields
from ep_ops.lowering.reference.packing import levels
from ep_ops.meta import packing
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.operands import Operand
from ep_ops.meta.packing import Element

_NIBBLES, _HALVES, _INT8, _E4M3, _ANY_BYTES = range(5)  # `Code` in csrc/codes.h
_WHOLE_BLOCK = 2**40  # a power of two that no dimension reaches
_NOT_PACKED = fields([None] * 5 + [0] * 7)
# By element. Cached fields hold a table's address, so it must never be freed or replaced, even by another thread.
_tables: dict[str, Tensor] = {}


def weight_fields(weight: Operand) -> tuple[Argument, ...]:
    """A plain weight's values, or a packed one's bytes and scales, as they lie in memory."""
    fmt, data = weight.format, weight.data
    if fmt is None:
        return weight.tensor, _NOT_PACKED
    assert data is not None
    scales = [weight.scale, weight.zero_point, weight.expert_scale]
    if transposed := packing.is_transposed(data.stride(), fmt):
        data, scales = data.mT, [None if part is None else part.mT for part in scales]
    return weight.tensor, data if data.stride(2) == 1 else data.contiguous(), *scales, _description(fmt, transposed)


@functools.cache
def _description(fmt: Format, transposed: bool) -> bytes:
    """The fields from ``levels`` on."""
    element, stored = packing.ELEMENTS[fmt.element], fmt.transposed() if transposed else fmt
    table = _tables.setdefault(element.name, _table(element))
    block = [_WHOLE_BLOCK if size == WHOLE else size for size in (stored.rows, stored.columns)]
    return fields([table, _decoder(element), *block, fmt.pow2, element.high_first, element.offset, transposed])


def _decoder(element: Element) -> int:
    """The fastest decoder that can give the levels of ``element``."""
    if element.bits == 8:
        return _INT8 if element.dtype == torch.int8 else _E4M3 if element.dtype == torch.float8_e4m3fn else _ANY_BYTES
    return _HALVES if all(2 * level in range(-128, 128) for level in element.levels) else _NIBBLES


def _table(element: Element) -> Tensor:
    """The bytes of ``Levels`` in ``csrc/isa.h``."""
    values = levels(element, "cpu")
    first = values[:16].repeat(2)
    parts = (values.repeat(256 // len(values)), first.view(torch.uint8).view(-1, 4).T, (2 * first).to(torch.int8))
    return torch.cat([part.flatten().view(torch.uint8) for part in parts])
