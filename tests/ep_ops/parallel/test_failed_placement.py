"""A placement that fails on one rank raises on all, and has moved nothing on any."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import ep_ops
from ep_ops.parallel import ExpertParallel, ExpertPlacement, place_experts, rebalance
from tests.ep_ops.parallel.test_balance import SHUFFLES, UNEVEN
from tests.support.ranks import run_ranks

aten = torch.ops.aten


class Model(torch.nn.ModuleList):
    """Layers in mid-training: they have gradients, optimizer state and counts."""

    def __init__(self, slots, mesh, *, layers=2, fsdp=None, fp8=None):
        torch.manual_seed(0)
        experts = ExpertPlacement(slots).num_experts
        super().__init__(ep_ops.nn.Experts(experts, 32, 32, fp8=fp8) for _ in range(layers))
        for layer in self:
            parallelize_module(layer, mesh, ExpertParallel(slots_per_rank=len(slots[0])))
            if fsdp is not None:
                fully_shard(layer, mesh=fsdp, reshard_after_forward=True)
        self.inputs = torch.randn(6, 32), torch.randint(experts, (6, 2)), torch.rand(6, 2)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        self().sum().backward()
        self.optimizer.step()
        if fp8:
            for layer in self:
                layer.refresh_fp8_cache()

    def forward(self):
        return sum(layer(*self.inputs) for layer in self)

    def everything(self):
        tensors = [*self.parameters(), *self.buffers(), *(p.grad for p in self.parameters() if p.grad is not None)]
        tensors += [value for state in self.optimizer.state.values() for value in state.values()]
        tensors += [part for layer in self for part in (*(layer._in_cache.copies or ()), layer._layout.table)]
        local = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
        places = [layer._layout.placement for layer in self]
        return [(tensor.data_ptr(), tensor.double().tolist()) for tensor in local], places

    @contextlib.contextmanager
    def refuses(self, kind, message):
        before = self.everything()
        with pytest.raises(kind, match=message):
            yield
        assert self.everything() == before


class FailingOps(TorchDispatchMode):
    """Of the ops that allocate or write, those whose numbers are in ``failing`` run out of memory."""

    OPS = (aten.copy_, aten.new_empty, aten.zero_, torch.ops.ep_ops.quantize)

    def __init__(self, failing=()):
        super().__init__()
        self.failing, self.count, self.allocated = failing, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        scratch = func.overloadpacket is aten.empty and args[0] and args[0][0] > 4096
        if scratch or func.overloadpacket in self.OPS:
            self.count += 1
            if self.count in self.failing:
                raise torch.OutOfMemoryError("no memory left")
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and func._schema.returns[0].alias_info is None and not result.is_meta:
            self.allocated += result.nbytes if result.nbytes > 4096 else 0
        return result


def fail_everywhere(model, placement, stride):
    """Fail at each ``stride``-th op of a placement, on each rank in turn, until there is no op left to fail at."""
    with torch.no_grad():
        want = model()
    ranks = dist.get_world_size()
    for turn in itertools.count():
        before, failing = model.everything(), [1 + turn * stride] if dist.get_rank() == turn % ranks else []
        try:
            with FailingOps(failing):
                place_experts(model, placement, model.optimizer)
        except torch.OutOfMemoryError as error:
            assert bool(failing) != (f"Rank {turn % ranks} failed" in str(error))
            assert model.everything() == before
        else:
            break
    assert model.everything() != before
    with torch.no_grad():
        torch.testing.assert_close(model(), want)
    return turn


def _while_moving(rank):
    mesh = init_device_mesh("cpu", (2,))
    assert fail_everywhere(Model(SHUFFLES[0], mesh, fp8="rowwise"), ExpertPlacement(SHUFFLES[0]), stride=2) > 20
    model = Model(UNEVEN[0], mesh, layers=1)
    model.optimizer = torch.optim.Adagrad(model.parameters())
    for parameter, state in model.optimizer.state.items():
        state["sum"] = parameter.detach().square()
    place_experts(model, ExpertPlacement(UNEVEN[0]))  # replicas, and state that lags behind
    assert fail_everywhere(model, ExpertPlacement(UNEVEN[1]), stride=3) > 5

    with FailingOps() as mode:
        place_experts(model := Model(SHUFFLES[0], mesh), ExpertPlacement(SHUFFLES[2]))
        mode.allocated = 0
        place_experts(model, ExpertPlacement(SHUFFLES[1]), model.optimizer)
    assert 0 < mode.allocated <= 3 * model[0].w_in.to_local().nbytes

    with pytest.raises(RuntimeError, match="so did moving them back"), FailingOps(range(20, 10**6) if rank else ()):
        place_experts(model, ExpertPlacement(SHUFFLES[0]), model.optimizer)


@pytest.mark.versions
def test_a_failure_at_any_point_of_a_move_is_taken_back():
    run_ranks(2, _while_moving, group_timeout=30)


def _under_fsdp(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    model = Model(SHUFFLES[0], mesh["ep"], layers=1, fsdp=mesh["dp"])
    assert fail_everywhere(model, ExpertPlacement(SHUFFLES[0]), stride=3) > 5
    model = Model(SHUFFLES[0], mesh["ep"], layers=1)  # two copies, which only rebalance's group joins
    with model.refuses(TypeError, "one is a str"):
        rebalance(model, ["adam"] if rank == 3 else [])


def test_every_rank_that_holds_the_layers_hears_of_a_failure():
    run_ranks(4, _under_fsdp, group_timeout=30)


def _checks(rank):
    model = Model(SHUFFLES[0], init_device_mesh("cpu", (2,)))
    good, optimizer = ExpertPlacement(SHUFFLES[0]), model.optimizer
    made = torch.optim.Adagrad(model.parameters())  # it has state, and has never stepped
    for placements, optimizers, kind, message in (
        ({"2": good}, optimizer, ValueError, "names '2'"),
        (SHUFFLES[0], optimizer, TypeError, "must be ExpertPlacement objects"),
        (ExpertPlacement(UNEVEN[0]), optimizer, ValueError, "has 3 experts on 2 ranks"),
        ({"0": good}, optimizer, ValueError, "2 different placements for the layer '1'"),
        (good, 3, TypeError, "one is a int"),
        (good, [optimizer, made], ValueError, "All must pass the same optimizers"),
    ):
        with model.refuses(kind, message):
            place_experts(model, *((placements, optimizers) if rank else (good, optimizer)))
    with model.refuses(ValueError, "The ranks disagree"):
        place_experts(model, good) if rank else model()
    with model.refuses(ValueError, "min_gain is 1"):
        rebalance(model, min_gain=rank)
    flat = {model[1].w_out: {"flat": torch.zeros(5)}} if rank else {}
    with mock.patch.dict(optimizer.state, flat), model.refuses(ValueError, "state 'flat'"):
        place_experts(model, good, optimizer)
    if rank:
        model[1].w_in.grad = None
    with model.refuses(ValueError, "have gradients and optimizer state for the same"):
        place_experts(model, good, optimizer)
    model[1].w_in = model[0].w_in
    with model.refuses(ValueError, "w_in of the layer '0' is also another layer's"):
        place_experts(model, good)


def test_a_check_that_fails_on_one_rank_raises_on_all():
    run_ranks(2, _checks, group_timeout=30)
