"""Muon gives each matrix the bits that torch's Muon gives it as a parameter of its own, however it is stored."""

import copy
import functools
import inspect
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

import ep_ops
from ep_ops.optim import Muon
from ep_ops.parallel import ExpertParallel, ExpertPlacement, place_experts, rebalance
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.versions
same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def seeded(factory, *args, **options):
    torch.manual_seed(0)
    return factory(*args, **options)


class OneByOne:
    """torch's Muon, with each matrix of ``weights`` as a parameter of its own."""

    def __init__(self, weights, **options):
        self.shapes = [weight.shape for weight in weights]
        self.stacks = [[nn.Parameter(m.clone()) for m in w.detach().view(-1, *w.shape[-2:])] for w in weights]
        self.optimizer = torch.optim.Muon([matrix for stack in self.stacks for matrix in stack], **options)

    def step(self, grads):
        for stack, grad in zip(self.stacks, grads, strict=True):
            for matrix, part in zip(stack, grad.view(-1, *grad.shape[-2:]), strict=True):
                matrix.grad = part.clone()
        self.optimizer.step()

    def check(self, weights, momenta):
        for stack, shape, weight, momentum in zip(self.stacks, self.shapes, weights, momenta, strict=True):
            same(whole(weight), torch.stack(stack).view(shape))
            same(whole(momentum), torch.stack([self.optimizer.state[m]["momentum_buffer"] for m in stack]).view(shape))


def momenta_of(optimizer):
    state = optimizer.state_dict()["state"]
    return [state[index]["momentum_buffer"] for index in sorted(state)]


def give_gradients(weights):
    """Random ones, sharded as their weights are, in which expert 0 is idle. Returns them whole."""
    grads = [torch.randn(weight.shape, dtype=weight.dtype) for weight in weights]
    for weight, grad in zip(weights, grads, strict=True):
        if grad.dim() == 3:
            grad[0] = 0
        if isinstance(weight, DTensor):
            weight.grad = distribute_tensor(grad.clone(), weight.device_mesh, weight.placements, src_data_rank=None)
        else:
            weight.grad = grad.clone()
    return grads


def test_the_arguments_and_their_checks_are_torchs():
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in (Muon, torch.optim.Muon))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]
    with pytest.raises(ValueError, match="Learning rate"):
        Muon([torch.zeros(2, 3, 4)], lr=-1.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": torch.tensor(0.02), "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        {"weight_decay": 0.0, "momentum": 0.5, "ns_coefficients": (1.5, -0.5, 0.0), "eps": 100.0, "ns_steps": 2},
    ],
    ids=["defaults", "no_nesterov", "iteration"],
)
def test_each_matrix_steps_as_in_torch(options, dtype):
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in ((3, 11, 5), (3, 5, 11), (7, 4), (1, 1, 1))]
    want, optimizer = OneByOne(weights, **copy.deepcopy(options)), Muon(weights, **copy.deepcopy(options))
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (optimizer, want.optimizer)]
    for _ in range(3):
        grads = give_gradients(weights)
        want.step(grads)
        optimizer.step()
        want.check(weights, momenta_of(optimizer))
        same([weight.grad for weight in weights], grads)
        for scheduler in schedulers:
            scheduler.step()
    assert all(weight.isfinite().all() for weight in weights)


def test_groups_closures_hooks_and_copies():
    first, second, unused = (nn.Parameter(seeded(torch.randn, 2, 4, 3)) for _ in range(3))
    wants = OneByOne([first]), OneByOne([second], lr=0.1, momentum=0.5)
    optimizer = Muon([first])
    optimizer.add_param_group({"params": [second, unused], "lr": 0.1, "momentum": 0.5})
    loss = first.square().sum() + second.sum()
    steps = []
    with register_optimizer_step_post_hook(lambda stepped, *_: steps.append(stepped)):
        assert optimizer.step(lambda: (first.sin().sum() + second.cos().sum()).backward() or 7) == 7
    assert steps == [optimizer] and unused not in optimizer.state
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward(inputs=[first])
    for want, weight in zip(wants, (first, second), strict=True):
        want.step([weight.grad])

    loaded = Muon([{"params": copy.deepcopy(group["params"])} for group in optimizer.param_groups])
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    copies = optimizer, loaded, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))
    for want in wants:
        want.step([torch.ones_like(first)])
    for each in copies:
        weights = [group["params"][0] for group in each.param_groups]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        (torch.compile(each.step, backend="eager") if each is loaded else each.step)()
        for want, weight, momentum in zip(wants, weights, momenta_of(each), strict=True):
            want.check([weight], [momentum])


def test_the_fp8_cache_follows_the_step():
    experts = seeded(ep_ops.nn.Experts, 2, 16, 16, fp8="blockwise")
    optimizer, inputs = (
        Muon(experts.parameters(), lr=0.1),
        (torch.randn(4, 16), torch.eye(4, 1).long(), torch.ones(4, 1)),
    )
    ep_ops.fp8.cache_weights(experts, optimizer)
    before = experts(*inputs)
    before.sum().backward()
    optimizer.step()
    assert experts._in_cache and not torch.equal(experts(*inputs), before)
    same(experts(*inputs), copy.deepcopy(experts)(*inputs))  # a copy has no cache


def test_the_experts_biases_are_refused_as_a_linear_layers_is():
    experts = ep_ops.nn.Experts(2, 4, 4, bias=True)
    with pytest.raises(ValueError, match="Parameter 2 of its group holds a bias vector for each expert"):
        Muon(experts.parameters())
    with pytest.raises(ValueError, match="b_out holds a bias vector"):
        Muon([("w_in", experts.w_in), ("b_out", experts.b_out)])


def test_wrong_parameters_are_refused():
    weight = nn.Parameter(torch.ones(2, 3, 4))
    optimizer = Muon([("weight", weight)])
    for wrong, message in (
        (torch.zeros(3), r"has shape \(3,\).*AdamW"),
        (torch.zeros(1, 2, 3, 4), r"has shape \(1, 2, 3, 4\)"),
        (ep_ops.quant.quantize(torch.randn(2, 32, 32), "mxfp4"), "is stored as PackedTensor.*add_lora"),
        (torch.zeros(2, 3, 4, dtype=torch.float8_e4m3fn), "is stored as torch.float8_e4m3fn"),
        (torch.zeros(3, 4, dtype=torch.complex64), "is stored as torch.complex64"),
    ):
        with pytest.raises(ValueError, match=f"Parameter 1 of its group {message}"):
            Muon([weight, wrong])
        with pytest.raises(ValueError, match=f"wrong {message}"):
            optimizer.add_param_group({"params": [("wrong", wrong)]})
    assert len(optimizer.param_groups) == 1
    weight.grad = torch.ones_like(weight).to_sparse()
    with pytest.raises(RuntimeError, match="weight has a sparse gradient"):
        optimizer.step()
    weight.grad, optimizer.state[weight]["momentum_buffer"] = torch.ones_like(weight), torch.zeros(1, 3, 4)
    with pytest.raises(ValueError, match=r"momentum_buffer has \(\(1, 3, 4\)"):
        optimizer.step()
    same(weight, torch.ones_like(weight))


class Ops(TorchDispatchMode):
    """Lists the ops that run on plain tensors, collectives among them."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.names.append(op.name())
        return op(*args, **kwargs or {})


def follow_one_process(weights):
    """Two steps, compared. Returns the second's number of collectives, and the matrices that this rank stepped."""
    weights = list(weights)
    want, optimizer = OneByOne([whole(weight) for weight in weights], lr=0.1), Muon(weights, lr=0.1)
    want.step(give_gradients(weights))
    optimizer.step()
    want.step(give_gradients(weights))
    with Ops() as ops:
        optimizer.step()
    want.check(weights, momenta_of(optimizer))
    assert [m.placements for m in momenta_of(optimizer)] == [weight.placements for weight in weights]
    return sum("c10d" in name for name in ops.names), ops.names.count("aten::lerp_.Scalar")


def sharded_experts(mesh, experts=4, **style):
    return parallelize_module(seeded(ep_ops.nn.Experts, experts, 5, 6), mesh, ExpertParallel(**style))


def _layouts(rank):
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    assert follow_one_process(sharded_experts(line).parameters()) == (0, 2)
    # Three experts on each pair of ranks, which FSDP divides unevenly.
    experts = fully_shard(sharded_experts(grid["ep"], 6), mesh=grid["dp"])
    assert follow_one_process(experts.parameters()) == (0, 4 if rank < 2 else 2)
    experts = fully_shard(
        sharded_experts(grid["ep"]), mesh=grid["dp"], shard_placement_fn=lambda p: Shard(1 + p.shape[1] % 2)
    )
    assert follow_one_process(experts.parameters())[1] == 2
    assert follow_one_process(sharded_experts(grid["ep"], weight_mesh=grid).parameters())[1] == 2

    # Five rows leave the last rank none. Each rank steps one of the four matrices.
    dense = fully_shard(seeded(lambda: nn.Sequential(*(nn.Linear(7, 5, bias=False) for _ in range(4)))), mesh=line)
    assert follow_one_process(dense.parameters()) == (5, 1)
    dense = seeded(lambda: nn.Sequential(nn.Linear(6, 12, bias=False), nn.Linear(12, 7, bias=False)))
    parallelize_module(dense, grid["ep"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    follow_one_process(fully_shard(dense, mesh=grid["dp"]).parameters())  # a strided shard inside the matrix

    for placements in ([Shard(1), Shard(2)], [Shard(1), Shard(1)], [Replicate(), Shard(2)], [Shard(2), Shard(0)]):
        weight = nn.Parameter(distribute_tensor(torch.randn(5, 7, 3, dtype=torch.bfloat16), grid, placements))
        follow_one_process([weight])
    weight = nn.Parameter(distribute_tensor(torch.randn(9, 6, 3), line, [Shard(1)]))
    with mock.patch.object(ep_ops.optim._muon, "_GATHERED_ELEMENTS", 1):  # one matrix for each rank at a time
        assert follow_one_process([weight]) == (3 * 5, 3 if rank == 0 else 2)

    weight = nn.Parameter(distribute_tensor(torch.randn(2, 4, 3), line, [Replicate()]))
    want, optimizer = OneByOne([whole(weight)]), Muon([weight])
    weight.grad = DTensor.from_local(torch.arange(24.0).view(2, 4, 3) - rank, line, [Partial()])
    want.step([whole(weight.grad)])
    optimizer.step()
    want.check([weight], momenta_of(optimizer))
    with pytest.raises(ValueError, match=r"is placed as \(Partial"):
        Muon([weight.grad])


def _writes_are_seen():
    experts = sharded_experts(init_device_mesh("cpu", (4,)))
    give_gradients(list(experts.parameters()))
    losses = experts(torch.randn(3, 5), torch.randint(4, (3, 2)), torch.rand(3, 2)).sum(), experts.w_in.square().sum()
    Muon(experts.parameters()).step()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def _moves_and_checkpoints(folder):
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    experts = sharded_experts(line, 6, slots_per_rank=2)
    want, optimizer = OneByOne([whole(w) for w in experts.state_dict().values()]), Muon(experts.parameters())
    moves = (
        lambda: place_experts(experts, ExpertPlacement([[5, 0], [3, -1], [1, 5], [2, 4]]), optimizer),
        lambda: rebalance(experts, optimizer, min_gain=0),
        lambda: place_experts(
            experts, ExpertPlacement([[-1, 4], [0, 1], [2, 0], [5, 3]])
        ),  # it moves without being passed
        lambda: None,
    )
    for move in moves:
        slots = torch.tensor(experts._layout.expert_of_slot())
        first_slots = [slots.tolist().index(expert) for expert in range(6)]
        x, ids = torch.randn(4, 8, 5)[dist.get_rank()], torch.randint(1, 6, (4, 8, 2))[dist.get_rank()]
        experts(x, ids, torch.ones(8, 2)).square().sum().backward()
        want.step([whole(weight.grad)[first_slots] for weight in experts.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        for weight in map(whole, experts.parameters()):
            same(weight[slots >= 0], weight[first_slots][slots[slots >= 0]])
            assert not weight[slots < 0].any()
        move()
        want.check(experts.state_dict().values(), momenta_of(optimizer))

    dcp.save(checkpoint_of(experts, optimizer), checkpoint_id=folder)
    experts = sharded_experts(grid["ep"], 6, weight_mesh=grid)
    optimizer = Muon(experts.parameters(), lr=1.0)
    state = checkpoint_of(experts, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(experts, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    want.step(give_gradients(list(experts.parameters())))
    optimizer.step()
    want.check(experts.parameters(), momenta_of(optimizer))


def _sharded(rank, folder):
    _layouts(rank)
    _writes_are_seen()
    _moves_and_checkpoints(folder)


def test_sharded_weights_follow_one_process_through_moves_and_checkpoints(tmp_path):
    run_ranks(4, _sharded, tmp_path)
