"""A plain function is not called while its inputs stay the same, and no function is ever stale."""

import pytest
import torch
import torch.nn.functional as F

from tests.ep_ops.test_callables import outcome
from tests.support.gates import fusions, separate, swiglu
from tests.support.oracle import assert_near, fused, make_case

pytestmark = pytest.mark.versions


SHIFT = 1


class _Settings:
    def __init__(self):
        self.limit = 0.5

    def gate(self, pre):
        gate, up = pre.chunk(2, 1)
        return F.silu(gate).clamp(max=self.limit) * up


def test_a_plain_function_is_called_again_only_when_what_it_reads_changes(monkeypatch):
    settings, function, scale = _Settings(), torch.tanh, 0.0

    def plain(pre, power=2):
        gate, up = pre.chunk(2, 1)
        return function(gate).clamp(max=settings.limit) * (up + SHIFT) ** power + scale

    def program(activation):
        first = outcome(activation)
        with monkeypatch.context() as patch:
            patch.delattr("ep_ops.lowering.programs.record._Recording")
            assert outcome(activation) == first
        return first

    programs = [program(plain), program(settings.gate)]
    settings.limit = 0.25
    programs += [program(plain), program(settings.gate)]
    assert program(_Settings().gate) == programs[1]
    monkeypatch.setitem(globals(), "SHIFT", 2)
    programs.append(program(plain))
    function = torch.sigmoid
    programs.append(program(plain))
    scale = -0.0
    programs.append(program(plain))
    plain.__defaults__ = (3,)
    programs.append(program(plain))
    assert len(set(programs)) == 8


class _Computed:
    limits = (0.5,)
    limit = property(lambda self: _Computed.limits[0])


def _state_that_no_identity_shows():
    listed, named, computed = [0.5], {"limit": 0.5}, _Computed()

    def helper():
        return listed[0]

    def imports(pre):
        import os

        return F.glu(pre) * len(os.environ["LIMIT"])

    functions = {
        "list": lambda pre: F.glu(pre) * listed[0],
        "dict": lambda pre: F.glu(pre) * named.get("limit"),
        "property": lambda pre: F.glu(pre) * computed.limit,
        "helper": lambda pre: F.glu(pre) * helper(),
        "default": lambda pre, held=listed: F.glu(pre) * held[0],
        "keyword": lambda pre, *, held=named: F.glu(pre) * held["limit"],
        "torch's state": lambda pre: F.glu(pre) * (torch.initial_seed() + 1),
        "a method added to tensors": lambda pre: F.glu(pre).limited(),
        "import": imports,
    }
    return functions, listed, named


@pytest.mark.parametrize("name", _state_that_no_identity_shows()[0])
def test_a_function_that_reads_anything_else_is_never_stale(name, monkeypatch):
    functions, listed, named = _state_that_no_identity_shows()
    monkeypatch.setattr(torch.Tensor, "limited", lambda self: self * listed[0], raising=False)
    programs = set()
    for seed, limit in enumerate((0.5, 0.25)):
        case = make_case(activation=functions[name])
        listed[0] = named["limit"] = limit
        monkeypatch.setattr(_Computed, "limits", (limit,))
        monkeypatch.setenv("LIMIT", str(limit))
        torch.manual_seed(seed)
        got, [(_, _, program)] = fusions(case.run, fused)
        assert_near(got, case.run(separate))
        programs.add(program)
    assert len(programs) == 2


def test_a_mode_sees_a_plain_function_that_has_run_before():
    class Swapped(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return torch.tanh(*args) if function is F.silu else function(*args, **(kwargs or {}))

    assert outcome(swiglu) == "stacked: silu(gate) * up"
    with Swapped():
        assert outcome(swiglu) == "stacked: tanh(gate) * up"
