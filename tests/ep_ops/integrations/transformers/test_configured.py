"""Whatever a user changes on transformers' experts is honoured, or refused by name."""

import functools

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from tests.ep_ops.integrations import weights
from tests.ep_ops.integrations.transformers.test_experts import check, make_experts, make_ids, step
from tests.ep_ops.integrations.transformers.tiny import assert_same

ACTIVATION_CHANGES = {
    "hook": lambda act: act.register_forward_hook(lambda _, args, y: 2 * y),
    "pre-hook": lambda act: act.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "backward hook": lambda act: act.register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)),
    "backward pre-hook": lambda act: act.register_full_backward_pre_hook(lambda _, dy: (2 * dy[0],)),
    "forward": lambda act: setattr(act, "forward", torch.tanh),
}


@pytest.mark.parametrize("change", ACTIVATION_CHANGES)
@pytest.mark.parametrize("name", ["MixtralExperts", "NemotronHExperts"])
def test_a_changed_activation_module_is_called(name, change):
    experts = make_experts(name)
    ACTIVATION_CHANGES[change](experts.act_fn)
    # Nemotron's activation is the hooked module itself, which is never traced. Mixtral's is a method that calls it.
    is_fused = "hook" not in change if name == "NemotronHExperts" else "backward" not in change
    assert check(experts) == is_fused


def test_a_hooked_activation_compiles_whole():
    experts, ids = make_experts("MixtralExperts"), make_ids()
    ACTIVATION_CHANGES["hook"](experts.act_fn)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_same(step(experts, "ep_ops", ids, compiled), step(experts, "eager", ids))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("how", ["wrapped under its name", "another module's"])
def test_a_gate_is_not_known_by_its_name_alone(how, compiled):
    experts, ids = make_experts("DeepseekV4Experts"), make_ids()
    gate = type(experts)._apply_gate
    if how == "another module's":
        experts._apply_gate = make_experts("DeepseekV4Experts", swiglu_limit=0.1)._apply_gate
    else:
        patch = functools.wraps(gate)(lambda *args: 2 * gate(*args))
        experts.__class__ = type("Patched", (type(experts),), {"_apply_gate": patch})
    forward = torch.compile(experts, fullgraph=True, backend="eager") if compiled else None
    assert_same(step(experts, "ep_ops", ids, forward), step(experts, "eager", ids))


@pytest.mark.parametrize(
    ("name", "attribute"), [("GptOssExperts", "alpha"), ("GptOssExperts", "limit"), ("DeepseekV4Experts", "limit")]
)
def test_a_learned_constant_of_the_gate_gets_its_gradient(name, attribute):
    experts = make_experts(name)
    setattr(experts, attribute, torch.nn.Parameter(torch.tensor(0.75)))
    assert check(experts)


def test_a_global_hook_sees_the_activation():
    experts = make_experts("MixtralExperts")
    assert check(experts)
    with register_module_forward_hook(lambda module, _, y: 2 * y if module is experts.act_fn else y):
        assert check(experts)


def test_no_route_does_not_reach_a_gate_or_a_norm_as_zeros():
    experts, ids = make_experts("MuseSparkExperts"), make_ids()
    ids[0, 0] = experts.num_experts
    experts.act_fn, experts.post_expert_norm = weights.Normalized(20), weights.Normalized(100)
    check(experts, ids)


def test_a_parametrized_weight_stays_fused():
    """This is how PEFT puts LoRA on the experts."""

    class LowRank(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (torch.nn.Parameter(torch.randn(5, *shape) / 8) for shape in ((100, 2), (2, 20)))

        def forward(self, weight):
            return weight + self.a @ self.b

    experts = make_experts("MixtralExperts")
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", LowRank())
    assert check(experts)


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
def test_a_weight_with_a_gemm_of_its_own_is_refused(name):
    experts = make_experts("MixtralExperts")
    weights.wrap(experts, name, weights.Tagged)
    assert check(experts)
    weights.wrap(experts, name, weights.Doubling)
    with pytest.raises(NotImplementedError, match=f"{name} is a Doubling"):
        step(experts, "ep_ops", make_ids())


def test_torchaos_fp8_training_weights_are_refused():
    from torchao.prototype.moe_training.config import Float8TrainingOpConfig
    from torchao.quantization import quantize_

    experts = make_experts("MixtralExperts")
    quantize_(experts, Float8TrainingOpConfig(), filter_fn=lambda module, _: module is experts)
    with pytest.raises(NotImplementedError, match="gate_up_proj is a Float8"):
        step(experts, "ep_ops", make_ids())


def test_one_byte_weights_without_scales_are_refused():
    with pytest.raises(NotImplementedError, match="no gate_up_proj_scale_inv"):
        step(make_experts("MixtralExperts").to(torch.float8_e4m3fn), "ep_ops", make_ids())
