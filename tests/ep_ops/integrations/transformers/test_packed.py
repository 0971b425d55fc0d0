"""MXFP4 checkpoints, ``quantize_experts`` and torchao's weights in transformers, against the dequantized model."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ep_ops
from ep_ops import quant
from ep_ops.integrations.transformers._parallel import ExpertParallel
from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.transformers.test_parallel import ONE_BATCH, OWN_BATCHES, load
from tests.ep_ops.integrations.transformers.tiny import assert_same, make_model, make_tokens, train_step
from tests.support.ranks import run_ranks

SIZES = {"hidden_size": 64, "intermediate_size": 96}
WEIGHTS = ("gate_up_proj", "down_proj")


def write_checkpoint(folder):
    """Random bytes, laid out as gpt-oss's are."""
    make_model("gpt_oss", "eager", **SIZES).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith(WEIGHTS)]:
        experts, width, out = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, out, width // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(121, 125, (experts, out, width // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gpt_oss"))


def packed(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="ep_ops", **options)


def dequantized(folder):
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    for name in WEIGHTS:
        getattr(model.model.layers[0].mlp.experts, name).requires_grad_(False)
    return model


def test_a_checkpoint_stays_packed_and_gives_the_dequantized_models_results(checkpoint, tmp_path):
    model, plain, tokens = packed(checkpoint), dequantized(checkpoint), make_tokens()
    stored, weight = load_file(checkpoint / "model.safetensors"), model.model.layers[0].mlp.experts.down_proj
    assert isinstance(weight, quant.PackedTensor) and weight.shape == (4, 96, 64)
    assert torch.equal(weight.qdata, stored["model.layers.0.mlp.experts.down_proj_blocks"].flatten(2))
    with OpLog() as log:
        assert_same(train_step(model, tokens), train_step(plain, tokens))
    assert "moe_forward" in log.calls
    assert torch.equal(model.generate(tokens, max_new_tokens=4), plain.generate(tokens, max_new_tokens=4))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(train_step(model, tokens, compiled), train_step(plain, tokens))

    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), stored, rtol=0, atol=0)
    half = packed(tmp_path, dtype=torch.bfloat16)
    assert half(tokens).logits.dtype == half.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16


def test_a_model_that_does_not_ask_for_it_is_left_to_transformers(checkpoint, monkeypatch):
    monkeypatch.setattr(transformers.quantizers.quantizer_mxfp4, "is_kernels_available", lambda: False)
    for model in (
        transformers.AutoModelForCausalLM.from_pretrained(checkpoint),
        packed(checkpoint, quantization_config=transformers.Mxfp4Config(dequantize=True)),
    ):
        assert type(model.model.layers[0].mlp.experts.down_proj) is torch.nn.Parameter


def test_transformers_still_refuses_a_missing_package_before_it_looks_for_weights(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.quantizers.quantizer_mxfp4, "is_accelerate_available", lambda: False)
    (tmp_path / "config.json").write_text((checkpoint / "config.json").read_text())
    with pytest.raises(ImportError, match="requires Accelerate"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_checkpoint_that_lacks_a_part_is_refused(checkpoint, tmp_path):
    tensors = load_file(write_checkpoint(tmp_path) / "model.safetensors")
    del tensors["model.layers.0.mlp.experts.down_proj_scales"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"has no .*experts\.down_proj_scales"):
        packed(tmp_path)


def _sharded(rank, folder):
    tokens = make_tokens(2, 7)
    want = train_step(dequantized(folder), tokens)
    model = load(folder, ONE_BATCH, experts_implementation="ep_ops")
    assert model.model.layers[0].mlp.experts.down_proj.to_local().qdata.shape == (2, 64, 48)
    assert_same(train_step(model, tokens), want)
    for layout in (OWN_BATCHES, {"fsdp_size": 2, "ep_implementation": "auto"}):
        got = train_step(load(folder, layout, experts_implementation="ep_ops"), tokens[rank : rank + 1])
        assert_same(got | {"loss": want["loss"]}, want | {"logits": want["logits"][rank : rank + 1]})


def test_a_checkpoint_loads_sharded(checkpoint):
    run_ranks(2, _sharded, checkpoint)


def with_values_of(model, plain):
    """``plain``, given the values of ``model``'s frozen weights."""
    for name, weight in model.named_parameters():
        if type(weight) is not torch.nn.Parameter:
            plain.get_parameter(name).requires_grad_(False).copy_(weight.dequantize())
    return plain


@pytest.mark.parametrize(("name", "format"), [("gpt_oss", "nvfp4"), ("granitemoe", "int4"), ("nemotron_h", "int8")])
def test_quantize_experts(name, format):
    model, tokens = make_model(name, "eager", **SIZES), make_tokens()
    plain = copy.deepcopy(model)
    ep_ops.quant.quantize_experts(model, format)
    assert sum(isinstance(each, quant.PackedTensor) for each in model.parameters()) == 2
    assert_same(train_step(model, tokens), train_step(with_values_of(model, plain), tokens))


def test_quantize_experts_keeps_the_registered_options(monkeypatch):
    monkeypatch.setattr(ExpertParallel, "registered", (2, None))
    quant.quantize_experts(make_model("granitemoe", "eager", **SIZES), "int4")
    assert ExpertParallel.registered == (2, None)


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_torchao_quantizes_the_experts(name, config):
    from torchao import quantization

    model, plain, tokens = make_model(name, "ep_ops"), make_model(name, "eager"), make_tokens()
    targets = quantization.FqnToConfig({r"re:.*experts\.(gate_up|down)_proj": getattr(quantization, config)()})
    quantization.quantize_(model, targets, filter_fn=None)
    assert sum(type(each).__module__.startswith("torchao") for each in model.parameters()) == 2
    assert_same(train_step(model, tokens), train_step(with_values_of(model, plain), tokens))
