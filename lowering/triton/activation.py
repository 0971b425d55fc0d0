"""Runs an activation's code on fp32 tiles. The code is text in a constexpr, and is unrolled as the kernel compiles.

It is not a jit function of its own, because Inductor cannot pass one to a kernel.
"""

# Triton can join tuples, but not unpack one into another.
# ruff: noqa: RUF005

import functools

import triton
import triton.language as tl

from ep_ops.lowering.programs.derive import derive
from ep_ops.meta.program import is_program


@functools.lru_cache(maxsize=256)
def activation_options(activation: str | None, backward: bool = False) -> dict[str, str]:
    """The constants that tell a kernel its activation. ``ACTIVATION`` is a title for people, ``#`` and the code."""
    if activation is None:
        return {"GATE": "none", "ACTIVATION": ""}
    derived = derive(activation)
    code = derived.backward if backward else derived.forward
    lines = [*code.instructions, *(("result" if derived.keeps_zeros else "masked", each) for each in code.results)]
    title = activation.partition(": ")[2] if is_program(activation) else activation
    text = ";".join(" ".join(map(str, line)) for line in lines)
    # Inductor pastes a constant into its launcher between single quotes.
    return {"GATE": derived.program.layout, "ACTIVATION": f"{title} # {text}".replace("'", "")}


# Inductor copies each constexpr function into its generated module alone, so these call nothing else in this one.
@triton.constexpr_function
def _length(code):
    return code.count(";", code.index(" # ")) + 1


@triton.constexpr_function
def is_short(code):
    """Whether the code is so short that the registers hold the temporaries of several slices of a tile at once."""
    backward = code.count(";result") + code.count(";masked") > 1  # a derivative's tile is half as wide
    return code.count(";", code.index(" # ")) < (54 if backward else 36) and "captured" not in code


@triton.constexpr_function
def _op(code, line):
    return code.partition(" # ")[2].split(";")[line].split()[0]


@triton.constexpr_function
def _arg(code, line, place):
    words = code.partition(" # ")[2].split(";")[line].split()
    return float(words[1]) if words[0] == "const" else int(words[1 + place])


@triton.constexpr_function
def _operator(op):
    """The method of a tile that does ``op``, if that is one of Python's binary operators."""
    is_operator = op in ("mul", "add", "sub", "lt", "le", "eq", "ne", "and", "or")
    return "__truediv__" if op == "div" else f"__{op}__" if is_operator else ""


@triton.constexpr_function
def _function(op):
    """The function of ``tl`` that does ``op``, if that has one argument and needs nothing more."""
    return "sqrt_rn" if op == "sqrt" else op if op in ("exp", "log", "sin", "cos", "abs", "floor") else ""


@triton.jit
def _rounded(product):
    """``product``, rounded as torch rounds it.

    The compiler would fuse the multiplication into a later sum, but fuses it into this addition of zero instead. The
    ``where`` keeps the sign of -0.0.
    """
    return tl.where(product == 0, product, product + 0.0)


@triton.jit
def evaluate(gate, up, grad, captured, feature, live, F: tl.constexpr, CODE: tl.constexpr):
    """The results of ``CODE``, each shaped like ``gate``. They are zeros outside the ``live`` rows, and past F."""
    v = (gate, up, grad)
    results = ()
    for i in tl.static_range(_length(CODE)):
        if _op(CODE, i) == "const":
            v = v + (tl.full([1, 1], _arg(CODE, i, 0), tl.float32),)
        elif _operator(_op(CODE, i)) != "":
            v = v + (getattr(v[_arg(CODE, i, 0)], _operator(_op(CODE, i)))(v[_arg(CODE, i, 1)]),)
        elif _function(_op(CODE, i)) != "":
            v = v + (getattr(tl, _function(_op(CODE, i)))(v[_arg(CODE, i, 0)]),)
        elif _op(CODE, i) == "fma":  # the compiler contracts it
            v = v + (v[_arg(CODE, i, 0)] * v[_arg(CODE, i, 1)] + v[_arg(CODE, i, 2)],)
        elif _op(CODE, i) == "result":
            results = results + (tl.broadcast_to(v[_arg(CODE, i, 0)], gate.shape),)
        elif _op(CODE, i) == "masked":
            results = results + (tl.where(live[:, None] & (feature < F)[None, :], v[_arg(CODE, i, 0)], 0.0),)
        elif _op(CODE, i) == "where":
            v = v + (tl.where(v[_arg(CODE, i, 0)], v[_arg(CODE, i, 1)], v[_arg(CODE, i, 2)]),)
        elif _op(CODE, i) == "at_least":
            v = v + (tl.maximum(v[_arg(CODE, i, 0)], v[_arg(CODE, i, 1)], tl.PropagateNan.ALL),)
        elif _op(CODE, i) == "at_most":
            v = v + (tl.minimum(v[_arg(CODE, i, 0)], v[_arg(CODE, i, 1)], tl.PropagateNan.ALL),)
        elif _op(CODE, i) == "not":
            v = v + (v[_arg(CODE, i, 0)] == 0,)
        elif _op(CODE, i) == "two_to":
            v = v + (((v[_arg(CODE, i, 0)].to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True),)
        elif _op(CODE, i) == "mul_rn":
            v = v + (_rounded(v[_arg(CODE, i, 0)] * v[_arg(CODE, i, 1)]),)
        elif _op(CODE, i) == "div_rn":
            v = v + (tl.div_rn(v[_arg(CODE, i, 0)], v[_arg(CODE, i, 1)]),)
        else:
            tl.static_assert(_op(CODE, i) == "captured")
            v = v + (tl.load(captured + _arg(CODE, i, 0) * F + feature, mask=feature < F, other=0.0)[None, :],)
    return results


@triton.jit
def activate(gate, up, captured, feature, live, F: tl.constexpr, CODE: tl.constexpr):
    """Run the forward code. Without a gate, ``up`` is ignored."""
    return evaluate(gate, up, gate, captured, feature, live, F, CODE)[0]


@triton.jit
def differentiate(gate, up, grad, captured, d_captured, tile_m, feature, live, F: tl.constexpr, CODE: tl.constexpr):
    """Run the backward code, which gives the activation, and the gradients of ``gate`` and of ``up``.

    If ``d_captured [row tiles, n, F]`` is given, this tile's partial sums go there, which needs no atomics.
    """
    results = evaluate(gate, up, grad, captured, feature, live, F, CODE)
    if d_captured is not None:
        for k in tl.static_range(len(results) - 3):
            place = (tile_m.to(tl.int64) * (len(results) - 3) + k) * F + feature
            tl.store(d_captured + place, tl.sum(results[3 + k], 0), mask=feature < F)
    return results[0], results[1], results[2]
