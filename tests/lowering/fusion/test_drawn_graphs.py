"""Drawn code around the separate ops gives the same values and gradients compiled as it does eagerly.

Set ``GRAPH_EXAMPLES`` to draw more.
"""

import os
import random

import pytest
import torch

import ep_ops
from ep_ops.lowering.fusion import graph
from tests.support.gates import fusions
from tests.support.oracle import TOLERANCE, make_case, relative_error

DRAWS = int(os.environ.get("GRAPH_EXAMPLES", "80"))
GATES = [
    "torch.tanh(pre[:, :4]) * pre[:, 4:]",
    "torch.tanh(pre[:, :4].float()).to(pre.dtype) * (pre[:, 4:] * gain.to(pre.dtype))",
    "torch.tanh(pre[:, :4]) * pre[:, 4:] * (gain > 0.5)",
    "pre[:, :4].softmax(1) * pre[:, 4:]",
]
GEMM = "ep_ops.grouped_mm({0}, {1}.to({0}.dtype), plan.offsets)"
# Each changes, reads or overwrites one value, just after it is made.
CHANGES = [
    *["{0} = {0}.float()"] * 5,
    "{0} = {0}.half()",
    "{0} = {0}.bfloat16()",
    "{0} = {0}.double()",
    "{0} = {0} * 0.125",
    "{0} = 0.125 * {0}.float()",
    "{0} = {0}.detach()",
    "{0} *= 0.5",
    "{0}.mul_(0.5)",
    "with torch.no_grad(): {0} = {0}.float()",
    "extra.append({0}.float().abs().mean())",
    "extra.append({0}.detach().float().amax())",
]
# Each writes to an input of the layer, or changes what autograd knows of it.
WRITES = ["tokens.mul_(0.5)", "tokens.detach_()", "routing.mul_(0.5)", "gain.add_(1)", "up.detach_()"]
MODES = [*["torch.no_grad()"] * 3, "torch.autocast('cpu', torch.bfloat16)", "torch.autocast('cpu', torch.float16)"]


def draw_source(draw):
    second = f" + 0.125 * {GEMM.format('hidden', 'down.flip(0)')}"
    steps = {
        "up": "w_in.clone().mT" if draw.random() < 0.5 else "w_in.mT",
        "rows": "ep_ops.dispatch(tokens, plan)",
        "pre": GEMM.format("rows", "up"),
        "hidden": draw.choice(GATES),
        "out": GEMM.format("hidden", "down") + (second if draw.random() < 0.25 else ""),
        "y": f"ep_ops.combine(out, plan, {draw.choice(['routing', 'routing', None])})",
    }
    lines = {name: [f"{name} = {code}"] for name, code in steps.items()}
    for _ in range(draw.choice([1, 1, 2, 3])):
        name, kind = draw.choice([*steps, *["rows", "out"] * 2]), draw.random()
        if kind < 0.25 and not lines[name][0].startswith("with"):
            lines[name][0] = f"with {draw.choice(MODES)}: {lines[name][0]}"
        else:
            lines[name].append(draw.choice(WRITES if kind < 0.4 else CHANGES).format(name))
    start = "tokens, routing, gain, down, extra = x * 1, weights * 1, scale * 1, w_out.mT, []"
    plan = f"plan = ep_ops.make_plan(ids, 2, align={draw.choice([1, 4])})"
    body = [start, plan, *(line for group in lines.values() for line in group), "return y, *extra"]
    return "def layer(ids, x, weights, w_in, w_out, scale):\n    " + "\n    ".join(body)


def draw_case(draw):
    """In float16, each route's result is near the end of the range, and so a token's sum of them may be past it."""
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16, torch.float16])
    case = make_case(T=6, D=8, F=4, E=2, K=3, dtype=dtype, seed=draw.randrange(1000))
    tensors = case.tensors | {"scale": torch.tensor([0.25, 0.75, 1.0, 1.0])}
    tensors["weights"] = tensors["weights"].nan_to_num(0) + 0.5
    if dtype == torch.float16:
        tensors |= {"x": tensors["x"].abs().clamp(0.75, 1), "w_in": torch.full_like(tensors["w_in"], 0.25)}
        tensors["w_out"] = (5000 + 1000 * tensors["w_out"].clamp(-1, 1)).half()
    trains = draw.random() < (0.3 if dtype == torch.float16 else 0.9)
    return case.ids, tensors, trains


def results(layer, ids, tensors, trains):
    """Each result, and each input's gradient, which is None if autograd finds no path to it."""
    leaves = {name: tensor.clone().requires_grad_(trains) for name, tensor in tensors.items()}
    outputs = layer(ids, **leaves)
    found = {f"result {index}": each.detach() for index, each in enumerate(outputs)}
    if outputs := [each for each in outputs if each.requires_grad]:
        seeds = [torch.linspace(0.01, 0.02, each.numel()).view(each.shape).to(each.dtype) for each in outputs]
        found |= zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), seeds, allow_unused=True), strict=True)
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def compare(seed):
    """Raises if the compiled code differs. Returns whether anything was fused."""
    draw, want = random.Random(seed), None
    while want is None:
        source, inputs, names = draw_source(draw), draw_case(draw), {"torch": torch, "ep_ops": ep_ops}
        exec(source, names)
        try:
            want = results(names["layer"], *inputs)
        except RuntimeError as error:  # autograd forbids some of the writes
            assert any(word in str(error) for word in ("inplace", "in-place")), source
    got, notes = fusions(results, torch.compile(names["layer"], backend="eager", fullgraph=True), *inputs)
    assert got.keys() == want.keys(), source

    spelled = f"{source} {inputs[1]['x'].dtype}".replace("half", "float16")
    narrow = next((getattr(torch, name) for name in ("bfloat16", "float16") if name in spelled), torch.float32)
    for name, tensor in want.items():
        finite = tensor.isfinite()  # compiled code may keep a value that overflows as written
        assert got[name].dtype == tensor.dtype, (name, source)
        assert relative_error(got[name][finite], tensor[finite]) <= TOLERANCE[narrow], (name, source)
    return any(outcome == "fused" for _, outcome, _ in notes)


@pytest.mark.slow
def test_compiled_equals_eager():
    assert sum(map(compare, range(DRAWS))) > DRAWS / 2


def _narrowest(*nodes):
    return min((graph.value(node).dtype for node in nodes), key=lambda dtype: dtype.itemsize)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "fault", "symptom"),
    [
        ("check_movable", lambda nodes, inputs: None, "with torch.no_grad(): rows = ep_ops.dispatch"),
        ("widest", _narrowest, "out = out.float()"),
    ],
)
def test_the_draws_find_a_rewrite_that_ignores_the_grad_mode_or_narrows_a_sum(monkeypatch, check, fault, symptom):
    def fails(seed):
        try:
            compare(seed)
        except AssertionError:
            return True

    monkeypatch.setattr(graph, check, fault)
    assert any(fails(seed) for seed in range(DRAWS) if symptom in draw_source(random.Random(seed)))
