"""Which rows an FP8 checkpoint's scales belong to, for every width relative to the block."""

import contextlib
import copy
import json
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from ep_ops import fp8
from ep_ops.integrations.transformers import _experts, _fp8
from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.transformers import test_experts
from tests.ep_ops.integrations.transformers.test_fp8 import (
    ACTIVATION_ERROR,
    WIDTH,
    experts_of,
    make_pair,
    quantize_blocks,
    step,
)
from tests.ep_ops.integrations.transformers.tiny import assert_same, make_model
from tests.support.oracle import relative_error

pytestmark = pytest.mark.filterwarnings("error:ep_ops")
DENSE = ["lm_head", "model.layers.0.self_attn"]


def unknown_layout():
    return pytest.raises(ValueError, match=r"fit both .* set gate_up_quantized_apart")


def assert_reads_as_plain(model, plain):
    experts = experts_of(model)
    for name in ("gate_up_proj", "down_proj"):
        weight = _experts._projection(experts, name, torch.float32)[0]
        assert weight.qdata.data_ptr() == getattr(experts, name).data_ptr()
        assert torch.equal(weight.dequantize(), getattr(experts_of(plain), name))
    assert_computes_as_plain(experts, plain)


def assert_computes_as_plain(experts, plain, forward=None):
    """The oracle rounds the activations as the recipe does, which leaves only the order of the sums."""
    columns = (experts.block_size or (-1, -1))[1]
    oracle = copy.deepcopy(plain)
    oracle.set_experts_implementation("batched_mm")  # its loop has the gate written in
    oracle, gate = experts_of(oracle), experts_of(plain)._apply_gate

    def rounded(rows):
        block = (1, columns if columns in (-1, 32) else 128)
        return rows + (fp8.quantize(rows.detach(), block, pow2_scale=columns == 32).dequantize() - rows.detach())

    if experts.down_proj.element_size() == 1:
        oracle._apply_gate = lambda gate_up: rounded(gate(gate_up))
    oracle.register_forward_pre_hook(lambda _, args: (rounded(args[0]), *args[1:]))
    (y, dx, _), (want_y, want_dx, _) = step(experts if forward is None else forward), step(oracle)
    assert relative_error(y, want_y) < 5e-3
    assert relative_error(dx, want_dx) < ACTIVATION_ERROR


@pytest.mark.parametrize(
    ("hidden", "block", "doubtful"),
    [
        *((hidden, (128, 128), False) for hidden in (20, 64, 128, 129, 160, 192, 320)),
        *((hidden, (128, 128), True) for hidden in (65, 96, 224)),
        (96, (64, 128), False),
        (112, (64, 128), True),
        (192, (128, 32), False),
        (96, (1, 32), False),
        (96, None, False),
    ],
    ids=str,
)
def test_gate_and_up_quantized_apart(hidden, block, doubtful):
    model, plain = make_pair(hidden, weight_block_size=block)
    if doubtful:
        with unknown_layout():
            step(experts_of(model))
        model.config.gate_up_quantized_apart = True
    assert_reads_as_plain(model, plain)


@pytest.mark.parametrize(("hidden", "block"), [(20, 128), (64, 128), (160, 128), (192, 128), (320, 128), (96, None)])
def test_gate_and_up_quantized_together(hidden, block):
    assert_reads_as_plain(*make_pair(hidden, apart=False, weight_block_size=block and (block, block)))


def test_a_scale_for_each_row_leaves_no_doubt():
    model, plain = make_pair(96, apart=False)
    scale = experts_of(model).gate_up_proj_scale_inv
    scale.data = scale.data.repeat_interleave(128, 1)[:, :192]
    assert_reads_as_plain(model, plain)


def test_scales_that_fit_no_reading_are_refused():
    experts = experts_of(make_pair(192)[0])
    experts.gate_up_proj_scale_inv.data = torch.ones(4, 5, 2)
    with pytest.raises(ValueError, match=r"gate_up_proj_scale_inv has 5 .* 384 .* 3.* 4"):
        step(experts)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_every_backend(backend, scale_fmt):
    model, plain = make_pair(192, scale_fmt=scale_fmt)
    assert _experts._projection(experts_of(model), "gate_up_proj", torch.float32)[0].pow2_scale == (
        scale_fmt != "float"
    )
    assert_reads_as_plain(model, plain)


@pytest.mark.parametrize(("hidden", "dynamic"), [(96, True), (192, False)])
def test_compiles_whole(hidden, dynamic):
    model, plain = make_pair(hidden, apart=hidden != 96)
    compiled = torch.compile(experts_of(model), fullgraph=True, backend="aot_eager", dynamic=dynamic)
    model.config.gate_up_quantized_apart = hidden != 96
    assert_computes_as_plain(experts_of(model), plain, compiled)


@pytest.mark.slow
def test_inductor_repeats_ue8m0_scales():
    model, plain = make_pair(192, scale_fmt="ue8m0")
    assert_computes_as_plain(experts_of(model), plain, torch.compile(experts_of(model), fullgraph=True))


@pytest.mark.parametrize(("name", "doubtful"), [("OpenAIPrivacyFilterExperts", True), ("GptOssExperts", False)])
def test_transposed_and_biased_experts(name, doubtful):
    """With F = 20 and blocks of 32 both readings have two scales, but interleaved rows cannot be quantized apart."""
    experts, plain = test_experts.make_experts(name), test_experts.make_experts(name)
    plain.load_state_dict(experts.state_dict())
    experts.block_size, experts.activation_scheme = (64, 32), "dynamic"
    for key in ("gate_up_proj", "down_proj"):
        weight = getattr(plain, key).data
        weight *= torch.linspace(0.3, 2, weight.shape[2])
        qdata, scale, values = quantize_blocks(weight, (64, 32))
        setattr(experts, key, torch.nn.Parameter(qdata))
        setattr(experts, f"{key}_scale_inv", scale)
        weight.copy_(values)
    x, (scores, ids) = torch.randn(9, 100), torch.rand(9, 5).topk(2)
    experts.config._experts_implementation, plain.config._experts_implementation = "ep_ops", "eager"
    if doubtful:
        with unknown_layout():
            experts(x, ids, scores)
        experts.config.gate_up_quantized_apart = False
    assert torch.equal(_experts._projection(experts, "gate_up_proj", x.dtype)[0].dequantize(), plain.gate_up_proj.mT)
    assert relative_error(experts(x, ids, scores), plain(x, ids, scores)) < ACTIVATION_ERROR


def load(folder, **options):
    """transformers' real loader, less the look for a GPU that makes it dequantize."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def save(folder, hidden, name="qwen3_moe", apart=True):
    sizes = {"hidden_size": WIDTH, "intermediate_size" if name == "mixtral" else "moe_intermediate_size": hidden}
    make_model(name, "eager", **sizes).save_pretrained(folder, save_original_format=apart)


def save_quantized(folder, hidden, name="qwen3_moe", apart=True, **options):
    """Returns the model with the dequantized weights."""
    save(folder, hidden, name, apart)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    values, quantization = dict(stored), transformers.FineGrainedFP8Config(modules_to_not_convert=DENSE, **options)
    for key in [key for key in stored if ".experts." in key]:
        weight = stored[key] * torch.linspace(0.1, 0.5, stored[key].shape[-2])[:, None]
        stored[key], stored[f"{key}_scale_inv"], values[key] = quantize_blocks(weight, (128, 128), **options)
    safetensors.torch.save_file(values, folder / "model.safetensors")
    plain = load(folder, experts_implementation="eager")
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization.to_dict()}
    (folder / "config.json").write_text(json.dumps(config))
    return plain


@pytest.mark.parametrize(
    ("hidden", "name", "apart", "scale_fmt"),
    [
        (96, "qwen3_moe", True, "float"),
        (96, "qwen3_moe", False, "float"),
        (96, "mixtral", True, "ue8m0"),  # whose stored names differ
        (192, "qwen3_moe", True, "float"),  # with a row of scales more than the loader expects
        (64, "qwen3_moe", False, "float"),  # with one fewer
    ],
)
def test_a_checkpoint_is_read_in_its_own_layout(tmp_path, hidden, name, apart, scale_fmt):
    plain = save_quantized(tmp_path, hidden, name, apart, scale_fmt=scale_fmt)
    model = load(tmp_path, experts_implementation="ep_ops")
    assert_packed_as_plain(model, plain)
    for original in (True, False):
        with pytest.warns(UserWarning, match="only ep_ops loads") if original else contextlib.nullcontext():
            model.save_pretrained(tmp_path / f"{original}", save_original_format=original)
        assert_packed_as_plain(load(tmp_path / f"{original}", experts_implementation="ep_ops"), plain)


@pytest.mark.parametrize(("hidden", "scale_fmt"), [(128, "float"), (192, "ue8m0")])
def test_with_fp8_instructions_a_checkpoints_activations_are_cast_too(tmp_path, monkeypatch, hidden, scale_fmt):
    plain = save_quantized(tmp_path, hidden, scale_fmt=scale_fmt)
    monkeypatch.setattr(_fp8, "_has_fp8", lambda device: True)
    for _ in range(2):
        model = load(tmp_path, experts_implementation="ep_ops")
        compiled = torch.compile(experts_of(model), fullgraph=True, backend="aot_eager")
        for forward in (experts_of(model), compiled):
            assert 0.01 < relative_error(step(forward)[0], step(experts_of(plain))[0]) < ACTIVATION_ERROR
        model.save_pretrained(tmp_path, save_original_format=hidden == 128)


def assert_packed_as_plain(model, plain):
    for name in ("gate_up_proj", "down_proj"):
        weight = getattr(experts_of(model), name)
        assert weight.format == "fp8" and torch.equal(weight.dequantize(), getattr(experts_of(plain), name))
    assert_same(step(experts_of(model)), step(experts_of(plain)))


@pytest.mark.parametrize(("hidden", "config"), [(192, {}), (96, {"gate_up_quantized_apart": True})])
def test_gate_and_up_that_were_quantized_apart_and_saved_as_one(tmp_path, hidden, config):
    model, plain = make_pair(hidden)
    model.config.update({"quantization_config": {"quant_method": "fp8"}, **config})
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_packed_as_plain(load(tmp_path, experts_implementation="ep_ops"), plain)


def test_no_switch_misreads_the_scales(tmp_path):
    model, _ = make_pair(96)
    model.config.gate_up_quantized_apart = True
    with pytest.raises(ValueError, match="'grouped_mm' would misread"):
        model.set_experts_implementation("grouped_mm")
    save_quantized(tmp_path, 96)
    model = load(tmp_path)
    assert not hasattr(model.config, "gate_up_quantized_apart")
    model.set_experts_implementation("ep_ops")
    with unknown_layout():
        step(experts_of(model))


@pytest.mark.parametrize(("hidden", "apart"), [(192, True), (96, False), (128, False)])
def test_dequantizing_while_loading_gives_the_checkpoints_values(tmp_path, hidden, apart):
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True, modules_to_not_convert=DENSE)}
    plain = save_quantized(tmp_path, hidden, apart=apart)
    model = load(tmp_path, experts_implementation="ep_ops", **options)
    assert_same(model.state_dict(), plain.state_dict())
    model.save_pretrained(tmp_path / "again")
    assert_same(load(tmp_path / "again").state_dict(), plain.state_dict())


def test_a_projection_that_the_loader_leaves_unquantized_stays_so(tmp_path):
    save(tmp_path, 64)  # blocks divide gate_up_proj, but not down_proj
    config = transformers.FineGrainedFP8Config(modules_to_not_convert=DENSE)
    experts = experts_of(load(tmp_path, experts_implementation="ep_ops", quantization_config=config))
    plain = load(tmp_path, experts_implementation="eager")
    assert (experts.gate_up_proj.dtype, experts.down_proj.dtype) == (torch.float8_e4m3fn, torch.float32)
    # Two rows in a ratio that no FP8 rounding keeps give two outputs in that ratio.
    for module in (experts, experts_of(plain)):
        module.down_proj.data[:, 1] = module.down_proj.data[:, 0] * 1.01
    experts_of(plain).gate_up_proj.data = _experts._projection(experts, "gate_up_proj", torch.float32)[0].dequantize()
    with OpLog() as log:
        got = step(experts)
    torch.testing.assert_close(got[0][:, 1], got[0][:, 0] * 1.01, rtol=1e-4, atol=1e-4)
    assert len(log.calls["grouped_mm"]) >= 2
    assert_computes_as_plain(experts, plain)
