"""The router's options reproduce the routers that transformers ships."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from ep_ops.nn import Router
from tests.support.oracle import assert_near

D, SIZES = 100, {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
GROUPS = {"expert_groups": 8, "top_groups": 4, "scale": 2.5}
V3 = {**GROUPS, "score": "sigmoid", "selection_bias": True}
V2 = {**GROUPS, "group_score": "max", "renormalize": False}


def modeling(model):
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


@pytest.mark.parametrize(
    ("model", "name", "experts", "top_k", "settings", "options"),
    [
        ("qwen3_moe", "Qwen3MoeTopKRouter", 128, 8, {"norm_topk_prob": True}, {}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", 64, 8, {"norm_topk_prob": False}, {"renormalize": False}),
        ("deepseek_v3", "DeepseekV3TopkRouter", 256, 8, {**SIZES, "norm_topk_prob": True}, V3),
        ("deepseek_v3", "DeepseekV3TopkRouter", 64, 6, {**SIZES, "norm_topk_prob": False}, V3 | {"renormalize": False}),
        ("deepseek_v2", "DeepseekV2TopkRouter", 160, 6, {**SIZES, "topk_method": "group_limited_greedy"}, V2),
        ("gpt_oss", "GptOssTopKRouter", 128, 4, {}, {"logit_bias": True}),
    ],
)
def test_same_experts_weights_and_gradients(model, name, experts, top_k, settings, options):
    sizes = {"hidden_size": D, "num_experts": experts, "num_local_experts": experts, "num_experts_per_tok": top_k}
    theirs = getattr(modeling(model), name)(SimpleNamespace(**sizes, **settings))
    ours = Router(D, experts, top_k, **options)
    for tensor in theirs.state_dict().values():
        tensor.normal_(std=0.1)
    ours.load_state_dict({k.replace("e_score_correction", "selection"): v for k, v in theirs.state_dict().items()})
    x, dy = torch.randn(512, D, requires_grad=True), torch.randn(512, experts)

    def results(router, ids, weights):
        dense = torch.zeros(512, experts).scatter(1, ids, weights)  # DeepSeek leaves a token's slots in any order
        return ids.sort().values, dict(enumerate([dense, *torch.autograd.grad(dense, [x, *router.parameters()], dy)]))

    _, weights, ids = theirs(x)
    (got_ids, got), (want_ids, want) = results(ours, *ours(x)[:2]), results(theirs, ids, weights)
    assert torch.equal(got_ids, want_ids)
    assert_near(got, want)


def test_the_balance_loss_is_transformers_divided_by_top_k():
    mask = torch.arange(9) < torch.tensor([[9], [4]])
    routing = Router(D, 16, 4, balance_loss=4.0)(torch.randn(2, 9, D), mask=mask)
    want = modeling("qwen3_moe").load_balancing_loss_func((routing.logits.flatten(0, 1),), 16, 4, mask)
    assert_near(routing.balance_loss, want)
