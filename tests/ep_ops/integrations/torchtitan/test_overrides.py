"""The overrides, against torchtitan's own MoE module. Both compute in bf16."""

import contextlib
import dataclasses
import importlib
import warnings

import pytest
import spmd_types as spmd
import torch
from spmd_types.checker import typecheck
from torchtitan.config.override import OverrideConfig, apply_overrides, derive

from ep_ops.integrations.torchtitan import Experts, TokenDispatcher
from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.torchtitan.layers import DIM, V04, build, expert_parallel, make_config, overridden, step
from tests.support import oracle
from tests.support.ranks import run_ranks

OVERRIDES = ("experts", "token_dispatcher")


def assert_near(got, want):
    oracle.assert_near(got, want, torch.bfloat16)


def compare(name, *, ep=1, gpt_oss=False, parallel=None, seed=0, dtype=torch.bfloat16, **options):
    own = build(make_config(ep, gpt_oss), parallel)
    moe = build(overridden(make_config(ep, gpt_oss), name, **options), parallel)
    torch.testing.assert_close(moe.state_dict(), own.state_dict(), rtol=0, atol=0)
    with OpLog() as log:
        got = step(moe, seed, dtype=dtype)
    assert_near(got, step(own, seed, dtype=dtype))
    assert (("moe_forward" if V04 else "grouped_mm") in log.calls) == (name == "experts")
    assert ("start_exchange" if ep > 1 else "sort_routes") in log.calls


@pytest.mark.parametrize(
    ("gpt_oss", "dtype"), [(False, torch.bfloat16), (False, torch.float32), (True, torch.bfloat16)]
)
@pytest.mark.parametrize("name", OVERRIDES)
def test_one_rank(name, gpt_oss, dtype):
    compare(name, gpt_oss=gpt_oss, dtype=dtype)


def test_the_override_builds_the_public_classes():
    routed = build(overridden(make_config(), "experts")).routed_experts
    assert type(routed if V04 else routed.inner_experts) is Experts
    assert type(routed.token_dispatcher) is TokenDispatcher


def test_a_converters_padding_is_kept():
    config = make_config()
    routed = config.moe.routed_experts
    routed.token_dispatcher = derive(routed.token_dispatcher, TokenDispatcher.Config, pad_multiple=16)
    moe = build(overridden(config, "token_dispatcher"))
    ids = torch.tensor([[0, 2]] * 17)
    rows, counts, _ = moe.routed_experts.token_dispatcher.dispatch(torch.ones(17, 8), torch.ones(17, 2), ids, None)
    assert counts.tolist() == [32, 16, 32, 16]
    assert (len(rows) % 16, rows.sum()) == (0, 34 * 8)
    assert_near(step(moe), step(build(make_config())))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity_factor": 1.5}, "max_tokens"),
        ({"transport": "post"}, "transport"),
        ({"pad_multiple": 0}, "pad_multiple"),
        ({"capacity": 2}, "capacity"),
    ],
)
def test_bad_options_fail_before_anything_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        overridden(make_config(), "experts", **options)


def test_experts_with_products_of_their_own_are_not_discarded():
    config = make_config()
    routed, field = config.moe.routed_experts, "w2" if V04 else "inner_experts"
    base = getattr(routed, field)._owner

    class Doubled(base):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(base.Config):
            pass

        def _grouped_mm(self, **operands):
            return 2 * super()._grouped_mm(**operands)

    setattr(routed, field, derive(getattr(routed, field), Doubled.Config))
    want = step(build(config))
    with pytest.raises(ValueError, match=r"Doubled.*token_dispatcher"):
        overridden(config, "experts")
    assert_near(step(build(overridden(config, "token_dispatcher"))), want)


def _checkpointed(moe):
    """Each of the release's ways to recompute a layer."""
    if not V04:
        yield lambda x: torch.utils.checkpoint.checkpoint(moe, x, use_reentrant=False)
        return
    import torch_remat as remat

    if not hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):  # it only words an error, in a newer torch
        torch._C._set_storage_data_ptr_access_error_msg = lambda storage, message: None

    for saved, recomputed in ((["*"], ["*routed_experts.w13.*"]), ([], [])):  # its default policy, and its full one
        moe.configure_remat_regions(saved, recomputed)
        yield remat.checkpoint()(moe.forward)


def _a_forward_replaced_before_sharding(parallel, rank):
    own, moe = build(make_config(2)), build(overridden(make_config(2), "experts"))
    for layer in (own, moe):
        linear = layer.routed_experts.w2
        linear.forward = lambda *args, forward=linear.forward: 2 * forward(*args)
        layer._parallelize(parallel)
    with pytest.warns(UserWarning, match="w2 has its own forward"):
        assert_near(step(moe, rank), step(own, rank))


def _a_hook_on_one_rank(parallel, rank):
    moe = build(overridden(make_config(2), "experts"), parallel)
    if rank == 0:
        moe.routed_experts.w2.register_forward_hook(lambda *_: None)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="ranks disagree on the call"):
        step(moe, rank)


def _type_checked(moe):
    x = torch.randn((14, DIM) if V04 else (2, 7, DIM))
    with typecheck(local=False), pytest.raises(NotImplementedError, match=r"debug\.spmd_typechecking"):
        spmd.assert_type(x, {"dp": spmd.S(0)})
        moe(x)


def _two_ranks(rank):
    with expert_parallel() as parallel:
        for name in OVERRIDES:
            common = {"ep": 2, "parallel": parallel, "seed": rank}
            compare(name, **common)
            compare(name, **common, gpt_oss=True, pad_multiple=8)
            compare(name, **common, gpt_oss=True, capacity_factor=2.0, max_tokens=14)
            compare(name, **common, ranks_per_node=2)
            with pytest.raises(ValueError, match="ranks_per_node is 3"):
                compare(name, **common, ranks_per_node=3)
            pipelined = V04 and name == "experts"
            with contextlib.nullcontext() if pipelined else pytest.raises(ValueError, match="Leave out chunks"):
                compare(name, **common, chunks=2)
            moe = build(overridden(make_config(2), name), parallel)
            want = step(moe, rank)
            for forward in _checkpointed(moe):
                torch.testing.assert_close(step(moe, rank, forward), want, rtol=0, atol=0)
            _type_checked(build(overridden(make_config(2), name), parallel))
        if V04:
            _a_forward_replaced_before_sharding(parallel, rank)
            _a_hook_on_one_rank(parallel, rank)
        own, moe = build(make_config(2), parallel), build(overridden(make_config(2), "experts"), parallel)
        moe.train(not V04)  # in training, 0.4's router reads a ContextVar, which Dynamo cannot trace
        compiled = torch.compile(moe, fullgraph=True, backend="aot_eager")
        for seed, stance in ((rank, "default"), (rank + 2, "fail_on_recompile")):
            with torch.compiler.set_stance(stance):
                assert_near(step(moe, seed, compiled), step(own, seed))


@pytest.mark.slow
def test_two_ranks():
    run_ranks(2, _two_ranks)


if V04:

    @pytest.mark.parametrize("norm", [False, True])
    def test_other_activations_and_a_norm_after_each_expert(norm):
        from torchtitan.models.common.activation import SiTUGLU
        from torchtitan.models.common.nn_modules import RMSNorm

        config = make_config()
        config.moe.routed_experts.activation_fn = SiTUGLU.Config(beta=2.0)
        config.moe.routed_experts.output_postprocess = RMSNorm.Config(normalized_shape=32) if norm else None
        want = step(build(config), dtype=torch.float32)
        assert_near(step(build(overridden(config, "experts")), dtype=torch.float32), want)

else:

    @pytest.mark.parametrize("model", ["qwen3", "deepseek_v3", "gpt_oss"])
    def test_every_layer_of_a_real_model_is_replaced(model):
        registry = importlib.import_module(f"torchtitan.models.{model}").model_registry
        config = registry("debugmodel_moe" if model == "qwen3" else "debugmodel").model
        with torch.device("meta"):
            own = config.build()
            apply_overrides(OverrideConfig(imports=["ep_ops.integrations.torchtitan.experts"]), config)
            ours = config.build()
        assert {k: v.shape for k, v in ours.state_dict().items()} == {k: v.shape for k, v in own.state_dict().items()}
        layers = [module for module in ours.modules() if hasattr(module, "token_dispatcher")]
        assert layers
        for layer in layers:
            assert type(layer.token_dispatcher) is TokenDispatcher
            assert type(layer.inner_experts)._grouped_mm is Experts._grouped_mm
