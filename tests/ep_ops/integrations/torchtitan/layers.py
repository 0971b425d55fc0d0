"""torchtitan's own MoE layer, built and sharded by its own helpers, in whichever release is installed."""

import contextlib
import dataclasses
import importlib.util
import sys

import spmd_types as spmd
import torch
import torch.distributed as dist
from torchtitan.config import Configurable
from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan.models.common import config_utils

from tests.ep_ops.integrations.torchtitan.stand_ins import V04, uneven_all_to_all

DIM, HIDDEN, EXPERTS, TOP_K = 32, 24, 4, 2  # torchtitan's own products need widths that are multiples of 8
# A clamp's gradient jumps, so one rounding of its input can change it wholly. Tokens are multiples of 1/2 and expert
# weights of 1/8, which makes the pre-activation exact in bf16, and the limit lies between two of its values.
LIMIT = 1 + 1 / 32


@dataclasses.dataclass(kw_only=True, slots=True)
class Model(Configurable.Config):
    moe: object


def make_config(ep=1, gpt_oss=False):
    sizes = {"dim": DIM, "hidden_dim": HIDDEN, "num_experts": EXPERTS}
    router = {"dim": DIM, "num_experts": EXPERTS, "top_k": TOP_K, "gate_param_init": {}}
    return Model(moe=(_config_v04 if V04 else _config_v03)(sizes, router, ep, gpt_oss))


def _config_v03(sizes, router, ep, gpt_oss):
    from torchtitan.models.common.moe_sharding import set_moe_sharding_config

    routed = config_utils.make_routed_experts_config(**sizes, top_k=TOP_K, param_init={}, comm_backend="standard")
    if gpt_oss:
        from torchtitan.models.gpt_oss.moe import GptOssGroupedExperts

        routed.inner_experts = GptOssGroupedExperts.Config(**sizes, swiglu_limit=LIMIT)
    names = [name for name, _ in routed.inner_experts.build().named_parameters()]
    router = config_utils.make_router_config(**router)
    moe = config_utils.make_moe_config(num_experts=EXPERTS, router=router, routed_experts=routed)
    set_moe_sharding_config(moe, enable_ep=ep > 1, enable_sp=False, expert_param_layout=dict.fromkeys(names, spmd.R))
    return moe


def _config_v04(sizes, router, ep, gpt_oss):
    from torchtitan.config.override import derive
    from torchtitan.models.common.activation import ClampedSwiGLU, Sigmoid

    routed = config_utils.make_routed_experts_config(**sizes, top_k=TOP_K, param_init={}, enable_ep=ep > 1)
    if gpt_oss:
        biased = _gpt_oss_linear_v04().Config
        routed.w13, routed.w2 = derive(routed.w13, biased), derive(routed.w2, biased)
        for linear in (routed.w13, routed.w2):
            linear.sharding_config.state_shardings["bias"] = linear.sharding_config.state_shardings["weight"]
        routed.activation_fn = ClampedSwiGLU.Config(swiglu_limit=LIMIT)
    router = config_utils.make_router_config(**router, score_func=Sigmoid.Config())
    router.gate.inplace_wgrad_accum = False  # which torchtitan cannot compile
    return config_utils.make_moe_config(num_experts=EXPERTS, router=router, routed_experts=routed, enable_sp=False)


def _gpt_oss_linear_v04():
    """Loaded by its file, because its package imports the trainer, which needs torch 2.15."""
    import torchtitan

    name = "torchtitan.models.gpt_oss.moe"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, f"{torchtitan.__path__[0]}/models/gpt_oss/moe.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name].GptOssGroupedLinear


def overridden(config, name, **options):
    replaced = apply_overrides(OverrideConfig(imports=[(f"ep_ops.integrations.torchtitan.{name}", options)]), config)
    assert len(replaced) == 1
    return config


def build(config, parallel=None):
    """The same weights whatever the override, on every rank."""
    moe, generator = config.moe.build(), torch.Generator().manual_seed(0)
    for parameter in moe.parameters():
        torch.nn.init.normal_(parameter, std=0.2, generator=generator)
    for parameter in moe.routed_experts.parameters():
        parameter.data.mul_(8).round_().div_(8)
    if parallel is not None:
        (moe._parallelize if V04 else moe.parallelize)(parallel)
    return moe


@contextlib.contextmanager
def expert_parallel():
    """torchtitan's meshes, with every rank data-parallel and expert-parallel. Only for a rank's own process."""
    module = importlib.import_module("torchtitan.distributed." + ("parallelism_context" if V04 else "parallel_dims"))
    module.device_type = "cpu"  # it assumes CUDA wherever it finds no accelerator
    dist.all_to_all = uneven_all_to_all
    ranks = dist.get_world_size()
    degrees = {"dp_replicate": 1, "dp_shard": ranks, "cp": 1, "tp": 1, "pp": 1, "ep": ranks, "world_size": ranks}
    if V04:
        parallel = module.ParallelismContext(**degrees, enable_sequence_parallel=False)
        context = parallel.activate_spmd()
    else:
        from torchtitan.distributed import utils

        utils.set_spmd_backend("spmd_types")
        parallel = module.ParallelDims(**degrees)
        context = utils.get_spmd_context(parallel_dims=parallel)()
    with context:
        yield parallel


def step(moe, seed=0, forward=None, dtype=torch.bfloat16):
    """The output and every gradient. The weights stay fp32 but for the router's, as torchtitan casts them itself."""
    moe.router.gate.to(dtype)
    shape = (14, DIM) if V04 else (2, 7, DIM)
    x, dy = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
    leaves = {"x": x.mul(2).round().div(2).requires_grad_(), **dict(moe.named_parameters())}
    moe.zero_grad()
    y = (moe if forward is None else forward)(leaves["x"])
    y.backward(dy)
    assert y.dtype == dtype
    return {"y": y.detach(), **{name: leaf.grad for name, leaf in leaves.items()}}
