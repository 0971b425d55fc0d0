"""Straight-line code on fp32 numbers and truth values. A backend implements ``PRIMITIVES``, and nothing else."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ep_ops.lowering.walk import with_ancestors

# "const" takes a number and "captured" a row's index. The rest take values; 0, 1 and 2 are gate, up and the gradient.
TESTS = ("lt", "le", "eq", "ne", "and", "or", "not")
PRIMITIVES = (
    *("const", "captured", "where", *TESTS),
    *("add", "sub", "mul", "div", "fma", "abs", "floor", "sqrt", "exp", "log", "sin", "cos"),
    "two_to",  # a whole power, from -126 to 127
    *("mul_rn", "div_rn"),  # rounded to nearest. A GPU merges a plain product into a sum, and divides approximately
    *("at_least", "at_most"),  # a value, whose NaN they keep, and a bound
)
INPUTS = 3
Instruction = tuple[Any, ...]  # a primitive, and then its arguments


def is_power_of_two(number: float) -> bool:
    """Whether it is one whose reciprocal is a normal fp32 number too."""
    return math.frexp(number)[0] == 0.5 and 2.0**-126 <= number <= 2.0**126


class Code(NamedTuple):
    """Instruction i defines value ``INPUTS + i``."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]


class Builder:
    """Collects instructions, each of them once."""

    def __init__(self) -> None:
        self.values = [Scalar(self, number, ("input",)) for number in range(INPUTS)]
        self._known: dict[str, Scalar] = {}
        self.approximations: set[Scalar] = set()  # values that may differ from torch's in the last place
        self.jumps: list[tuple[str, list[Scalar]]] = []  # ops that round or compare, and so magnify such an error

    def emit(self, op: str, *args: Any) -> "Scalar":
        """The value of ``op``, which is computed once however often it is asked for."""
        if op not in ("const", "captured"):
            truths = len(args) if op in ("and", "or", "not") else int(op == "where")
            args = tuple((self.truth if i < truths else self.number)(arg).index for i, arg in enumerate(args))
        instruction = (op, *(sorted(args) if op in ("add", "mul") else args))
        if (key := repr(instruction)) not in self._known:
            self._known[key] = Scalar(self, len(self.values), instruction)
            self.values.append(self._known[key])
        return self._known[key]

    def number(self, value: "Operand") -> "Scalar":
        if isinstance(value, Scalar):
            return self.emit("where", value, 1.0, 0.0) if value.is_truth else value
        with np.errstate(over="ignore"):
            return self.emit("const", float(np.float32(value)))

    def truth(self, value: "Operand") -> "Scalar":
        return value if isinstance(value, Scalar) and value.is_truth else self.emit("ne", value, 0.0)

    def code(self, results: Sequence["Operand"]) -> Code:
        """The instructions that ``results`` need."""
        wanted = [self.number(result) for result in results]
        exact = needed_by(operand for _, operands in self.jumps for operand in operands)
        needed = needed_by([*self.values[:INPUTS], *wanted])
        kept = [value for value in self.values if value in needed]
        number = {value: index for index, value in enumerate(kept)}

        def instruction(value: Scalar) -> Instruction:
            op = f"{value.op}_rn" if value.op in ("mul", "div") and value in exact else value.op
            return (op, *[number[each] for each in value.operands]) if value.operands else value.instruction

        return Code(tuple(map(instruction, kept[INPUTS:])), tuple(number[value] for value in wanted))


def needed_by(results: Iterable["Scalar"]) -> set["Scalar"]:
    """``results``, and all that they are computed from."""
    return set(with_ancestors(results, lambda value: value.operands))


def _operator(op: str, *, reflected: bool = False) -> Callable[["Scalar", "Operand"], "Scalar"]:
    return lambda a, b: a.emit(op, b, a) if reflected else a.emit(op, a, b)


class Scalar:
    """One value. Python's operators emit instructions, but for ``==``, which is :meth:`equals`."""

    def __init__(self, builder: Builder, index: int, instruction: Instruction) -> None:
        self.builder, self.emit, self.index, self.instruction = builder, builder.emit, index, instruction
        op, *args = instruction
        self.op: str = op
        self.is_truth = self.op in TESTS
        self.constant: float | None = args[0] if self.op == "const" else None
        self.operands = [] if self.op in ("const", "captured") else [builder.values[i] for i in args]
        self.source: tuple[str, Scalar] | None = None  # the elementary function that gave it, and its argument

    __add__ = __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __rtruediv__ = _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    equals = _operator("eq")
    __and__, __or__ = _operator("and"), _operator("or")

    def __mul__(self, other: "Operand") -> "Scalar":
        a, b = self.builder.number(self), self.builder.number(other)
        return b if a.constant == 1 else a if b.constant == 1 else self.emit("mul", a, b)

    def __truediv__(self, other: "Operand") -> "Scalar":
        by = self.builder.number(other).constant
        return self * (1 / by) if by is not None and is_power_of_two(abs(by)) else self.emit("div", self, other)

    def __neg__(self) -> "Scalar":
        return self * -1.0

    def __abs__(self) -> "Scalar":
        return self.emit("abs", self)

    def __invert__(self) -> "Scalar":
        return self.emit("not", self)

    __rmul__ = __mul__

    def choose(self, if_true: "Operand", if_false: "Operand") -> "Scalar":
        return self.emit("where", self, if_true, if_false)


Operand = Scalar | float
