"""PEFT's LoRA on the experts, in low rank, against PEFT on transformers' own loop."""

import inspect
import types

import peft
import pytest
import torch
import transformers
from peft.tuners.lora.layer import ParamWrapper
from torch.nn.utils import parametrize
from transformers.quantizers.base import HfQuantizer

from ep_ops import quant
from ep_ops.integrations.transformers import register
from ep_ops.lowering.torch_private import patches
from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.transformers import test_experts, test_packed
from tests.ep_ops.integrations.transformers.test_parallel import ONE_BATCH, OWN_BATCHES, load
from tests.ep_ops.integrations.transformers.tiny import assert_same, make_model, make_tokens, train_step
from tests.support.ranks import run_ranks

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def config(targets=BOTH, **options):
    options = {"r": 3, "lora_alpha": 5, "init_lora_weights": False} | options
    return peft.LoraConfig(target_modules=[], target_parameters=targets, **options)


def adapted(model, *args, seed=1, **options):
    torch.manual_seed(seed)
    return peft.get_peft_model(model, config(*args, **options))


@pytest.fixture
def unmerged(monkeypatch):
    """``unmerged(function, ...)`` fails if PEFT forms a weight."""

    def run(function, *args):
        with monkeypatch.context() as patch:
            patch.setattr(parametrize, "register_parametrization", None)
            return function(*args)

    return run


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {}),
        ("gpt_oss", {"rank_pattern": {"down_proj": 2}}),
        ("nemotron_h", {"targets": ["experts.up_proj"], "use_rslora": True}),
    ],
)
def test_results_and_gradients_equal_pefts_own(name, options, unmerged):
    model, loop = (adapted(make_model(name, each), **options) for each in ("ep_ops", "eager"))
    tokens = make_tokens()
    want = train_step(loop, tokens)
    with OpLog() as log:
        assert_same(unmerged(train_step, model, tokens), want)
    assert "moe_forward" in log.calls and "grouped_mm" not in log.calls and sum("lora_" in key for key in want) >= 2
    with model.disable_adapter():
        assert_same(model(tokens, use_cache=False).logits, make_model(name, "eager")(tokens, use_cache=False).logits)
    assert_same(model.merge_and_unload()(tokens, use_cache=False).logits, want["logits"])


def test_factors_that_lie_the_other_way_as_in_older_releases(unmerged):
    model, loop = (adapted(make_model("olmoe", each, intermediate_size=50), BOTH[:1]) for each in ("ep_ops", "eager"))
    for each in (model, loop):  # 2F = D, so nothing but this tells
        each.base_model.model.model.layers[0].mlp.experts._did_swap_in_out_features = False
    assert_same(unmerged(train_step, model, make_tokens()), train_step(loop, make_tokens()))


def test_it_compiles_whole_and_recomputes(unmerged):
    model, loop, tokens = *(adapted(make_model("gpt_oss", each)) for each in ("ep_ops", "eager")), make_tokens()
    want = train_step(loop, tokens)
    assert_same(train_step(model, tokens, torch.compile(model, fullgraph=True, backend="aot_eager")), want)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(unmerged(train_step, model, tokens), want)


def test_several_adapters_at_once(unmerged):
    model, loop = (adapted(make_model("qwen3_moe", each)) for each in ("ep_ops", "eager"))
    for each in (model, loop):
        torch.manual_seed(2)
        each.add_adapter("other", config(r=2, lora_alpha=1))
        each.base_model.set_adapter(["default", "other"])
    logits = unmerged(model, make_tokens()).logits
    assert_same(logits, loop(make_tokens()).logits)


def test_experts_with_a_norm_take_the_separate_ops(unmerged):
    results = []
    for implementation in ("ep_ops", "eager"):
        torch.manual_seed(0)
        experts = test_experts.make_experts("ErgoExperts", num_experts=4)
        experts.config._experts_implementation = implementation
        holder = peft.inject_adapter_in_model(config(), torch.nn.ModuleDict({"experts": experts}))
        inputs = torch.randn(5, 100), torch.randint(4, (5, 2)), torch.rand(5, 2)
        y = unmerged(holder.experts, *inputs) if implementation == "ep_ops" else holder.experts(*inputs)
        results.append([y, *torch.autograd.grad(y.sum(), [p for p in holder.parameters() if p.requires_grad])])
    assert_same(*results)


def test_adapters_over_packed_weights_save_and_load_as_pefts_own(tmp_path):
    folder, tokens = test_packed.write_checkpoint(tmp_path / "model"), make_tokens()
    model = adapted(test_packed.packed(folder))
    got = train_step(model, tokens)
    model.save_pretrained(tmp_path / "adapter")
    for base in (test_packed.dequantized(folder), test_packed.packed(folder)):
        assert_same(
            train_step(peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True), tokens), got
        )


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(("option", "value"), [("lora_dropout", 0.1), ("use_dora", True), ("lora_bias", True)])
def test_options_that_experts_cannot_take_are_refused(option, value, first):
    with pytest.raises(ValueError, match=option):
        model = adapted(make_model("qwen3_moe", "ep_ops"), **{option: value} if first else {})
        model.add_adapter("other", config(**{option: value}))
        model.set_adapter("other")
        model(make_tokens())


def test_a_replaced_forward_does_not_lose_the_adapter():
    model, tokens = adapted(make_model("qwen3_moe", "ep_ops")), make_tokens()
    experts, want = model.base_model.model.model.layers[0].mlp.experts.get_base_layer(), train_step(model, tokens)
    experts.forward = torch.compile(experts.forward, fullgraph=True, backend="eager")
    assert_same(train_step(model, tokens), want)
    experts.forward = types.MethodType(type(experts).forward.__wrapped__, experts)  # transformers' loop
    with pytest.raises(RuntimeError, match=r"does not run ep_ops.* experts_implementation='eager'"):
        model(tokens)
    model.set_experts_implementation("eager")
    assert_same(train_step(model, tokens), want)


def test_experts_are_packed_after_they_are_wrapped():
    model, loop = (adapted(make_model("granitemoe", "eager", **test_packed.SIZES)) for _ in range(2))
    quant.quantize_experts(model, "int4")
    assert_same(train_step(model, make_tokens()), train_step(test_packed.with_values_of(model, loop), make_tokens()))


def _data_parallel(rank, folder, tokens):
    model, loop = adapted(test_packed.packed(folder / "model")), adapted(test_packed.dequantized(folder / "model"))
    loop.load_state_dict({key: value for key, value in model.state_dict().items() if "lora_" in key}, strict=False)
    got = train_step(model, tokens[rank : rank + 1], torch.nn.parallel.DistributedDataParallel(model))
    want = train_step(loop, tokens)
    assert_same(got | {"loss": want["loss"]}, want | {"logits": want["logits"][rank : rank + 1]})


def _across_ranks(rank, folder):
    tokens = make_tokens(2, 7)
    _data_parallel(rank, folder, tokens)
    for index, (layout, own) in enumerate(((ONE_BATCH, slice(None)), (OWN_BATCHES, slice(rank, rank + 1)))):
        model = adapted(load(folder / "model", layout, experts_implementation="ep_ops"), seed=rank)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        train_step(model, tokens[own])
        optimizer.step()
        got = train_step(model, tokens[own])
        model.save_pretrained(folder / f"adapter {index} of {rank}")  # each rank's copy is whole and current
        base = test_packed.dequantized(folder / "model")
        want = train_step(
            peft.PeftModel.from_pretrained(base, folder / f"adapter {index} of {rank}", is_trainable=True), tokens
        )
        assert len(want) == 6
        assert_same(got | {"loss": want["loss"]}, want | {"logits": want["logits"][own]})
    model = adapted(load(folder / "model", ONE_BATCH, experts_implementation="ep_ops"))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(train_step(model, tokens, compiled), train_step(model, tokens))
    model = adapted(load(folder / "model", ONE_BATCH | {"ep_implementation": "auto"}, experts_implementation="ep_ops"))
    with pytest.raises(NotImplementedError, match="Use both ep_implementation='ep_ops'"):
        model(tokens)


@pytest.mark.slow
def test_under_expert_parallelism(tmp_path):
    test_packed.write_checkpoint(tmp_path / "model")
    run_ranks(2, _across_ranks, tmp_path)


def test_the_methods_that_are_wrapped_still_exist():
    assert ParamWrapper._activate_lora.__code__.co_filename == patches.__file__, "PEFT has moved _activate_lora"


def test_a_model_that_does_not_ask_runs_as_without_the_patches(monkeypatch):
    def results():
        model = adapted(make_model("qwen3_moe", "batched_mm"))
        model.set_experts_implementation("eager")
        with OpLog() as log:
            step = train_step(model, make_tokens())
        assert not log.calls and not any("ep_ops" in name for module in model.modules() for name in vars(module))
        return step, model.merge_and_unload().state_dict()

    register()  # a second time, which must not wrap the wrappers
    got = results()
    for owner in (transformers.PreTrainedModel, HfQuantizer, ParamWrapper, peft.LoraModel):
        for name, method in list(vars(owner).items()):
            if inspect.isfunction(method) and method.__code__.co_filename == patches.__file__:
                assert method.__wrapped__.__code__ is not method.__code__
                monkeypatch.setattr(owner, name, method.__wrapped__)
    torch.testing.assert_close(got, results(), rtol=0, atol=0)
