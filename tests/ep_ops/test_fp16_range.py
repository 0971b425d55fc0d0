"""In fp16, a route's term may pass 65504 as long as the weighted sum does not."""

import pytest
import torch

from tests.support.gates import unfused
from tests.support.oracle import Case, assert_near, fused

IDENTITY, ONES = torch.eye(16), torch.ones(16, 16)


def case_of(x, gains, w_outs, weights, dy, activation="relu2"):
    """One token of 16 equal values. Each expert multiplies it by its gain, and has a constant ``w_out``."""
    tensors = {
        "x": torch.full((1, 16), x).half(),
        "weights": torch.tensor([weights]),
        "w_in": torch.stack([gain * IDENTITY for gain in gains]).half(),
        "w_out": torch.stack([value * ONES for value in w_outs]).half(),
    }
    return Case(torch.arange(len(gains))[None], tensors, torch.full((1, 16), dy).half(), activation)


CASES = {
    "a small routing weight": ((8.0, [1], [128], [0.125], 2**-10), "y"),  # the expert gives 131072
    "results that cancel": ((8.0, [1, 1], [128, -112], [1.0, 1.0], 2**-10), "y"),
    "gradients that cancel": ((1 / 32, [32, 32], [128, -112], [1.0, 1.0], 1.0), "x"),
    "a large gradient, with a small routing weight": ((4.0, [1], [128], [2**-6], 64.0), "x"),
}


@pytest.mark.parametrize("fp8", [None, "rowwise"])
@pytest.mark.parametrize("name", CASES)
def test_only_the_sum_must_fit(backend, name, fp8):
    numbers, result = CASES[name]
    case = case_of(*numbers)
    got = case.run(fused, fp8=fp8)
    assert got[result].dtype == torch.float16 and (got[result] == 16384).all()
    assert_near(got["weights"], case.expected()["weights"], torch.float16)


@pytest.mark.parametrize("name", ["a small routing weight", "results that cancel"])
def test_through_the_separate_ops(backend, name):
    case = case_of(*CASES[name][0], activation=unfused(torch.square))
    assert_near(case.run(fused), case.expected(), torch.float16)
    y, _ = torch.func.vjp(lambda tensors: fused(case.ids, **tensors, activation="relu2"), case.tensors)
    assert y.dtype == torch.float16 and (y == 16384).all()
