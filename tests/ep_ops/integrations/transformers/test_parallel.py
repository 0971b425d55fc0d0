"""``ep_implementation="ep_ops"`` on real ranks, against one process running transformers' loop."""

import functools
import os
import types

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from transformers.distributed import DistributedConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism

from ep_ops.integrations.transformers import register
from tests.ep_ops.integrations import weights
from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.transformers import test_experts, test_fp8, test_fp8_layouts
from tests.ep_ops.integrations.transformers.tiny import assert_same, make_model, make_tokens, train_step
from tests.support.ranks import run_ranks

ONE_BATCH = {"tp_size": 2, "ep_size": 2, "tp_plan": {}}
OWN_BATCHES = {"fsdp_size": 2, "ep_size": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("qwen3_moe", "gpt_oss"):
        make_model(name, "eager").save_pretrained(folder / name)
    make_model("qwen3_moe", "eager", hidden_act="prelu").save_pretrained(folder / "prelu")
    make_model("qwen3_moe", "eager", num_hidden_layers=2).save_pretrained(folder / "two layers")
    test_fp8_layouts.save_quantized(folder / "fp8", 192)
    return folder


def load(folder, layout, **options):
    config = DistributedConfig(**{"ep_implementation": "ep_ops", **layout})
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config, **options)


def shard(experts):
    mesh = torch.distributed.init_device_mesh("cpu", (2, 1), mesh_dim_names=("ep", "tp"))
    plan = {f"0.{name}": "grouped_gemm" for name, _ in experts.named_parameters() if "act_fn" not in name}
    plan["0"] = "ep_dispatch_experts"
    apply_expert_parallelism(torch.nn.Sequential(experts), mesh["ep"], mesh["tp"], plan, "ep_ops")


def _compiled(rank, saved):
    model, loop = load(saved / "qwen3_moe", ONE_BATCH), make_model("qwen3_moe", "eager")
    compiled = torch.compile(model, fullgraph=True)
    for seed, stance in enumerate(("default", "fail_on_recompile", "fail_on_recompile")):
        tokens = make_tokens(1, 7, seed)  # an odd number, so the ranks' shares differ
        with torch.compiler.set_stance(stance):
            assert_same(train_step(model, tokens, compiled), train_step(loop, tokens))


@pytest.mark.slow
def test_compiles_whole_with_inductor(saved):
    run_ranks(2, _compiled, saved, timeout=600, group_timeout=300)


def _one_batch(rank, saved):
    for name in ("qwen3_moe", "gpt_oss"):
        loop = make_model(name, "eager")
        for implementation, ep in (("ep_ops", "ep_ops"), (None, "ep_ops"), ("eager", "ep_ops"), ("ep_ops", "auto")):
            model = load(saved / name, ONE_BATCH | {"ep_implementation": ep}, experts_implementation=implementation)
            for tokens in (make_tokens(), make_tokens(1, 3)):
                with OpLog() as log:
                    got = train_step(model, tokens)
                assert_same(got, train_step(loop, tokens))
                assert ("moe_forward" in log.calls) == (implementation != "eager")
                assert ("start_exchange" in log.calls) == (ep == "ep_ops")
            with OpLog() as log:
                text = model.generate(tokens, max_new_tokens=4)
            assert torch.equal(text, loop.generate(tokens, max_new_tokens=4))
            assert "start_exchange" not in log.calls


def _chunks_and_levels(rank, saved):
    register(chunks=2, ranks_per_node=2)
    layout, tokens = {"tp_size": 4, "ep_size": 4, "tp_plan": {}}, make_tokens()
    with OpLog() as log:
        got = train_step(load(saved / "qwen3_moe", layout), tokens)
    loop = make_model("qwen3_moe", "eager")
    assert_same(got, train_step(loop, tokens))
    assert len(log.calls["moe_forward"]) == 2 * loop.config.num_hidden_layers
    assert "sort_routes" in log.calls  # by source, which only two levels need
    assert log.layers() == set(range(1, loop.config.num_hidden_layers + 1))
    with pytest.raises(ValueError, match="chunks=2 pipelines the fused layer, but these experts run other kernels"):
        train_step(load(saved / "qwen3_moe", layout, experts_implementation="eager"), tokens)


def test_chunks_and_two_levels(saved):
    run_ranks(4, _chunks_and_levels, saved)


def _tensor_parallel(rank, saved):
    model, tokens = load(saved / "qwen3_moe", {"tp_size": 2, "ep_size": 2}), make_tokens()
    assert_same(train_step(model, tokens), train_step(make_model("qwen3_moe", "eager"), tokens))


def _compiled_inference(rank, saved):
    model, loop = load(saved / "gpt_oss", ONE_BATCH), make_model("gpt_oss", "eager")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        tokens = make_tokens(1, 1)
        assert_same(compiled(tokens, use_cache=False).logits, loop(tokens).logits)


def _own_batches(rank, saved):
    model, tokens = load(saved / "gpt_oss", OWN_BATCHES), make_tokens(2, 7)
    experts = model.model.layers[0].mlp.experts  # a unit of FSDP's, whose hooks no graph can hold
    experts.forward = torch.compile(experts.forward, fullgraph=True)
    got, want = train_step(model, tokens[rank : rank + 1]), train_step(make_model("gpt_oss", "eager"), tokens)
    del got["loss"], want["loss"]
    assert_same(got, want | {"logits": want["logits"][rank : rank + 1]})


def _norm_after_each_expert(rank, saved):
    """Ergo's norm has a weight for each expert, so it needs each row's local expert. One rank has no tokens."""
    torch.manual_seed(0)
    experts, ids = test_experts.make_experts("ErgoExperts", num_experts=4), test_experts.make_ids()
    want = test_experts.step(experts, "eager", ids)
    shard(experts)
    got = test_experts.step(experts, "ep_ops", ids if rank == 0 else ids[:0])
    for key, value in want.items():
        if key in ("x", "y", "weights"):
            assert_same(got[key], value if rank == 0 else value[:0])
        else:
            assert_same(got[key].full_tensor(), value)


def _quantized(rank, saved):
    for hidden in (128, 192):
        model, plain = test_fp8.make_pair(hidden)
        experts = test_fp8.experts_of(model)
        want = test_fp8.step(experts)
        shard(experts)
        got = test_fp8.step(experts)
        assert_same(got[0], want[0])
        test_fp8.assert_close_to_plain(got, plain)
    folder = saved / "fp8"
    parallel = DistributedConfig(**ONE_BATCH, ep_implementation="ep_ops")
    assert_same(
        test_fp8.step(test_fp8.experts_of(test_fp8_layouts.load(folder, distributed_config=parallel)))[0],
        test_fp8.step(test_fp8.experts_of(test_fp8_layouts.load(folder, experts_implementation="ep_ops")))[0],
    )


def _layouts(rank, saved):
    for case in (
        _one_batch,
        _tensor_parallel,
        _norm_after_each_expert,
        _quantized,
        _compiled_inference,
        _own_batches,
    ):
        case(rank, saved)


@pytest.mark.slow
def test_layouts(saved):
    run_ranks(2, _layouts, saved, timeout=600, group_timeout=300)


def assert_same_gradients(model, loop, own=slice(None)):
    got, want = train_step(model, make_tokens()[own]), train_step(loop, make_tokens())
    assert_same(got | {"loss": want["loss"]}, want | {"logits": want["logits"][own]})


def _add_a_gain(model):
    experts = model.model.layers[0].mlp.experts
    gate, experts.gain = experts._apply_gate, torch.nn.Parameter(torch.linspace(1, 2, 20))
    experts._apply_gate = lambda gate_up: gate(gate_up) * experts.gain
    return model


def _trained_activations(rank, saved):
    loop = make_model("qwen3_moe", "batched_mm", hidden_act="prelu")
    gained = _add_a_gain(make_model("qwen3_moe", "batched_mm", hidden_act="prelu"))
    for layout, own in ((ONE_BATCH, slice(None)), (OWN_BATCHES, slice(rank, rank + 1))):
        for implementation in ("eager", "ep_ops"):
            model = load(saved / "prelu", layout, experts_implementation=implementation)
            assert_same_gradients(model, loop, own)
        model = _add_a_gain(model)  # after loading, so FSDP does not manage it
        assert_same_gradients(model, gained, own)
    experts = model.model.layers[0].mlp.experts
    experts.forward = torch.compile(experts.forward, fullgraph=True, backend="aot_eager")
    assert_same_gradients(model, gained, own)

    model = load(saved / "prelu", ONE_BATCH | {"ep_implementation": "auto"}, experts_implementation="ep_ops")
    with pytest.raises(NotImplementedError, match=r"PReLU\.weight is trained .* ep_implementation='ep_ops'"):
        train_step(model, make_tokens())
    for each in (model, loop):
        each.model.layers[0].mlp.experts.act_fn.requires_grad_(False)
    assert_same_gradients(model, loop)


def _tied_experts(rank, saved):
    model, loop = load(saved / "two layers", ONE_BATCH), make_model("qwen3_moe", "eager", num_hidden_layers=2)
    for first, second in (each.model.layers for each in (model, loop)):
        second.mlp.experts.down_proj = first.mlp.experts.down_proj
    assert_same_gradients(model, loop)


def _everything_trained(rank, saved):
    _trained_activations(rank, saved)
    _tied_experts(rank, saved)


@pytest.mark.slow
def test_everything_trained_gets_the_gradient_of_one_process(saved):
    run_ranks(2, _everything_trained, saved)


def _own_forward(rank):
    for where in ("subclass", "instance"):
        torch.manual_seed(0)
        experts, ids = test_experts.make_experts("MixtralExperts", num_local_experts=4), test_experts.make_ids()
        want, base = test_experts.step(experts, "eager", ids), type(experts)
        doubled = functools.wraps(base.forward)(lambda *args, base=base: 2 * base.forward(*args))
        if where == "subclass":
            experts.__class__ = type("Doubled", (base,), {"forward": doubled})
        else:
            experts.forward = types.MethodType(doubled, experts)
        shard(experts)
        got = test_experts.step(experts, "ep_ops", ids)
        for key in ("y", "x", "weights"):
            assert_same(got[key], 2 * want[key])


def _other_kernels(rank):
    _own_forward(rank)
    torch.manual_seed(0)
    experts = test_experts.make_experts("MixtralExperts", num_local_experts=4)
    experts.act_fn, ids = weights.Normalized(20), torch.tensor([[0, 2]] * 3)  # idle experts get a row of padding
    want = test_experts.step(experts, "eager", ids)["act_fn.gain"]
    shard(experts)
    assert_same(test_experts.step(experts, "eager", ids)["act_fn.gain"], 2 * want)


def test_experts_with_a_forward_of_their_own_keep_it():
    run_ranks(2, _other_kernels)


def _trainer(rank, saved, output):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    data, losses = [{"input_ids": tokens, "labels": tokens} for tokens in make_tokens(4)], []
    for captured in (False, True):
        torch.compiler.reset()
        counters.clear()
        torch._dynamo.config.capture_dynamic_output_shape_ops = captured
        arguments = transformers.TrainingArguments(
            output,
            use_cpu=True,
            max_steps=1,
            per_device_train_batch_size=2,
            torch_compile_backend="aot_eager",
            report_to=[],
            save_strategy="no",
        )
        trainer = transformers.Trainer(load(saved / "qwen3_moe", OWN_BATCHES), arguments, train_dataset=data)
        losses.append(trainer.train().training_loss)
        assert any("ep_ops" in reason for reason in counters["graph_break"]) != captured
    assert_same(*losses)


@pytest.mark.slow
def test_the_manuals_setting_removes_the_trainers_graph_break(saved, tmp_path):
    run_ranks(2, _trainer, saved, tmp_path)


def _both(rank, saved):
    model = load(saved / "prelu", {"tp_size": 2, "fsdp_size": 2, "ep_size": 4})
    model.model.layers[0].mlp.experts.register_forward_hook(lambda _, args, y: y.add_(0))  # as for a shared expert
    assert_same_gradients(model, make_model("qwen3_moe", "eager", hidden_act="prelu"), slice(rank // 2, rank // 2 + 1))


@pytest.mark.slow
def test_experts_span_two_tensor_parallel_groups(saved):
    run_ranks(4, _both, saved)
