"""The table of packed weight formats: quantized weights that multiply plain activations.

A weight's value is ``(level[code] - zero_point) * scale * expert_scale``, or ``level[code] * scale + offset``. A format
is one row of ``FORMATS``. The backends, ``PackedTensor`` and ``quantize`` read the row's traits and never test its
name, so a new row needs no other code unless it needs a new trait.

Ops do not take a row. They take a :class:`Format`, which holds the name of the row's element, the block, and whether a
scale of one byte is e8m0 (``pow2``) or e4m3. Four-bit codes pair up in bytes along the dimension that blocks run along.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ep_ops.meta.formats import DTYPES, WHOLE, Format, count
from ep_ops.meta.sizes import static

GROUP_MULTIPLE = 8  # divides every block of four-bit codes: kernels read them by the 32-bit word, with one scale a word


class Element(NamedTuple):
    """What the codes of a weight stand for.

    Attributes:
        name: what op arguments call it. Exported programs store the name, so it can never change.
        bits: 4 or 8.
        levels: the level of each code. FP8 elements leave it empty, since their ``dtype`` tells.
        dtype: the standard number type that the codes are the bits of, which backends convert by arithmetic or in
            hardware. With None they look the codes up in ``levels``, and ``bits`` must be 4.
        high_first: whether the earlier of a byte's two codes lies in its high four bits.
        offset: whether a block has an offset, which is added after the scaling. Ops take it in the zero point's place.
    """

    name: str
    bits: int
    levels: tuple[float, ...] = ()
    dtype: torch.dtype | None = None
    high_first: bool = False
    offset: bool = False


class PackedFormat(NamedTuple):
    """A weight format, as users name it.

    Attributes:
        block: how many input features share a scale, or ``WHOLE`` for all of them.
        scale_rule: how ``quantize`` chooses the scale of a block, in ``lowering/reference/packing.py``.

            - ``"absmax"`` maps the largest magnitude to the highest level.
            - ``"signed_absmax"`` maps it to the lowest level, with a scale of either sign. That suits levels which
              reach further below zero than above.
            - ``"power_of_two"`` is the rule of the OCP's microscaling formats. It goes with e8m0 scales.
            - ``"two_level"`` adds an fp32 ``expert_scale``, which brings the scales into the range of e4m3.
            - ``"min_max"`` makes the least value the offset, and maps the greatest to the highest level.
            - ``"fp8"`` is the rule of ``fp8.quantize``. Only with this one may a block span several rows.
        scale_dtype: what ``quantize`` stores the scales in, or None for the weight's own dtype.
        any_block: whether users may choose another block.
        zero_point: whether a block may have a zero point. The levels must then be consecutive integers.
    """

    name: str
    element: Element
    block: int
    scale_rule: Literal["absmax", "signed_absmax", "power_of_two", "two_level", "min_max", "fp8"]
    scale_dtype: torch.dtype | None = None
    any_block: bool = False
    zero_point: bool = False

    @property
    def has_byte_scales(self) -> bool:
        return self.scale_dtype in (torch.float8_e8m0fnu, torch.float8_e4m3fn)

    def stored_scale_dtype(self, weight: torch.dtype) -> torch.dtype:
        """The dtype of the scales that ``quantize`` makes for a weight of this dtype."""
        if self.has_byte_scales:
            return torch.uint8
        return self.scale_dtype or (torch.float32 if weight == torch.float64 else weight)

    def op_format(self, block: int | None = None, rows: int = 1) -> Format:
        """What ops are told of a weight ``[out, in]``, with the format's own block or another."""
        pow2 = self.scale_dtype == torch.float8_e8m0fnu
        return Format(self.element.name, rows, self.block if block is None else block, pow2)

    def has(self, part: str) -> bool:
        """Whether a weight may have the ``part`` with this name."""
        optional = {"zero_point": self.zero_point, "offset": self.element.offset}
        return {"scale": True, "expert_scale": self.scale_rule == "two_level", **optional}[part]

    def check_has(self, part: str) -> None:
        if not self.has(part):
            others = _listed([name for name, row in FORMATS.items() if row.has(part)], "and")
            raise ValueError(f"{part} is for {others}, but the format is {self.name!r}.")

    def check_block(self, name: str, width: int, block: int) -> None:
        """Check that the weight ``name``, with ``width`` input features, can have this ``block``."""
        if block == WHOLE:
            return
        if self.element.bits == 4 and block % GROUP_MULTIPLE:
            raise ValueError(
                f"The block of {name} is {block}; in {self.name} it must be a multiple of {GROUP_MULTIPLE}."
            )
        if width % block:
            raise ValueError(
                f"{name} has {width} input features, which {self.name}'s block of {block} does not divide. Use 'int4' "
                "with a block that does, or 'int8' with its default block."
            )


_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# QLoRA's quantiles of the normal distribution, to the four decimals that torchao keeps.
_NF4_LEVELS = (
    -1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0,
    0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1.0,
)  # fmt: skip
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # llama.cpp's

E2M1 = Element("e2m1", 4, (*_E2M1_MAGNITUDES, *(-level for level in _E2M1_MAGNITUDES)), torch.float4_e2m1fn_x2)
NF4 = Element("nf4", 4, _NF4_LEVELS, high_first=True)
INT4 = Element("int4", 4, (*range(8), *range(-8, 0)), torch.int4)  # type: ignore[attr-defined]
INT8 = Element("int8", 8, (*range(128), *range(-128, 0)), torch.int8)
UINT4 = Element("uint4", 4, tuple(range(16)), torch.uint4, offset=True)  # type: ignore[attr-defined]
UINT5 = Element("uint5", 8, tuple(range(32)), torch.int8, offset=True)  # each code takes a byte
IQ4 = Element("iq4", 4, _IQ4_LEVELS)
# A frozen QuantizedTensor, or one of torchao's, is multiplied as a packed weight too, in any of these.
ELEMENTS = {name: Element(name, 8, dtype=dtype) for name, dtype in DTYPES.items()}

_ROWS = (
    PackedFormat("mxfp4", E2M1, 32, "power_of_two", torch.float8_e8m0fnu),
    PackedFormat("nvfp4", E2M1, 16, "two_level", torch.float8_e4m3fn),
    PackedFormat("nf4", NF4, 64, "absmax"),
    PackedFormat("int4", INT4, 32, "signed_absmax", any_block=True, zero_point=True),
    PackedFormat("int8", INT8, WHOLE, "absmax", torch.float32, any_block=True, zero_point=True),
    PackedFormat("fp8", ELEMENTS["e4m3fn"], WHOLE, "fp8", torch.float32, any_block=True),
    PackedFormat("mxfp8", ELEMENTS["e4m3fn"], 32, "fp8", torch.float8_e8m0fnu),
    PackedFormat("uint4", UINT4, 32, "min_max"),
    PackedFormat("uint5", UINT5, 32, "min_max"),
    PackedFormat("iq4", IQ4, 32, "signed_absmax"),
)

FORMATS = {row.name: row for row in _ROWS}
ELEMENTS |= {row.element.name: row.element for row in _ROWS}


def named(name: object) -> PackedFormat:
    """The row for a user's ``format`` argument."""
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r}; use {_listed(FORMATS, 'or')}.")
    return FORMATS[name]


def _listed(names: Iterable[str], conjunction: str) -> str:
    *others, last = map(repr, names)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def row_of(fmt: Format) -> PackedFormat:
    """The row that the op ``pack`` is asked for. Rows differ in their element's name, or in having e8m0 scales."""
    rows = [row for row in FORMATS.values() if row.op_format(fmt.columns, fmt.rows) == fmt]
    if len(rows) != 1:
        raise ValueError(f"Exactly one weight format must have {fmt}, but {[row.name for row in rows]} have it.")
    return rows[0]


def empty_parts(weight: Tensor, fmt: Format, zero_point: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The results of the op ``pack``: bytes, scales, zero points or offsets, and expert scales, or else ``[0]``."""
    row, (experts, out, width) = row_of(fmt), map(static, weight.shape)
    blocks, dtype = (experts, out, count(width, fmt.columns)), row.stored_scale_dtype(weight.dtype)
    has_offset = row.has("offset")
    return (
        weight.new_empty((experts, out, width // per_byte(fmt)), dtype=torch.uint8),
        weight.new_empty(blocks, dtype=dtype),
        weight.new_empty(blocks if zero_point or has_offset else (0,), dtype=dtype if has_offset else torch.int8),
        weight.new_empty((experts, 1, 1) if row.has("expert_scale") else (0,), dtype=torch.float32),
    )


def per_byte(fmt: Format) -> int:
    """How many codes a byte holds."""
    return 8 // ELEMENTS[fmt.element].bits if fmt.element in ELEMENTS else 1


def values_shape(shape: Sequence[int], fmt: Format) -> tuple[int, ...]:
    """The shape of the values that bytes of ``shape`` hold."""
    *outer, rows, columns = shape
    return (*outer, rows, columns * per_byte(fmt)) if fmt.rows == 1 else (*outer, rows * per_byte(fmt), columns)


def is_transposed(strides: Sequence[int], fmt: Format) -> bool:
    """Whether a kernel reads bytes with these strides as their transpose, whose rows then hold the codes in order."""
    return fmt.rows != 1 if per_byte(fmt) == 2 else bool(strides[-1] != 1 and strides[-2] == 1)
