"""Fine-tuning packed experts: adapters through PEFT and TRL, merging them, and quantization-aware training."""

import copy
import dataclasses

import peft
import pytest
import torch
import transformers

from ep_ops import quant
from ep_ops.integrations.transformers import EpOpsConfig
from tests.ep_ops.integrations.transformers import test_experts, test_fp8, test_parallel
from tests.ep_ops.integrations.transformers.checkpoints import (
    SIZES,
    assert_same_values,
    formats,
    is_expert,
    load,
    values,
    write,
)
from tests.ep_ops.integrations.transformers.test_peft import adapted, config
from tests.ep_ops.integrations.transformers.tiny import assert_same, make_model, make_tokens, train_step
from tests.support.oracle import relative_error
from tests.support.packed import STORED
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:ep_ops. activations and the KV cache")


@pytest.mark.parametrize("scheme", ["int4, zero point", "ModelOpt", "block FP8", "MXFP8", "GPTQ", "AWQ"])
def test_adapters_train_as_on_the_dequantized_model(tmp_path, scheme):
    plain = write(tmp_path, scheme)
    got, want = (train_step(adapted(each), make_tokens()) for each in (load(tmp_path), plain))
    assert sum("lora_" in name for name in got) == 4
    assert_same(got, want)


def test_trls_trainer_tunes_saves_and_merges(tmp_path):
    import datasets
    import tokenizers
    import trl

    vocabulary = tokenizers.models.WordLevel({str(number): number for number in range(64)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(vocabulary), eos_token="1")
    data, tokens = datasets.Dataset.from_dict({"input_ids": make_tokens(4).tolist()}), make_tokens(4)
    plain = write(tmp_path / "model", "GPTQ")
    trained = {}
    for name, model in (("packed", load(tmp_path / "model")), ("plain", plain)):
        torch.manual_seed(0)
        options = {"max_steps": 6, "save_steps": 3, "learning_rate": 0.02, "bf16": False, "report_to": []}
        adapters = dataclasses.replace(config(), init_lora_weights=True, task_type="CAUSAL_LM")
        arguments = trl.SFTConfig(str(tmp_path / name), use_cpu=True, **options)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=adapters)
        before = trainer.model(tokens, labels=tokens).loss
        trainer.train()
        trained[name] = trainer.model.eval()(tokens, labels=tokens)
    assert trained["packed"].loss < before - 0.3
    assert relative_error(trained["packed"].logits, trained["plain"].logits) < 1e-3
    again = peft.PeftModel.from_pretrained(load(tmp_path / "model"), tmp_path / "packed" / "checkpoint-6")
    assert_same(again(tokens).logits, trained["packed"].logits)
    assert_same(load(tmp_path / "packed" / "checkpoint-6")(tokens).logits, again(tokens).logits)
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = load(tmp_path / "merged")
    assert formats(merged) == {"int4"} and merged(tokens, labels=tokens).loss < before - 0.2


def experts_values(model):
    weights = {name: w.dequantize() if type(w) is not torch.nn.Parameter else w for name, w in model.named_parameters()}
    return torch.cat([weight.detach().flatten() for name, weight in weights.items() if is_expert(name)])


def with_update(model, size):
    """``model`` with adapters, and what those add to the experts' values. ``size`` is relative to those values."""
    model = peft.get_peft_model(model, config())
    wrappers = [each for each in model.modules() if isinstance(each, peft.tuners.lora.layer.ParamWrapper)]
    updates = {}
    for wrapper in wrappers:
        wrapper.scaling["default"] *= size * 0.2 / float(wrapper.get_delta_weight("default").detach().std())
        updates[wrapper.parameter_name] = wrapper.get_delta_weight("default").detach().float().flatten()
    return model, torch.cat([updates["gate_up_proj"], updates["down_proj"]])


def packed_model(packing, name="qwen3_moe"):
    model = make_model(name, "ep_ops", **dict.fromkeys(SIZES, 128))
    experts = test_fp8.experts_of(model)
    for key in ("gate_up_proj", "down_proj"):
        weight = getattr(experts, key).detach()
        weight = STORED[packing](weight.mT).mT if experts.is_transposed else STORED[packing](weight)
        setattr(experts, key, torch.nn.Parameter(weight, requires_grad=False))
    return model


def kept_share(change, update):
    return float(change @ update / (update @ update))


@pytest.mark.parametrize("packing", STORED)
def test_a_merge_keeps_an_update_that_is_far_smaller_than_a_step(packing):
    model, update = with_update(packed_model(packing, "gpt_oss" if packing == "mxfp4" else "qwen3_moe"), 0.02)
    before, logits = experts_values(model), model(make_tokens()).logits
    model.merge_adapter()
    first = experts_values(model)
    assert 0.85 < kept_share(first - before, update) < 1.1
    model.unmerge_adapter()
    assert torch.equal(experts_values(model), before) and torch.equal(model(make_tokens()).logits, logits)
    assert torch.equal(experts_values(model.merge_and_unload()), first)


@pytest.mark.parametrize("packing", STORED)
def test_a_large_update_gets_new_scales_and_none_changes_nothing(packing):
    model, update = with_update(packed_model(packing), 5)
    want = experts_values(model) + update
    assert relative_error(experts_values(model.merge_and_unload()), want) < 0.15
    model = peft.get_peft_model(packed_model(packing), dataclasses.replace(config(), init_lora_weights=True))
    assert torch.equal(experts_values(model.merge_and_unload()), experts_values(packed_model(packing)))


def other_librarys(kind):
    """A model, and a function that reads its experts' values."""
    if kind == "transformers":
        from ep_ops.integrations.transformers._fp8 import quantized_weight

        model = test_fp8.make_pair(model_changes={"initializer_range": 0.2})[0]
        experts, names = test_fp8.experts_of(model), ("gate_up_proj", "down_proj")
        return model, lambda: torch.cat(
            [quantized_weight(experts, n, torch.float32).dequantize().flatten() for n in names]
        )
    from torchao import quantization

    model = make_model("gpt_oss", "ep_ops", **dict.fromkeys(SIZES, 128))
    targets = quantization.FqnToConfig({r"re:.*experts\.(gate_up|down)_proj": quantization.Int8WeightOnlyConfig()})
    quantization.quantize_(model, targets, filter_fn=None)
    return model, lambda: experts_values(model)


@pytest.mark.parametrize("kind", ["transformers", "torchao"])
def test_another_librarys_weights_keep_their_scales_or_no_layer_changes(kind):
    model, read = other_librarys(kind)
    before, (model, update) = read(), with_update(model, 0.02)
    model.merge_and_unload()
    assert 0.85 < kept_share(read() - before, update) < 1.1

    model, _ = with_update(other_librarys(kind)[0], 20)
    want = model(make_tokens()).logits
    with pytest.raises(ValueError, match="too large for its scales"):
        model.merge_and_unload()
    assert torch.equal(model(make_tokens()).logits, want)


def test_a_broken_adapter_is_refused_before_any_layer_changes():
    model = peft.get_peft_model(packed_model("int4"), dataclasses.replace(config(), target_modules=["q_proj"]))
    test_fp8.experts_of(model.base_model.model).lora_B["default"].weight.data[0, 0] = torch.nan
    before = copy.deepcopy(values(model))
    with pytest.raises(ValueError, match="holds a NaN"):
        model.merge_and_unload()
    torch.testing.assert_close(values(model), before, rtol=0, atol=0, equal_nan=True)


def test_a_model_with_unmerged_adapters_is_not_saved_as_a_whole(tmp_path):
    model = adapted(packed_model("int4"))
    with pytest.raises(ValueError, match="Merge adapters first"):
        model.get_base_model().save_pretrained(tmp_path)


def _sharded(rank, folder):
    tokens = make_tokens(2, 7)
    for options, limit in (({}, 1e-5), ({"quantization_config": EpOpsConfig("int8")}, 0.05)):
        want = adapted(load(folder, **options))(tokens).logits
        assert relative_error(load(folder, **options)(tokens).logits, want) > 0.2
        for layout in (
            test_parallel.ONE_BATCH,
            test_parallel.OWN_BATCHES,
            {"fsdp_size": 2, "ep_implementation": "auto"},
        ):
            model = adapted(test_parallel.load(folder, layout, experts_implementation="ep_ops", **options))
            model(tokens).logits.sum().backward()
            merged = model.merge_and_unload()
            assert relative_error(merged(tokens).logits, want) < limit
            merged.save_pretrained(folder / "merged")
            assert relative_error(load(folder / "merged")(tokens).logits, want) < limit
            torch.distributed.barrier()

    whole, model = load(folder), test_parallel.load(folder, test_parallel.OWN_BATCHES, experts_implementation="ep_ops")
    for each in (whole, model):
        quant.prepare_qat(each, "nvfp4")
    want, got = train_step(whole, tokens), train_step(model, tokens[rank : rank + 1])
    assert_same(got | {"loss": want["loss"]}, want | {"logits": want["logits"][rank : rank + 1]})


def test_merging_and_quantization_aware_training_across_ranks(tmp_path):
    make_model("qwen3_moe", "eager", **SIZES).save_pretrained(tmp_path)
    run_ranks(2, _sharded, tmp_path)


@pytest.mark.parametrize(("name", "format"), [("qwen3_moe", "int4"), ("gpt_oss", "mxfp4"), ("nemotron_h", "fp8")])
def test_quantization_aware_training(tmp_path, name, format):
    model, plain, tokens = make_model(name, "eager", **SIZES), make_model(name, "eager", **SIZES), make_tokens()
    quant.prepare_qat(model, format)
    quant.quantize_experts(packed := copy.deepcopy(model), format)
    plain.load_state_dict(values(packed))
    want = train_step(plain, tokens)
    assert_same(train_step(model, tokens), want)
    assert_same(train_step(model, tokens, torch.compile(model, fullgraph=True, backend="aot_eager")), want)
    assert torch.equal(train_step(packed, tokens)["logits"], train_step(model, tokens)["logits"])
    model.save_pretrained(tmp_path)
    assert_same_values(load(tmp_path, quantization_config=EpOpsConfig(format)), packed)


def test_quantization_aware_training_of_experts_with_a_norm():
    results = []
    for implementation in ("ep_ops", "eager"):
        torch.manual_seed(0)
        experts = test_experts.make_experts("ErgoExperts")
        experts.config._experts_implementation = implementation
        if implementation == "ep_ops":
            quant.prepare_qat(experts, "int8")
        for weight in (experts.up_proj, experts.down_proj) if implementation == "eager" else ():
            weight.data.copy_(quant.quantize(weight.mT, "int8").dequantize().mT)
        y = experts(torch.randn(5, 100), torch.randint(4, (5, 2)), torch.rand(5, 2))
        results.append([y, *torch.autograd.grad(y.square().sum(), [experts.up_proj, experts.down_proj])])
    assert_same(*results)
