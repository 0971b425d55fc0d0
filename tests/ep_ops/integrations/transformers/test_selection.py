"""A model that asks for ep_ops runs all its experts on it, or refuses by name. The models are on the meta device."""

import pathlib
import re

import pytest
import torch
import transformers
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from ep_ops.integrations.transformers import _selection
from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.transformers.tiny import make_config, make_model, make_tokens

ONE_LAYER = {"num_hidden_layers": 1}
# The module that the error names, and a config that has it.
OUTSIDE = {
    "llama4_text": ("Llama4TextMoe", ONE_LAYER),
    "llama4": ("Llama4TextMoe", {"text_config": ONE_LAYER, "vision_config": ONE_LAYER}),
    "llava": ("JetMoeMoE", {"text_config": {"model_type": "jetmoe", **ONE_LAYER}}),
    "jetmoe": ("JetMoeMoE", ONE_LAYER),
    "dbrx": ("DbrxExperts", {"n_layers": 1, "attn_config": {"rope_theta": 1e4}}),
    "doge": ("DogeCDMoE", {"is_moe": True, **ONE_LAYER}),
    "nllb-moe": ("NllbMoeExperts", {"encoder_layers": 4, "decoder_layers": 1, "num_experts": 2}),
    "switch_transformers": ("SwitchTransformersExperts", {"num_experts": 2}),
    "vitpose_backbone": ("VitPoseNaiveMoe", {"num_experts": 2, **ONE_LAYER}),
}
OWN_CLASS = {"llama4": "Llama4ForConditionalGeneration", "vitpose_backbone": "VitPoseBackbone"}


def build(name, changes, **options):
    config = transformers.AutoConfig.for_model(name, **changes)
    with torch.device("meta"):
        if name in OWN_CLASS:
            return getattr(transformers, OWN_CLASS[name])._from_config(config, **options)
        return transformers.AutoModel.from_config(config, **options)


def test_the_list_has_every_model_with_experts_outside_the_interface():
    sources = {
        path.parent.name: path.read_text("utf-8")
        for path in pathlib.Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    }
    found = {
        name
        for name, text in sources.items()
        if "@use_experts_implementation" not in text and re.search(r"\.(moe_)?num_(local_)?experts", text)
    }
    assert found == {name.replace("-", "_") for name in OUTSIDE} - {"llama4_text", "llava"}


@pytest.mark.parametrize("name", OUTSIDE)
def test_experts_outside_the_interface_are_refused(name):
    kind, changes = OUTSIDE[name]
    message = f"experts_implementation='ep_ops' cannot run .* is a {kind}.* Leave out"
    with pytest.raises(NotImplementedError, match=message):
        build(name, changes, experts_implementation="ep_ops")
    model = build(name, changes)
    before = model.get_experts_implementation()
    with pytest.raises(NotImplementedError, match=message):
        model.set_experts_implementation("ep_ops")
    assert model.get_experts_implementation() == before


def test_only_the_part_that_asks_is_checked():
    changes = OUTSIDE["llama4"][1]
    model = build("llama4", changes, experts_implementation={"vision_config": "ep_ops"})
    model.set_experts_implementation({"": "ep_ops", "vision_config": "ep_ops"})
    with pytest.raises(NotImplementedError, match="Llama4TextMoe"):
        model.set_experts_implementation({"text_config": "ep_ops"})
    with pytest.raises(NotImplementedError, match="Llama4TextMoe"):
        build("llama4", changes, experts_implementation={"text_config": "ep_ops"})


@pytest.mark.parametrize("name", ["llama", "doge", "vitpose_backbone"])
def test_a_dense_model_takes_the_option(name):
    model = build(name, ONE_LAYER, experts_implementation="ep_ops")
    model.set_experts_implementation("ep_ops")
    assert model.config._experts_implementation == "ep_ops"


def test_a_model_that_does_not_ask_is_not_searched(monkeypatch):
    monkeypatch.setattr(_selection, "_config", None)  # a search calls it for each module
    build("llama4", OUTSIDE["llama4"][1])


def test_loading_refuses_too(tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_key_value_heads": 1, "kv_channels": 8}
    transformers.JetMoeForCausalLM(transformers.JetMoeConfig(**sizes, **ONE_LAYER)).save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="JetMoeMoE"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="ep_ops")


def test_experts_that_a_quantizer_puts_in_are_refused(tmp_path, monkeypatch):
    def replace(quantizer, model, **_):  # as its own does, which needs a GPU
        model.model.layers[0].mlp.experts = transformers.integrations.Mxfp4GptOssExperts(model.config)

    monkeypatch.setattr(Mxfp4HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(Mxfp4HfQuantizer, "_process_model_before_weight_loading", replace)
    make_model("gpt_oss", "eager").save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="Mxfp4GptOssExperts"):
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, experts_implementation="ep_ops", quantization_config=transformers.Mxfp4Config()
        )


def test_a_subclass_in_another_file_switches_both_ways():
    # transformers looks for its decorator in the source of the class's module, and caches the answer on the class.
    members = {"__module__": pytest.__name__, "_can_set_experts_implementation_cached_value": None}
    model = type("Tuned", (transformers.MixtralForCausalLM,), members)(make_config("mixtral"))
    for choice in ("ep_ops", "eager"):
        model.set_experts_implementation(choice)
        with OpLog() as log:
            model(make_tokens())
        assert ("moe_forward" in log.calls) == (choice == "ep_ops")
