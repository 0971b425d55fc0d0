"""Under ``torch.compile``, the separate ops and callable activations become the fused layer."""

import dataclasses
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import ep_ops
from ep_ops.testing import capture, pretend_world
from tests.conftest import on_backend
from tests.ep_ops.test_captured import SPLITS, captured_case, with_captured
from tests.support.gates import fusions, separate, soft_capped, swiglu
from tests.support.oracle import assert_near, fused, make_case
from tests.support.ranks import run_ranks

# The separate ops take the longer way through Dynamo, so they also run on the oldest torch.
forms = pytest.mark.parametrize("layer", [pytest.param(separate, marks=pytest.mark.versions), fused])
SOFT_CAPPED = "stacked: tanh(gate / 4) * 4 * sigmoid(gate) * (tanh(up / 25) * 25)"


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def check(function, case, dtype=None, **options):
    """Compares with an eager call, and returns the program of the first layer, or the obstacle."""
    got, notes = fusions(case.run, compiled(function), **options)
    assert_near(got, case.run(function, **options), dtype)
    return notes[0][2]


def large(grad=True):
    shapes = (8192, 2048), (8192, 4), (32, 1536, 2048), (32, 2048, 768)
    tensors = [torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=grad) for shape in shapes]
    return torch.empty(8192, 4, device="meta", dtype=torch.int64), *tensors


@pytest.mark.slow
def test_a_soft_capped_gate_makes_the_launches_of_swiglu_and_saves_the_same_bytes():
    def lowered(layer, activation):
        graphs = capture(layer, *large(), stage="lowered", target="sm_90", kwargs={"activation": activation})
        assert str(graphs).count(f"ACTIVATION={'swiglu' if activation == 'swiglu' else SOFT_CAPPED[9:]!r}") == 2
        forward, backward = (re.sub("ACTIVATION='[^']*'", "", text) for text in (graphs.forward, graphs.backward))
        return forward, sorted(backward.splitlines()), graphs.saved_bytes  # Inductor orders independent launches

    forward, backward, saved = lowered(fused, "swiglu")
    backward = [line.replace("FLATTEN=True, PREFETCH=True, ", "") for line in backward]  # a long derivative's loop
    assert lowered(fused, soft_capped) == lowered(separate, soft_capped) == (forward, backward, saved)
    assert saved // 2**20 == 96 + 32  # the pre-activation and the tokens


@pytest.mark.long
@pytest.mark.parametrize(
    ("layer", "backend"),
    [
        pytest.param(separate, "triton", marks=pytest.mark.versions),
        pytest.param(fused, "cpu", marks=pytest.mark.versions),
    ],
)
def test_inductor_with_biases_padding_and_trained_captured_tensors(layer, backend):
    case, function = captured_case(), with_captured(functools.partial(layer, plan={"align": 4}), SPLITS["stacked"])
    with ep_ops.backend("reference"):
        want = case.run(function)
    with on_backend(backend):
        got, notes = fusions(case.run, compiled(function, "inductor"))
    assert_near(got, want)
    assert [note[1] for note in notes] == ["fused"]


@forms
def test_a_plan_that_was_made_outside_the_graph(layer):
    def given(ids, x, weights, w_in, w_out, activation, plan):
        if layer is separate:
            return separate(ids, x, weights, w_in, w_out, activation=activation, plan=plan)
        return ep_ops.fused_moe(x, plan, weights, w_in, w_out, activation=activation)

    case = make_case(activation=soft_capped)
    assert check(given, case, plan=ep_ops.make_plan(case.ids, 4, align=4)) == SOFT_CAPPED


@pytest.mark.long
@forms
def test_dynamic_shapes_compile_once(layer):
    def viewed(pre):
        return torch.mul(*pre.view(pre.shape[0], 2, pre.size(1) // 2).tanh().unbind(1)) * limit.value

    limit = dataclasses.make_dataclass("Limit", ["value"])(0.5)
    function, notes = compiled(layer, dynamic=True), []
    for tokens in (13, 9, 17):
        case = make_case(T=tokens, bias=True, activation=viewed)
        got, more = fusions(case.run, function)
        assert_near(got, case.expected())
        notes += more
    assert {note[1:] for note in notes} == {("fused", "stacked: tanh(gate) * tanh(up) * 0.5")}
    assert len(notes) <= 2  # Dynamo may start again, to make a float a constant


@pytest.mark.long
@forms
def test_a_number_that_changes_is_never_stale_and_stops_recompiling(layer):
    class Gate:
        def __call__(self, pre):
            return swiglu(pre) * self.scale

    case, function = make_case(activation=Gate()), compiled(layer)
    for step in range(5):
        case.activation.scale = 1.5 + step
        got, notes = fusions(case.run, function)
        assert_near(got, case.expected())
        assert [note[1] for note in notes] == ["fused"] * (step < 2)


@pytest.mark.long
@forms
def test_a_limit_that_changes_is_never_stale(layer):
    class Gate:
        def __call__(self, pre):
            return F.hardtanh(swiglu(pre), -self.limit, self.limit)

    case, function = make_case(activation=Gate()), compiled(layer)
    for case.activation.limit in (0.5, 0.25, 0.125):
        got, notes = fusions(case.run, function)
        assert_near(got, case.expected())
        assert notes[-1][2].endswith(f"{case.activation.limit})")


@forms
def test_inside_a_checkpoint(layer):
    def checkpointed(*args, **kwargs):
        return checkpoint(layer, *args, **kwargs, use_reentrant=False)

    assert check(checkpointed, make_case(activation=soft_capped, bias=True)) == SOFT_CAPPED


@pytest.mark.long
@pytest.mark.parametrize("fp8", [pytest.param(None, marks=pytest.mark.versions), "blockwise"])
def test_recompute_runs_no_second_forward_and_saves_what_a_name_saves(fp8):
    case = make_case(activation=soft_capped)
    assert check(fused, case, recompute=True, fp8=fp8) == SOFT_CAPPED
    own, named = (
        capture(fused, *large(), kwargs={"activation": activation, "recompute": True, "fp8": fp8})
        for activation in (soft_capped, "swiglu")
    )
    assert "moe_forward" not in own.backward and "moe_backward(grad_0, None" in own.backward
    assert own.saved_bytes == named.saved_bytes


@pytest.mark.parametrize(
    ("layer", "fp8"),
    [(separate, "rowwise"), pytest.param(separate, "blockwise", marks=pytest.mark.versions), (fused, "mxfp8")],
)
def test_fp8_has_the_bits_of_the_eager_fused_layer(layer, fp8):
    case = make_case(activation=soft_capped, bias=True)
    got, notes = fusions(case.run, compiled(layer), fp8=fp8)
    assert notes[0][2] == SOFT_CAPPED
    torch.testing.assert_close(got, case.run(fused, fp8=fp8), rtol=0, atol=0)


@forms
def test_autocast(layer):
    def mixed(*args, **kwargs):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(*args, **kwargs)

    assert check(mixed, make_case(activation=soft_capped, bias=True), torch.bfloat16) == SOFT_CAPPED


@forms
def test_inference_keeps_no_pre_activation(layer):
    graphs = capture(layer, *large(grad=False), kwargs={"activation": soft_capped})
    assert "(bf16[8192, 2048], bf16[0]) = ep_ops.moe_forward" in graphs.forward and graphs.saved_bytes == 0


@forms
def test_one_layer_after_another_and_a_residual_added_in_place(layer):
    def two(ids, x, **rest):
        x = x.clone()
        for _ in range(2):
            x += separate(ids, x, **rest) if not torch.compiler.is_compiling() else layer(ids, x, **rest)
        return x

    case = make_case(activation=soft_capped)
    got, notes = fusions(case.run, compiled(two))
    assert_near(got, case.run(two))
    assert [note[2] for note in notes] == [SOFT_CAPPED] * 2


def spelled_out(middle=lambda v: None, offsets=lambda plan: plan.offsets, weighted=True):
    """``middle`` may read or write any value, and what it returns is added to the result."""

    def run(ids, x, weights, w_in, w_out, activation):
        v = {"x": x * 1, "w_in": w_in * 1, "scale": torch.ones(20), "plan": ep_ops.make_plan(ids, 4)}
        v["rows"] = ep_ops.dispatch(v["x"], v["plan"])
        v["pre"] = ep_ops.grouped_mm(v["rows"], v["w_in"].mT, offsets(v["plan"]))
        v["hidden"] = activation(v["pre"]) * v["scale"]
        more = middle(v)
        out = ep_ops.grouped_mm(v["hidden"], w_out.mT, offsets(v["plan"]))
        y = ep_ops.combine(out, v["plan"], weights if weighted else None) + 0 * weights.nan_to_num().sum()
        return y if more is None else y + more

    return run


@pytest.mark.versions
@pytest.mark.parametrize(
    ("middle", "obstacle"),
    [
        (lambda v: v["hidden"].sum(), "sum: it also takes the result of mul"),
        (lambda v: v["pre"].mean(), "mean: it also takes the result of grouped_mm"),
        (lambda v: v["rows"].mean(), "mean: it also takes the result of gather"),
        (lambda v: v["hidden"][:, :3].zero_()[:0].sum(), "getitem: it also takes the result of mul"),
        (lambda v: v["x"].mul_(2).sum(), "mul_: it may write to an input"),
        (lambda v: F.relu(v["x"][2:], True).sum(), "relu: it may write to an input"),
        (lambda v: (v["x"] * 2).relu_().sum(), "stacked"),
        (lambda v: v["hidden"].shape[0], "stacked"),
    ],
)
def test_an_intermediate_that_is_used_elsewhere_or_an_input_that_is_written(middle, obstacle):
    assert check(spelled_out(middle), make_case(activation=swiglu)).startswith(obstacle)


@pytest.mark.versions
@pytest.mark.parametrize("name", ["w_in", "scale"])
def test_a_weight_that_is_written_on_the_way(name):
    case, function = make_case(), spelled_out(lambda v: torch.add(v[name], 1, out=v[name]).sum())
    with torch.no_grad():
        got, notes = fusions(compiled(function), case.ids, **case.tensors, activation=swiglu)
        assert_near(got, function(case.ids, **case.tensors, activation=swiglu))
    assert notes[0][2].startswith("add: it may write to an input")


@pytest.mark.versions
def test_other_offsets_than_the_plans():
    function = spelled_out(offsets=lambda plan: plan.offsets // 2)
    assert check(function, make_case(activation=swiglu)) == "grouped_mm: its offsets are not the plan's"


def test_a_plan_whose_offsets_were_written_to():
    def shortened(plan):
        return plan.offsets.clamp_(max=9), plan.offsets

    function = spelled_out(offsets=lambda plan: shortened(plan)[1])
    with torch.no_grad():
        case = make_case()
        got, notes = fusions(compiled(function), case.ids, **case.tensors, activation=swiglu)
        assert_near(got, function(case.ids, **case.tensors, activation=swiglu))
    assert [note[2] for note in notes] == ["a tensor of the plan is written to"]


def test_a_weight_that_was_transposed_without_gradients_gets_none():
    def run(ids, x, weights, w_in, w_out):
        with torch.no_grad():
            frozen = w_in.mT
        plan = ep_ops.make_plan(ids, 4)
        hidden = swiglu(ep_ops.grouped_mm(ep_ops.dispatch(x, plan), frozen, plan.offsets))
        return ep_ops.combine(ep_ops.grouped_mm(hidden, w_out.mT, plan.offsets), plan, weights)

    case = make_case()
    w_in, w_out = (case.tensors[name].requires_grad_() for name in ("w_in", "w_out"))
    y, notes = fusions(compiled(run, "eager"), case.ids, **case.tensors)
    y.sum().backward()
    assert notes[0][1] == "fused" and w_in.grad is None and w_out.grad is not None


@pytest.mark.versions
def test_a_combine_without_weights():
    assert check(spelled_out(weighted=False), make_case(activation=swiglu)).startswith("stacked")


@pytest.mark.versions
def test_a_part_without_gradients_stays_so():
    def gate(pre):
        with torch.no_grad():
            factor = pre[:, :20].tanh()
        return factor * pre[:, 20:]

    assert check(separate, make_case(activation=gate)) == "the grad mode changes on the way"


def _across_ranks(rank):
    case = make_case(T=9 * rank, E=2, activation=soft_capped, bias=True, seed=rank)
    case = dataclasses.replace(case, ids=torch.randint(4, case.ids.shape), tensors=case.tensors)
    case.tensors["weights"].nan_to_num_(0.5)

    def run(ids, x, weights, w_in, w_out, b_in, b_out, activation, bounds, fp8=None):
        plan = ep_ops.make_plan(ids, 4, group=torch.distributed.group.WORLD, **bounds)
        if fp8 is None:
            return separate(ids, x, weights, w_in, w_out, b_in, b_out, activation, plan=plan)
        return ep_ops.fused_moe(x, plan, weights, w_in, w_out, activation=activation, b_in=b_in, b_out=b_out, fp8=fp8)

    for bounds, fp8 in (({}, None), ({"capacity_factor": 2.0, "max_tokens": 9}, None), ({}, "rowwise")):
        got, notes = fusions(case.run, compiled(run, "inductor"), bounds=bounds, fp8=fp8)
        assert_near(got, case.run(run, bounds=bounds, fp8=fp8))
        assert [note[2] for note in notes] == [SOFT_CAPPED]


@pytest.mark.slow
def test_across_ranks_of_which_one_has_no_tokens():
    run_ranks(2, _across_ranks)


@pytest.mark.versions
def test_across_ranks_the_separate_ops_become_the_fused_layer():
    def ops(layer):
        with pretend_world(4) as group:
            plan = {"group": group}

            def run(ids, x, weights, w_in, w_out):
                made = ep_ops.make_plan(ids, 128, **plan)
                if layer is separate:
                    return separate(ids, x, weights, w_in, w_out, plan=made)
                return ep_ops.fused_moe(x, made, weights, w_in, w_out)

            return re.findall(r"ep_ops\.\w+", str(capture(run, *large())))

    # dispatch and combine each send their own, so the weights' gradients have no one message to run beside.
    named, own = (
        [op for op in ops(layer) if not re.search("start_|finish_|in_order", op)] for layer in (fused, separate)
    )
    split = ["ep_ops.moe_backward_rows", "ep_ops.moe_backward_weight", "ep_ops.moe_backward_weight"]
    assert named[-3:] == split and own == [*named[:-3], "ep_ops.moe_backward"]
