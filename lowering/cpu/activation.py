"""Writes an activation's code as C++, and compiles it. ``csrc/program.h`` is what the kernels call."""

import ctypes
import functools
import struct
import warnings
from collections.abc import Sequence

from ep_ops.lowering.cpu import build, library
from ep_ops.lowering.programs.derive import derive
from ep_ops.lowering.programs.scalar import INPUTS, Code
from ep_ops.lowering.programs.translate import program_of
from ep_ops.lowering.registry import Signature
from ep_ops.meta.program import LAYOUTS

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_OPERATORS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "mul_rn": "*", "div_rn": "/"}


def _expression(op: str, *args: float) -> str:
    names = [f"v{arg}" for arg in args]
    if op == "const":
        return f"from_bits(0x{struct.pack('>f', args[0]).hex()}U)"
    if op == "captured":
        return f"load(strip.captured[{args[0]}] + j)"
    if op == "where":
        return "{} ? {} : {}".format(*names)
    if op == "not":
        return f"~{names[0]}"
    return f" {_OPERATORS[op]} ".join(names) if op in _OPERATORS else f"{op}({', '.join(names)})"


def _function(name: str, code: Code) -> str:
    values = [f"load(strip.{row} + j)" for row in ("gate", "up", "grad")] + [_expression(*i) for i in code.instructions]
    targets = ["value", "d_gate", "d_up", *(f"d_captured[{row}]" for row in range(len(code.results)))]
    lines = [f"{'[[maybe_unused]] ' * (i < INPUTS)}const auto v{i} = {value};" for i, value in enumerate(values)]
    lines += [f"store(strip.{target} + j, v{result});" for target, result in zip(targets, code.results, strict=False)]
    body = "".join(f"    {line}\n" for line in lines)
    loop = f"  for (int64_t j = 0; j < count; j += kLanes) {{\n{body}  }}\n"
    return f"static void {name}(Strip& strip, int64_t count) {{\n{loop}}}\n"


def source(activation: str) -> str:
    derived = derive(activation)
    return (
        '#include "functions.h"\n#include "program.h"\n\nnamespace ep_ops {\n'
        f"{_function('forward', derived.forward)}{_function('backward', derived.backward)}"
        'extern "C" __attribute__((visibility("default"))) const Program program{forward, backward};\n}\n'
    )


def load(activation: str, isa_flags: Sequence[str]) -> int:
    """The address of the compiled ``Program``. ctypes never unloads a library, so it stays valid."""
    compiled = build.load(build.Generated("activation", source(activation)), isa_flags)
    return ctypes.addressof(ctypes.c_void_p.in_dll(compiled, "program"))


@functools.cache
def address(activation: str) -> int:
    return load(activation, build.ISA_FLAGS[build.host_isa()])


@functools.cache
def fields(activation: str, width: int) -> bytes:
    """``Activation`` in ``csrc/activation.h``, up to its captured values."""
    return library.fields((address(activation), LAYOUTS.index(program_of(activation).layout), width))


def compiles(signature: Signature) -> str | None:
    """Refuses an activation that cannot be built, as where the kernels came from the cache and there is no compiler."""
    return None if signature.activation is None else _obstacle(signature.activation)


@functools.cache
def _obstacle(activation: str) -> str | None:
    try:
        address(activation)
    except build.BuildError as error:
        warnings.warn(f"ep_ops runs its slow reference kernels for {activation!r}: {error}.", stacklevel=2)
        return f"the activation's CPU code is missing: {error}"
    return None
