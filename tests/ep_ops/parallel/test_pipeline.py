"""torch's pipeline schedules over expert-parallel stages: losses, gradients and counts are those of one process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

import ep_ops
from ep_ops.parallel import ExpertParallel, ExpertPlacement, measure_load, place_experts
from tests.support.oracle import assert_near
from tests.support.ranks import run_ranks

D, HIDDEN, E, K, TOKENS, MICROBATCHES, BALANCE = 8, 4, 4, 2, 3, 4, 0.1
# The stages of each of the two pipeline ranks.
STAGES = {
    "Schedule1F1B": ([0], [1]),
    "ScheduleInterleaved1F1B": ([0, 2], [1, 3]),
    "ScheduleInterleavedZeroBubble": ([0, 2], [1, 3]),
    "ScheduleDualPipeV": ([0, 3], [1, 2]),
}
BOUNDED = {"capacity_factor": 2.0, "max_tokens": TOKENS}  # room for every route


class Stage(nn.Module):
    """Passes on the sum of the routers' losses beside the tokens, since only the last stage has a loss function."""

    def __init__(self, index):
        super().__init__()
        torch.manual_seed(index)
        self.mix = nn.Linear(D, D)
        self.moe = ep_ops.nn.MoE(D, HIDDEN, E, K, selection_bias=True, balance_loss=BALANCE)

    def forward(self, x, aux_loss=0):
        y, routing = self.moe(self.mix(x), return_routing=True)
        return x + y, aux_loss + routing.aux_loss[None]


def loss_fn(output, target):
    return F.mse_loss(output[0], target) + output[1].sum()


def plain_stage(stage, x, aux_loss):
    """``stage``'s parameters in plain PyTorch. Also returns the routes of each expert."""
    hidden, experts = stage.mix(x), stage.moe.experts
    scores = F.linear(hidden, stage.moe.router.weight).softmax(1)
    weights, ids = scores.topk(K)
    gate, up = torch.einsum("tkfd,td->tkf", experts.w_in[ids], hidden).chunk(2, -1)
    rows = torch.einsum("tkdf,tkf->tkd", experts.w_out[ids], F.silu(gate) * up)
    routes = ids.flatten().bincount(minlength=E)
    balance = BALANCE * E * (routes / ids.numel() * scores.mean(0)).sum()
    return x + (rows * (weights / weights.sum(1, keepdim=True))[..., None]).sum(1), aux_loss + balance, routes


class OneProcess:
    """Every stage on every microbatch of both data-parallel ranks, and the gradients of the mean loss."""

    def __init__(self, stages):
        self.stages = [Stage(index) for index in range(stages)]
        self.x, self.target = torch.randn(2, 2, MICROBATCHES * TOKENS, D)
        self.routes, losses = torch.zeros(stages, 2, E, dtype=torch.int64), []
        for rank in range(2):
            for x, target in zip(self.x[rank].split(TOKENS), self.target[rank].split(TOKENS), strict=True):
                aux_loss = 0
                for index, stage in enumerate(self.stages):
                    x, aux_loss, routes = plain_stage(stage, x, aux_loss)
                    self.routes[index, rank] += routes
                losses.append(loss_fn((x, aux_loss), target))
        self.losses = torch.stack(losses).view(2, MICROBATCHES)
        self.losses.mean().backward()


class Pipeline:
    def __init__(self, mesh, name, style, *, placement=None, shapes=False, compiled=False, scale_grads=True):
        count, self.mesh = 2 * len(STAGES[name][0]), mesh
        self.scale = 1 if scale_grads else MICROBATCHES
        self.modules = {index: Stage(index) for index in STAGES[name][mesh["pp"].get_local_rank()]}
        stages = []
        for index, module in self.modules.items():
            parallelize_module(module.moe, mesh["ep"], ExpertParallel(**style))
            if placement is not None:
                place_experts(module.moe, placement)
            if compiled:
                module.compile(fullgraph=True)
            outputs = torch.empty(TOKENS, D, requires_grad=True), torch.empty(1, requires_grad=True)
            given = {"input_args": outputs if index else (torch.empty(TOKENS, D),), "output_args": outputs}
            options = {"group": mesh["pp"].get_group(), **(given if shapes else {})}
            stages.append(pipelining.PipelineStage(module, index, count, torch.device("cpu"), **options))
        stages = stages if count > 2 else stages[0]
        self.schedule = getattr(pipelining, name)(stages, MICROBATCHES, loss_fn=loss_fn, scale_grads=scale_grads)

    def step(self, want):
        """Compares the losses and every gradient."""
        rank, losses, is_last = self.mesh["ep"].get_local_rank(), [], len(want.stages) - 1 in self.modules
        inputs = [want.x[rank]] if 0 in self.modules else []
        self.schedule.step(*inputs, **({"target": want.target[rank], "losses": losses} if is_last else {}))
        if is_last:
            assert_near(torch.stack(losses), want.losses[rank], name="the losses")
        for index, module in self.modules.items():
            slots = list(module.moe.experts._layout.expert_of_slot())
            for name, parameter in module.named_parameters():
                got, expected = parameter.grad, want.stages[index].get_parameter(name).grad * self.scale
                if isinstance(got, DTensor):  # ExpertParallel has taken the mean over its ranks
                    got, expected = got.full_tensor(), expected[slots]
                else:
                    dist.all_reduce(got.div_(2), group=self.mesh["ep"].get_group())
                assert_near(got, expected, name=f"{type(self.schedule).__name__}: {name} of stage {index}")
            module.zero_grad()

    def check_counts(self, want):
        for index, module in self.modules.items():
            load = measure_load(module.moe, group=self.mesh["ep"])["experts"]
            assert torch.equal(load.by_expert, want.routes[index].sum(0))
            assert torch.equal(module.moe.router.counts, want.routes[index, self.mesh["ep"].get_local_rank()])
            assert module.moe.experts.dropped == 0

    def check_and_reset_first_counts(self):
        """To infer shapes, torch runs each stage on one more microbatch. Later releases then restore its buffers."""
        extra = (1,) if torch.__version__ < "2.14" else (0, 1) if torch.__version__ < "2.16.0.dev" else (0,)
        for module in self.modules.values():
            load = measure_load(module.moe, group=self.mesh["ep"])["experts"]
            assert module.moe.router.counts.sum() / (TOKENS * K) - MICROBATCHES in extra
            assert load.by_expert.sum() == 2 * module.moe.router.counts.sum()
            module.moe.experts.reset_counts()
            module.moe.router.counts.zero_()


def two_steps(pipeline, want):
    pipeline.step(want)
    pipeline.check_and_reset_first_counts()
    pipeline.step(want)
    pipeline.check_counts(want)


def _eager(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "ep"))
    wants = {count: OneProcess(2 * count) for count in (1, 2)}
    for name, (stages, _) in STAGES.items():
        for style in ({}, BOUNDED):
            two_steps(Pipeline(mesh, name, style), wants[len(stages)])

    # With the shapes given, the first step counts right. Unscaled gradients are sums over the microbatches.
    pipeline = Pipeline(mesh, "Schedule1F1B", {}, shapes=True, scale_grads=False)
    pipeline.step(wants[1])
    pipeline.check_counts(wants[1])

    # Replicas exchange their gradients in the weights' half of a split backward pass. Shapes are inferred from
    # uninitialised tokens, which deterministic mode fills with NaN.
    torch.use_deterministic_algorithms(True)
    replicas, style = ExpertPlacement([[3, 0, 1], [2, 3, 0]]), {"slots_per_rank": 3, "chunks": 2}
    for way in ({"transport": "collective"}, {"transport": "one_sided", **BOUNDED}):
        two_steps(Pipeline(mesh, "ScheduleInterleavedZeroBubble", style | way, placement=replicas), wants[2])


def test_every_schedule_follows_one_process():
    run_ranks(4, _eager)


def _compiled(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "ep"))
    want, pipeline = OneProcess(2), Pipeline(mesh, "Schedule1F1B", {}, shapes=True, compiled=True)
    pipeline.step(want)
    pipeline.check_counts(want)
    with torch.compiler.set_stance("fail_on_recompile"):
        pipeline.step(want)


@pytest.mark.slow
def test_compiled_stages_follow_one_process():
    run_ranks(4, _compiled)
