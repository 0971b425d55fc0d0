"""GGUF files, which the gguf library writes and dequantizes here. Their names and arrangement are llama.cpp's."""

import re

import gguf
import numpy as np
import pytest
import torch
import transformers

from ep_ops.integrations.transformers import EpOpsConfig
from ep_ops.integrations.transformers._checkpoints import ggml
from tests.ep_ops.integrations.transformers.checkpoints import assert_same_values, formats, frozen, load
from tests.ep_ops.integrations.transformers.tiny import assert_same, make_model, make_tokens, train_step

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.05}
SIZES |= {"moe_intermediate_size": 256, "norm_topk_prob": True}
ARCHITECTURES = {"qwen3_moe": "qwen3moe", "mixtral": "llama", "gpt_oss": "gpt-oss", "qwen3_5_moe_text": "qwen35moe"}
QWEN3_5 = {"num_experts": 4, "shared_expert_intermediate_size": 32, "layer_types": ["full_attention"]}
POST_NORM = ("gpt_oss", "qwen3_5_moe_text")
NAMES = {
    r"model\.layers": "blk",
    r"model\.embed_tokens": "token_embd",
    r"model\.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"self_attn\.(._norm)": r"attn_\1",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp\.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.(gate|router)": "ffn_gate_inp",
    r"mlp\.experts\.(\w+)_proj_bias": r"ffn_\1_exps.bias",
    r"mlp\.experts\.(\w+)_proj": r"ffn_\1_exps.weight",
}
# The library cannot quantize to these, so they get random bytes, but for the fp16 numbers at these places.
RANDOM = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "IQ4_XS": (0,), "IQ4_NL": (0,), "Q2_K": (80, 82)}


def quantized(weight, kind):
    """The stored array, and its values."""
    qtype, random = gguf.GGMLQuantizationType[kind], np.random.default_rng(int(torch.randint(2**30, ())))
    if kind in RANDOM:
        count, size = gguf.GGML_QUANT_SIZES[qtype]
        raw = random.integers(256, size=(*weight.shape[:-1], weight.shape[-1] // count, size), dtype=np.uint8)
        for at in RANDOM[kind]:
            raw[..., at : at + 2] = (random.random((*raw.shape[:-1], 1)) * 1e-4).astype(np.float16).view(np.uint8)
        raw = raw.reshape(*weight.shape[:-1], -1)
    else:
        raw = gguf.quantize(weight.contiguous().numpy(), qtype)
    return raw, torch.from_numpy(gguf.dequantize(raw, qtype))


def stored_views(model):
    """Each tensor of the file as a view of the model's weight."""
    is_gpt_oss = model.config.model_type == "gpt_oss"
    for name, weight in model.state_dict().items():
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)
        name = name.replace("ffn_norm", "post_attention_norm") if model.config.model_type in POST_NORM else name
        weight = weight.mT if is_gpt_oss and weight.dim() == 3 else weight
        if "gate_up" not in name:
            yield name, weight
            continue
        halves = (weight[:, ::2], weight[:, 1::2]) if is_gpt_oss else weight.chunk(2, 1)
        yield from zip((name.replace("gate_up", half) for half in ("gate", "up")), halves, strict=True)


def write(folder, kinds, name="qwen3_moe", without=None, **options):
    """``kinds`` are the types of gate, up and down. Returns the dequantized model."""
    model = frozen(make_model(name, "eager", **SIZES | (QWEN3_5 if "3_5" in name else {})))
    config, writer = model.config, gguf.GGUFWriter(folder / "model.gguf", ARCHITECTURES[name], **options)
    writer.add_block_count(1)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_expert_feed_forward_length(256)
    writer.add_head_count(2)
    writer.add_head_count_kv(2)
    writer.add_key_length(32)
    writer.add_expert_count(4)
    writer.add_expert_used_count(2)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    of_experts = {f"ffn_{half}_exps.weight": kind for half, kind in zip(("gate", "up", "down"), kinds, strict=True)}
    for key, weight in stored_views(model):
        kind = of_experts.get(key.split(".", 2)[-1], "Q8_0" if re.search(r"attn_[qkv]\.weight", key) else "F32")
        raw, values = quantized(weight, kind)
        weight.copy_(values)
        if name == "mixtral" and re.search(r"attn_[qk]\.", key):  # a head's two halves of rows are interleaved
            raw = raw.reshape(2, 2, 16, -1).swapaxes(1, 2).reshape(raw.shape)
        if "3_5" in name and "norm" in key:  # this model adds one to its norms' weights, and the file has the sum
            raw = raw + 1
        if key != without:
            writer.add_tensor(key, raw, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def load_file(folder, file="model.gguf", **options):
    return load(folder, gguf_file=file, **options)


@pytest.mark.parametrize("kind", ggml.TYPES)
def test_each_type_stays_packed_with_its_values(tmp_path, kind):
    plain, model = write(tmp_path, [kind] * 3), load_file(tmp_path)
    assert formats(model) == {ggml.TYPES[kind][0]}
    assert_same_values(model, plain)
    assert_same(train_step(model, make_tokens()), train_step(plain, make_tokens()))
    model.save_pretrained(tmp_path / "again")
    assert_same_values(load(tmp_path / "again"), plain)


@pytest.mark.parametrize(("first", "down"), [("Q4_K", "Q6_K"), ("IQ4_XS", "Q5_K"), ("Q4_0", "Q8_0"), ("MXFP4", "F16")])
def test_two_types_in_a_layer_on_every_backend(tmp_path, first, down, backend):
    plain, model = write(tmp_path, [first, first, down]), frozen(load_file(tmp_path))
    with torch.no_grad():
        assert_same(model(make_tokens(1, 1)).logits, plain(make_tokens(1, 1)).logits)


def test_a_block_may_have_an_offset_and_no_scale():
    raw, _ = quantized(torch.empty(4, 256), "Q4_K")
    raw[:, :2] = 0
    values = torch.from_numpy(gguf.dequantize(raw, gguf.GGMLQuantizationType.Q4_K))
    assert values.any() and torch.equal(ggml.decode(torch.from_numpy(raw)[:, None], "Q4_K").dequantize()[0], values)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "qwen3_5_moe_text"])
def test_models_that_llama_cpp_rearranges(tmp_path, name):
    plain = write(tmp_path, ["MXFP4"] * 3, name)
    assert_same_values(load_file(tmp_path, config=plain.config), plain)
    if name == "mixtral":
        with pytest.raises(ValueError, match=r"has experts, but LlamaForCausalLM has none. Pass .* config="):
            load_file(tmp_path)


def test_a_model_in_several_files(tmp_path):
    plain = write(tmp_path, ["Q4_0"] * 3, split_max_tensors=5)
    first, *_, last = sorted(tmp_path.iterdir())
    assert_same_values(load_file(tmp_path, first.name), plain)
    last.unlink()
    with pytest.raises(FileNotFoundError, match=last.name):
        load_file(tmp_path, first.name)


def test_another_format_and_a_model_that_does_not_ask(tmp_path):
    plain = write(tmp_path, ["Q8_0"] * 3)
    assert formats(load_file(tmp_path, quantization_config=EpOpsConfig("nf4"))) == {"nf4"}
    kind, options = transformers.Qwen3MoeForSequenceClassification, {"experts_implementation": "ep_ops"}
    assert_same_values(kind.from_pretrained(tmp_path, gguf_file="model.gguf", **options).model, plain.model)
    assert_same_values(load_file(tmp_path, config=plain.config, experts_implementation="eager"), plain)
    assert_same_values(
        load_file(tmp_path, config=plain.config, quantization_config=transformers.GgufConfig(dequantize=True)), plain
    )


@pytest.mark.parametrize(
    ("kinds", "without", "message"),
    [
        (["Q2_K"] * 3, None, r"ffn_gate_exps.weight is Q2_K"),
        (["Q4_K", "Q5_K", "Q4_K"], None, r"ffn_up_exps.weight is uint5 .* one format"),
        (["Q4_0"] * 3, "blk.0.ffn_up_exps.weight", r"has no tensor blk.0.ffn_up_exps.weight"),
        (["Q4_0"] * 3, "blk.0.attn_k.weight", r"nothing for model.layers.0.self_attn.k_proj.weight"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, kinds, without, message):
    write(tmp_path, kinds, without=without)
    with pytest.raises((NotImplementedError, ValueError), match=message):
        load_file(tmp_path)


@pytest.mark.parametrize("kept", [0, 2e-4, 0.5, 0.9999])
@pytest.mark.parametrize("has_config", [False, True])
def test_a_truncated_file_is_named(tmp_path, kept, has_config):
    config, path = write(tmp_path, ["Q4_0"] * 3).config, tmp_path / "model.gguf"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=r"model.gguf .* truncated"):
        load_file(tmp_path, **{"config": config} if has_config else {})
