"""Packed weights: quantized ones that multiply plain activations. A value is ``(level - zero_point) * scale``.

Their :class:`Format` has one of the elements below, or an FP8 one. Four-bit codes pair up in bytes along the dimension
that their blocks run along. A scale that is a byte is e8m0 if the format says ``pow2``, and otherwise e4m3.
"""

from collections.abc import Sequence

from ep_ops.meta.formats import WHOLE, Format

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# QLoRA's quantiles of the normal distribution, to the four decimals that torchao keeps.
_NF4 = (-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0)
_NF4 += (0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1.0)  # type: ignore[assignment]

# By four-bit element: the level of each code.
LEVELS: dict[str, tuple[float, ...]] = {
    "e2m1": (*_E2M1, *(-level for level in _E2M1)),
    "nf4": _NF4,
    "int4": (*range(8), *range(-8, 0)),
}
HIGH_FIRST = "nf4"  # the element whose bytes hold their earlier code in the high half, as QLoRA's checkpoints do
GROUP_MULTIPLE = 8  # of a four-bit block: the kernels read codes by the 32-bit word, which must have one scale

# By the name that users give: the format of ``[out, in]``. The integer formats take other blocks too.
NAMED = {
    "mxfp4": Format("e2m1", 1, 32, True),
    "nvfp4": Format("e2m1", 1, 16, False),
    "nf4": Format("nf4", 1, 64, False),
    "int4": Format("int4", 1, 32, False),
    "int8": Format("int8", 1, WHOLE, False),
}


def named(name: object) -> Format:
    if not isinstance(name, str) or name not in NAMED:
        raise ValueError(f"format is {name!r}; use 'mxfp4', 'nvfp4', 'nf4', 'int4' or 'int8'.")
    return NAMED[name]


def per_byte(fmt: Format) -> int:
    return 2 if fmt.element in LEVELS else 1


def values_shape(shape: Sequence[int], fmt: Format) -> tuple[int, ...]:
    """The shape of the values that bytes of ``shape`` hold."""
    *outer, rows, columns = shape
    return (*outer, rows, columns * per_byte(fmt)) if fmt.rows == 1 else (*outer, rows * per_byte(fmt), columns)


def is_turned(strides: Sequence[int], fmt: Format) -> bool:
    """Whether bytes with these strides are read as their transpose, whose rows then hold the codes in order."""
    return fmt.rows != 1 if fmt.element in LEVELS else bool(strides[-1] != 1 and strides[-2] == 1)
