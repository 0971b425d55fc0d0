"""``make_plan``, ``dispatch`` and ``combine`` on one rank."""

import dataclasses

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.utils import _pytree as pytree

import ep_ops
from tests.support.oracle import assert_near
from tests.support.ranks import run_ranks


def expected_routes(ids, experts, align, pad_empty):
    """The flat route of each row, -1 for padding, and the offsets."""
    flat, rows, offsets = ids.flatten().tolist(), [], []
    for expert in range(experts):
        group = [route for route, chosen in enumerate(flat) if chosen == expert]
        rows += group + [-1] * (align if pad_empty and not group else -len(group) % align)
        offsets.append(len(rows))
    return rows, offsets


def check_layout(ids, experts, align=1, pad_empty=False):
    plan = ep_ops.make_plan(ids, experts, align=align, pad_empty=pad_empty)
    routes, offsets = expected_routes(ids, experts, align, pad_empty)
    ids = ids.long()
    assert plan.offsets.tolist() == offsets and plan.offsets.dtype == torch.int32
    assert torch.equal(plan.counts, ids[ids >= 0].bincount(minlength=experts))
    assert torch.equal(plan.recv_counts, plan.counts[:, None])
    assert torch.equal(plan.kept, ids >= 0) and plan.dropped.item() == 0
    assert plan.num_rows % align == 0 and plan.num_rows >= offsets[-1]
    rows = ep_ops.dispatch(torch.arange(1.0, len(ids) + 1)[:, None], plan)[:, 0].tolist()
    routes += [-1] * (plan.num_rows - len(routes))
    assert rows == [route // ids.shape[1] + 1 if route >= 0 else 0 for route in routes]
    return plan


@pytest.mark.parametrize(("align", "pad_empty"), [(1, False), (1, True), (16, False), (3, True)])
@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(13, 1, 3), (150, 3, 7), (2, 4, 300), (0, 2, 3), (4, 0, 3)])
def test_rows_are_ordered_by_expert_token_and_slot(backend, tokens, top_k, experts, align, pad_empty):
    check_layout(torch.randint(-1, experts, (tokens, top_k)), experts, align, pad_empty)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint32, torch.int64])
def test_any_integer_dtype_and_strides(backend, dtype):
    check_layout(torch.randint(5, (6, 9)).to(dtype).T[::2], 300)


def test_counts_in_deterministic_mode(backend, poisoned_memory):
    check_layout(torch.randint(-1, 5, (40, 2)), 5, 4)


def test_the_number_of_rows_depends_on_shapes_alone():
    spread, piled = torch.arange(12).view(6, 2) % 4, torch.full((6, 2), -1)
    assert len({ep_ops.make_plan(ids, 4, align=8).num_rows for ids in (spread, piled)}) == 1


@pytest.mark.parametrize("bad", [4, -2, 2**32, -(2**32) - 1])
def test_a_bad_id_is_an_error(backend, bad):
    with pytest.raises(RuntimeError if backend == "triton" else ValueError, match=r"topk_ids .* \[0, 4\)"):
        ep_ops.make_plan(torch.tensor([[0, 1], [bad, 3]]), 4)


def test_a_plan_is_an_immutable_pytree():
    plan = ep_ops.make_plan(torch.randint(4, (5, 2)), 4, align=2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.offsets = None
    x = torch.randn(5, 3)
    assert torch.equal(ep_ops.dispatch(x, pytree.tree_map(torch.clone, plan)), ep_ops.dispatch(x, plan))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(("width", "top_k"), [(100, 2), (1025, 11)])
def test_combine_never_reads_padding_and_zeroes_its_gradient(backend, poisoned_memory, dtype, weighted, width, top_k):
    ids = torch.randint(-1, 3, (7, top_k))
    plan = ep_ops.make_plan(ids, 4, align=4)
    routes = torch.tensor(expected_routes(ids, 4, 4, False)[0])
    routes = torch.cat([routes, routes.new_full((plan.num_rows - len(routes),), -1)])
    rows = torch.randn(plan.num_rows, width, dtype=dtype).masked_fill(routes[:, None] < 0, torch.nan)
    weights = torch.rand(7, top_k).masked_fill(ids < 0, torch.nan)
    dy = torch.randn(7, width, dtype=dtype)

    def loop(rows, plan, weights):
        y = rows.new_zeros(7, width)
        for row in (routes >= 0).nonzero()[:, 0]:
            y[routes[row] // top_k] += rows[row] * (1 if weights is None else weights.flatten()[routes[row]])
        return y

    def run(combine, rows, weights):
        rows, weights = rows.clone().requires_grad_(), weights.clone().requires_grad_()
        y = combine(rows, plan, weights if weighted else None)
        y.backward(dy.to(y.dtype))
        return {"y": y, "rows": rows.grad, **({"weights": weights.grad} if weighted else {})}

    got = run(ep_ops.combine, rows, weights)
    assert_near(got, run(loop, rows.double(), weights.double()))  # so fp32 weights have an fp32 gradient
    assert not got["rows"][routes < 0].any()


def test_the_gradient_of_dispatch_never_reads_padding(backend):
    ids = torch.tensor([[0, 0], [-1, 2], [-1, -1]])
    x = torch.randn(3, 5, requires_grad=True)
    rows = ep_ops.dispatch(x, ep_ops.make_plan(ids, 3, align=4))
    rows.backward(torch.where(rows != 0, 1.0, torch.nan))
    assert x.grad[:, 0].tolist() == [2, 1, 0]


def test_sums_run_in_fp32(backend):
    plan = ep_ops.make_plan(torch.arange(9)[None], 9)
    rows = torch.tensor([256.0] + [0.5] * 8, dtype=torch.bfloat16)[:, None].repeat(1, 16)
    assert ep_ops.combine(rows, plan).unique().item() == 260  # in bf16, 256 + 0.5 is 256


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float16])
def test_dispatch_copies_any_dtype(backend, dtype):
    x = torch.arange(1, 7).view(3, 2).to(dtype)
    rows = ep_ops.dispatch(x, ep_ops.make_plan(torch.tensor([[1], [0], [-1]]), 2))
    assert rows.dtype == dtype and rows.tolist() == [[3, 4], [1, 2], [0, 0]]


@pytest.mark.versions
def test_max_tokens_holds_in_a_graph_with_a_dynamic_number_of_tokens():
    counts = torch.compile(lambda ids: ep_ops.make_plan(ids, 4, max_tokens=5).counts, backend="eager", dynamic=True)
    assert [counts(torch.zeros(tokens, 2, dtype=torch.int64))[0] for tokens in (3, 5)] == [6, 10]
    with pytest.raises(ValueError, match="topk_ids has 9 tokens, but max_tokens is 5"):
        counts(torch.zeros(9, 2, dtype=torch.int64))


def test_offsets_that_were_written_to_keep_triton_inside_its_tensors():
    """The interpreter fails on any access outside a tensor."""
    x, w_in, w_out = torch.ones(3, 8), torch.ones(4, 8, 8), torch.ones(4, 8, 4)
    with ep_ops.testing.interpret():
        plan = ep_ops.make_plan(torch.tensor([[0], [1], [3]]), 4)
        for offsets in ([-40, 2, 2, 3], [3, -90, 99, 0]):
            plan.offsets.copy_(torch.tensor(offsets))
            assert ep_ops.fused_moe(x, plan, torch.ones(3, 1), w_in, w_out).shape == x.shape


def _too_many_replicated_ids(rank):
    ids = DTensor.from_local(torch.zeros(9, 2, dtype=torch.int64), init_device_mesh("cpu", (2,)), [Replicate()])
    for options in ({}, {"capacity_factor": 0.5}):
        assert ep_ops.make_plan(ids, 4, max_tokens=9, **options).kept.all()
        with pytest.raises(ValueError, match="topk_ids has 9 tokens, but max_tokens is 4"):
            ep_ops.make_plan(ids, 4, max_tokens=4, **options)


def test_max_tokens_holds_for_replicated_ids():
    run_ranks(2, _too_many_replicated_ids)
