"""Whatever a user configures on torchtitan's experts is honoured, or refused by name."""

import dataclasses
import importlib
import sys
import types

import pytest
import torch
import torchtitan
from torchtitan.config.override import derive

from ep_ops._ops.library import arguments_of
from ep_ops.integrations.torchtitan import TokenDispatcher
from tests.ep_ops.integrations import weights
from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.torchtitan.layers import V04, build, make_config, overridden, step
from tests.ep_ops.integrations.torchtitan.test_overrides import OVERRIDES, assert_near

dispatchers = importlib.import_module(f"torchtitan.models.common{'.moe' if V04 else ''}.token_dispatcher")
GEMMS = "w2" if V04 else "inner_experts"
CONVERTERS = (
    # 0.4's NVFP4 converter subclasses the linear in the same way, but needs a newer torchao than the tests have.
    {"MXFP8": "torchtitan.config.transform.quantization:MXFP8GroupedLinearConverter"}
    if V04
    else {
        "Float8": "torchtitan.components.quantization.float8:Float8GroupedExpertsConverter",
        "MXFP8": "torchtitan.components.quantization.mx:MXFP8GroupedExpertsConverter",
    }
)

if V04:  # the transforms import the trainer and Dist-MoE's runtime, which need torch 2.15, and use neither here
    package = types.ModuleType("torchtitan.config.transform")
    package.__path__ = [f"{torchtitan.__path__[0]}/config/transform"]
    sys.modules.setdefault(package.__name__, package)
    sys.modules.setdefault("torchtitan.models.common.dist_moe.runtime", types.SimpleNamespace(DistMoeRuntime=object))


def quantize(config, name):
    """Runs the real converter, without its constructor, which only looks for a GPU."""
    module, _, kind = CONVERTERS[name].partition(":")
    kind = getattr(importlib.import_module(module), kind)
    converter = object.__new__(kind)
    converter.config = kind.Config()
    return converter.convert(config)


def with_lora(config, target):
    if V04:
        from torchtitan.config.transform.lora import LoRATransform

        config.moe = LoRATransform(target_modules=[target]).transform(config.moe)
    else:
        from torchtitan.components.lora import LoRAConverter

        config.moe = LoRAConverter.Config(target_modules=[target]).build().convert(config.moe)
    return config


def subclass(base, name, **members):
    config = dataclasses.dataclass(kw_only=True, slots=True)(type("Config", (base.Config,), {}))
    return type(name, (base,), {"Config": config, **members})


def with_dispatcher(kind, **fields):
    config = make_config()
    routed = config.moe.routed_experts
    routed.token_dispatcher = derive(routed.token_dispatcher, kind.Config, **fields)
    return config


@pytest.mark.parametrize("gpt_oss", [False, True])
@pytest.mark.parametrize("name", CONVERTERS)
def test_quantized_experts_are_refused_by_one_override_and_kept_by_the_other(name, gpt_oss):
    config = quantize(make_config(gpt_oss=gpt_oss), name)
    before = config.moe.routed_experts
    with pytest.raises(ValueError, match=rf"{name}.*token_dispatcher"):
        overridden(config, "experts")
    after = overridden(config, "token_dispatcher").moe.routed_experts
    assert getattr(after, GEMMS) is getattr(before, GEMMS)
    assert after.token_dispatcher.pad_multiple == before.token_dispatcher.pad_multiple >= 16


@pytest.mark.parametrize("override", OVERRIDES)
@pytest.mark.parametrize("name", CONVERTERS)
def test_a_converter_after_the_override_refuses(name, override):
    with pytest.raises(ValueError, match="requires a token dispatcher that supports padding"):
        quantize(overridden(make_config(), override), name)


@pytest.mark.parametrize("lora_first", [True, False])
@pytest.mark.parametrize("gpt_oss", [False, True])
@pytest.mark.parametrize("override", OVERRIDES)
def test_experts_that_lora_freezes_stay_frozen(override, gpt_oss, lora_first):
    config = make_config(gpt_oss=gpt_oss)
    if lora_first:
        config = overridden(with_lora(config, "elsewhere"), override)
    else:
        config = with_lora(overridden(config, override), "elsewhere")
    moe = build(config)
    assert [name for name, parameter in moe.named_parameters() if parameter.requires_grad] == []
    with OpLog() as log:
        got = step(moe)
    assert (("moe_forward" if V04 else "grouped_mm") in log.calls) == (override == "experts")
    want = step(build(make_config(gpt_oss=gpt_oss)))
    assert_near({key: got[key] for key in "xy"}, {key: want[key] for key in "xy"})


def test_a_config_class_keeps_its_fields_and_its_build():
    config = make_config()
    parent, field = (config.moe, "routed_experts") if V04 else (config.moe.routed_experts, "inner_experts")
    base = type(getattr(parent, field))

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Scaled(base):
        gain: float = 1.0

        def build(self):
            module = base.build(self)
            module.register_forward_hook(lambda _, args, y: y * self.gain)
            return module

    setattr(parent, field, derive(getattr(parent, field), Scaled, gain=2.0))
    want = step(build(config))
    assert_near(step(build(overridden(config, "experts"))), want)


def test_a_weight_that_becomes_a_tensor_subclass_keeps_its_gemm():
    own, moe = build(make_config()), build(overridden(make_config(), "experts"))
    plain = step(moe)["y"]
    for layer in (own, moe):
        weights.wrap(getattr(layer.routed_experts, GEMMS), "weight" if V04 else "w2_EDF", weights.Doubling)
    with pytest.warns(UserWarning, match="Doubling.*torchtitan's own"):
        got = step(moe)["y"]
    assert_near(got, step(own)["y"])
    assert_near(got, 2 * plain)


@pytest.mark.parametrize("override", OVERRIDES)
def test_a_dispatcher_of_the_users_is_not_replaced(override):
    with pytest.raises(ValueError, match="Noisy"):
        overridden(with_dispatcher(subclass(dispatchers.AllToAllTokenDispatcher, "Noisy")), override)


@pytest.mark.filterwarnings("ignore:ep_ops.*token_dispatcher has")
@pytest.mark.parametrize("override", OVERRIDES)
def test_a_subclass_of_our_dispatcher_is_kept(override):
    doubled = subclass(TokenDispatcher, "Doubled", combine=lambda *args: 2 * TokenDispatcher.combine(*args))
    moe = build(overridden(with_dispatcher(doubled), override, pad_multiple=8))
    assert_near(step(moe)["y"], 2 * step(build(make_config()))["y"])


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("HybridEP", "non_blocking_capacity_factor", 0.5),
        ("DeepEP", "cuda_graph_compatible" if V04 else "cudagraphable", True),
    ],
)
def test_static_shapes_are_not_given_up(kind, field, value):
    kind, buffers = getattr(dispatchers, f"{kind}TokenDispatcher"), {"hidden_dim": 32, "num_max_tokens_per_rank": 14}
    with pytest.raises(ValueError, match=rf"{field}={value}.*capacity_factor and max_tokens"):
        overridden(with_dispatcher(kind, **buffers, **{field: value}), "experts")
    want = step(build(make_config()))
    bounded = overridden(
        with_dispatcher(kind, **buffers, **{field: value}), "experts", capacity_factor=1, max_tokens=14
    )
    assert_near(step(build(bounded)), want)
    assert_near(step(build(overridden(with_dispatcher(kind, **buffers), "experts"))), want)


def test_an_unknown_field_of_the_dispatcher_is_refused_once_it_is_set():
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(dispatchers.AllToAllTokenDispatcher.Config):
        score_before_experts: bool = False

    kind = types.SimpleNamespace(Config=Config)
    overridden(with_dispatcher(kind), "experts")
    with pytest.raises(ValueError, match="score_before_experts=True"):
        overridden(with_dispatcher(kind, score_before_experts=True), "experts", capacity_factor=1, max_tokens=14)


@pytest.mark.parametrize("override", OVERRIDES)
def test_one_rank_refuses_a_capacity_that_would_drop_routes(override):
    with pytest.raises(ValueError, match=r"capacity_factor=0\.5.*14 routes.*28.*EP = 1"):
        step(build(overridden(make_config(), override, capacity_factor=0.5, max_tokens=14)))


@pytest.mark.parametrize("override", OVERRIDES)
def test_one_rank_refuses_more_than_max_tokens(override):
    with pytest.raises(ValueError, match="14 tokens, but max_tokens is 13"):
        step(build(overridden(make_config(), override, max_tokens=13)))


if V04:

    @pytest.mark.parametrize("lora_first", [True, False])
    def test_lora_on_the_experts_is_refused(lora_first):
        with pytest.raises(ValueError, match=r"w13 is a LoRAGroupedLinear.*token_dispatcher"):
            if lora_first:
                overridden(with_lora(make_config(), "w13"), "experts")
            else:
                with_lora(overridden(make_config(), "experts"), "w13")

    def test_a_linear_is_not_known_by_its_name_alone():
        config = make_config()
        routed = config.moe.routed_experts
        routed.w2 = derive(routed.w2, subclass(routed.w2._owner, "GroupedLinear").Config)
        with pytest.raises(ValueError, match="w2 is a GroupedLinear"):
            overridden(config, "experts")

    def _replace_forward(linear):
        forward = linear.forward
        linear.forward = lambda *args: 2 * forward(*args)

    def _replace_class(linear):
        base = type(linear)
        linear.__class__ = type("Doubled", (base,), {"_grouped_mm": lambda *a, **k: 2 * base._grouped_mm(*a, **k)})

    CHANGES = {
        "hook": lambda linear: linear.register_forward_hook(lambda _, args, y: 2 * y),
        "pre-hook": lambda linear: linear.register_forward_pre_hook(lambda _, args: (2 * args[0], args[1])),
        "backward hook": lambda linear: linear.register_full_backward_hook(lambda _, dx, dy: (2 * dx[0], None)),
        "backward pre-hook": lambda linear: linear.register_full_backward_pre_hook(lambda _, dy: (2 * dy[0],)),
        "forward": _replace_forward,
        "class": _replace_class,
    }

    @pytest.mark.parametrize("change", CHANGES)
    @pytest.mark.parametrize("name", ["w13", "w2"])
    def test_a_linear_that_changes_after_the_build_is_called(name, change):
        own, moe = build(make_config()), build(overridden(make_config(), "experts"))
        for layer in (own, moe):
            CHANGES[change](getattr(layer.routed_experts, name))
        with pytest.warns(UserWarning, match=f"{name} has .*torchtitan's own"):
            assert_near(step(moe), step(own))

    def test_a_global_hook_sees_the_linears():
        own, moe = build(make_config()), build(overridden(make_config(), "experts"))
        doubled = (own.routed_experts.w2, moe.routed_experts.w2)
        hook = torch.nn.modules.module.register_module_forward_hook(lambda m, _, y: 2 * y if m in doubled else y)
        with hook, pytest.warns(UserWarning, match="has a hook"):
            assert_near(step(moe), step(own))

    def test_padding_does_not_reach_the_norm_after_the_experts_as_zeros():
        own, moe = build(make_config()), build(overridden(make_config(), "experts", pad_multiple=8))
        for layer in (own, moe):
            layer.routed_experts.output_postprocess = weights.Normalized(32)
        assert_near(step(moe, dtype=torch.float32), step(own, dtype=torch.float32))

    def test_a_hooked_linear_compiles_whole():
        moe = build(overridden(make_config(), "experts")).eval()
        plain = step(moe)["y"]
        CHANGES["hook"](moe.routed_experts.w2)
        with pytest.warns(UserWarning, match="w2 has"):
            assert_near(step(moe, forward=torch.compile(moe, fullgraph=True, backend="eager"))["y"], 2 * plain)

    def test_a_parametrized_weight_stays_fused():
        moe = build(overridden(make_config(), "experts"))
        plain = step(moe)["y"]
        doubled = type("Doubled", (torch.nn.Module,), {"forward": lambda _, weight: 2 * weight})
        torch.nn.utils.parametrize.register_parametrization(moe.routed_experts.w2, "weight", doubled())
        with OpLog() as log:
            assert_near(step(moe)["y"], 2 * plain)
        assert "moe_forward" in log.calls

    def test_a_replaced_activation_is_called():
        own, moe = build(make_config()), build(overridden(make_config(), "experts"))
        for layer in (own, moe):
            layer.routed_experts.activation_fn._activation_fn = lambda gate, up: gate.tanh() * up
        assert_near(step(moe), step(own))

    @pytest.mark.parametrize(
        ("saved", "recomputed", "kept"), [([], [], True), (["*"], [], True), (["*"], ["*routed_experts.w13.*"], False)]
    )
    def test_a_policy_that_recomputes_w13_keeps_no_pre_activation(saved, recomputed, kept):
        moe = build(overridden(make_config(), "experts"))
        want = step(moe)
        moe.configure_remat_regions(saved, recomputed)
        with OpLog() as log:
            torch.testing.assert_close(step(moe), want, rtol=0, atol=0)
        assert arguments_of(torch.ops.ep_ops.moe_forward.default)(*log.calls["moe_forward"][0]).keep_pre == kept
