"""What a plain function reads besides its argument, from its bytecode.

If that is only numbers and torch's ops, and it writes nothing, the same inputs make it do the same again. It then need
not be called to find out, which a one-token layer would notice. Any doubt means that it is called.
"""

import dis
import operator
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

# By prefix, the instructions of any Python that touch only the stack and the locals.
_LOCAL = (
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "STORE_FAST", "BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE"),
    *("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "IS_OP", "TO_BOOL", "UNPACK_SEQUENCE", "POP_", "JUMP_"),
    *("CALL", "PRECALL", "KW_NAMES", "PUSH_NULL", "RESUME", "RETURN_VALUE", "RETURN_CONST", "COPY", "SWAP"),
    *("NOP", "NOT_TAKEN", "EXTENDED_ARG"),
)
_CONSTANTS = (int, float, bool, str, type(None), torch.dtype)
_METADATA = {"shape", "size", "dim", "ndim", "dtype", "device"}


class Read(NamedTuple):
    """A global by its name, a cell by its number, or with None the method's object; and attributes of that."""

    root: str | int | None
    attributes: tuple[str, ...] = ()


class Inputs(NamedTuple):
    reads: Sequence[Read]
    methods: set[str]  # the attributes that it takes of anything else

    def values(self, function: Any, get: Callable[[Any, str], Any] = getattr) -> list[Any] | None:
        """The defaults, then each read. None if one is missing."""
        values = [function.__defaults__]
        try:
            for root, attributes in self.reads:
                if type(root) is str:
                    value = function.__globals__[root]
                else:
                    value = function.__self__ if root is None else function.__closure__[root].cell_contents
                for name in attributes:
                    value = get(value, name)
                values.append(value)
        except (AttributeError, KeyError, ValueError):
            return None
        return values

    def decide(self, values: Sequence[Any], calls: Collection[tuple[str, Any]]) -> bool:
        """Whether ``values`` alone made the function make ``calls``, which are its ops by name and by function."""

        def fixed(value: Any) -> bool:
            if type(value) is tuple:
                return all(map(fixed, value))
            is_math = type(value) is types.BuiltinFunctionType and value.__module__ == "math"
            return type(value) in _CONSTANTS or is_math or any(value is function for _, function in calls)

        return self.methods <= _METADATA.union(name for name, _ in calls) and all(map(fixed, values))


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """By identity: 0.0 equals -0.0, and 1 equals True."""
    return all(map(operator.is_, first, second))


def inputs_of(function: Any) -> Inputs | None:
    """None for anything but a function or a method that writes only its locals."""
    bound = type(function) is types.MethodType
    if type(function.__func__ if bound else function) is not types.FunctionType:
        return None
    code = function.__code__
    if code.co_kwonlyargcount or code.co_argcount <= bound:
        return None
    owner = code.co_varnames[0] if bound else None
    reads: list[Read] = []
    methods: set[str] = set()
    in_read = False
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        if op in ("LOAD_ATTR", "LOAD_METHOD"):
            if in_read:
                reads[-1] = Read(reads[-1].root, (*reads[-1].attributes, name))
            if not in_read or instruction.is_jump_target:
                methods.add(name)
            continue
        count = len(reads)
        names = (name if isinstance(name, tuple) else (name,)) if "_FAST" in op else ()  # newer Pythons pair them
        if op == "LOAD_GLOBAL":
            reads.append(Read(name))
        elif op == "LOAD_DEREF" and name in code.co_freevars:
            reads.append(Read(code.co_freevars.index(name)))
        elif owner in names:
            if owner in names[:-1] or "LOAD_FAST" not in op:
                return None
            reads.append(Read(None))
        elif not op.startswith(_LOCAL):
            return None
        in_read = len(reads) > count
    inputs = Inputs(list(dict.fromkeys(reads)), methods)
    return inputs if inputs.values(function, _stored) else None


def _stored(owner: Any, name: str) -> Any:
    """An attribute that no property or ``__getattr__`` computes."""
    if hasattr(type(owner), name):
        raise AttributeError(name)
    return owner.__dict__[name]
