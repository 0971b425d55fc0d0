"""Derives a kernel's code from a program, for its value and for its gradients.

The program runs on tensors that each stand for one number, and so does its backward pass. The derivatives are therefore
torch's own formulas. An op with no row in ``_RULES`` goes through torch's decomposition of it.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering.programs import functions as f
from ep_ops.lowering.programs.scalar import Builder, Code, Scalar, needed_by
from ep_ops.lowering.programs.translate import (
    FILLS,
    Spec,
    Translation,
    Valueless,
    in_fresh_thread,
    program_of,
    translate,
)
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.torch_private.compat import Kwargs, Op, pytree
from ep_ops.lowering.walk import autograd_sources, with_ancestors
from ep_ops.meta.program import Program, Unfusable


def _clamp(x: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Scalar:
    x = x if min is None else f.maximum(x, min)
    return x if max is None else f.minimum(x, max)


def _where(test: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return test.builder.truth(test.choose(a, b)) if a.is_truth and b.is_truth else test.choose(a, b)


def _divide(a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is not None:
        raise Unfusable("the kernels have no division with a rounding_mode")
    return a / b


def _xor(a: Scalar, b: Scalar) -> Scalar:
    return (a | b) & ~(a & b)


_NAMED = """exp exp2 log log2 sqrt floor isnan signbit maximum minimum sigmoid expm1 log1p tanh sinh cosh asinh
    acosh atan erf erfc"""
# The code of each op, by its name in ATen or in prims. A Python number among the arguments arrives as a Scalar too.
_RULES: dict[str, Callable[..., Scalar]] = {
    **{name: getattr(f, name) for name in _NAMED.split()},
    **{name: getattr(operator, name) for name in ("neg", "abs", "lt", "le", "gt", "ge")},
    "add": lambda a, b, alpha=1: a | b if a.is_truth and b.is_truth else f.add(a, b * alpha),
    "sub": lambda a, b, alpha=1: f.subtract(a, b * alpha),
    "rsub": lambda a, b, alpha=1: f.subtract(b, a * alpha),
    "mul": lambda a, b: a & b if a.is_truth and b.is_truth else a * b,
    "div": _divide,
    "pow": f.power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / f.sqrt(x),
    "log10": lambda x: f.log(x) * math.log10(math.e),
    "sin": lambda x: f.approximated("sin", x),
    "cos": lambda x: f.approximated("cos", x),
    "tan": lambda x: f.approximated("sin", x) / f.approximated("cos", x),
    "asin": lambda x: f.atan(x / f.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: 2 * f.atan(f.sqrt((1 - x) / (1 + x))),
    "atanh": lambda x: (f.log1p(x) - f.log1p(-x)) / 2,
    "ceil": lambda x: -f.floor(-x),
    "trunc": lambda x: (x < 0).choose(-f.floor(-x), f.floor(x)),
    "round": f.nearest,
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0).choose(1, (x < 0).choose(-1, 0))),
    "relu": lambda x: (x < 0).choose(0, x),
    "silu": lambda x: x * f.sigmoid(x),
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "clamp_max": f.minimum,
    "fmax": lambda a, b: ((a < b) | f.isnan(a)).choose(b, a),
    "fmin": lambda a, b: ((a > b) | f.isnan(a)).choose(b, a),
    **dict.fromkeys(("hardshrink_backward", "softshrink_backward"), lambda g, x, cut: (abs(x) <= cut).choose(0, g)),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "eq": Scalar.equals,
    "ne": lambda a, b: a.emit("ne", a, b),
    "isinf": lambda x: abs(x).equals(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    **dict.fromkeys(("logical_and", "bitwise_and", "__and__"), operator.and_),
    **dict.fromkeys(("logical_or", "bitwise_or", "__or__"), operator.or_),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), _xor),
    **dict.fromkeys(("logical_not", "bitwise_not"), operator.invert),
}
# These jump, so they turn an error in the last place of an operand into a large one. Others decompose into them.
_ROUNDINGS = {"floor", "ceil", "trunc", "round"}
_COMPARISONS = {"sign", "sgn", "signbit", "lt", "le", "gt", "ge", "eq", "ne"}
# These decompose into comparisons too, but only to choose between pieces that meet.
_CONTINUOUS = {"celu", "elu", "leaky_relu", "log_sigmoid_forward", "mish", "_prelu_kernel", "softplus", "softshrink"}
# These leave one number as it is, unless they cast it to or from bool.
_SAME = {
    "alias",
    "broadcast_in_dim",
    "clone",
    "convert_element_type",
    "detach",
    "expand",
    "_to_copy",
    "view",
    "view_of",
}


class _Number(Valueless):
    """A tensor of one element, whose ops emit scalar code."""

    value: Scalar

    @staticmethod
    def __new__(cls, value: Scalar) -> "_Number":
        number: _Number = compat.without_storage(cls, (1,), dtype=torch.bool if value.is_truth else torch.float32)
        number.value = value
        return number

    def dispatch(self, op: Op, args: Sequence[Any], kwargs: Kwargs) -> object:
        name, builder = compat.op_name(op), self.value.builder

        def scalar(arg: Any) -> Any:
            if isinstance(arg, Tensor):  # a plain one is a constant that a formula made
                return arg.value if isinstance(arg, _Number) else scalar(arg.item())
            return (
                builder.truth(arg) if type(arg) is bool else builder.number(arg) if type(arg) in (int, float) else arg
            )

        if name.endswith("_") and name not in _RULES:
            result = args[1] if name == "copy_" else getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
            args[0].value = scalar(result)
            return args[0]
        if name in _RULES and "decimals" not in kwargs:
            if name in _ROUNDINGS | _COMPARISONS and torch.is_grad_enabled():  # in backward, they only choose a slope
                builder.jumps.append((name, list(map(scalar, args))))
            return _Number(_RULES[name](*map(scalar, args), **{key: scalar(arg) for key, arg in kwargs.items()}))
        if name in _SAME or name in FILLS or name == "empty_like":
            number = FILLS.get(name, 0)
            value = scalar(args[0] if name in _SAME else args[-1] if number is None else number)
            dtype = args[1] if name == "convert_element_type" else kwargs.get("dtype") or args[0].dtype
            return _Number(builder.truth(value) if dtype == torch.bool else builder.number(value))
        jumps = len(builder.jumps)
        if (result := compat.decomposed(op, args, kwargs)) is NotImplemented:
            raise Unfusable(f"the kernels have no {name}")
        if name in _CONTINUOUS:
            del builder.jumps[jumps:]
        return result


class Derived(NamedTuple):
    program: Program
    forward: Code  # the value
    backward: Code  # the value, and the gradients of gate, of up and of each captured row
    keeps_zeros: bool  # whether all of those are zero for zero inputs, so that a kernel need not mask its results
    differentiable: tuple[bool, ...]  # whether autograd would give gate, up and each captured row a gradient at all
    fragile: bool  # whether an approximation's error could change a rounding or a comparison for many inputs


@functools.cache
def derive(activation: str) -> Derived:
    """The code of an op's ``activation``. Raises :class:`Unfusable` if an op has no rule and no decomposition."""
    try:
        return in_fresh_thread(_derive, program_of(activation))
    except RuntimeError as error:  # an op without a derivative, or a write to a value that one needs
        raise Unfusable(f"torch cannot differentiate it ({error})") from error


def fusable(function: Callable[..., object], pre: Spec, features: int, captured: Sequence[Spec]) -> Translation:
    """As :func:`translate`, but it also raises unless the kernels would keep the function's meaning."""
    text, rows = translate(function, pre, features, captured)
    derived = derive(text)
    gate, up, *others = derived.differentiable
    if derived.fragile:
        raise Unfusable("it rounds or compares around a function whose last digit in the kernels is not torch's")
    if not gate and not up:  # an optimizer skips a gradient of None, but not one of zeros
        raise Unfusable("no gradient reaches its input")
    return Translation(text, [row._replace(detached=not flag) for row, flag in zip(rows, others, strict=True)])


def _derive(program: Program) -> Derived:
    builder = Builder()
    gate, up, grad = map(_Number, builder.values)
    captured = [_Number(builder.emit("captured", row)) for row in range(program.captured)]
    value, *gradients = _value_and_gradients(program, grad, gate, up, *captured)
    forward, backward = builder.code([_operand(value)]), builder.code(list(map(_operand, [value, *gradients])))
    zeros = [] if captured else _value_and_gradients(program, *(torch.zeros(1, dtype=torch.float32) for _ in range(3)))
    keeps_zeros = not captured and not any(each is not None and each.any() for each in zeros)
    differentiable = tuple(each is not None for each in gradients)
    fragile = any(_is_fragile(builder, *jump) for jump in builder.jumps)
    return Derived(program, forward, backward, keeps_zeros, differentiable, fragile)


def _operand(result: Tensor | None) -> Scalar | float:
    """A missing gradient is zero, and a plain tensor is a constant."""
    return 0.0 if result is None else result.value if isinstance(result, _Number) else result.item()


def _is_fragile(builder: Builder, name: str, operands: list[Scalar]) -> bool:
    """Whether a rounding or a comparison may jump because its operands are approximated.

    A comparison is safe while its operands vary with the input, since only a few inputs then lie exactly on its edge.
    """
    sources = needed_by(builder.approximations & needed_by(operands))
    flat = any(each.op in ("where", "at_least", "at_most", "floor") for each in sources)
    return flat or (bool(sources) and name in _ROUNDINGS)


def _value_and_gradients(program: Program, grad: Tensor, *inputs: Tensor) -> list[Tensor | None]:
    """The program's value, and then the gradient of each input."""
    # This calls autograd's nodes itself. The engine would start threads, after which a process cannot fork and train.
    gate, up, *captured = (each.requires_grad_() for each in inputs)
    value = program(gate, up, captured)
    last = value.clone().grad_fn
    nodes: list[Any] = with_ancestors([last] if last else [], autograd_sources)
    grads, found = {last: grad}, {}
    with torch.no_grad():
        for node in reversed(nodes):
            if hasattr(node, "variable"):
                found[node.variable] = grads.get(node)
            elif node in grads:
                terms = node(grads[node])
                for (source, _), term in zip(node.next_functions, pytree.tree_leaves(terms), strict=True):
                    if source is not None and term is not None:
                        grads[source] = grads[source] + term if source in grads else term
    return [value, *(found.get(each) for each in inputs)]
