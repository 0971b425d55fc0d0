"""Whatever is trained gets one process's gradient: an activation's parameters, tied weights, and results written to."""

import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ep_ops
from ep_ops.parallel import ExpertParallel, ExpertPlacement, clip_grad_norm_, local_state_names, place_experts
from tests.ep_ops.parallel.test_compositions import gradients, seeded, whole
from tests.support.oracle import assert_near, fused, make_case
from tests.support.ranks import run_ranks

D, HIDDEN, E = 8, 4, 4
R = Replicate()


class Gain(nn.Module):
    """With ``mixes`` it is not pointwise, and so not fused."""

    def __init__(self, width=HIDDEN, mixes=False):
        super().__init__()
        self.gain, self.mixes = nn.Parameter(torch.linspace(0.5, 1.5, width)), mixes

    def forward(self, pre):
        gate, up = pre.chunk(2, -1)
        return F.silu(gate * self.gain) * (up.softmax(-1) if self.mixes else up)


def make_moe(mixes=False, **options):
    return seeded(ep_ops.nn.MoE, D, HIDDEN, E, 2, activation=Gain(mixes=mixes), shared_hidden_dim=HIDDEN, **options)


def compare(model, single, loss, ranks, mean=True, run=None):
    """Each of ``ranks`` losses has a batch of its own, and this rank's is number ``loss``."""
    batches = seeded(torch.randn, ranks, 3, 4, D)
    for _ in range(2):
        (single(batches).square().sum() / (ranks if mean else 1)).backward()
        whole((run or model)(batches[loss])).square().sum().backward()
        assert_near(clip_grad_norm_(model.parameters(), 1e9), clip_grad_norm_(single.parameters(), 1e9))
        assert_near(gradients(model), gradients(single))


def on_mesh(model, mesh, *placements):
    return lambda x: model(distribute_tensor(x, mesh, placements, src_data_rank=None))


def with_fsdp(model, mesh, style):
    """The manual's recipe."""
    parallelize_module(model, mesh["ep"], style)
    fully_shard(model.experts, mesh=mesh["other"])
    return fully_shard(model, mesh=init_device_mesh("cpu", (mesh.size(),)))


def _two_ranks(rank):
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("other", "ep"))
    mesh = grid["ep"]
    for options, style in (({}, {}), ({"mixes": True, "recompute": True}, {"chunks": 3, "transport": "collective"})):
        compare(with_fsdp(make_moe(**options), grid, ExpertParallel(**style)), make_moe(**options), rank, 2)
        for placement, reduce in ((Shard(1), "mean"), (Shard(0), "sum"), (R, "mean")):
            model = parallelize_module(make_moe(**options), mesh, ExpertParallel(grad_reduce=reduce, **style))
            compare(model, make_moe(**options), 0, 1, run=on_mesh(model, mesh, placement))

    model = parallelize_module(make_moe(), mesh, ExpertParallel())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, local_state_names(model))
    compare(DistributedDataParallel(model), make_moe(), rank, 2)

    # The ranks split one loss's plain tokens, and the user sums what is no DTensor.
    model = parallelize_module(make_moe(), mesh, ExpertParallel(grad_reduce="sum"))
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor):
            parameter.register_hook(dist.all_reduce)
    compare(model, make_moe(), rank, 2, mean=False)
    model = with_fsdp(make_moe(), grid, ExpertParallel(grad_reduce="sum"))
    model.set_gradient_divide_factor(1.0)
    model.set_force_sum_reduction_for_comms(True)
    compare(model, make_moe(), rank, 2, mean=False)


def test_an_activations_parameter_under_fsdp_ddp_and_tensor_parallelism():
    run_ranks(2, _two_ranks)


def _four_ranks(rank):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("other", "ep"))
    world, batch = init_device_mesh("cpu", (4,)), grid["other"].get_local_rank()
    compare(with_fsdp(make_moe(), grid, ExpertParallel()), make_moe(), rank, 4)
    for placement in (Shard(1), R):
        model = with_fsdp(make_moe(), grid, ExpertParallel())
        compare(model, make_moe(), batch, 2, run=on_mesh(model, grid["ep"], placement))
        model = parallelize_module(make_moe(), grid["ep"], ExpertParallel())
        compare(model, make_moe(), 0, 1, run=on_mesh(model, grid, Shard(0), placement))

    # The experts' group spans two tensor-parallel pairs, each with a loss of its own.
    model = parallelize_module(make_moe(), world, ExpertParallel())
    fully_shard(model.router, mesh=grid["other"])
    fully_shard(model.shared, mesh=grid["other"], ignored_params=set(model.experts.parameters()))
    compare(model, make_moe(), batch, 2, run=on_mesh(model, grid["ep"], Shard(1)))

    model = parallelize_module(make_moe(), grid["ep"], ExpertParallel())
    with pytest.raises(ValueError, match="sharded over 4 ranks, of which only 2 are in the experts' group"):
        on_mesh(model, world, Shard(0))(torch.randn(4, D))


def test_an_activations_parameter_on_two_mesh_dimensions():
    run_ranks(4, _four_ranks)


def _compiled(rank):
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("other", "ep"))
    model = with_fsdp(make_moe(), grid, ExpertParallel(capacity_factor=2.0, max_tokens=12))
    model.experts.forward = torch.compile(model.experts.forward, fullgraph=True)
    compare(model, make_moe(), rank, 2)

    model = parallelize_module(make_moe(), grid["ep"], ExpertParallel())
    block = functools.partial(checkpoint, model, use_reentrant=False)
    run = torch.compile(block, fullgraph=True, backend="aot_eager")
    compare(model, make_moe(), 0, 1, run=on_mesh(run, grid["ep"], R))


@pytest.mark.slow
@pytest.mark.versions
def test_an_activations_parameter_when_compiled():
    run_ranks(2, _compiled)


def _functions(rank):
    mesh, case = init_device_mesh("cpu", (2,)), make_case(T=7)
    gain = Gain(case.tensors["w_out"].shape[2])
    (want,) = torch.autograd.grad(fused(case.ids, **case.tensors, activation=gain).square().sum(), gain.gain)

    class Counted(nn.GLU):
        def forward(self, pre):
            self.calls += 1
            return super().forward(pre)

    def loss(activation, placement):
        tensors = {"ids": case.ids, **case.tensors}
        placed = {n: distribute_tensor(t, mesh, [Shard(0) if "w_" in n else placement]) for n, t in tensors.items()}
        return fused(**placed, experts=4, activation=activation).full_tensor().square().sum()

    (counted := Counted()).calls = 0
    assert loss(counted, R) > 0 and counted.calls == 1
    for placement in (Shard(0), R):
        assert_near(torch.autograd.grad(loss(gain, placement), gain.gain)[0], want)
        with pytest.raises(ValueError, match=r"activation reads a trained tensor.*Pass an nn\.Module"):
            loss(lambda pre: gain(pre) + 0, placement)
        with torch.no_grad():
            frozen = loss(lambda pre: gain(pre) + 0, placement)
        assert_near(loss(lambda pre: gain(pre).detach(), placement), frozen)

    # With plain tokens each rank has a loss of its own, and the ranks' gradients add up as those of any other layer.
    own, experts = slice(4 * rank, 4 * rank + 4), slice(2 * rank, 2 * rank + 2)
    local = {name: tensor[experts if "w_" in name else own] for name, tensor in case.tensors.items()}
    y = fused(case.ids[own], **local, experts=4, plan={"group": mesh}, activation=lambda pre: gain(pre) + 0)
    (got,) = torch.autograd.grad(y.square().sum(), gain.gain)
    dist.all_reduce(got)
    assert_near(got, want)


def test_fused_moe_sums_a_modules_gradient_and_refuses_a_closures():
    run_ranks(2, _functions)


def tied_layers(device="cpu"):
    """The first two share ``w_in`` and the activation, and the third is the first again."""
    torch.manual_seed(0)
    activation = Gain().to(device)
    first, second = (ep_ops.nn.MoE(D, HIDDEN, E, 2, activation=activation, device=device) for _ in range(2))
    second.experts.w_in = first.experts.w_in
    return nn.Sequential(nn.Sequential(first), nn.Sequential(second), nn.Sequential(first))


def _ties(rank):
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("other", "ep"))
    mesh = grid["ep"]
    model = parallelize_module(tied_layers(), mesh, {"*.0": ExpertParallel()})
    assert model[0][0].experts.w_in is model[1][0].experts.w_in
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, local_state_names(model))
    compare(DistributedDataParallel(model), tied_layers(), rank, 2)

    model = tied_layers("meta")
    for index in range(2):
        parallelize_module(model[index][0], mesh, ExpertParallel(slots_per_rank=3))
    model.to_empty(device="cpu")
    assert model[0][0].experts.w_in is model[1][0].experts.w_in

    model = tied_layers()
    parallelize_module(model[0][0], mesh, ExpertParallel())
    whole = nn.init.constant_(model[1][0].experts.w_in, 5)  # no longer what the first layer took
    assert parallelize_module(model[1][0], mesh, ExpertParallel()).experts.w_in.to_local().eq(5).all()
    shard = weakref.ref(model[1][0].experts.w_in)
    del model
    gc.collect()
    assert shard() is None and whole.eq(5).all()

    for style, moved in ((ExpertParallel(slots_per_rank=3), False), (ExpertParallel(), True)):
        first, second = (block[0] for block in tied_layers()[:2])
        parallelize_module(first, mesh, ExpertParallel())
        if moved:
            place_experts(first, ExpertPlacement([[3, 1], [2, 0]]))
        with pytest.raises(ValueError, match="w_in is shared with a layer whose experts are placed differently"):
            parallelize_module(second, mesh, style)
        assert not any(isinstance(parameter, DTensor) for parameter in second.parameters())
    second.experts.w_out = first.experts.w_out
    with pytest.raises(ValueError, match="already sharded"):
        parallelize_module(second, mesh, ExpertParallel())


def test_shared_parameters_stay_shared():
    run_ranks(2, _ties)


class Residual(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.moe = nn.Linear(D, D), ep_ops.nn.MoE(D, HIDDEN, E, 2, **options)

    def forward(self, x):
        h = self.mix(x)
        y = self.moe(h)
        y += h
        return y


def _written_results(rank):
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("other", "ep"))
    for flat in (False, True):
        model = Residual()
        fully_shard(model.moe)
        fully_shard(model)
        compare(model, Residual(), rank, 2, run=lambda x, m=model, flat=flat: m(x.flatten(0, 1) if flat else x))
    model = Residual()
    with_fsdp(model.moe, grid, ExpertParallel())
    compare(fully_shard(model), Residual(), rank, 2)

    # FSDP hooks whatever a module returns, so none of them may be a view.
    x, ids, weights = torch.randn(4, D, requires_grad=True), torch.randint(E, (4, 2)), torch.rand(4, 2)
    bounded = {"capacity_factor": 2.0, "max_tokens": 4}
    for style in (None, {}, bounded, bounded | {"chunks": 2}, {"transport": "collective"}):
        for options in ({}, {"fp8": "rowwise"}, {"activation": Gain(mixes=True)}):
            experts = ep_ops.nn.Experts(E, D, HIDDEN, **options)
            if style is not None:
                parallelize_module(experts, grid["ep"], ExpertParallel(**style))
            assert not experts(x, ids, weights)._is_view(), (style, options)
    moe = parallelize_module(make_moe(), grid["ep"], ExpertParallel())
    assert not moe.shared(x)._is_view() and not on_mesh(moe, grid["ep"], Shard(1))(x.detach()[None])._is_view()


@pytest.mark.versions
def test_a_result_may_be_written_to_under_fsdp():
    run_ranks(2, _written_results)


def test_a_write_to_the_result_shows_on_what_a_hook_saved():
    moe, squares = make_moe(), []
    moe.experts.register_forward_hook(lambda module, args, y: squares.append(y.square().sum()))
    moe(torch.randn(2, 3, D)).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squares[0].backward()


def _own_activation(rank):
    def make():
        moe = make_moe()
        moe.shared.activation = Gain(mixes=True)
        return moe

    mesh = init_device_mesh("cpu", (2,))
    model = parallelize_module(make(), mesh, ExpertParallel())
    compare(model, make(), 0, 1, run=on_mesh(model, mesh, Shard(1)))


def test_a_shared_expert_may_have_an_activation_of_its_own():
    run_ranks(2, _own_activation)
