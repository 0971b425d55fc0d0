"""One-layer models of width 100, which no kernel's tile or alignment divides."""

import torch
import transformers

from ep_ops.integrations.transformers import register

register()

VOCABULARY = 64
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 100,
    "intermediate_size": 36,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,  # large enough to reach GPT-OSS's clamps
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GROUPED = {"n_routed_experts": 4, "moe_intermediate_size": 20, "n_group": 2, "topk_group": 1}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 20, "head_dim": 16},
    "mixtral": {"num_local_experts": 4, "head_dim": 16},
    "olmoe": {"num_experts": 4},
    "deepseek_v3": {
        **_GROUPED,
        "first_k_dense_replace": 0,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "swiglu_limit": 2.0},
    "granitemoe": {"num_local_experts": 4},
    "nemotron_h": {**_GROUPED, "layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 24},
}


def make_config(name, **changes):
    return transformers.AutoConfig.for_model(name, **_COMMON | MODELS.get(name, {}) | changes)


def make_model(name, implementation, **changes):
    """The same weights for every implementation. Biases start as zeros, which would hide a lost one."""
    torch.manual_seed(0)
    config = make_config(name, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model


def make_tokens(batch=2, length=7, seed=0):
    return torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train_step(model, tokens, forward=None):
    """The loss, the logits and every gradient."""
    model.zero_grad()
    output = (model if forward is None else forward)(input_ids=tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    grads = {key: whole(parameter.grad) for key, parameter in model.named_parameters() if parameter.grad is not None}
    return {"loss": output.loss.detach(), "logits": output.logits.detach(), **grads}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
