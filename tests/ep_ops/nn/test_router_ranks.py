"""Routers on several ranks give one process's losses, gradients and biases, and never drift apart."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ep_ops
from ep_ops.parallel import ExpertParallel
from tests.ep_ops.parallel.test_compositions import gradients, seeded
from tests.support.oracle import assert_near
from tests.support.ranks import run_ranks

D, E, K = 10, 4, 2
OPTIONS = {"score": "sigmoid", "selection_bias": True, "logit_bias": True, "balance_loss": 2.0, "z_loss": 0.3}
MASK = torch.arange(5) < torch.tensor([[5], [2], [0], [4]])


def make_moe(**options):
    return seeded(ep_ops.nn.MoE, D, 6, E, K, shared_hidden_dim=4, shared_gate=True, **OPTIONS, **options)


def _data_parallel(rank):
    mesh, mine = init_device_mesh("cpu", (2,)), [slice(0, 1), slice(1, 4)][rank]
    for per_sequence in (False, True):
        single, moe = make_moe(per_sequence=per_sequence), make_moe(per_sequence=per_sequence, group=mesh)
        parallelize_module(moe, mesh, ExpertParallel(slots_per_rank=3))
        ep_ops.parallel.place_experts(moe, ep_ops.parallel.ExpertPlacement([[3, 0, 1], [1, 2, 3]]))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(moe, ep_ops.parallel.local_state_names(moe))
        model = DistributedDataParallel(moe)
        for x in torch.randn(2, 4, 5, D):
            want, want_routing = single(x, mask=MASK, return_routing=True)
            got, routing = model(x[mine], mask=MASK[mine], return_routing=True)
            (want.square().sum() / 2 + want_routing.aux_loss).backward()
            (got.square().sum() + routing.aux_loss).backward()
            assert_near(routing.aux_loss, want_routing.aux_loss)
            grads = gradients(model)
            grads |= {name: grads[name][[1, 2, 4, 0]] for name in ("experts.w_in", "experts.w_out")}
            assert_near(grads, gradients(single))
        counts = single.router.counts
        moe.router.update_bias(0.25)
        assert torch.equal(moe.router.selection_bias, 0.25 * (counts.float().mean() - counts).sign())


def test_losses_over_data_parallel_ranks_are_those_of_the_whole_batch():
    run_ranks(2, _data_parallel)


def train_on_dtensors(single, moe, run, mesh, placements):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (single, moe)]
    for x, mask in zip(torch.randn(2, 4, 5, D), (MASK, MASK.flip(0)), strict=True):
        want, want_routing = single(x, mask=mask, return_routing=True)
        got, routing = run(distribute_tensor(x, mesh, placements), mask=mask, return_routing=True)
        assert got.placements == routing.topk_ids.placements == tuple(placements)
        (want.square().sum() + want_routing.aux_loss).backward()
        (got.full_tensor().square().sum() + routing.aux_loss).backward()
        assert_near(got.full_tensor(), want)
        assert_near(routing.aux_loss, want_routing.aux_loss)
        for optimizer, model in zip(optimizers, (single, moe), strict=True):
            optimizer.step()
            model.router.update_bias(0.05)
        assert_near(gradients(moe), gradients(single))
        assert torch.equal(moe.router.selection_bias, single.router.selection_bias)
    for name, tensor in moe.state_dict().items():
        if not isinstance(tensor, DTensor):
            first = tensor.clone()
            dist.broadcast(first, 0)
            assert torch.equal(tensor, first), name


def _tensor_parallel(rank):
    mesh = init_device_mesh("cpu", (2,))
    for placement, per_sequence in itertools.product((Shard(0), Shard(1), Replicate()), (False, True)):
        single, moe = make_moe(per_sequence=per_sequence), make_moe(per_sequence=per_sequence)
        parallelize_module(moe, mesh, ExpertParallel(grad_reduce="sum"))
        compiled = per_sequence and placement == Shard(1)
        run = torch.compile(moe, fullgraph=True, backend="aot_eager") if compiled else moe
        train_on_dtensors(single, moe, run, mesh, [placement])


@pytest.mark.slow
def test_tensor_parallel_replicas_of_the_router_and_shared_expert_stay_equal():
    run_ranks(2, _tensor_parallel)


def _batch_and_sequence(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    single, moe = make_moe(per_sequence=True), make_moe(per_sequence=True)
    parallelize_module(moe, mesh["ep"], ExpertParallel(grad_reduce="sum"))
    train_on_dtensors(single, moe, moe, mesh, [Shard(0), Shard(1)])


def test_tokens_divided_by_batch_and_by_sequence():
    run_ranks(4, _batch_and_sequence)
