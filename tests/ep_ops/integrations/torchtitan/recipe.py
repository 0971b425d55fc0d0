"""A tiny Qwen3 MoE at EP = 2, as the recipe that torchtitan's ``--module`` and ``--config`` name.

It is torchtitan's debug recipe with smaller sizes, so it keeps FSDP, bf16, activation checkpointing and fused AdamW.
"""

import dataclasses
import functools

import torch

from tests.ep_ops.integrations.torchtitan.stand_ins import SPMD_BACKEND, V04, attention_config

DIM, VOCABULARY, LENGTH, STEPS, LEARNING_RATE = 32, 256, 256, 4, 3e-3
# One for each layer. The second takes every expert, so rounding in the first cannot change a route of the same step.
TOP_K = (2, 4)
LAYER = {"n_heads": 2, "n_kv_heads": 2, "head_dim": 16, "moe_hidden_dim": 24, "num_experts": 4}


def tiny_moe():
    config = _recipe_v04() if V04 else _recipe_v03()
    config.training.steps, config.training.disable_cuda_graphs = STEPS, True
    config.loss.loss_fn.global_vocab_size, config.loss.num_chunks = VOCABULARY, 1
    # On CPUs each rank draws its own shard from the start of the stream, so one seed would make their experts equal.
    config.debug.seed = torch.distributed.get_rank()
    return config


def _recipe_v03():
    from torchtitan.components.optimizer import default_adamw
    from torchtitan.models import qwen3
    from torchtitan.models.qwen3.config_registry import qwen3_moe_debug

    config = qwen3_moe_debug()
    model = config.model_spec.model
    _shrink(model, qwen3._build_qwen3_moe_layers, {"max_seq_len": LENGTH}, moe_comm_backend="standard")
    for layer in model.layers:
        _amplify(layer.moe.routed_experts.inner_experts)
    config.training.local_batch_size, config.training.seq_len = 1, LENGTH
    config.optimizer = default_adamw(lr=LEARNING_RATE)
    config.parallelism.expert_parallel_degree, config.parallelism.spmd_backend = 2, SPMD_BACKEND
    return config


def _recipe_v04():
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.qwen3 import flavors
    from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

    config = qwen3_moe_debug(LENGTH, parallelism=ParallelismConfig(expert_parallel_degree=2))
    _shrink(config.model, flavors._build_qwen3_moe_layers, {}, enable_sp=False, enable_ep=True)
    for layer in config.model.layers:
        _amplify(layer.feed_forward.routed_experts.w13)
        _amplify(layer.feed_forward.routed_experts.w2)
    config.model.local_compile_regions = []
    config.training.num_tokens_per_microbatch_per_dp_rank = LENGTH
    config.optim.optimizer.optimizers[0].lr = LEARNING_RATE
    return config


def _shrink(model, build_layers, rope_options, **options):
    rope = dataclasses.replace(model.layers[0].attention.rope, dim=LAYER["head_dim"], **rope_options)
    options |= {**LAYER, "n_layers": 1, "dim": DIM, "attn_backend": "flex", "rope": rope}
    model.layers = [build_layers(top_k=top_k, **options)[0] for top_k in TOP_K]
    for layer in model.layers:
        stand_in = attention_config()
        stand_in.sharding_config = layer.attention.inner_attention.sharding_config
        layer.attention.inner_attention = stand_in
    model.dim = model.norm.normalized_shape = model.tok_embeddings.embedding_dim = model.lm_head.in_features = DIM
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY


def _amplify(experts):
    """With the usual small weights, the experts would hardly move the loss of so narrow a model."""
    experts.param_init = dict.fromkeys(experts.param_init, functools.partial(torch.nn.init.normal_, std=0.1))
