"""The block types of GGUF files, rearranged into our formats. Every product of scales below is exact in fp32.

Each function takes the bytes ``[rows, blocks, size]``. It returns one code a value, in any shape that lists a row's
codes in order, then the scales, and perhaps the offsets.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ep_ops._weights.packed import PackedTensor
from ep_ops.lowering.reference.packing import to_bytes
from ep_ops.meta import packing

Fields = tuple[Tensor, ...]


def _half(raw: Tensor, at: int) -> Tensor:
    return raw[..., at : at + 2].contiguous().view(torch.float16)


def _planes(raw: Tensor, run: int, bits: int) -> Tensor:
    """Each ``run`` of bytes holds ``run`` values in its lowest ``bits``, as many in the next, and so on."""
    runs = raw.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _five_bits(raw: Tensor) -> Tensor:
    return _planes(raw[..., 4:], 16, 4) | _planes(raw[..., :4], 1, 1) << 4


def _scales_and_offsets(raw: Tensor) -> Fields:
    """Of Q4_K and Q5_K: eight six-bit multiples of each of two numbers, in twelve bytes."""
    first, rest = raw[..., 4:12].unflatten(-1, (2, 4)), _planes(raw[..., 12:16], 4, 4).unflatten(-1, (2, 4))
    multiples = torch.cat([first & 63, rest | first >> 6 << 4], -1).float()
    return _half(raw, 0) * multiples[..., 0, :], -_half(raw, 2) * multiples[..., 1, :]


def _q5_k(raw: Tensor) -> Fields:
    return _planes(raw[..., 48:], 32, 4) | _planes(raw[..., 16:48], 32, 1) << 4, *_scales_and_offsets(raw)


def _q6_k(raw: Tensor) -> Fields:
    codes = _planes(raw[..., :128], 64, 4) | _planes(raw[..., 128:192], 32, 2) << 4
    return codes - 32, _half(raw, 208) * raw[..., 192:208].view(torch.int8).float()


def _iq4_xs(raw: Tensor) -> Fields:
    multiples = _planes(raw[..., 4:8], 1, 4) | _planes(raw[..., 2:4], 1, 2) << 4
    return _planes(raw[..., 8:], 16, 4), _half(raw, 0) * (multiples.float() - 32)


TYPES: dict[str, tuple[str, Callable[[Tensor], Fields]]] = {
    "Q8_0": ("int8", lambda raw: (raw[..., 2:], _half(raw, 0))),
    "Q6_K": ("int8", _q6_k),
    "Q5_K": ("uint5", _q5_k),
    "Q5_1": ("uint5", lambda raw: (_five_bits(raw[..., 4:]), _half(raw, 0), _half(raw, 2))),
    "Q5_0": ("int8", lambda raw: (_five_bits(raw[..., 2:]) - 16, _half(raw, 0))),
    "Q4_K": ("uint4", lambda raw: (_planes(raw[..., 16:], 32, 4), *_scales_and_offsets(raw))),
    "Q4_1": ("uint4", lambda raw: (_planes(raw[..., 4:], 16, 4), _half(raw, 0), _half(raw, 2))),
    "Q4_0": ("int4", lambda raw: (_planes(raw[..., 2:], 16, 4) ^ 8, _half(raw, 0))),
    "IQ4_XS": ("iq4", _iq4_xs),
    "IQ4_NL": ("iq4", lambda raw: (_planes(raw[..., 2:], 16, 4), _half(raw, 0))),
    "MXFP4": ("mxfp4", lambda raw: (_planes(raw[..., 1:], 16, 4), raw[..., :1])),
}


def decode(raw: Tensor, kind: str) -> PackedTensor:
    """``[1, rows, columns]``, of the blocks ``raw [rows, blocks, size]`` of a type in ``TYPES``."""
    format, fields = TYPES[kind]
    codes, scale, *offset = (field.flatten(1)[None] for field in fields(raw))
    data = to_bytes(codes, packing.FORMATS[format].element)
    return PackedTensor(data, scale, format, offset=offset[0] if offset else None)
