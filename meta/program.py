"""Activation programs: what a pointwise function computes for one feature, as text that an op can carry.

A program is its gate layout and then Python over ATen's ops, such as ``stacked: t0 = sigmoid(gate); t0 * t0 * up``.
Its inputs are ``gate`` and ``up``, or ``x`` without a gate, and ``c0``, ``c1``, ... for the rows of captured values.
Exported programs store this text. It is parsed, and never passed to ``eval``.
"""

import ast
import collections
import dataclasses
import functools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

LAYOUTS = ("none", "stacked", "interleaved")
MAX_CAPTURED = 8
MAX_OPS = 128  # every op is unrolled into each kernel

_INFIX: dict[str, type[ast.operator] | type[ast.cmpop]]
_INFIX = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "div": ast.Div, "pow": ast.Pow}
_INFIX |= {"bitwise_and": ast.BitAnd, "bitwise_or": ast.BitOr, "bitwise_xor": ast.BitXor}
_INFIX |= {"lt": ast.Lt, "le": ast.LtE, "gt": ast.Gt, "ge": ast.GtE, "eq": ast.Eq, "ne": ast.NotEq}
_PYTHON_NAMES = {"div": "truediv", "bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"}
_OPERATORS = {symbol: getattr(operator, _PYTHON_NAMES.get(name, name)) for name, symbol in _INFIX.items()}


class Unfusable(Exception):
    """Some code cannot be fused. The message says why, as a clause that ``explain`` shows."""


@dataclasses.dataclass(frozen=True)
class Program:
    text: str
    layout: str
    captured: int  # how many rows
    statements: list[ast.stmt] = dataclasses.field(compare=False, repr=False)

    def __call__(self, gate: Tensor, up: Tensor, captured: Sequence[Tensor] = ()) -> Tensor:
        """Run it op by op, as the function that it came from would. Autograd can differentiate that."""
        names: dict[str, Tensor | float] = {"x": gate, "gate": gate, "up": up, "inf": math.inf, "nan": math.nan}
        names |= {f"c{index}": row for index, row in enumerate(captured)}
        functions = {
            "tensor": lambda number: gate.new_full((), number, dtype=torch.bool if type(number) is bool else None),
            "float": lambda mask: mask.to(gate.dtype),
        }

        def value(node: ast.AST) -> Any:
            match node:
                case ast.Constant(constant):
                    return constant
                case ast.Name(name) if name in names:
                    return names[name]
                case ast.UnaryOp(ast.USub(), operand):
                    return -value(operand)
                case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
                    return _OPERATORS[type(symbol)](value(left), value(right))
                case ast.Call(ast.Name(name), args, keywords):
                    function = functions.get(name) or getattr(torch.ops.aten, name)
                    return function(*map(value, args), **{str(each.arg): value(each.value) for each in keywords})
                case ast.Assign([ast.Name(name)], assigned):
                    return names.setdefault(name, value(assigned))
                case ast.Expr(result):
                    return value(result)
            raise ValueError(f"The activation {self.text!r} has {ast.unparse(node)!r}, which is no part of a program.")

        return [value(statement) for statement in self.statements][-1]


def is_program(text: str) -> bool:
    """Whether an op's ``activation`` argument is a program, and not a name."""
    return ":" in text


@functools.cache
def parse(text: str) -> Program:
    layout, _, source = text.partition(": ")
    if layout not in LAYOUTS:
        raise ValueError(f"The activation {text!r} does not start with one of {LAYOUTS}.")
    return Program(text, layout, len(set(re.findall(r"\bc\d+\b", source))), ast.parse(source).body)


def gate_and_up(pre: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """Views of ``pre [..., 2F]``. Without a gate, both are all of it."""
    if layout == "interleaved":
        return pre[..., 0::2], pre[..., 1::2]
    width = pre.shape[-1] // 2
    return (pre[..., :width], pre[..., width:]) if layout == "stacked" else (pre, pre)


class Captured(NamedTuple):
    """A row of captured values: feature f reads element ``start + f * step`` of the flattened n-th ``tensor``."""

    tensor: int
    start: int
    step: int
    detached: bool = False  # the program only compares it, or detaches it


@dataclasses.dataclass(frozen=True)
class Value:
    """The result of one op, by its number in a :class:`Writer`."""

    number: int


class _Op(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, object]


class Writer:
    """Collects ops, each of them once, and writes as text those that a result needs. Values 0 and 1 are gate and up."""

    def __init__(self, layout: str) -> None:
        self.layout = layout
        self._ops: list[_Op] = []
        self._known: dict[str, Value] = {}
        for name in ("x" if layout == "none" else "gate", "up"):
            self.add("input", name)

    def add(self, op: str, /, *args: object, **kwargs: object) -> Value:
        value = self._known.setdefault(repr((op, args, kwargs)), Value(len(self._ops)))
        if value.number == len(self._ops):
            self._ops.append(_Op(op, args, kwargs))
        return value

    def finish(self, result: Value) -> tuple[str, list[Captured]]:
        """The text, and where its captured rows come from."""
        uses = collections.Counter([result.number])
        for number in range(result.number, -1, -1):
            _, args, kwargs = self._ops[number]
            uses.update(arg.number for arg in (*args, *kwargs.values()) if number in uses and isinstance(arg, Value))
        if len(uses) > MAX_OPS:
            raise Unfusable(f"it has {len(uses)} ops, and a kernel holds at most {MAX_OPS}")
        nodes: dict[int, ast.expr] = {}
        lines: list[str] = []
        captured: list[Captured] = []
        for number in sorted(uses):
            op, args, kwargs = self._ops[number]
            if op == "input":
                nodes[number] = ast.Name(args[0])
            elif op == "captured":
                nodes[number] = ast.Name(f"c{len(captured)}")
                captured.append(args[0])
            else:
                nodes[number] = _spell(op, args, kwargs, nodes)
                if uses[number] > 1:
                    nodes[number], line = ast.Name(f"t{len(lines)}"), ast.unparse(nodes[number])
                    lines.append(f"t{len(lines)} = {line}")
        if len(captured) > MAX_CAPTURED:
            raise Unfusable(f"it reads {len(captured)} tensors, and a kernel holds at most {MAX_CAPTURED}")
        return f"{self.layout}: {'; '.join([*lines, ast.unparse(nodes[result.number])])}", captured


def _spell(op: str, args: tuple[object, ...], kwargs: dict[str, object], nodes: dict[int, ast.expr]) -> ast.expr:
    def operand(arg: object) -> ast.expr:
        return nodes[arg.number] if isinstance(arg, Value) else ast.parse(repr(arg), mode="eval").body

    operands = [operand(arg) for arg in args]
    if op == "rsub" and len(args) == 2 and not kwargs:
        op, operands = "sub", operands[::-1]
    if op == "neg":
        return ast.UnaryOp(ast.USub(), operands[0])
    if op in _INFIX and len(args) == 2 and not kwargs:
        (left, right), symbol = operands, _INFIX[op]()
        return ast.Compare(left, [symbol], [right]) if isinstance(symbol, ast.cmpop) else ast.BinOp(left, symbol, right)
    return ast.Call(ast.Name(op), operands, [ast.keyword(name, operand(arg)) for name, arg in kwargs.items()])
