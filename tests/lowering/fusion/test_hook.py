"""The rewrites beside the user's own passes and torch's caches, and without their hook."""

import warnings

import pytest
import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import ep_ops
from ep_ops.lowering.torch_private import compat
from tests.support.gates import fusions, normed, separate, soft_capped, swiglu
from tests.support.oracle import assert_near, fused, make_case

pytestmark = pytest.mark.versions


def test_the_users_pass_runs_and_sees_the_fused_graph():
    seen, case = [], make_case(activation=soft_capped)
    options = {"pre_grad_custom_pass": lambda graph: seen.append(str(graph))}
    assert_near(case.run(torch.compile(separate, fullgraph=True, options=options)), case.expected())
    assert len(seen) == 1 and "moe_forward" in seen[0] and "note_" not in seen[0]
    assert torch._inductor.config.pre_grad_custom_pass is None


@pytest.mark.long
def test_the_caches_serve_the_same_program_and_no_other():
    def outcomes(scale, rest):
        torch.compiler.reset()
        counters.clear()
        row = torch.rand(20)
        case = make_case(activation=lambda pre: rest(pre) * scale * row)
        assert_near(case.run(torch.compile(separate, fullgraph=True)), case.run(separate))
        return {name for name, count in counters["aot_autograd"].items() if name.endswith(("hit", "miss", "bypass"))}

    hit, miss = {"autograd_cache_hit"}, {"autograd_cache_miss"}
    with fresh_cache():
        assert [outcomes(2, swiglu), outcomes(2, swiglu), outcomes(3, swiglu)] == [miss, hit, miss]
        assert [outcomes(2, normed), outcomes(2, normed)] == [miss, hit]


@pytest.mark.long
@pytest.mark.parametrize("how", ["removed", "ignored"])
def test_if_torch_moves_the_hook_the_ops_run_unfused_with_one_warning(monkeypatch, how):
    monkeypatch.delattr(OutputGraph, "add_graph_finalizer")
    if how == "ignored":
        monkeypatch.setattr(OutputGraph, "add_graph_finalizer", lambda *_: None, raising=False)
    compat.warn_once.cache_clear()
    case = make_case(activation=soft_capped, bias=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layer, backend in ((separate, "eager"), (fused, "eager"), (fused, "aot_eager")):
            got, notes = fusions(case.run, torch.compile(layer, backend=backend, fullgraph=True))
            assert_near(got, case.expected())
            assert notes == []
    assert sum("run unfused" in str(each.message) for each in caught) == 1


@pytest.mark.long
def test_a_graph_break_in_the_activation():
    def broken(pre):
        gate, up = pre.chunk(2, 1)
        torch._dynamo.graph_break()
        return gate.tanh() * up

    case = make_case(activation=broken)
    for layer in (separate, fused):
        assert_near(case.run(torch.compile(layer, backend="aot_eager")), case.expected())


@pytest.mark.parametrize(("layer", "activation"), [(fused, soft_capped), (separate, normed)])
def test_saved_tensor_hooks_see_only_real_tensors_while_a_call_compiles(layer, activation):
    kinds = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: (kinds.add(type(each)), each)[1], lambda each: each):
        make_case(activation=activation).run(torch.compile(layer, backend="eager", fullgraph=True))
    assert kinds == {torch.Tensor}


@pytest.mark.long
def test_a_float_that_a_shared_experts_activation_clamps_at_is_never_stale():
    class Clamped(torch.nn.Module):
        def forward(self, pre):
            return swiglu(pre.clamp(-self.limit, self.limit))

    layer, x = torch.compile(lambda moe, x: moe(x), fullgraph=True), 5 * torch.randn(6, 16)
    for limit in (0.25, 1.5, 0.7):  # the second makes it an input of the graph, and its backward pass fills the cache
        moe = ep_ops.nn.MoE(16, 8, 4, 2, activation=Clamped(), shared_hidden_dim=8)
        moe.experts.activation.limit = limit
        y = layer(moe, x)
        y.sum().backward()
        assert_near(y, moe(x))


def explained(layer, activation):
    case = make_case()
    lines = ep_ops.explain(layer, case.ids, **case.tensors, activation=activation).splitlines()
    return [" ".join(line.split()) for line in lines if "fused" in line or "unknown" in line]


def test_explain_says_what_was_fused_or_which_op_prevented_it():
    ends = ["compiled combine 1 fused into 1 grouped_mm", "compiled dispatch 1 fused into 1 grouped_mm"]
    norm = "1 unfused rms_norm: it is not a pointwise op"
    assert explained(fused, swiglu) == ["forward activation 1 fused stacked: silu(gate) * up"]
    assert explained(separate, swiglu) == ["compiled separate ops 1 fused stacked: silu(gate) * up"]
    assert explained(separate, normed) == [f"compiled separate ops {norm}", *ends]
    assert explained(fused, normed) == [f"forward activation {norm}"]
    (line,) = explained(separate, lambda pre: swiglu(pre) if pre.sum() > 0 else -swiglu(pre))
    assert line.startswith("compiled separate ops 1 unknown the call does not trace as one graph")
