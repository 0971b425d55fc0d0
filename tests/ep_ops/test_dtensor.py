"""The functions on DTensor arguments."""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import ep_ops
from tests.support.oracle import Case, assert_near, composed, fused, make_case
from tests.support.ranks import run_ranks

R = Replicate()


def _layer(case, layer, token_mesh, tokens, weight_mesh, weights, group):
    def place(name, tensor):
        if name in ("x", "weights"):
            return distribute_tensor(tensor, token_mesh, tokens)
        return distribute_tensor(tensor, weight_mesh, weights(name))

    tensors = {name: place(name, tensor) for name, tensor in case.tensors.items()}
    got = Case(place("x", case.ids), tensors, place("x", case.dy)).run(layer, experts=4, plan={"group": group})
    assert got["y"].placements == tuple(tokens)
    assert_near({name: value.full_tensor() for name, value in got.items()}, case.expected())


def _one_dimension(rank, compiled):
    mesh = init_device_mesh("cpu", (2,))
    eager = itertools.product((fused, composed), (Shard(0), R), (7, 1))
    for layer, placement, tokens in [(fused, R, 7), (composed, Shard(0), 7)] if compiled else eager:
        run = torch.compile(layer, fullgraph=True) if compiled else layer
        _layer(make_case(T=tokens, bias=True), run, mesh, [placement], mesh, lambda _: [Shard(0)], mesh)

    ids = torch.tensor([[0, 3], [2, -1], [3, 3]])
    plan = ep_ops.make_plan(distribute_tensor(ids, mesh, [R]), 4)  # the ids' mesh is the default group
    assert type(plan.counts) is type(plan.offsets) is type(plan.kept) is torch.Tensor
    assert plan.recv_counts.tolist() == [[[1, 0], [0, 0]], [[0, 1], [0, 3]]][rank]
    assert torch.equal(plan.kept, ids >= 0) and plan.dropped == 0


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.versions)])
def test_sharded_and_replicated_tokens(compiled):
    run_ranks(2, _one_dimension, compiled)


def _two_dimensions(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("other", "ep"))
    hidden = {"w_in": Shard(1), "b_in": Shard(1), "w_out": Shard(2), "b_out": R}
    case = make_case(T=9, bias=True)
    # The other dimension is data-parallel.
    _layer(case, fused, mesh, [Shard(0), Shard(0)], mesh, lambda _: [R, Shard(0)], mesh["ep"])
    for placement in (Shard(0), R):  # the other dimension splits F
        _layer(case, fused, mesh, [R, placement], mesh, lambda name: [hidden[name], Shard(0)], mesh["ep"])
    with pytest.raises(ValueError, match="must be Replicate"):
        _layer(case, fused, mesh, [Shard(0), R], mesh, lambda name: [hidden[name], Shard(0)], mesh["ep"])


def test_two_dimensional_meshes():
    run_ranks(4, _two_dimensions)


def _products(rank, compiled):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole = [torch.randn(9, 6), torch.randn(3, 6, 10), torch.randn(3, 10)]
    offsets, dy = torch.tensor([2, 2, 8]), torch.randn(9, 10)

    def product(rows, weight, bias, offsets):
        return ep_ops.grouped_mm(rows, weight, offsets, bias=bias)

    leaves = [tensor.double().requires_grad_() for tensor in whole]
    want = product(*leaves, offsets)
    want = (want, *torch.autograd.grad(want, leaves, dy.double()))
    for placements, result in (
        ((R, R, R), R),
        ((R, Shard(2), Shard(1)), Shard(1)),
        ((Shard(1), Shard(1), R), Partial()),
    ):
        leaves = [distribute_tensor(t, mesh, [p]).requires_grad_() for t, p in zip(whole, placements, strict=True)]
        run = torch.compile(product, fullgraph=True) if compiled else product
        out = run(*leaves, distribute_tensor(offsets, mesh, [R]))
        assert out.placements == (result,)
        grads = torch.autograd.grad(out.full_tensor(), leaves, dy)
        for got, expected in zip((out, *grads), want, strict=True):
            assert_near(got.full_tensor(), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_grouped_mm_replicated_column_and_row_parallel(compiled):
    run_ranks(2, _products, compiled)


def _refusals(rank):
    mesh = init_device_mesh("cpu", (2,))
    case = make_case(T=4, holes=False)
    x, weights, w_in, w_out = case.tensors.values()

    def on(tensor, placement):
        return distribute_tensor(tensor, mesh, [placement])

    with pytest.raises(ValueError, match=r"topk_ids has placement S.*1.*Shard\(0\) and Replicate"):
        ep_ops.make_plan(on(case.ids, Shard(1)), 4, group=mesh)
    plan = ep_ops.make_plan(on(case.ids, Shard(0)), 4, group=mesh)
    with pytest.raises(ValueError, match="x has placements"):
        ep_ops.dispatch(on(x, R), plan)
    with pytest.raises(ValueError, match="x has placements"):
        ep_ops.dispatch(DTensor.from_local(x, mesh, [Partial()]), plan)
    strided = DTensor.from_local(case.ids, mesh, [_StridedShard(0, split_factor=2)])
    with pytest.raises(ValueError, match="topk_ids has placement"):
        ep_ops.make_plan(strided, 4, group=mesh)
    with pytest.raises(ValueError, match="x is a plain tensor"):
        ep_ops.dispatch(x[:2], plan)
    with pytest.raises(ValueError, match="x is a DTensor"):
        ep_ops.dispatch(on(x, R), ep_ops.make_plan(case.ids, 4))
    with pytest.raises(ValueError, match="rows is a DTensor"):
        ep_ops.combine(on(x, R), plan)
    tokens = on(x, Shard(0)), plan, on(weights, Shard(0))
    with pytest.raises(ValueError, match=r"must be Shard\(0\) on the plan's group"):
        ep_ops.fused_moe(*tokens, on(w_in, R), on(w_out, R))
    with pytest.raises(ValueError, match="w_in and w_out must both be DTensors"):
        ep_ops.fused_moe(*tokens, on(w_in, Shard(0)), w_out[:2])
    with pytest.raises(ValueError, match="It supports"):  # DTensor's own propagation would slice the offsets
        ep_ops.grouped_mm(on(x, Shard(0)), on(w_in.mT, Shard(0)), torch.tensor([1, 2, 3, 4]))


def test_other_placements_are_refused():
    run_ranks(2, _refusals)
