"""Packed experts on the mock's GPU, and in host memory beside it. Only what the CPU computes has values."""

import copy

import peft
import pytest
import torch
import transformers

import ep_ops
from ep_ops.integrations.transformers import EpOpsConfig
from ep_ops.integrations.transformers._selection import FP8_ACTIVATIONS
from ep_ops.testing._replay import without_launches
from tests.cuda import mock
from tests.cuda.host_values import HostValues
from tests.cuda.steps import gemms
from tests.ep_ops.integrations.op_log import OpLog
from tests.ep_ops.integrations.transformers.test_peft import adapted, config
from tests.ep_ops.integrations.transformers.tiny import assert_same, make_model, make_tokens, train_step

SIZES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("qwen3_moe", "gpt_oss"):
        make_model(name, "eager", **SIZES).save_pretrained(folder / name)
    return folder


def load(folder, device_map, *format, **options):
    named = {"quantization_config": EpOpsConfig(*format, **options), "attn_implementation": "eager"}
    named["use_kernels"] = False  # on a GPU, transformers would download kernels of its own
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, **named)


def devices(model, of_experts):
    return {str(each.device) for name, each in model.named_parameters() if (".experts." in name) == of_experts}


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_tokens_travel_and_the_weights_stay(folder, name):
    want = train_step(adapted(load(folder / name, None, "int4")), make_tokens())
    with HostValues():
        model = load(folder / name, "cuda", "int4", experts_device="cpu")
        model = adapted(model)
        assert (devices(model, True), devices(model, False)) == ({"cpu"}, {"cuda:0"})
        with mock.log() as calls:
            got = train_step(model, make_tokens().cuda())
        assert got["logits"].is_cuda and not gemms(calls)
        assert_same({key: value.cpu() for key, value in got.items()}, want)


def test_trainer_peft_and_saving_leave_them_on_the_host(folder, tmp_path):
    data = [{"input_ids": row, "labels": row} for row in make_tokens(2)]
    with HostValues():
        model = peft.get_peft_model(load(folder / "qwen3_moe", "cuda", "nf4", experts_device="cpu"), config())
        arguments = transformers.TrainingArguments(tmp_path, max_steps=1, report_to=[], dataloader_pin_memory=False)
        transformers.Trainer(model, arguments, train_dataset=data).train()
        assert (devices(model, True), devices(model, False)) == ({"cpu"}, {"cuda:0"})
        base = load(folder / "qwen3_moe", "cuda", "nf4", experts_device="cpu")
        again = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-1")
        assert (devices(again, True), devices(again, False)) == ({"cpu"}, {"cuda:0"})
        merged = again.merge_and_unload()
        merged.save_pretrained(tmp_path / "merged")
        got = merged.generate(make_tokens().cuda(), max_new_tokens=2).cpu()
    assert torch.equal(got, load(tmp_path / "merged", None).generate(make_tokens(), max_new_tokens=2))


def test_our_own_module_plans_on_the_gpu():
    torch.manual_seed(0)
    moe = ep_ops.nn.MoE(64, 64, 4, 2, bias=True)
    ep_ops.quant.quantize_experts(moe, "mxfp4")
    moe.experts.add_lora(2, 4)
    torch.nn.init.normal_(moe.experts.lora_b_in)
    x, results = torch.randn(5, 64), []
    for device in ("cpu", "cuda"):
        with HostValues(), ep_ops.backend("reference"):
            layer, tokens = copy.deepcopy(moe), x.to(device, copy=True).requires_grad_()
            layer.router.to(device)
            y = layer(tokens)
            y.square().sum().backward()
            assert y.device == tokens.device and layer.experts.w_in.is_cpu
            results.append([y.cpu(), tokens.grad.cpu(), layer.router.weight.grad.cpu(), layer.experts.lora_b_in.grad])
    assert_same(*results)


@pytest.mark.parametrize("experts_device", [None, "cpu"])
def test_two_gpus(folder, experts_device):
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    places |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}
    model = load(folder / "qwen3_moe", places, "int4", experts_device=experts_device)
    assert devices(model, True) == ({"cpu"} if experts_device else {"cuda:0", "cuda:1"})
    assert devices(model, False) == {"cuda:0", "cuda:1"}
    with pytest.raises(ValueError, match=r"offloads model.layers.1.*EpOpsConfig\(experts_device='cpu'\)"):
        load(folder / "qwen3_moe", places | {"model.layers.1": "cpu"}, "int4", experts_device=experts_device)


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_a_checkpoint_with_fp8_activations_has_them_on_a_gpu_with_fp8(folder, tmp_path, format):
    for wanted in (False, True):
        model = load(folder / "qwen3_moe", None, format)
        setattr(model.model.layers[0].mlp.experts, FP8_ACTIVATIONS, wanted)
        model.save_pretrained(tmp_path, save_original_format=False)
        experts = load(tmp_path, "cuda").model.layers[0].mlp.experts
        x, weights = torch.zeros(8, 128, device="cuda", requires_grad=True), torch.zeros(8, 2, device="cuda")
        with OpLog() as log, without_launches():
            experts(x, weights.long(), weights).sum().backward()
        assert ("quantize" in log.calls) == wanted and "moe_backward" in log.calls
    with mock.log() as calls:
        torch.compile(experts, fullgraph=True)(x, weights.long(), weights)
    assert len(gemms(calls)) == 2 and any(name.startswith("fp8_quantize") for name in mock.names(calls, "kernel"))


def test_compiled_code_leaves_the_weights_on_the_host(folder):
    experts = load(folder / "qwen3_moe", "cuda", "int4", experts_device="cpu").model.layers[0].mlp.experts
    x, (weights, ids) = torch.randn(8, 128), torch.rand(8, 4).topk(2)
    results = []
    for device, forward in (("cpu", experts), ("cuda", torch.compile(experts, fullgraph=True))):
        tokens = x.to(device, copy=True).requires_grad_()
        y = forward(tokens, ids.to(device), weights.to(device))
        results.append([y.cpu(), torch.autograd.grad(y, tokens, x.to(device))[0].cpu()])
    assert_same(*results)
