"""Whole models with ``experts_implementation="ep_ops"``, against transformers' own loop."""

import pytest
import torch
import transformers

from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.transformers.tiny import (
    MODELS,
    assert_same,
    make_model,
    make_tokens,
    train_step,
)
from tests.support.oracle import assert_near

# Between them: transposed, biased, interleaved and ungated experts.
UNDER_INDUCTOR = ("gpt_oss", "nemotron_h")
COMPILED = [(name, "inductor" if name in UNDER_INDUCTOR else "aot_eager") for name in MODELS]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "compiler"), COMPILED)
def test_loss_and_gradients_under_fullgraph(name, compiler):
    loop, model = make_model(name, "eager"), make_model(name, "ep_ops")
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    for seed, stance in enumerate(("default", "fail_on_recompile")):
        tokens = make_tokens(seed=seed)
        with torch.compiler.set_stance(stance):
            assert_same(train_step(model, tokens, compiled), train_step(loop, tokens))


@pytest.mark.parametrize("name", MODELS)
def test_eager_step_is_fused_and_copies_no_weight(name):
    model, tokens = make_model(name, "ep_ops"), make_tokens()
    with OpLog() as log:
        got = train_step(model, tokens)
    assert_same(got, train_step(make_model(name, "eager"), tokens))
    stored = {parameter.data_ptr() for parameter in model.parameters()}
    ((_, _, w_in, w_out, *_),) = log.calls["moe_forward"]
    assert {w_in.data_ptr(), w_out.data_ptr()} <= stored
    assert "grouped_mm" not in log.calls


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_generate(name, options):
    tokens = make_tokens()
    want = make_model(name, "eager").generate(tokens, max_new_tokens=6, **options)
    with OpLog() as log:
        got = make_model(name, "ep_ops").generate(tokens, max_new_tokens=6, **options)
    assert torch.equal(got, want)
    assert len(log.calls["moe_forward"]) == 6


def test_a_loaded_model_switches_and_its_checkpoint_is_unchanged(tmp_path):
    model, tokens = make_model("gpt_oss", "eager"), make_tokens()
    want = train_step(model, tokens)
    model.save_pretrained(tmp_path / "before")
    model.set_experts_implementation("ep_ops")
    with OpLog() as log:
        assert_same(train_step(model, tokens), want)
    assert "moe_backward" in log.calls
    model.save_pretrained(tmp_path / "after")
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "after" / file).read_bytes() == (tmp_path / "before" / file).read_bytes()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "after", experts_implementation="ep_ops")
    assert_same(train_step(loaded, tokens), want)


def test_gradient_checkpointing():
    model, tokens = make_model("mixtral", "ep_ops"), make_tokens()
    model.activation_checkpointing_enable()
    with OpLog() as log:
        assert_same(train_step(model, tokens), train_step(make_model("mixtral", "eager"), tokens))
    assert len(log.calls["moe_forward"]) == 2


@pytest.mark.parametrize(
    ("weights", "tokens", "autocast"),
    [(torch.bfloat16, torch.bfloat16, False), (torch.bfloat16, torch.float32, False), (torch.float32,) * 2 + (True,)],
)
def test_low_precision_keeps_the_tokens_dtype(weights, tokens, autocast):
    loop, experts = (make_model("gpt_oss", kind).model.layers[0].mlp.experts for kind in ("eager", "ep_ops"))
    x, ids, scores = torch.randn(9, 100), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    with torch.autocast("cpu", enabled=autocast), OpLog() as log:
        y = experts.to(weights)(x.to(tokens), ids, scores)
    assert (y.dtype, log.calls["moe_forward"][0][0].dtype) == (tokens, torch.bfloat16)
    assert_near(y, loop(x, ids, scores), torch.bfloat16)
