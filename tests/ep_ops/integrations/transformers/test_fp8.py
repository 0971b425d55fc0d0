"""transformers' FP8 experts. Its own kernels need a GPU, so the oracle is its loop on the dequantized weights."""

import types

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8

from ep_ops._ops.library import arguments_of
from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.transformers.tiny import make_model, make_tokens
from tests.support.oracle import relative_error

WIDTH = 256
# An e4m3 rounding costs about 2.7%, and a result passes through two, with a product of two such values between them.
ACTIVATION_ERROR = 0.06


def make_pair(hidden=128, model_changes=(), apart=True, **options):
    """A model whose experts transformers has replaced and quantized, and a plain one with the same values.

    Gate and up are quantized ``apart`` in a checkpoint that stores them as two tensors.
    """
    changes = {"hidden_size": WIDTH, "moe_intermediate_size": hidden, "initializer_range": 0.06, **dict(model_changes)}
    model, plain = (make_model("qwen3_moe", implementation, **changes) for implementation in ("ep_ops", "eager"))
    config = FineGrainedFP8Config(**options)
    finegrained_fp8.replace_with_fp8_linear(model, ["lm_head", "model.layers.0.self_attn"], config)
    experts, source = experts_of(model).to_empty(device="cpu"), experts_of(plain)
    for name, parts in (("gate_up_proj", 2 if apart else 1), ("down_proj", 1)):
        weight = getattr(source, name).data
        weight *= torch.linspace(0.3, 2, weight.shape[1])[:, None]  # rows differ in size, so a misplaced scale shows
        stored = [quantize_blocks(part, config.weight_block_size, config.scale_fmt) for part in weight.chunk(parts, 1)]
        qdata, scale, values = (torch.cat([part.float() for part in pieces], 1) for pieces in zip(*stored, strict=True))
        for key, value in ((name, qdata), (f"{name}_scale_inv", scale)):
            parameter = getattr(experts, key)
            parameter.data = value.to(parameter.dtype)
        weight.copy_(values)
    return model, plain


def quantize_blocks(weight, block, scale_fmt="float"):
    """The FP8 values, their scales and their product, by transformers' own functions. Edge blocks may be short."""
    rows, columns = weight.shape[-2:]
    block = block or (rows, columns)
    owner = types.SimpleNamespace(
        quantization_config=FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    )
    padded = torch.nn.functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    qdata, scale = finegrained_fp8.Fp8Quantize(owner).convert({"w": padded}).values()
    qdata = qdata[..., :rows, :columns].contiguous()
    return qdata, scale, finegrained_fp8._dequantize_fp8_weight(qdata, scale, block, torch.float32)


def _rounded(rows):
    blocks = rows.unflatten(1, (-1, 128))
    scale = blocks.abs().amax(2, keepdim=True) / 448
    return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).flatten(1)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def step(experts, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    x, dy = torch.randn(2, 9, WIDTH, generator=generator).to(dtype)
    weights, ids = torch.rand(9, 4, generator=generator).topk(2)
    x, weights = x.clone().requires_grad_(), weights.requires_grad_()
    y = experts(x, ids, weights)
    assert y.dtype == dtype
    return y.detach(), *torch.autograd.grad(y, (x, weights), dy)


def assert_close_to_plain(got, plain):
    for ours, want in zip(got, step(experts_of(plain)), strict=True):
        assert relative_error(ours, want) < ACTIVATION_ERROR


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale_fmt": "ue8m0"},
        {"hidden": 256},
        {"hidden": 64},
        {"weight_block_size": None},
        {"weight_block_size": (64, 64)},
    ],
    ids=str,
)
def test_stored_weights_reach_the_fp8_kernels_uncopied(options):
    model, plain = make_pair(**options)
    experts = experts_of(model)
    with OpLog() as log:
        assert_close_to_plain(step(experts, torch.bfloat16), plain)
    (layer,) = (arguments_of(torch.ops.ep_ops.moe_forward.default)(*call) for call in log.calls["moe_forward"])
    assert layer.w_in_data.data_ptr() == experts.gate_up_proj.data_ptr()
    assert layer.w_out_data.data_ptr() == experts.down_proj.data_ptr()


def test_every_backend(backend):
    model, plain = make_pair()
    assert_close_to_plain(step(experts_of(model)), plain)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"swiglu_limit": 0.5},
        {"swiglu_limit": 0.5, "swiglu_alpha": 1.702},
        {"swiglu_limit": 0.5, "limit_after_act": True},
        {"mlp_gate_softcap": 1.0, "mlp_up_softcap": 2.0},
    ],
    ids=str,
)
def test_every_gate(changes):
    model, plain = make_pair(model_changes=changes)
    experts = experts_of(model)
    with OpLog() as log:
        y = step(experts)[0]
    # With the activations rounded here too, little is left but the gate.
    experts_of(plain)._apply_gate = lambda gate_up: _rounded(experts._apply_gate(gate_up))
    experts_of(plain).register_forward_pre_hook(lambda _, args: (_rounded(args[0]), *args[1:]))
    plain.set_experts_implementation("batched_mm")  # its loop has the gate written in
    assert relative_error(y, step(experts_of(plain))[0]) < 5e-3
    assert "moe_forward" in log.calls


def test_the_whole_model_compiles_and_generates():
    model, plain = make_pair()
    tokens = make_tokens()
    with torch.no_grad():
        logits = model(tokens).logits
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(tokens, use_cache=False).logits, logits)
        assert relative_error(logits, plain(tokens).logits) < ACTIVATION_ERROR
    assert torch.equal(model.generate(tokens, max_new_tokens=2)[:, -2], logits[:, -1].argmax(-1))


def test_formats_that_it_cannot_run_are_refused():
    with pytest.raises(NotImplementedError, match="activation_scheme is 'static'"):
        step(experts_of(make_pair(activation_scheme="static")[0]))
    experts = experts_of(make_pair()[0])
    experts.gate_up_proj = torch.nn.Parameter(torch.zeros(4, 256, WIDTH // 2, dtype=torch.int8), requires_grad=False)
    with pytest.raises(NotImplementedError, match="FP4"):
        step(experts)
