"""ExpertParallel beside the other kinds of parallelism: every gradient equals one process's."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ep_ops
from ep_ops.parallel import ExpertParallel, clip_grad_norm_
from tests.support.oracle import GPT_OSS, assert_near
from tests.support.ranks import run_ranks

D, E = 16, 8
MODES = ["eager", pytest.param("inductor", marks=pytest.mark.slow)]


class Block(nn.Module):
    """Attention and an MoE. The routing is an input, so that a test can leave a rank idle."""

    def __init__(self, activation="swiglu"):
        super().__init__()
        self.qkv, self.proj = nn.Linear(D, 3 * D, bias=False), nn.Linear(D, D, bias=False)
        self.gate = nn.Linear(D, 2)
        self.experts = ep_ops.nn.Experts(E, D, 12, bias=True, activation=activation)

    def forward(self, x, ids):
        x = x + self.proj(self.qkv(x)[:, :D].tanh())
        return x + self.experts(x, ids, self.gate(x).sigmoid())


def seeded(factory, *args, **kwargs):
    torch.manual_seed(0)
    return factory(*args, **kwargs)


def batches(ranks):
    """Per-rank inputs for three steps: uneven T; no route to the upper half of the experts; a rank with no tokens."""
    generator = torch.Generator().manual_seed(1)
    for tokens, experts in (([7, 3, 5, 2], E), ([4, 6, 3, 5], E // 4), ([0, 5, 3, 0], E)):
        yield [
            (torch.randn(T, D, generator=generator), torch.randint(-1, experts, (T, 2), generator=generator))
            for T in tokens[:ranks]
        ]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model):
    grads = {name.removeprefix("module."): whole(p.grad) for name, p in model.named_parameters()}
    model.zero_grad()
    return grads


def compare_with_one_process(model, single, replica, replicas, mode, module=None):
    if mode == "inductor":
        torch.compiler.reset()
        (module or model).compile(fullgraph=True, dynamic=True)
    for batch in batches(replicas):
        (sum(single(*inputs).square().sum() for inputs in batch) / replicas).backward()
        model(*batch[replica]).square().sum().backward()
        assert_near(gradients(model), gradients(single))


def _ddp(rank, mode):
    mesh = init_device_mesh("cpu", (2,))
    single, model = seeded(Block), seeded(Block)
    parallelize_module(model, mesh, {"experts": ExpertParallel()})
    ignored = ep_ops.parallel.local_state_names(model)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    compare_with_one_process(DistributedDataParallel(model), single, rank, 2, mode, model)
    assert model.experts.w_in.placements == (Shard(0),)
    return model.experts.recv_counts


@pytest.mark.long
@pytest.mark.parametrize("mode", ["eager", pytest.param("inductor", marks=pytest.mark.versions)])
def test_ddp(mode):
    counts = torch.cat(run_ranks(2, _ddp, mode))
    for source in range(2):
        ids = torch.cat([batch[source][1] for batch in batches(2)])
        assert torch.equal(counts[:, source], ids[ids >= 0].bincount(minlength=E))


def _fsdp(rank, mode, ep, replicate):
    shard = 4 // ep // replicate
    experts = init_device_mesh("cpu", (replicate, shard, ep), mesh_dim_names=("replicate", "shard", "ep"))
    dense = init_device_mesh("cpu", (replicate, shard * ep), mesh_dim_names=("replicate", "shard"))
    names = ("replicate", "shard") if replicate > 1 else "shard"
    single, model = seeded(Block), seeded(Block)
    parallelize_module(model.experts, experts["ep"], ExpertParallel())
    fully_shard(model.experts, mesh=experts[names])
    fully_shard(model, mesh=dense[names])
    # fullgraph cannot cross a nested fully_shard, so the inner unit is what gets compiled.
    compare_with_one_process(model, single, rank, 4, mode, model.experts)


@pytest.mark.parametrize(
    ("mode", "ep", "replicate"),
    [
        ("eager", 1, 1),
        ("eager", 2, 1),
        ("eager", 4, 1),
        ("eager", 2, 2),
        pytest.param("inductor", 2, 2, marks=pytest.mark.slow),
    ],
)
def test_fsdp_and_hsdp(mode, ep, replicate):
    run_ranks(4, _fsdp, mode, ep, replicate)


def _hidden_sharded(rank, mode):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
    for activation in ("swiglu", GPT_OSS, "relu2") if mode == "eager" else ("swiglu",):
        single, model = seeded(Block, activation), seeded(Block, activation)
        parallelize_module(model.experts, mesh["ep"], ExpertParallel(weight_mesh=mesh))
        assert model.experts.w_out.to_local().shape == (E // 2, D, 6)
        for parameter in model.parameters():
            if not isinstance(parameter, DTensor):
                parameter.register_post_accumulate_grad_hook(lambda p: _average(p.grad, mesh["ep"]))
        compare_with_one_process(model, single, mesh["ep"].get_local_rank(), 2, mode, model.experts)


def _average(grad, mesh):
    dist.all_reduce(grad, group=mesh.get_group())
    grad /= mesh.size()


@pytest.mark.parametrize("mode", MODES)
def test_experts_sharded_along_hidden(mode):
    run_ranks(4, _hidden_sharded, mode)


class AttentionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(D, D, bias=False) for _ in range(4))
        self.moe = ep_ops.nn.MoE(D, 12, E, 2)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True) + q * k  # so one token gives q, k a gradient
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        y, routing = self.moe(x, return_routing=True)
        return x + y, routing.aux_loss


def _tensor_parallel(rank, mode):
    mesh = init_device_mesh("cpu", (2,))
    # Sequence parallel, then replicated tokens. Lengths of 5 and 1 leave the second rank short, and empty.
    for placement, lengths in ((Shard(1), (5, 1)), (Replicate(), (5,))):
        single, model = seeded(AttentionBlock), seeded(AttentionBlock)
        styles = {name: ColwiseParallel(input_layouts=placement) for name in "qkv"}
        styles["o"] = RowwiseParallel(output_layouts=placement, use_local_output=False)
        parallelize_module(model, mesh, {**styles, "moe": ExpertParallel(grad_reduce="sum")})
        for length in lengths:
            if mode == "inductor":
                # With an empty shard, Inductor mismatches the collectives of torch's own tensor parallelism.
                compiled = model if (placement, length) == (Shard(1), 5) else model.moe
                compiled.forward = torch.compile(compiled.forward, fullgraph=True, dynamic=False)
            x = seeded(torch.randn, 3, length, D)
            want, want_loss = single(x)
            got, got_loss = model(distribute_tensor(x, mesh, [placement]))
            vars(model).pop("forward", None)
            assert got.placements == (placement,)
            (want.square().sum() + want_loss).backward()
            (got.full_tensor().square().sum() + got_loss).backward()
            assert_near(got.full_tensor(), want)
            assert_near(gradients(model), gradients(single))


@pytest.mark.parametrize("mode", MODES)
def test_tensor_and_sequence_parallel_attention(mode):
    run_ranks(2, _tensor_parallel, mode)


def _sharded_model(ep, shard, seed=0):
    with torch.device("meta"):
        model = Block()
    mesh = init_device_mesh("cpu", (shard, ep), mesh_dim_names=("shard", "ep"))
    parallelize_module(model.experts, mesh["ep"], ExpertParallel())
    if shard > 1:
        fully_shard(model.experts, mesh=mesh["shard"])
    model.to_empty(device="cpu")
    torch.manual_seed(seed)
    for module in model.children():
        module.reset_parameters()
    return model


def _meta_init(rank):
    single = seeded(Block)
    for ep, shard in ((4, 1), (2, 2)):
        model = _sharded_model(ep, shard)
        for (name, got), want in zip(model.named_parameters(), single.parameters(), strict=True):
            assert torch.equal(whole(got), want), name
        assert model.experts.recv_counts.sum() == model.experts.dropped == 0
    return model.experts.w_in.to_local()[0].detach()


def test_meta_initialisation_gives_every_rank_its_own_experts():
    firsts = run_ranks(4, _meta_init)
    assert len({tuple(first.flatten().tolist()) for first in firsts}) == 4


def _clip_step_and_save(rank, folder):
    single, model = seeded(Block), _sharded_model(2, 1)
    optimizers = [torch.optim.AdamW(m.parameters(), lr=0.01) for m in (single, model)]
    for order, batch in zip((2.0, float("inf"), 1.0), batches(2), strict=True):
        (sum(single(*inputs).square().sum() for inputs in batch) / 2).backward()
        model(*batch[rank]).square().sum().backward()
        for parameter in model.parameters():
            if not isinstance(parameter, DTensor):
                _average(parameter.grad, model.experts.w_in.device_mesh)
        norm = clip_grad_norm_(model.parameters(), 0.5, order)
        assert type(norm) is torch.Tensor and norm > 0.5
        assert_near(norm, torch.nn.utils.clip_grad_norm_(single.parameters(), 0.5, order))
        for optimizer in optimizers:
            optimizer.step()
        assert_near(gradients(model), gradients(single))
    assert_near({name: whole(p) for name, p in model.named_parameters()}, dict(single.named_parameters()))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizers[1]), strict=True))
    dcp.save(state, checkpoint_id=folder)
    return _whole_state(model, optimizers[1])


def _whole_state(model, optimizer):
    state = {name: whole(p).detach() for name, p in model.named_parameters()}
    for name, parameter in model.named_parameters():
        state |= {f"{name}.{key}": whole(value) for key, value in optimizer.state[parameter].items()}
    return state


def _load(rank, folder, ep, shard):
    model = _sharded_model(ep, shard, seed=5)
    optimizer = torch.optim.AdamW(model.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return _whole_state(model, optimizer)


def test_clipped_adamw_follows_one_process_and_reloads_at_any_degree(tmp_path):
    saved = run_ranks(2, _clip_step_and_save, tmp_path)[0]
    for ep, shard in ((1, 1), (4, 1), (2, 2)):
        torch.testing.assert_close(run_ranks(ep * shard, _load, tmp_path, ep, shard)[0], saved, rtol=0, atol=0)


def _counts(rank, compiled):
    mesh = init_device_mesh("cpu", (2,))
    experts = seeded(ep_ops.nn.Experts, 4, D, 8)
    parallelize_module(experts, mesh, ExpertParallel(capacity_factor=1.0, max_tokens=4))
    x, ids = torch.randn(4, D, requires_grad=True), torch.tensor([[0, 1], [0, 1], [1, 2], [0, -1]])
    weights = torch.rand(4, 2)

    def checkpointed(layer):
        return lambda *args: checkpoint(layer, *args, use_reentrant=False)

    layers = [checkpointed(experts), lambda *args: checkpoint(experts, *args, use_reentrant=True)]
    if compiled:
        layers = [torch.compile(layers[0], fullgraph=True), checkpointed(torch.compile(experts, fullgraph=True))]
    for layer in layers:
        experts.reset_counts()
        layer(x, ids, weights).sum().backward()
        assert experts.dropped.item() == 2  # six routes to rank 0, which takes four
        assert experts.recv_counts.tolist() == [[[2, 2], [2, 2]], [[1, 1], [0, 0]]][rank]
    _, plan = experts(x, ids, weights, return_plan=True)
    assert plan.kept.tolist() == [[True, True], [True, True], [False, True], [False, False]]
    assert set(copy.deepcopy(experts).state_dict()) == {"w_in", "w_out"}


@pytest.mark.long
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.versions)])
def test_checkpointing_counts_load_and_drops_once(compiled):
    run_ranks(2, _counts, compiled)


def _refusals(rank):
    mesh = init_device_mesh("cpu", (2,))
    odd = ep_ops.nn.Experts(3, D, 8)
    with pytest.raises(ValueError, match=r"3.*2 ranks"):
        parallelize_module(odd, mesh, ExpertParallel())
    assert not isinstance(odd.w_in, DTensor)
    with pytest.raises(TypeError, match="not to Linear"):
        parallelize_module(nn.Linear(2, 2), mesh, ExpertParallel())
    with pytest.raises(ValueError, match="already sharded"):
        parallelize_module(parallelize_module(Block().experts, mesh, ExpertParallel()), mesh, ExpertParallel())
    with pytest.raises(ValueError, match="grad_reduce is 'avg'"):
        ExpertParallel(grad_reduce="avg")
    with pytest.raises(ValueError, match="needs max_tokens"):
        ExpertParallel(capacity_factor=1.5)


def test_wrong_use_is_refused():
    run_ranks(2, _refusals)
