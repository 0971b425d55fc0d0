"""Each op's value and derivatives in both backends' code, against torch in float64. The error is relative."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import ep_ops
from ep_ops.lowering.cpu.kernels import sort_routes
from ep_ops.lowering.cpu.plain_steps import PlainSteps
from ep_ops.lowering.programs import scalar
from ep_ops.lowering.programs.derive import derive
from ep_ops.lowering.programs.translate import ROWS, Spec, translate
from ep_ops.lowering.steps import Derivative
from ep_ops.lowering.triton.activation import activation_options, differentiate
from ep_ops.meta.operands import Layer, Needs, Operand, Routes
from tests.conftest import kernels

OF_TORCH = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac log log10 log1p log2
    logit neg reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc"""
OF_NN = """celu elu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu silu softplus
    softshrink softsign"""
UNARY = {name: getattr(torch, name) for name in OF_TORCH.split()} | {name: getattr(F, name) for name in OF_NN.split()}
UNARY |= {
    "threshold": lambda x: F.threshold(x, 0.25, 2.0),
    "softplus with options": lambda x: F.softplus(x, beta=2, threshold=8),
    "powers": lambda x: torch.where(x.isfinite() & ~(x > 1), x**3, x**-0.5),
    "a fractional power": lambda x: x**1.5,
    "any other power": lambda x: x**1.3,
    "a power of two": lambda x: 0.25**x,
    "a power of a number": lambda x: 1.5**x,
    "nan_to_num": lambda x: x.nan_to_num(1.0, 2.0, -3.0),
    "masks": lambda x: x.masked_fill((x >= 1) | (x == -2), 3) * (x != 0).float(),
    "straight through": lambda x: x.detach().clamp(-1, 1) * x,
}
BINARY = {
    name: getattr(torch, name) for name in ["div", "pow", "maximum", "minimum", "fmax", "fmin", "copysign", "xlogy"]
}
BINARY |= {"clamp": lambda a, b: a.clamp(-b, b), "addcmul": lambda a, b: torch.addcmul(b, a, b, value=2)}

SPECIAL = [0.0, 1.0, -1.0, 2.0, -2.0, 3.0, -3.0, 0.5, 2.5, math.inf, -math.inf, math.nan]
_SIZES = torch.cat([torch.logspace(-18, -1, 35), torch.linspace(0.013, 9, 400), torch.tensor([20, 41, 80, 1e4, 3e9])])
POINTS = torch.cat([_SIZES, -_SIZES, torch.tensor([*SPECIAL, 88.5])])
PAIRS = torch.cartesian_prod(*[torch.tensor([*SPECIAL, 0.3, -0.7, 1e-3, 7.1])] * 2).T


@triton.jit
def _kernel(pair, out, N: tl.constexpr, CODE: tl.constexpr):
    at = tl.arange(0, N)
    gate, up, live = tl.load(pair + at)[None, :], tl.load(pair + N + at)[None, :], tl.full([1], 1, tl.int1)
    results = differentiate(gate, up, tl.full([1, N], 1.0, tl.float32), None, None, 0, at, live, N, CODE)
    for i in tl.static_range(3):
        tl.store(out + i * N + at[None, :], results[i])


def on_the_cpu(text, pre):
    """The activation of one row and the gradient of ``pre``, from the backward step of a layer of ones."""
    one, w_out = torch.ones(1, 1), torch.ones(1, 1, pre.shape[1] // 2)
    routes = Routes(*sort_routes(torch.zeros(1, 1, dtype=torch.int64), 1, 1, False, 1))
    layer = Layer(Operand(one), one, Operand(pre.T[None]), Operand(w_out), None, None, routes, text, None)
    needs = Needs(x=True, topk_weights=False, w_in=False, w_out=True, b_in=False, b_out=False)
    hidden, make_d_pre = PlainSteps.of_plan(routes).activate_backward(Derivative(layer, layer.x, pre, needs))
    return hidden.rowwise.tensor, make_d_pre().aux


def computed(backend, text, gate, up):
    """The value, and the derivatives by gate and by up."""
    if backend == "cpu":
        value, d_pre = on_the_cpu(text, torch.cat([gate, up])[None])
        return torch.cat([value, d_pre.view(2, -1)])
    pair, out = F.pad(torch.stack([gate, up]), (0, 1024 - len(gate))), torch.zeros(3, 1024)
    with ep_ops.testing.interpret():
        _kernel[(1,)](pair, out, 1024, activation_options(text, backward=True)["ACTIVATION"])
    return out[:, : len(gate)]


def by_torch(function, gate, up, dtype):
    leaves = [each.to(dtype, copy=True).requires_grad_() for each in (gate, up)]
    value = function(*leaves)
    return torch.stack([value.detach(), *torch.autograd.grad(value.sum(), leaves, materialize_grads=True)]).float()


@functools.cache
def text_of(function):
    return translate(lambda pre: function(*pre.chunk(2, 1)), Spec((ROWS, 8), torch.float32), 4, ()).text


def check(backend, function, gate, up, derivative_at_nan=None):
    """Each result is within 1e-5 of float64's; or, where torch's formula is not in fp32, near what that gives."""
    got = computed(backend, text_of(function), gate, up)
    exact, single = (by_torch(function, gate, up, dtype) for dtype in (torch.float64, torch.float32))
    if derivative_at_nan is not None:
        exact[1, gate.isnan()] = single[1, gate.isnan()] = derivative_at_nan
    # A derivative that passes through zero or is a difference keeps only its absolute accuracy.
    allowed = 1e-5 * exact.abs() + torch.tensor([1e-36, 3e-7, 3e-7])[:, None]
    right = ((got - exact).abs() <= allowed) & exact.isfinite()
    for want in (exact, single):
        right |= torch.isclose(got, want, rtol=1e-5, atol=0, equal_nan=True)
    rows, columns = (~right).nonzero()[:5].T
    assert right.all(), (rows, gate[columns], up[columns], got[rows, columns], exact[rows, columns])


ON_GATE = {name: lambda gate, up, function=function: function(gate) for name, function in UNARY.items()}
# torch's vector code for CPUs gives these another derivative at NaN than its scalar and GPU code, which ours follows.
AT_NAN = dict.fromkeys(["celu", "elu", "hardshrink", "hardswish", "hardtanh", "relu6", "softshrink"], 1.0)
AT_NAN["selu"] = F.selu(torch.tensor(1.0)).item()


@kernels
@pytest.mark.parametrize("name", UNARY)
def test_of_one_argument(name, backend):
    check(backend, ON_GATE[name], POINTS, POINTS, AT_NAN.get(name))


@kernels
@pytest.mark.parametrize("name", BINARY)
def test_of_two_arguments(name, backend):
    check(backend, BINARY[name], *PAIRS)


@kernels
@pytest.mark.parametrize("form", ["erf", "tanh"])
def test_a_gelu_that_is_spelled_out_keeps_its_lower_tail(form, backend):
    x = torch.linspace(-9, 0, 100)
    if form == "erf":
        function, want = lambda g, _: 0.5 * (1 + torch.erf(g / 2**0.5)), torch.special.erfc(-x.double() / 2**0.5) / 2
    else:
        function, want = lambda g, _: 0.5 * (torch.tanh(g) + 1), torch.sigmoid(2 * x.double())
    torch.testing.assert_close(computed(backend, text_of(function), x, x)[0].double(), want, rtol=2e-5, atol=0)


APPROXIMATE = ("log10", "pow", "any other power", "a power of a number")  # even where the true value is simple
_POWERS = 2.0 ** torch.arange(-149.0, 128)
_SIMPLE = torch.cat([torch.arange(-200.0, 201), torch.arange(-40, 41) / 8, _POWERS[23:]])


@kernels
@pytest.mark.parametrize("name", [name for name in (*UNARY, *BINARY) if name not in APPROXIMATE])
def test_a_result_that_torch_gives_exactly_is_exact(name, backend):
    function = ON_GATE.get(name) or BINARY[name]
    gate, up = (_SIMPLE, _SIMPLE) if name in UNARY else torch.cartesian_prod(*[torch.arange(-15.0, 16)] * 2).T
    gate = gate[gate.abs() < 1e4] if name not in ("log2", "sqrt", "rsqrt", "reciprocal") and name in UNARY else gate
    up = up[: len(gate)]
    want = function(gate, up)
    exact = want.double() == function(gate.double(), up.double())
    torch.testing.assert_close(computed(backend, text_of(function), gate, up)[0][exact], want[exact], rtol=0, atol=0)


ROUNDED = {
    "a power-of-two scale": lambda x, _: torch.exp2(torch.floor(torch.log2(x.abs().clamp(min=2**-13) * 2**-20))),
    "a scale of at least 2**-13": lambda x, _: torch.exp2(torch.floor(torch.log2((x * 1e-6).clamp(min=2**-13)))),
    "by a constant": lambda x, _: (x / 49).floor() + (x / 41).trunc() + (x / 47).ceil(),
    "by a value": lambda x, y: (x / y.abs().clamp(min=1)).floor(),
    "of a product": lambda x, _: (x * 0.1).round() + (x * 0.7 + 0.5).floor() + (x * 0.1).frac(),
    "the sign of zero": lambda x, _: torch.ones_like(x).copysign((x * -0.001).round()),
    "two to the": lambda x, _: (2 ** x.clamp(-149, 127) >= 8) + torch.exp2(x.clamp(-149, 127)),
}


@kernels
@pytest.mark.parametrize("name", ROUNDED)
def test_rounding_and_comparing_give_torchs_bits(name, backend):
    gate, up = torch.arange(-400.0, 401), torch.arange(801.0) % 50
    assert torch.equal(computed(backend, text_of(ROUNDED[name]), gate, up)[0], ROUNDED[name](gate, up))


@pytest.mark.parametrize(
    ("function", "fragile"),
    [
        (lambda x, _: (x.log() / math.log(2)).floor(), True),
        (lambda x, _: x.log10().ceil(), True),
        (lambda x, _: 10 ** x.floor(), True),
        (lambda x, _: x * (x.clamp(min=1e-3).log() > math.log(1e-3)), True),
        (lambda x, _: x * (F.silu(x).abs() > 0.1), False),
        (lambda x, _: F.softplus(x.clamp(max=7).exp()), False),
        *[(function, False) for function in ROUNDED.values()],
    ],
)
def test_a_function_that_rounds_an_approximation_is_not_fused(function, fragile):
    assert derive(text_of(function)).fragile == fragile


@pytest.mark.versions
def test_every_op_has_code_in_this_torch_and_every_primitive_is_used():
    codes = [
        derive(text_of(function)).backward for function in (*ON_GATE.values(), *BINARY.values(), *ROUNDED.values())
    ]
    assert {op for code in codes for op, *_ in code.instructions} == set(scalar.PRIMITIVES) - {"captured"}


@pytest.mark.versions
@pytest.mark.parametrize("name", ["swiglu", "swiglu alpha=1.702 limit=7.0 up_bias=1.0", "geglu tanh"])
def test_a_value_and_its_derivatives_share_one_exponential(name):
    assert [op for op, *_ in derive(name).backward.instructions].count("exp") == 1
