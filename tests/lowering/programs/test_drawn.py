"""Drawn expressions: the pointwise ones fuse and change no result, and the others never fuse."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

import ep_ops
from tests.conftest import on_backend
from tests.support.gates import fusions, separate
from tests.support.oracle import Case, fused

DRAWS = int(os.environ.get("EXPRESSION_EXAMPLES", "20"))
WIDTH = 3
UNARY = [
    "torch.tanh({})",
    "torch.sigmoid({})",
    "F.silu({})",
    "F.relu({})",
    "F.softplus({})",
    "F.elu({})",
    "F.mish({})",
    "F.leaky_relu({},0.1)",
    "F.hardswish({})",
    "F.logsigmoid({})",
    "torch.erf({})",
    "torch.exp({})",
    "torch.expm1({})",
    "torch.log({})",
    "torch.log1p({})",
    "(-{})",
    "torch.sqrt({})",
    "torch.rsqrt({})",
    "torch.abs({})",
    "torch.atan({})",
    "torch.sin({})",
    "{}.square()",
    "{}.clamp(-1.25,0.75)",
    "({}**3)",
    "{}.clamp(min=0.25)",
    "({}*1.5)",
    "({}/4)",
    "(2-{})",
    "(0.5/{})",
    "({}+1)",
    "{}.detach()",
    "({}*scale)",
    "({}+shift)",
]
BINARY = [
    "({0}+{1})",
    "({0}-{1})",
    "({0}*{1})",
    "({0}*{1})",
    "({0}/{1})",
    "torch.maximum({0},{1})",
    "torch.minimum({0},{1})",
    "torch.where(gate>0.3,{0},{1})",
]
MIXING = [
    "{}.softmax(-1)",
    "{}.cumsum(1)",
    "{}.cumsum(0)",
    "{}.roll(1,1)",
    "{}.roll(1,0)",
    "{}.flip(0)",
    "({0}*{0}.flip(1))",
    "F.normalize({})",
    "({0}-{0}.mean(0))",
    "({0}*{0}[:,:1])",
    "({0}+{0}[:1])",
    "({0}+{0}.sum())",
    "{}.sort(1).values",
    "F.layer_norm({},(3,))",
    "F.dropout({})",
    "torch.cat([{0}[:,:1],-{0}[:,1:]],1)",
    "torch.cat([{0}[:9],-{0}[9:]])",
    "{}.t().reshape(-1,3)",
    "({}@torch.ones(3,3))",
    "{}[:,[0,0,2]]",
    "({0}+torch.arange(len({0}))[:,None])",
    "({0}+torch.rand_like({0}))",
]
SPLITS = ["pre.chunk(2,-1)", "(pre[:,::2],pre[:,1::2])", "pre.unflatten(1,(2,3)).unbind(1)", "pre.split(3,1)[::-1]"]


def expression(draw, depth):
    if depth == 0:
        return draw.choice(["gate", "up"])
    if draw.random() < 0.6:
        return draw.choice(UNARY).format(expression(draw, depth - 1))
    return draw.choice(BINARY).format(expression(draw, depth - 1), expression(draw, draw.randrange(depth)))


def layer_of(layer, split, source):
    """With the two tensors that an expression may capture as its last arguments."""
    names = {"torch": torch, "F": F}
    exec(f"def function(pre, scale, shift):\n gate, up = {split}\n return {source}", names)
    function = names["function"]

    def run(ids, scale, shift, activation, **tensors):
        y = layer(ids, **tensors, activation=lambda pre: function(pre, scale, shift))
        return y + 0 * (scale.sum() + shift)

    return run


def case_of(seed, special):
    """Each token has its own expert, so a NaN spoils no other. Positive weights keep infinities from cancelling."""
    generator, tokens = torch.Generator().manual_seed(seed), 12

    def uniform(*shape):
        return torch.rand(shape, generator=generator) + 0.5

    b_in = 1.5 * torch.randn(tokens, 2 * WIDTH, generator=generator)
    for token, number in enumerate([math.nan, math.inf, -math.inf] * 2 if special else []):
        b_in[token, token] = number
    tensors = {"x": uniform(tokens, 2), "weights": uniform(tokens, 1), "w_in": uniform(tokens, 2 * WIDTH, 2) - 1}
    tensors |= {"w_out": uniform(tokens, 2, WIDTH), "b_in": b_in, "scale": uniform(WIDTH), "shift": uniform()}
    return Case(torch.arange(tokens)[:, None], tensors, uniform(tokens, 2))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS))
def test_fused_equals_unfused(seed):
    draw = random.Random(seed)
    split, source = draw.choice(SPLITS), f"{expression(draw, 3)} * {expression(draw, 2)}"
    for special in (False, True):
        case = case_of(seed, special)
        with ep_ops.backend("reference"):
            want = case.run(layer_of(separate, split, source))
        for backend in ("cpu", "triton"):
            with on_backend(backend):
                got, notes = fusions(case.run, layer_of(fused, split, source))
            assert [outcome for _, outcome, _ in notes] == ["fused"], (source, notes)
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4, equal_nan=True, msg=lambda m: f"{source}: {m}")
    if seed % 4 == 0:  # the rewrite finds the same program
        compiled = torch.compile(layer_of(separate, split, source), backend="eager", fullgraph=True)
        assert [note[1:] for note in fusions(case.run, compiled)[1]] == [notes[0][1:]]


@pytest.mark.parametrize("seed", range(max(DRAWS, len(MIXING))))
def test_what_is_not_pointwise_is_never_fused(seed):
    draw, case = random.Random(seed), case_of(seed, False)
    source = draw.choice(UNARY).format(MIXING[seed % len(MIXING)].format(f"({expression(draw, 2)}+gate)")) + "+up"
    split = draw.choice(SPLITS)

    def run(layer):
        torch.manual_seed(0)
        return fusions(case.run, layer)

    want, _ = run(layer_of(separate, split, source))
    got, notes = run(layer_of(fused, split, source))
    assert [outcome for _, outcome, _ in notes] == ["unfused"], source
    torch.testing.assert_close(got, want, equal_nan=True, msg=lambda m: f"{source}: {m}")
    _, notes = run(torch.compile(layer_of(separate, split, source), backend="eager", fullgraph=True))
    assert notes[0][:2] == ("separate ops", "unfused"), source
