"""Every experts class that transformers ships, eagerly, against its own loop."""

import importlib
import inspect
import pathlib
import re

import pytest
import torch
import transformers
from transformers.activations import ACT2CLS

from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.transformers.tiny import assert_same

EXPERTS, WIDTH, TOKENS = 5, 100, 11
CLASSES = {
    name: f"transformers.models.{path.parent.name}.{path.stem}"
    for path in sorted(pathlib.Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(r"^@use_experts_implementation\b.*?^class (\w+)", path.read_text("utf-8"), re.M | re.S)
}
UNFUSED = {"ErgoExperts", "MuseSparkExperts"}  # a norm after each expert


class AnyConfig:
    """Answers for every model's name of a size. The limits are low, so that the clamps act."""

    hidden_act = hidden_activation = "silu"
    mlp_hidden_act = "relu2"
    hidden_size = moe_hidden_size = WIDTH
    moe_latent_size = None
    swiglu_limit, swiglu_limits, swiglu_alpha, limit_after_act = 0.75, (0.75,), 1.702, True
    mlp_gate_softcap, mlp_up_softcap = 1.5, 2.5
    rms_norm_eps = post_norm_eps = 1e-5

    def __init__(self, **changes):
        vars(self).update(changes)

    def __getattr__(self, name):
        if name.endswith("experts"):
            return EXPERTS
        if name.endswith("_size"):
            return 20
        raise AttributeError(name)


def make_experts(name, **changes):
    kind = getattr(importlib.import_module(CLASSES[name]), name)
    offered = {"layer_idx": 0, "intermediate_size": 20}
    extra = {key: value for key, value in offered.items() if key in inspect.signature(kind.__init__).parameters}
    experts = kind(AnyConfig(**changes), **extra)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.15)
    return experts


def step(experts, implementation, ids, forward=None):
    experts.config._experts_implementation = implementation
    generator = torch.Generator().manual_seed(1)
    x, dy = torch.randn(2, len(ids), WIDTH, generator=generator)
    leaves = {"x": x.clone().requires_grad_(), "weights": torch.rand(ids.shape, generator=generator).requires_grad_()}
    y = (experts if forward is None else forward)(leaves["x"], ids, leaves["weights"])
    leaves |= dict(experts.named_parameters())
    return {"y": y.detach(), **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))}


def make_ids():
    return torch.rand(TOKENS, EXPERTS - 1).topk(2).indices  # the last expert is idle


def check(experts, ids=None):
    """Compares with the loop, and tells whether the fused op ran."""
    ids = make_ids() if ids is None else ids
    with OpLog() as log:
        got = step(experts, "ep_ops", ids)
    assert_same(got, step(experts, "eager", ids))
    assert ("moe_forward" in log.calls) == log.calls.keys().isdisjoint(("grouped_mm", "gather_mm"))
    return "moe_forward" in log.calls


def test_the_sweep_finds_the_classes():
    assert len(CLASSES) >= 74
    assert CLASSES.keys() >= UNFUSED


@pytest.mark.parametrize("name", CLASSES)
def test_every_class(name):
    assert check(make_experts(name)) == (name not in UNFUSED)


@pytest.mark.parametrize("name", ["BailingHybridExperts", "Step3p7Experts"])
def test_layers_without_a_limit_are_fused(name):
    assert check(make_experts(name, swiglu_limits=None))


@pytest.mark.slow
@pytest.mark.parametrize("act", sorted(ACT2CLS))
def test_every_activation(act):
    assert check(make_experts("MixtralExperts", hidden_act=act).float())  # xielu's parameters start as bf16
    assert check(make_experts("NemotronHExperts", mlp_hidden_act=act).float())


@pytest.mark.parametrize("name", ["MixtralExperts", "ErgoExperts"])
def test_the_id_num_experts_is_no_route(name):
    ids = make_ids()
    ids[::3, 1] = ids[0, 0] = EXPERTS
    check(make_experts(name), ids)


def test_any_other_bad_id_raises():
    with pytest.raises((ValueError, IndexError), match="topk_ids"):
        step(make_experts("MixtralExperts"), "ep_ops", make_ids() + EXPERTS)


@pytest.mark.parametrize("pointwise", [True, False])
@pytest.mark.parametrize("where", ["subclass", "instance"])
def test_a_replaced_gate_is_called(where, pointwise):
    experts = make_experts("DeepseekV4Experts")
    before = step(experts, "ep_ops", ids := make_ids())["y"]

    def gate(gate_up):
        return (gate_up[:, :20].tanh() if pointwise else gate_up[:, :20].softmax(1)) * gate_up[:, 20:]

    if where == "instance":
        experts._apply_gate = gate
    else:
        experts.__class__ = type("DeepseekV4Experts", (type(experts),), {"_apply_gate": lambda _, rows: gate(rows)})
    assert check(experts, ids) == pointwise
    assert not torch.allclose(step(experts, "ep_ops", ids)["y"], before, atol=1e-2)


@pytest.mark.parametrize("name", ["Inkling2Experts", "ErgoExperts"])
def test_unfused_classes_compile_whole(name):
    experts, ids = make_experts(name), make_ids()
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_same(step(experts, "ep_ops", ids, compiled), step(experts, "eager", ids))


@pytest.mark.slow
def test_layers_compiled_one_by_one_keep_their_own_activations():
    ids = make_ids()
    for changes in ({"swiglu_limit": 0.5}, {"swiglu_limit": 1.0}, {"swiglu_limit": 0.25}, {"hidden_act": "gelu"}):
        experts = make_experts("DeepseekV4Experts", **changes)
        compiled = torch.compile(experts, fullgraph=True, backend="eager")
        assert_same(step(experts, "ep_ops", ids, compiled), step(experts, "eager", ids))
