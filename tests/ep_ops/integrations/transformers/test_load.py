"""``from_pretrained`` on quantized safetensors checkpoints, and with ``EpOpsConfig`` on plain ones."""

import copy
import json
import sys
import warnings

import pytest
import torch
import transformers
from transformers.core_model_loading import Interleave, WeightConverter

from ep_ops import quant
from ep_ops.integrations.transformers import EpOpsConfig, _fp8
from ep_ops.integrations.transformers._checkpoints import files
from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.transformers import checkpoints, test_parallel
from tests.ep_ops.integrations.transformers.checkpoints import (
    SCHEMES,
    SIZES,
    assert_same_values,
    edit_config,
    edit_tensors,
    formats,
    load,
    write,
)
from tests.ep_ops.integrations.transformers.tiny import assert_same, make_model, make_tokens, train_step
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:ep_ops. activations and the KV cache")
V4 = {"n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 32, "o_groups": 2}
V4 |= {"o_lora_rank": 32, "mlp_layer_types": ["moe"], "layer_types": ["sliding_attention"]}
EXPERT = "model.layers.0.mlp.experts.2.up_proj"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_stays_packed_with_its_values(tmp_path, scheme, backend, monkeypatch):
    # As on an A100. The interpreter stands for an H100, whose FP8 activations test_fp8_layouts.py checks.
    monkeypatch.setattr(_fp8, "_has_fp8", lambda device: False)
    plain, model, format = write(tmp_path, scheme), load(tmp_path), SCHEMES[scheme][0]
    assert formats(model) == {format}
    assert_same_values(model, plain, scheme)
    with OpLog() as log:
        assert_same(train_step(model, make_tokens(1, 3)), train_step(plain, make_tokens(1, 3)))
    assert ("grouped_mm" if backend == "reference" else "moe_forward") in log.calls


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("mixtral", "AWQ"), ("deepseek_v3", "block FP8"), ("nemotron_h", "ModelOpt"), ("deepseek_v4", "DeepSeek-V4")],
)
def test_other_models_and_their_names(tmp_path, name, scheme):
    plain, model = write(tmp_path, scheme, name, **V4 if name == "deepseek_v4" else {}), load(tmp_path)
    assert formats(model) == {SCHEMES[scheme][0]}
    assert_same_values(model, plain)
    assert_same(train_step(model, make_tokens()), train_step(plain, make_tokens()))
    model.save_pretrained(tmp_path)
    assert_same_values(load(tmp_path), plain, SCHEMES[scheme][0])


def test_another_dtype_changes_no_packed_value_and_another_head_is_new(tmp_path):
    plain, half = write(tmp_path, "int4"), load(tmp_path, dtype=torch.bfloat16)
    assert half(make_tokens()).logits.dtype == torch.bfloat16 and {p.dtype for p in half.parameters()} == {
        torch.bfloat16
    }
    experts = half.model.layers[0].mlp.experts
    assert torch.equal(experts.down_proj.dequantize(), plain.model.layers[0].mlp.experts.down_proj)
    for kind in (transformers.AutoModelForSequenceClassification, transformers.AutoModel):
        assert_same_values(kind.from_pretrained(tmp_path, experts_implementation="ep_ops").base_model, plain.model)


def test_modelopts_own_file_and_its_unused_scales(tmp_path):
    plain = write(tmp_path, "ModelOpt")
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}), "utf-8-sig")
    with pytest.warns(UserWarning, match=r"14 scales such as .*input_scale are unused"):
        assert_same_values(load(tmp_path), plain)
    options = {"subfolder": tmp_path.name, "experts_implementation": "ep_ops"}
    assert_same_values(transformers.Qwen3MoeForCausalLM.from_pretrained(tmp_path.parent, **options), plain)
    assert_same_values(load(tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)), plain)
    (tmp_path / "hf_quant_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"hf_quant_config.json is not JSON"):
        load(tmp_path)


@pytest.mark.parametrize("options", [{}, {"quantization_config": EpOpsConfig("int4")}])
def test_scales_that_no_config_explains_are_not_dropped(tmp_path, options):
    write(tmp_path, "fp8 by tensor")
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(NotImplementedError, match=r"has .*weight_scale, but"):
        load(tmp_path, **options)


def test_the_tensors_decide_whether_a_frozen_checkpoint_is_compressed(tmp_path):
    plain = write(tmp_path, "int8 in bytes")
    edit_config(tmp_path, quantization_config=SCHEMES["int8 in bytes"][1][0] | {"quantization_status": "frozen"})
    assert_same_values(load(tmp_path), plain)
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{EXPERT}.weight": torch.ones(96, 64)}))
    with pytest.raises(NotImplementedError, match=f"has {EXPERT}.weight_scale, but"):
        load(tmp_path)


def test_other_layers_may_be_offloaded_to_disk(tmp_path):
    plain, layer = write(tmp_path / "model", "block FP8"), "model.layers.0"
    names = ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", f"{layer}.mlp"]
    places = dict.fromkeys([*names, f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"], "cpu")
    model = load(tmp_path / "model", device_map=places | {f"{layer}.self_attn": "disk"}, offload_folder=tmp_path)
    assert_same(model(make_tokens()).logits, plain(make_tokens()).logits)
    model.save_pretrained(tmp_path / "again")
    assert_same_values(load(tmp_path / "again"), plain)


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss"])
def test_experts_that_a_quantizer_has_taken_apart(tmp_path, name):
    plain, (config, quantize) = make_model(name, "eager", **SIZES), SCHEMES["AWQ"][1]
    plain.save_pretrained(tmp_path, save_original_format=False)

    def take_apart(tensors):
        for key in [key for key in tensors if checkpoints.is_expert(key)]:
            stem, _, halves = key.removesuffix("_proj").rpartition(".")
            weight, halves = plain.get_parameter(key).data, halves.split("_")
            del tensors[key]
            for expert, matrix in enumerate(weight.mT if name == "gpt_oss" else weight):
                for index, half in enumerate(halves):
                    rows = matrix[index :: len(halves)] if name == "gpt_oss" else matrix.chunk(len(halves))[index]
                    parts, rows[:] = quantize(rows)
                    tensors.update({f"{stem}.{expert}.{half}_proj.{suffix}": part for suffix, part in parts.items()})

    edit_tensors(tmp_path, take_apart)
    edit_config(tmp_path, quantization_config=config)
    assert_same_values(load(tmp_path), plain)


def test_no_switch_leaves_packed_experts_behind():
    for prepare in (quant.quantize_experts, quant.prepare_qat):
        prepare(model := make_model("mixtral", "eager", **SIZES), "int4")
        with pytest.raises(ValueError, match="only 'ep_ops' can run it"):
            model.set_experts_implementation("eager")


def test_a_layer_that_is_not_quantized_stays_plain_and_trainable(tmp_path):
    write(tmp_path, "int4", num_hidden_layers=2)
    make_model("qwen3_moe", "eager", **SIZES).save_pretrained(tmp_path / "plain")

    def mix(tensors):
        for key in [key for key in tensors if "layers.0." in key]:
            del tensors[key]
        tensors |= checkpoints.load_file(tmp_path / "plain" / "model.safetensors")

    edit_tensors(tmp_path, mix)
    model = load(tmp_path)
    assert [layer.mlp.experts.down_proj.requires_grad for layer in model.model.layers] == [True, False]
    model.save_pretrained(tmp_path / "again")
    assert_same_values(load(tmp_path / "again"), model)


def test_stacked_fp8_experts_that_lie_transposed(tmp_path):
    plain = make_model("gpt_oss", "eager", **SIZES)
    plain.save_pretrained(tmp_path)

    def quantize(tensors):
        for key in [key for key in tensors if checkpoints.is_expert(key)]:
            tensors[key], tensors[f"{key}_scale_inv"], values = checkpoints.quantize_blocks(tensors[key], (64, 32))
            plain.get_parameter(key).data.copy_(values)

    edit_tensors(tmp_path, quantize)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [64, 32]})
    assert_same_values(load(tmp_path), plain)
    assert_same(train_step(load(tmp_path), make_tokens()), train_step(checkpoints.frozen(plain), make_tokens()))


@pytest.mark.parametrize("scheme", ["int4", "block FP8"])
def test_a_model_that_does_not_ask_is_left_to_transformers(tmp_path, scheme):
    write(tmp_path, scheme)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    transformers.AutoConfig.from_pretrained(tmp_path, name="any", kind="other", original="keywords")


def test_a_model_without_experts_is_left_to_transformers(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        load(tmp_path, quantization_config=EpOpsConfig("int4"))
    edit_config(tmp_path, quantization_config={"quant_method": "unheard-of"})
    assert load(tmp_path)(make_tokens()).logits.shape == (2, 7, 64)


@pytest.mark.parametrize(
    ("scheme", "lost"),
    [
        ("int4", f"{EXPERT}.weight_scale"),
        ("int4", f"{EXPERT}.weight_shape"),
        ("int4, zero point", f"{EXPERT}.weight_zero_point"),
        ("int4", "model.layers.0.self_attn.q_proj.weight_scale"),
        ("int4", "model.norm.weight"),
        ("int4", "lm_head.weight"),
        ("nvfp4", f"{EXPERT}.weight_global_scale"),
        ("ModelOpt", f"{EXPERT}.weight_scale_2"),
        ("block FP8", f"{EXPERT}.weight_scale_inv"),
        ("block FP8", f"{EXPERT}.weight"),
        ("GPTQ", f"{EXPERT}.qzeros"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, scheme, lost):
    write(tmp_path, scheme)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(lost))
    with pytest.raises(ValueError, match=f"The checkpoint has (no|nothing for) {lost}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("experts.3.", "no .*experts.3.down_proj"),
        ("up_proj", "no tensor that matches .*up_proj"),
        ("experts", "down_proj"),
    ],
)
def test_missing_experts_are_named(tmp_path, part, message):
    write(tmp_path, "int4")
    edit_tensors(tmp_path, lambda tensors: [tensors.pop(key) for key in list(tensors) if part in key])
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("kept", [0, 0.01, 0.99])
def test_a_truncated_shard_is_named(tmp_path, kept):
    write(tmp_path, "int4")
    load(tmp_path).save_pretrained(tmp_path, max_shard_size="40KB")
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[: int(shard.stat().st_size * kept)])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        load(tmp_path)
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        load(tmp_path)


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("int4", {"quant_method": "unheard-of"}, "quant_method 'unheard-of'"),
        ("int4", {"transform_config": {"config_groups": {"R4": {}}}}, "transform_config"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("int4", {"format": "marlin-24", "config_groups": {"a": {"targets": ["Linear"], "weights": {}}}}, "marlin-24"),
        ("ModelOpt", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("GPTQ", {"bits": 3}, "bits=3"),
        ("GPTQ", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("GPTQ", {"checkpoint_format": "gptq_v2"}, "sym=True .* zero points differ"),
        ("AWQ", {"version": "gemv"}, "'gemv'"),
        ("AWQ", {"group_size": 16}, r"proj.weight. Its scales have shape \(\d+, [23]\)"),
    ],
)
def test_a_scheme_that_cannot_be_read_is_named(tmp_path, scheme, changes, message):
    write(tmp_path, scheme)
    edit_config(tmp_path, quantization_config=SCHEMES[scheme][1][0] | changes)
    with pytest.raises((NotImplementedError, ValueError), match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("scheme", "added", "message"),
    [
        ("GPTQ", {"g_idx": torch.arange(64, dtype=torch.int32) % 2}, f"{EXPERT}.weight. Its g_idx .* desc_act"),
        ("ModelOpt", {"pre_quant_scale": torch.ones(64)}, f"{EXPERT}.pre_quant_scale belongs"),
        ("block FP8", {"weight": torch.ones(96, 64).to(torch.float8_e5m2)}, f"{EXPERT}.weight. .*float8_e5m2"),
        ("int4", {"weight_zero_point": torch.zeros(12, 2, dtype=torch.int32)}, f"{EXPERT}.weight is .* one format"),
    ],
)
def test_a_tensor_that_cannot_be_honoured_is_named(tmp_path, scheme, added, message):
    write(tmp_path, scheme)
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{EXPERT}.{key}": part for key, part in added.items()}))
    with pytest.raises(NotImplementedError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe"])
def test_the_disk_is_asked_ahead_for_exactly_the_experts_bytes(tmp_path, monkeypatch, name):
    make_model(name, "eager", **SIZES).save_pretrained(tmp_path)
    asked, path = [], tmp_path / "model.safetensors"
    monkeypatch.setattr("os.posix_fadvise", lambda _, start, size, advice: asked.append(slice(start, start + size)))
    load(tmp_path, quantization_config=EpOpsConfig("int4"))
    got = torch.frombuffer(bytearray().join(path.read_bytes()[each] for each in asked), dtype=torch.float32)
    want = [weight.flatten() for key, weight in load(tmp_path).named_parameters() if checkpoints.is_expert(key)]
    assert torch.equal(got.sort().values, torch.cat(want).sort().values)


def test_a_config_that_does_not_fit_the_files_is_named(tmp_path):
    write(tmp_path, "int4")
    with pytest.raises(ValueError, match=r"has shape \(96, 64\), but the config gives \(32, 64\)"):
        load(tmp_path, moe_intermediate_size=32)
    with pytest.raises(ValueError, match=r"has 4 experts for .*, but the config has 2"):
        load(tmp_path, num_local_experts=2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {"format": "nvfp4"}),
        ("mixtral", {"format": "int4", "block": 16, "zero_point": True}),
        ("granitemoe", {"format": "nf4"}),
        ("gpt_oss", {"format": "fp8", "block": 32}),
        ("nemotron_h", {"format": "int8"}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packing_while_loading_equals_packing_afterwards(tmp_path, name, options, dtype, capsys):
    make_model(name, "eager", **dict.fromkeys(SIZES, 64)).save_pretrained(tmp_path)
    kind = transformers.AutoModelForCausalLM
    model = kind.from_pretrained(tmp_path, quantization_config=EpOpsConfig(**options), dtype=dtype)
    assert "Loading experts" in capsys.readouterr().err
    later = kind.from_pretrained(tmp_path, dtype=dtype)
    before = later.get_memory_footprint()
    quant.quantize_experts(later, **options)
    assert_same_values(model, later)
    assert torch.equal(model(make_tokens(), use_cache=False).logits, later(make_tokens(), use_cache=False).logits)
    held = [part for each in model.parameters() for part in parts_of(each)] + list(model.buffers())
    assert model.get_memory_footprint() == later.get_memory_footprint() == sum(part.nbytes for part in held) < before


def parts_of(weight):
    is_packed = isinstance(weight, quant.PackedTensor)
    return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]] if is_packed else [weight]


def test_a_format_rounds_another_one_again_and_leaves_its_own_alone(tmp_path):
    plain = write(tmp_path, "int4, zero point")
    for options in ({}, {"block": 32, "zero_point": True}):
        assert_same_values(load(tmp_path, quantization_config=EpOpsConfig("int4", **options)), plain)
    quant.quantize_experts(plain, "mxfp4")
    assert_same_values(load(tmp_path, quantization_config=EpOpsConfig("mxfp4")), plain)


def test_experts_that_need_another_conversion_are_packed_after_loading(tmp_path):
    plain = make_model("granitemoe", "eager", **SIZES)
    plain.save_pretrained(tmp_path, save_original_format=False)
    converter = WeightConverter("experts.gate_up_proj", "experts.gate_up_proj", [Interleave(dim=1)])
    with pytest.MonkeyPatch.context() as patch:
        mappings = sys.modules["transformers.conversion_mapping"]
        patch.setattr(mappings, "get_checkpoint_conversion_mapping", lambda _: [copy.deepcopy(converter)])
        with pytest.warns(UserWarning, match="gate_up_proj cannot be read expert by expert"):
            model = load(tmp_path, quantization_config=EpOpsConfig("int4"))
        quant.quantize_experts(plain := load(tmp_path), "int4")
    assert_same_values(model, plain)


def test_options_that_cannot_work_are_refused(tmp_path):
    make_model("qwen3_moe", "eager").save_pretrained(tmp_path)
    for make, message in (
        (lambda: EpOpsConfig("int5"), "format is 'int5'"),
        (lambda: EpOpsConfig(block=32), "need a format"),
        (lambda: EpOpsConfig(experts_device="meta"), "use 'cpu'"),
        (lambda: load(tmp_path, quantization_config=EpOpsConfig("int4")), "gate_up_proj has 100 input features"),
        (lambda: load(tmp_path, quantization_config=EpOpsConfig(experts_device="cpu")), "Give a format too"),
        (lambda: load(tmp_path, quantization_config=EpOpsConfig("int8"), experts_implementation="eager"), "'eager'"),
        (lambda: load(tmp_path, quantization_config=EpOpsConfig("int8"), device_map={"": "disk"}), "offloads"),
    ):
        with pytest.raises(ValueError, match=message):
            make()


def _sharded(rank, folder):
    tokens, read, original = make_tokens(2, 7), [], files.Entry.read

    def recording(entry, expert=None, meta=False):
        if not meta and not entry.key.endswith("_shape") and (".experts." in entry.key or "_linear" in entry.key):
            read.append(int(entry.key.split(".")[5]) if expert is None else expert)
        return original(entry, expert, meta)

    files.Entry.read = recording
    warnings.filterwarnings("ignore", "ep_ops: (load this nvfp4|compressed-tensors)")  # test_save.py expects these
    for name, options in (("nvfp4", {}), ("granite", {"quantization_config": EpOpsConfig("nf4")})):
        whole = load(folder / name, **options)
        want = train_step(whole, tokens)
        for layout in (
            test_parallel.ONE_BATCH,
            test_parallel.OWN_BATCHES,
            {"fsdp_size": 2, "ep_implementation": "auto"},
        ):
            read.clear()
            model = test_parallel.load(folder / name, layout, experts_implementation="ep_ops", **options)
            assert set(read) == {2 * rank, 2 * rank + 1}
            own = slice(None) if layout is test_parallel.ONE_BATCH else slice(rank, rank + 1)
            got = train_step(model, tokens[own])
            assert_same(got | {"loss": want["loss"]}, want | {"logits": want["logits"][own]})
            model.save_pretrained(folder / "again")
            assert_same_values(load(folder / "again"), whole, name)
            torch.distributed.barrier()

    stage = test_parallel.load(folder / "two layers", {"pp_size": 2}, experts_implementation="ep_ops")
    whole = checkpoints.values(load(folder / "two layers"))
    own = {name: value for name, value in checkpoints.values(stage).items() if checkpoints.is_expert(name)}
    assert len(own) == 2 and all(f"layers.{rank}." in name and torch.equal(own[name], whole[name]) for name in own)


def test_a_rank_reads_only_its_own_experts_and_all_save_together(tmp_path):
    write(tmp_path / "nvfp4", "nvfp4")
    make_model("granitemoe", "eager", **dict.fromkeys(SIZES, 64)).save_pretrained(tmp_path / "granite")
    write(tmp_path / "two layers", "int4", num_hidden_layers=2)
    run_ranks(2, _sharded, tmp_path)
