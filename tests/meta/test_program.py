"""A program's text, which exported programs store."""

import math

import pytest
import torch

from ep_ops.meta import program
from ep_ops.meta.program import Unfusable, Value, Writer


def test_the_text_of_a_program_runs_as_it_reads():
    gate, up, row = torch.randn(3, 4), torch.randn(3, 4), torch.randn(4)
    text = "stacked: t0 = clamp(gate, -inf, 0.5); where(t0 < -1, tensor(0.0), 2 - t0)"
    text += " * gelu(-up, approximate='tanh') + c0"
    clamped = gate.clamp(max=0.5)
    want = torch.where(clamped < -1, 0, 2 - clamped) * torch.nn.functional.gelu(-up, approximate="tanh") + row
    parsed = program.parse(text)
    assert (parsed.layout, parsed.captured) == ("stacked", 1)
    assert torch.equal(parsed(gate, up, [row]), want)


@pytest.mark.parametrize("number", [-0.0, -2, 1e-300, math.inf, -math.inf, math.nan, 0.1])
def test_numbers_survive_their_spelling(number):
    writer, x = Writer("none"), torch.tensor([2.0], dtype=torch.float64)
    text, _ = writer.finish(writer.add("mul", writer.add("pow", number, Value(0)), number))
    torch.testing.assert_close(program.parse(text)(x, x), number**x * number, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("text", ["none: x.sum()", "none: [x]", "none: y", "none: import os", "sideways: x"])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="The activation"):
        program.parse(text)(torch.ones(1), torch.ones(1))


def test_a_program_has_a_longest_length():
    writer, value = Writer("none"), Value(0)
    for _ in range(program.MAX_OPS):
        value = writer.add("tanh", value)
    assert program.parse(writer.finish(Value(value.number - 1))[0])(torch.ones(1), torch.ones(1)) > 0
    with pytest.raises(Unfusable, match="at most 128"):
        writer.finish(value)
