"""``save_pretrained`` of packed experts: what loads again, what other readers make of it, and interruptions."""

import itertools
import json
import os
import pathlib
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file

from ep_ops import quant
from ep_ops.integrations.transformers._checkpoints import save
from ep_ops.meta.packing import FORMATS
from tests.ep_ops.integrations.transformers.checkpoints import (
    SCHEMES,
    SIZES,
    assert_same_values,
    edit_config,
    edit_tensors,
    formats,
    load,
    values,
    write,
)
from tests.ep_ops.integrations.transformers.tiny import make_model, make_tokens

pytestmark = pytest.mark.filterwarnings("ignore:ep_ops. activations and the KV cache")
FIXTURE = pathlib.Path(__file__).parents[3] / "fixtures" / "checkpoint_format_1"


def packed(format, name="qwen3_moe", dtype=torch.float32, **options):
    model = make_model(name, "eager", **SIZES | {"intermediate_size": 128, "moe_intermediate_size": 128})
    quant.quantize_experts(model.to(dtype), format, **options)
    return model


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "gpt_oss"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_loads_again(tmp_path, name, format, recwarn):
    model = packed(format, name)
    model.save_pretrained(tmp_path)
    warned = " ".join(str(each.message) for each in recwarn)
    again = load(tmp_path)
    assert formats(again) == {format} and again.get_memory_footprint() <= 1.1 * model.get_memory_footprint()
    assert_same_values(again, model, format)
    has_scheme = name == "mixtral" and format in ("int4", "int8", "fp8", "mxfp8", "mxfp4", "nvfp4")
    method = "compressed-tensors" if has_scheme else "mxfp4" if (name, format) == ("gpt_oss", "mxfp4") else None
    assert quantization_of(tmp_path).get("quant_method") == method
    assert ("only ep_ops loads" in warned) == (method is None)
    assert ("misreads" in warned) == (has_scheme and format == "nvfp4")
    assert not hasattr(model.config, "quantization_config") and not hasattr(again.config, "quantization_config")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_reads_what_was_loaded_in_any_scheme(tmp_path, scheme):
    plain, format = write(tmp_path, scheme), SCHEMES[scheme][0]
    load(tmp_path).save_pretrained(tmp_path)
    assert_same_values(load(tmp_path), plain, format)
    if "short" in scheme:  # the two weights then have different blocks
        assert "ep_ops_version" in quantization_of(tmp_path)
        return
    (group,) = QuantizationConfig.model_validate(quantization_of(tmp_path)).config_groups.values()
    prefix, stored = "model.layers.0.mlp.experts.1.up_proj.", load_file(tmp_path / "model.safetensors")
    parts = {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)}
    got = BaseCompressor.get_value_from_registry(group.format).decompress(parts, group)["weight"]
    want = plain.model.layers[0].mlp.experts.gate_up_proj[1, 96:]
    torch.testing.assert_close(got, want.to(got.dtype), rtol=2**-7 if format == "nvfp4" else 0, atol=0)
    assert (group.input_activations is not None) == (scheme in ("fp8 by row", "block FP8", "MXFP8"))


def test_transformers_alone_reads_int4_and_refuses_our_own_layout(tmp_path):
    models = {name: packed("int4", name) for name in ("qwen3_moe", "mixtral")}
    models["half"] = packed("int4", dtype=torch.bfloat16, block=16)
    models["widened"] = packed("int4", dtype=torch.bfloat16).float()
    for name, model in {**models, "own": packed("nf4")}.items():
        model.save_pretrained(tmp_path / name, max_shard_size="50KB")
    program = """
import sys, torch, transformers
for name in sys.argv[1:]:
    torch.save(transformers.AutoModelForCausalLM.from_pretrained(name).state_dict(), f"{name}.pt")
    assert "ep_ops" not in sys.modules
"""
    run = subprocess.run([sys.executable, "-c", program, *models, "own"], cwd=tmp_path, capture_output=True, text=True)
    assert "has no `quant_method`" in run.stderr
    for name, model in models.items():
        want = {key: value.to(model.dtype) for key, value in values(model).items()}
        torch.testing.assert_close(torch.load(tmp_path / f"{name}.pt"), want, rtol=0, atol=0)


def test_format_1_loads_for_ever_and_a_later_one_is_refused(tmp_path):
    """``tests/fixtures/write_checkpoint.py`` wrote it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURE)
    assert formats(model) == set(FORMATS)
    torch.testing.assert_close(values(model), load_file(FIXTURE / "values.bin"), rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=quantization_of(tmp_path) | {"ep_ops_version": 2})
    with pytest.raises(ValueError, match=r"stored in format 2, .* Upgrade ep_ops"):
        load(tmp_path)


def test_our_layout_names_a_missing_part(tmp_path):
    packed("nvfp4", "granitemoe").save_pretrained(tmp_path)
    edit_tensors(
        tmp_path, lambda tensors: tensors.pop("model.layers.0.block_sparse_moe.experts.down_proj_expert_scale")
    )
    with pytest.raises(ValueError, match=r"has no .*down_proj_expert_scale"):
        load(tmp_path)


@pytest.mark.parametrize("sizes", [("50KB", "50KB"), ("1GB", "50KB"), ("50KB", "1GB")])
def test_an_interrupted_save_leaves_the_old_model_or_nothing_that_loads(tmp_path, sizes):
    old, new = packed("int4"), packed("int4")
    for weight in new.parameters():  # so the two have the same files and config, but no value in common
        getattr(weight, "scale", weight).data.mul_(2)
    outcomes = []
    for allowed in itertools.count():
        old.save_pretrained(tmp_path, max_shard_size=sizes[0])
        (tmp_path / "notes.txt").write_text("mine")
        calls = itertools.count()

        def failing(function, allowed=allowed, calls=calls):
            def run(*args, **options):
                if next(calls) == allowed:
                    raise KeyboardInterrupt
                return function(*args, **options)

            return run

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in ((save, "save_file"), (pathlib.Path, "unlink"), (pathlib.Path, "replace")):
                patch.setattr(owner, name, failing(getattr(owner, name)))
            try:
                new.save_pretrained(tmp_path, max_shard_size=sizes[1])
                break
            except KeyboardInterrupt:
                outcomes.append((tmp_path / "config.json").exists())
        if outcomes[-1]:
            assert_same_values(load(tmp_path), old)
        else:  # the new files are all there, though not yet in their place
            assert (tmp_path / ".saving" / "config.json").exists()
            with pytest.raises((OSError, ValueError)):
                load(tmp_path)
    assert outcomes[0] and not outcomes[-1]
    assert_same_values(load(tmp_path), new)
    weights = [name for name in os.listdir(tmp_path) if "safetensors" in name]
    assert {*os.listdir(tmp_path)} - {*weights} == {"config.json", "generation_config.json", "notes.txt"}
    assert (weights == ["model.safetensors"]) == (sizes[1] == "1GB")


def test_options_and_tied_weights(tmp_path):
    model = make_model("qwen3_moe", "eager", tie_word_embeddings=True, num_hidden_layers=2, **SIZES)
    model.model.layers[1].mlp.experts = model.model.layers[0].mlp.experts
    quant.quantize_experts(model, "int4")
    model.save_pretrained(tmp_path, variant="small", max_shard_size="50KB")
    again = load(tmp_path, variant="small")
    assert_same_values(again, model)
    assert again.lm_head.weight is again.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "other rank", is_main_process=False)
    assert not (tmp_path / "other rank").exists()
    with mock.patch.object(type(model), "push_to_hub") as push:
        model.save_pretrained(tmp_path / "name", push_to_hub=True, private=True)
    push.assert_called_once_with("name", token=None, private=True)
    with pytest.raises(NotImplementedError, match="distributed_checkpoint=True"):
        model.save_pretrained(tmp_path, distributed_checkpoint=True)


@pytest.mark.parametrize("format", ["int4", "nf4"])
def test_trainer_saves_and_resumes_without_adapters(tmp_path, format):
    data = [{"input_ids": row, "labels": row} for row in make_tokens(8)]

    def train(model, folder, resume=None):
        options = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 0.01}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **options)
        transformers.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=resume)
        return model

    trained = train(packed(format), tmp_path / "first")
    assert not torch.equal(trained.lm_head.weight, packed(format).lm_head.weight)
    assert_same_values(load(tmp_path / "first" / "checkpoint-2"), trained)
    assert_same_values(train(packed(format), tmp_path / "second", str(tmp_path / "first" / "checkpoint-1")), trained)
