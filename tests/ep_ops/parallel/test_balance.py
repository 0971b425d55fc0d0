"""Experts that move while they train: everything stays equal to one process that never moved them."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import ep_ops
from bench import record_routing
from ep_ops.lowering import placement
from ep_ops.parallel import ExpertParallel, ExpertPlacement, clip_grad_norm_, measure_load, place_experts, rebalance
from tests.ep_ops.parallel.test_compositions import seeded, whole
from tests.support.oracle import assert_near
from tests.support.ranks import run_ranks

D = 8
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
SHUFFLES = [[[3, 0], [1, 2]], [[2, 1], [3, 0]], [[0, 1], [2, 3]]]  # four experts
UNEVEN = [[[2, 0], [0, 1]], [[-1, 1], [2, 0]], [[1, 2], [2, 0]]]  # three
REPLICAS = [[[4, 0, 2], [1, 3, 0]], [[1, 3, -1], [0, 2, 4]], [[3, 2, 1], [4, 3, 0]]]  # five


class Pair:
    """The same experts twice, each with an optimizer: in one process, and over ``mesh``."""

    def __init__(self, slots, mesh, *, optimizer=ADAMW, fsdp=None, replica=None, **style):
        self.experts, self.fsdp = ExpertPlacement(slots).num_experts, fsdp
        self.replica, self.replicas = replica or (mesh.get_local_rank(), mesh.size())
        self.single = seeded(ep_ops.nn.Experts, self.experts, D, 6, bias=True)
        self.model = ep_ops.nn.Experts(self.experts, D, 6, bias=True, device="meta")
        parallelize_module(self.model, mesh, ExpertParallel(slots_per_rank=len(slots[0]), **style))
        if fsdp is not None:
            fully_shard(self.model, mesh=fsdp)
        seeded(self.model.to_empty(device="cpu").reset_parameters)
        self.optimizer, self.single_optimizer = optimizer(self.model.parameters()), optimizer(self.single.parameters())

    def backward(self, run=None):
        batch = [(torch.randn(7, D), torch.randint(-1, self.experts, (7, 2)), torch.rand(7, 2)) for _ in range(4)]
        want = [self.single(*inputs) for inputs in batch[: self.replicas]]
        got = (self.model if run is None else run)(*batch[self.replica])
        assert_near(got, want[self.replica])
        (sum(y.square().sum() for y in want) / self.replicas).backward()
        got.square().sum().backward()

    def step(self, run=None):
        self.backward(run)
        norm = clip_grad_norm_(self.model.parameters(), 0.1)
        assert_near(norm, torch.nn.utils.clip_grad_norm_(self.single.parameters(), 0.1))
        for optimizer in (self.optimizer, self.single_optimizer):
            optimizer.step()
            optimizer.zero_grad()
        self.check()

    def check(self):
        assert_near(saved(self.model, self.optimizer), saved(self.single, self.single_optimizer))
        if self.fsdp is None:
            experts = torch.tensor(self.model._layout.expert_of_slot())
            for name, logical in self.model.state_dict().items():  # replicas are equal to the bit, empty slots zero
                padded = torch.cat([whole(logical), torch.zeros(1, *logical.shape[1:])])
                assert torch.equal(whole(getattr(self.model, name)), padded[experts])


def saved(model, optimizer):
    state = dict(model.state_dict())
    for index, entries in optimizer.state_dict()["state"].items():
        state |= {f"{index}.{key}": value for key, value in entries.items()}
    return {name: whole(value).clone() for name, value in state.items()}


def train_through(pair, placements, run=None):
    pair.step(run)
    for turn, slots in enumerate(placements):
        pair.backward(run)  # a gradient that has accumulated moves too
        place_experts(pair.model, ExpertPlacement(slots), pair.optimizer if turn % 2 else ())
        pair.check()
        with torch.compiler.set_stance("fail_on_recompile"):
            pair.step(run)


def _eager(rank):
    mesh = init_device_mesh("cpu", (2,))
    for placements in (SHUFFLES, UNEVEN, REPLICAS, [[[0], [0]], [[-1], [0]]]):
        train_through(Pair(placements[0], mesh), placements)
    for optimizer in (functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9), torch.optim.Adagrad):
        train_through(Pair(UNEVEN[0], mesh, optimizer=optimizer), UNEVEN)
    pair = Pair(REPLICAS[0], mesh, capacity_factor=2.0, max_tokens=7)
    train_through(pair, REPLICAS, functools.partial(checkpoint, pair.model, use_reentrant=False))

    pair = Pair(REPLICAS[0], mesh, replica=(0, 1))
    train_through(pair, REPLICAS, lambda *inputs: pair.model(*replicated(inputs, mesh)).to_local())

    pair.model = copy.deepcopy(pair.model)
    pair.optimizer, pair.single_optimizer = ADAMW(pair.model.parameters()), ADAMW(pair.single.parameters())
    train_through(pair, REPLICAS[:1], lambda *inputs: pair.model(*replicated(inputs, mesh)).to_local())


def replicated(tensors, mesh):
    return [distribute_tensor(tensor, mesh, [Replicate()]) for tensor in tensors]


@pytest.mark.slow
def test_training_follows_one_process_through_any_placement():
    run_ranks(2, _eager)


def _compiled(rank, placements, backend, style):
    pair = Pair(placements[0], init_device_mesh("cpu", (2,)), **style)
    train_through(pair, placements, torch.compile(pair.model, fullgraph=True, backend=backend))


@pytest.mark.long
@pytest.mark.parametrize(
    ("placements", "backend", "style"),
    [
        pytest.param(REPLICAS, "inductor", {}, marks=pytest.mark.versions),
        pytest.param(SHUFFLES, "aot_eager", {"capacity_factor": 2.0, "max_tokens": 7}, marks=pytest.mark.slow),
    ],
)
def test_a_new_placement_recompiles_nothing(placements, backend, style):
    run_ranks(2, _compiled, placements, backend, style)


@pytest.mark.slow
def test_bounded_mode_with_replicas_reads_nothing_on_the_host():
    with ep_ops.testing.pretend_world(8):
        moe = ep_ops.nn.MoE(64, 32, 16, 2)
        parallelize_module(moe, init_device_mesh("cpu", (8,)), ExpertParallel(2.0, 32, slots_per_rank=3))
        ep_ops.testing.assert_no_host_read(moe, torch.randn(32, 64, requires_grad=True))


def _replayed(rank):
    experts = ep_ops.nn.Experts(2, 4, 4)
    parallelize_module(experts, init_device_mesh("cpu", (2,)), ExpertParallel(slots_per_rank=2))
    with mock.patch.object(placement, "sum_replicas", wraps=placement.sum_replicas) as summed:
        experts(torch.randn(2, 4), torch.tensor([[0], [1]]), torch.rand(2, 1)).sum().backward()
    grad, order, *rest = summed.call_args.args
    captured = grad, order.clone(), *rest  # a graph keeps what the host read, and reads the device's tensors again
    placement.sum_replicas(*captured)
    place_experts(experts, ExpertPlacement([[0, 1], [1, 0]]))
    with pytest.raises(RuntimeError, match="The experts have moved since this CUDA graph was captured"):
        placement.sum_replicas(*captured)


def test_the_sum_of_replicas_refuses_a_placement_from_before_a_move():
    run_ranks(2, _replayed)


def _with_other_parallelism(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    for placements in (SHUFFLES, REPLICAS):
        pair = Pair(placements[0], mesh["ep"], fsdp=mesh["dp"], replica=(rank, 4))
        train_through(pair, placements)
    pair.model.unshard()  # as the root is after a forward pass alone
    place_experts(pair.model, ExpertPlacement(REPLICAS[0]))
    pair.step()
    dcp.save(checkpoint_of(pair), checkpoint_id=folder)
    state = saved(pair.model, pair.optimizer)
    pair = Pair(REPLICAS[0], mesh["ep"], fsdp=mesh["dp"])
    place_experts(pair.model, ExpertPlacement(REPLICAS[1]))
    torch.testing.assert_close(restored(pair, folder), state, rtol=0, atol=0)

    outer = torch.nn.Sequential(Pair(SHUFFLES[0], mesh["ep"]).model)
    fully_shard(outer, mesh=mesh["dp"]).unshard()
    with pytest.raises(ValueError, match="FSDP has gathered"):
        place_experts(outer[0], ExpertPlacement(SHUFFLES[0]))

    train_through(Pair(REPLICAS[0], mesh["ep"], weight_mesh=mesh), REPLICAS)
    spread = [[[0, 1], [0, 2], [3, 0], [4, 1]], [[4, 3], [2, 4], [1, 4], [4, 0]]]
    train_through(Pair(spread[0], init_device_mesh("cpu", (4,))), spread)
    return state


def checkpoint_of(pair):
    return dict(zip(("model", "optimizer"), get_state_dict(pair.model, pair.optimizer), strict=True))


def restored(pair, folder):
    state = checkpoint_of(pair)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(pair.model, pair.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return saved(pair.model, pair.optimizer)


def _reload(rank, folder, want):
    mesh = init_device_mesh("cpu", (2,))
    same = functools.partial(torch.testing.assert_close, expected=want, rtol=0, atol=0)
    pair = Pair([[0, 1, 2, -1], [3, 4, -1, -1]], mesh)
    same(restored(pair, folder))
    plain = Pair(REPLICAS[0], mesh)
    plain.model, plain.optimizer = pair.single, pair.single_optimizer
    same(restored(plain, folder))

    # The plain calls, into an optimizer that has never stepped; then whole tensors.
    other = Pair(REPLICAS[0], mesh)
    place_experts(other.model, ExpertPlacement(REPLICAS[2]))
    other.model.load_state_dict(pair.model.state_dict())
    other.optimizer.load_state_dict(copy.deepcopy(pair.optimizer.state_dict()))
    same(saved(other.model, other.optimizer))
    other.single, other.single_optimizer = pair.single, pair.single_optimizer
    other.step()
    options = StateDictOptions(full_state_dict=True)
    weights, state = get_state_dict(other.model, other.optimizer, options=options)
    set_state_dict(pair.model, pair.optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
    pair.step()

    pair = Pair(SHUFFLES[0], mesh)
    place_experts(pair.model, ExpertPlacement(SHUFFLES[0]))
    pair.single.reset_parameters()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(pair.model, {} if rank else pair.single.state_dict(), options=options)
    pair.step()


@pytest.mark.long
@pytest.mark.versions
def test_fsdp_tensor_parallelism_and_checkpoints_in_logical_order(tmp_path):
    run_ranks(2, _reload, tmp_path, run_ranks(4, _with_other_parallelism, tmp_path)[0])


def _recorded(rank, halves):
    first, second = (torch.from_numpy(half).flatten(0, 1).chunk(8)[rank] for half in halves)
    experts = seeded(ep_ops.nn.Experts, 32, D, 6).requires_grad_(False)
    x, weights = torch.randn(len(first), D), torch.rand(first.shape)
    want = experts(x, second, weights)
    parallelize_module(experts, init_device_mesh("cpu", (8,)), ExpertParallel(slots_per_rank=5))
    with torch.inference_mode():
        experts(x, first, weights)
        before = rebalance(experts)[""]
        assert_near(experts(x, second, weights), want)
    after = measure_load(experts)[""]
    rebalance(experts, min_gain=0.5)
    assert measure_load(experts)[""].placement == after.placement and not experts.recv_counts.any()
    return before, after


def test_rebalancing_eight_ranks_on_a_real_models_routing():
    layers = sorted(record_routing.load().unbind(1), key=lambda ids: (ids // 4).flatten().bincount().max())
    halves = layers[len(layers) // 2].chunk(2, dim=1)  # the layer whose busiest rank is the median
    before, after = run_ranks(8, _recorded, [half.numpy() for half in halves])[3]
    for load, half in zip((before, after), halves, strict=True):
        assert torch.equal(load.by_expert, half.flatten().long().bincount(minlength=32))
    assert before.imbalance > 1.4 and after.imbalance <= 1.15


def _fp8_and_refusals(rank):
    mesh = init_device_mesh("cpu", (2,))
    experts = parallelize_module(
        seeded(ep_ops.nn.Experts, 3, 32, 32, fp8="rowwise"), mesh, ExpertParallel(slots_per_rank=2)
    )
    inputs = torch.randn(6, 32), torch.randint(3, (6, 2)), torch.rand(6, 2)
    experts.refresh_fp8_cache()
    want = experts(*inputs)
    place_experts(experts, ExpertPlacement(UNEVEN[0]))
    assert experts._in_cache.fresh
    assert_near(experts(*inputs), want)

    pair = Pair(UNEVEN[0], mesh)
    pair.step()
    good, state = ExpertPlacement(UNEVEN[0]), pair.optimizer.state[pair.model.b_out]
    for placements, message in (
        (ExpertPlacement(UNEVEN[rank]), "2 different placements"),
        (ExpertPlacement(SHUFFLES[0]), "has 4 experts on 2 ranks of 2 slots, but the layer has 3 experts"),
        ({"moe": good}, "names 'moe'"),
        (UNEVEN[0], "must be ExpertPlacement objects"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            place_experts(pair.model, placements, pair.optimizer)
    state["flat"] = torch.zeros(16)
    with pytest.raises(ValueError, match=r"state 'flat' of AdamW is a Tensor of shape \(16,\)"):
        place_experts(pair.model, good, pair.optimizer)
    del state["flat"]
    with pytest.raises(ValueError, match=r"state_dict\['w_in'\] is a DTensor of shape \(4, 12, 8\)"):
        pair.model.load_state_dict({name: p.detach() for name, p in pair.model.named_parameters()})
    with pytest.raises(ValueError, match="broadcast_from_rank0=True writes to those"):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(copy.deepcopy(pair.model), {} if rank else pair.single.state_dict(), options=options)
    with pytest.raises(ValueError, match=r"neither -1 nor in \[0, 3\)"):
        pair.model(torch.randn(1, D), torch.tensor([[3 * rank]]), torch.ones(1, 1))
    assert measure_load(pair.model)[""].placement == ExpertPlacement.in_order(3, 2)
    pair.step()
    with pytest.raises(ValueError, match=r"3, which does not divide evenly over 2 ranks.*slots_per_rank=2"):
        parallelize_module(pair.single, mesh, ExpertParallel())


def test_the_fp8_cache_follows_and_a_refusal_moves_nothing():
    run_ranks(2, _fp8_and_refusals)
