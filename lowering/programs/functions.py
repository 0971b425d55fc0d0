"""Elementary functions from the primitives, once for every backend.

Each keeps its relative accuracy near zero, where the textbook formula cancels, and has torch's value at infinity.
exp2, log2 and whole or half powers are exact wherever the true value is an fp32 number.
"""

import math
from collections.abc import Sequence

from ep_ops.lowering.programs.scalar import Scalar, is_power_of_two, needed_by

_FAR = 1e4  # from here on, 1 + x * x is x * x


def approximated(op: str, x: Scalar) -> Scalar:
    value = x.emit(op, x)
    x.builder.approximations.add(value)
    return value


def _polynomial(x: Scalar, lowest_first: Sequence[float]) -> Scalar:
    value = x.builder.number(lowest_first[-1])
    for coefficient in reversed(lowest_first[:-1]):
        value = x.emit("fma", value, x, coefficient)
    x.builder.approximations.add(value)
    return value


def _odd(x: Scalar, of_magnitude: Scalar) -> Scalar:
    return (x < 0).choose(-of_magnitude, of_magnitude)


def exp(x: Scalar) -> Scalar:
    return approximated("exp", x)


def log(x: Scalar) -> Scalar:
    return approximated("log", x)


def _ldexp(x: Scalar, n: Scalar) -> Scalar:
    """``x * 2 ** n`` for a whole ``n``. Two factors reach the subnormal numbers, and infinity."""
    half = floor(n / 2)
    return x * x.emit("two_to", half) * x.emit("two_to", n - half)


def _within_exponents(x: Scalar) -> Scalar:
    return x.emit("at_most", x.emit("at_least", x, -152), 129)


def exp2(x: Scalar) -> Scalar:
    x = _within_exponents(x)
    whole = floor(x + 0.5)
    return _ldexp(x.emit("exp", (x - whole) * math.log(2)), whole)


def log2(x: Scalar) -> Scalar:
    whole = floor(_within_exponents(x.emit("log", x) * math.log2(math.e)) + 0.5)
    return whole + x.emit("log", _ldexp(x, -whole)) * math.log2(math.e)


def sqrt(x: Scalar) -> Scalar:
    return x.emit("sqrt", x)


def floor(x: Scalar) -> Scalar:
    return x.emit("floor", x)


def isnan(x: Scalar) -> Scalar:
    return x.emit("ne", x, x)


def signbit(x: Scalar) -> Scalar:
    return (x < 0) | (1 / x < 0)


def _is_bound(x: Scalar) -> bool:
    """Whether it is a constant other than NaN and zero. Between 0.0 and -0.0, a GPU's maximum differs from torch's."""
    return x.constant is not None and abs(x.constant) > 0


def maximum(a: Scalar, b: Scalar) -> Scalar:
    """As in torch, the result is NaN if either operand is."""
    if _is_bound(b):
        return a.emit("at_least", a, b)
    return (a < b if b.constant == 0 else (a < b) | isnan(b)).choose(b, a)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    if _is_bound(b):
        return a.emit("at_most", a, b)
    return (a > b if b.constant == 0 else (a > b) | isnan(b)).choose(b, a)


def _is_odd(whole: Scalar) -> Scalar:
    return (whole - 2 * floor(whole / 2)).equals(1)


def nearest(x: Scalar) -> Scalar:
    """Ties go to the even integer."""
    below = floor(x)
    above = -(-1 - below)  # which is -0.0 above -1, as torch's is
    return ((x - below > 0.5) | ((x - below).equals(0.5) & _is_odd(below))).choose(above, below)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + exp(-x))


def expm1(x: Scalar) -> Scalar:
    return (abs(x) < 0.35).choose(x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 8)]), exp(x) - 1)


def log1p(x: Scalar) -> Scalar:
    rounded = 1 + x  # the quotient undoes this rounding
    return (rounded.equals(1) | x.equals(math.inf)).choose(x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Scalar) -> Scalar:
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    value = (abs(x) < 0.4).choose(series, x.emit("fma", sigmoid(2 * x), 2, -1))
    value.source = ("tanh", x)
    return value


def sinh(x: Scalar) -> Scalar:
    root = exp(abs(x) / 2)  # exp(x) itself overflows before half of it does
    series = x * _polynomial(x * x, [1 / math.factorial(n) for n in (1, 3, 5, 7)])
    return (abs(x) < 0.5).choose(series, _odd(x, 0.5 * root * root - 0.5 / (root * root)))


def cosh(x: Scalar) -> Scalar:
    root = exp(abs(x) / 2)
    return 0.5 * root * root + 0.5 / (root * root)


def asinh(x: Scalar) -> Scalar:
    size = abs(x)
    return _odd(x, (size > _FAR).choose(log(size) + math.log(2), log1p(size + x * x / (1 + sqrt(1 + x * x)))))


def acosh(x: Scalar) -> Scalar:
    near = log1p(x - 1 + sqrt((x - 1) * (x + 1)))
    return (x < 1).choose(math.nan, (x > _FAR).choose(log(x) + math.log(2), near))


def atan(x: Scalar) -> Scalar:
    steep = abs(x) > 1
    slope = steep.choose(1 / abs(x), abs(x))
    reduced = slope > math.tan(math.pi / 8)
    rest = reduced.choose((slope - 1) / (slope + 1), slope)
    angle = rest * _polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(8)]) + reduced * (math.pi / 4)
    return _odd(x, steep.choose(math.pi / 2 - angle, angle))


# The Chebyshev fit of erfc in Numerical Recipes. Its error is relative, so the tail keeps its digits.
_ERFC_FIT = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)


def _erfc_tail(x: Scalar) -> Scalar:
    """``erfc(abs(x))``."""
    t = 1 / x.emit("fma", abs(x), 0.5, 1)
    return t * exp(x.emit("fma", -x, x, _polynomial(t, _ERFC_FIT)))


def erfc(x: Scalar) -> Scalar:
    return (x < 0).choose(2 - _erfc_tail(x), _erfc_tail(x))


def erf(x: Scalar) -> Scalar:
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
    value = (abs(x) < 0.5).choose(x * _polynomial(x * x, terms), _odd(x, 1 - _erfc_tail(x)))
    value.source = ("erf", x)
    return value


def add(a: Scalar, b: Scalar) -> Scalar:
    """``1 + tanh(x)`` and ``1 + erf(x)``, as in every GELU, have formulas that are shorter and do not cancel."""
    match b.source if a.constant == 1 else a.source if b.constant == 1 else None:
        case ("tanh", x):
            return 2 * sigmoid(2 * x)
        case ("erf", x):
            return (x < 0).choose(_erfc_tail(x), 2 - _erfc_tail(x))
    return a + b


def subtract(a: Scalar, b: Scalar) -> Scalar:
    """``1 - tanh(x) ** 2``, the derivative of tanh, needs no series, and need not cancel."""
    if a.constant == 1 and b.op == "mul" and b.operands[0] is b.operands[1]:
        match b.operands[0].source:
            case ("tanh", x):
                half = sigmoid(2 * x)
                return 4 * half * (x > 0).choose(exp(-(2 * x)) * half, 1 - half)
    return a - b


def power(x: Scalar, y: Scalar) -> Scalar:
    if y.constant is not None and 2 * y.constant in range(-32, 33):
        whole, half = divmod(int(2 * abs(y.constant)), 2)
        value = _whole_power(x, whole) * sqrt(x) if half else _whole_power(x, whole)
        value = x.equals(-math.inf).choose(math.inf, value) if whole and half else value
        return 1 / value if y.constant < 0 else value
    if x.constant is not None and is_power_of_two(x.constant) and x.constant != 1:
        return exp2(y * math.log2(x.constant))
    size = (y.equals(0) | x.equals(1) | (x.equals(-1) & ~isnan(y))).choose(1, exp(y * log(abs(x))))
    if any(each.op == "floor" for each in needed_by([x, y])):  # torch gives 10 ** floor(x) exactly
        x.builder.jumps.append(("round", [size]))
    no_real_value = (x < 0) & (x > -math.inf) & (floor(y) < y)
    return no_real_value.choose(math.nan, (signbit(x) & _is_odd(y)).choose(-size, size))


def _whole_power(x: Scalar, n: int) -> Scalar:
    if n == 0:
        return x.builder.number(1)
    half = _whole_power(x, n // 2)
    return half * half * x if n % 2 else half * half
