"""The functions across real processes, against one process."""

import gc
import math
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ep_ops
from tests.conftest import on_backend
from tests.support.oracle import Case, assert_near, composed, fused, make_case, per_token
from tests.support.ranks import TRANSPORTS, RankFailure, run_ranks

every_transport = pytest.mark.parametrize("transport", TRANSPORTS)
EAGER = [(False, transport) for transport in TRANSPORTS]


def share(values, rank, tokens):
    """One rank's part of a whole case's tensors or results."""
    rows = slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
    return {
        name: value[rows] if name in ("ids", "x", "weights", "y") else value.chunk(len(tokens))[rank]
        for name, value in values.items()
    }


def check_layer(case, layer, rank, tokens, *, expected=None, dtype=None, **plan):
    mine = share({"ids": case.ids, "y": case.dy, **case.tensors}, rank, tokens)
    local = Case(mine.pop("ids"), mine, mine.pop("y"), case.activation)
    got = local.run(layer, experts=case.tensors["w_in"].shape[0], plan={"group": dist.group.WORLD, **plan})
    assert_near(got, share(expected or case.expected(), rank, tokens), dtype)
    return got


def _layers(rank, splits, transport):
    results = []
    for tokens in splits:
        for dtype in (torch.float32, torch.bfloat16):
            case = make_case(T=sum(tokens), E=8, K=3, bias=True, dtype=dtype)
            idle = Case(case.ids.clamp(max=1), case.tensors, case.dy)  # every route goes to rank 0
            for each in (case, idle):
                expected = each.expected()
                for layer in (fused, composed):
                    for bound in ({}, {"capacity_factor": len(tokens), "max_tokens": max(tokens)}):
                        options = {"expected": expected, "dtype": dtype, "align": 4, "transport": transport, **bound}
                        results.append(check_layer(each, layer, rank, tokens, **options))
    return results


@pytest.mark.parametrize("splits", [[(5, 8), (6, 0), (0, 3), (1, 256)], [(3, 0, 7, 2)]], ids=["2 ranks", "4 ranks"])
def test_ranks_match_one_process_with_the_same_bits_on_every_transport(splits):
    first, *others = (run_ranks(len(splits[0]), _layers, splits, transport) for transport in TRANSPORTS)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def _kernels(rank, backend, transport):
    with on_backend(backend):
        for bound in ({}, {"capacity_factor": 2, "max_tokens": 6}):
            for layer, tokens in ((fused, (4, 5)), (composed, (6, 0))):
                check_layer(make_case(T=sum(tokens)), layer, rank, tokens, transport=transport, **bound)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_every_backend_serves_an_exchange(backend):
    run_ranks(2, _kernels, backend, "collective")


def test_the_reference_puts_and_gets_rows_of_several_parts():
    run_ranks(2, _kernels, "reference", "one_sided")


def _compiled(rank, layer, transport, bound):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for seed in range(3):
        case = make_case(T=6, bias=True, seed=seed)
        if seed == 2:
            case.ids = case.ids.clamp(max=1)  # rank 1 has no tokens, and now no rows either
        check_layer(case, compiled, rank, (6, 0), align=4, transport=transport, **bound)
    assert counter.frame_count == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("layer", "bounded", "transport"),
    [
        pytest.param(fused, False, "collective", marks=pytest.mark.versions),
        (fused, True, "one_sided"),
        (composed, False, "one_sided"),
        pytest.param(composed, True, "collective", marks=pytest.mark.versions),
    ],
)
def test_inductor_keeps_the_exchanges_of_a_rank_with_no_tokens(layer, bounded, transport):
    run_ranks(2, _compiled, layer, transport, {"capacity_factor": 2.0, "max_tokens": 6} if bounded else {})


def _save_products(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if "mm" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE


def _selective():
    return create_selective_checkpoint_contexts(_save_products)


def _checkpointed(rank, compiled, transport):
    for options in ({}, {"context_fn": _selective}):
        for inner in (fused,) if compiled else (fused, composed):

            def layer(*args, inner=inner, options=options, **kwargs):
                return checkpoint(inner, *args, use_reentrant=False, **options, **kwargs)

            run = torch.compile(layer, fullgraph=True) if compiled else layer
            check_layer(make_case(T=9, bias=True), run, rank, (4, 5), transport=transport)


@pytest.mark.long
@pytest.mark.parametrize(
    ("compiled", "transport"), [*EAGER, pytest.param(True, "collective", marks=pytest.mark.versions)]
)
def test_checkpoints_span_the_exchanges(compiled, transport):
    run_ranks(2, _checkpointed, compiled, transport)


def _shared_expert(rank, compiled, transport):
    case, tokens = make_case(T=9), (4, 5)
    case.tensors["shared"] = torch.randn(2, 24, 24, generator=torch.Generator().manual_seed(1)) / 5

    def whole(ids, x, shared, **rest):
        return per_token(ids, x, **rest) + torch.cat(
            [(part @ w).tanh() for part, w in zip(x.split(tokens), shared, strict=True)]
        )

    def layer(ids, x, shared, **rest):
        return fused(ids, x, **rest, shared=lambda tokens: (tokens @ shared[0]).tanh())

    def recomputed(*args, **kwargs):
        return checkpoint(layer, *args, use_reentrant=False, **kwargs)

    expected = Case(case.ids, {name: t.double() for name, t in case.tensors.items()}, case.dy).run(whole)
    for run in (layer, recomputed):
        run = torch.compile(run, fullgraph=True) if compiled else run
        check_layer(case, run, rank, tokens, expected=expected, transport=transport)


@pytest.mark.long
@pytest.mark.parametrize(
    ("compiled", "transport"), [*EAGER, pytest.param(True, "one_sided", marks=pytest.mark.versions)]
)
def test_a_shared_expert_runs_during_the_exchange(compiled, transport):
    run_ranks(2, _shared_expert, compiled, transport)


def _plans_cross_regions(rank):
    planner = torch.compile(lambda ids: ep_ops.make_plan(ids, 4, group=dist.group.WORLD), fullgraph=True)
    for make in (lambda ids: ep_ops.make_plan(ids, 4, group=dist.group.WORLD), planner):
        counter = CompileCounterWithBackend("inductor")
        torch.compiler.reset()
        run = torch.compile(ep_ops.fused_moe, backend=counter, fullgraph=True)

        def layer(ids, x, weights, w_in, w_out, make=make, run=run, **_):
            return run(x, make(ids), weights, w_in, w_out)

        for seed in range(4):
            case = make_case(T=12, seed=seed)
            case.ids = case.ids.clamp(max=seed)
            check_layer(case, layer, rank, (6, 6))
        assert counter.frame_count == 1


@pytest.mark.versions
def test_dropless_plans_cross_compiled_regions_without_recompiling():
    run_ranks(2, _plans_cross_regions)


def all_ids(ranks, T=9, K=3, E=8):
    return torch.randint(-1, E, (ranks, T, K), generator=torch.Generator().manual_seed(3))


def _layout(rank, ranks, capacity_factor, transport):
    ids, local = all_ids(ranks), 8 // ranks
    kept = ids >= 0
    bound = {}
    if capacity_factor:
        bound = {"capacity_factor": capacity_factor, "max_tokens": 10}
        capacity = math.ceil(capacity_factor * 10 * 3 / ranks)
        for destination in range(ranks):
            going = (ids // local == destination).flatten(1)
            kept &= ~(going & (going.cumsum(1) > capacity)).view_as(kept)
        assert (kept != (ids >= 0)).any()
    plan = ep_ops.make_plan(ids[rank], 8, align=4, pad_empty=True, group=dist.group.WORLD, transport=transport, **bound)
    assert torch.equal(plan.kept, kept[rank])
    assert plan.dropped.item() == ((ids >= 0) & ~kept)[rank].sum()
    rows = ep_ops.dispatch((100.0 * (rank + 1) + torch.arange(9))[:, None], plan)[:, 0].tolist()
    want = []
    for expert in range(rank * local, (rank + 1) * local):
        chosen = (ids == expert) & kept
        assert plan.recv_counts[expert % local].tolist() == chosen.sum((1, 2)).tolist()
        group = [100.0 * (source + 1) + token for source, token, _ in chosen.nonzero().tolist()]
        want += group + [0.0] * (-len(group) % 4 if group else 4)
        assert plan.counts[expert % local] == len(group) and plan.offsets[expert % local] == len(want)
    assert rows == want + [0.0] * (plan.num_rows - len(want)) and plan.num_rows % 4 == 0

    # A dropped route acts as -1, and the other weights are not renormalised.
    case = make_case(T=9 * ranks, E=8, K=3, holes=False)
    expected = Case(ids.masked_fill(~kept, -1).flatten(0, 1), case.tensors, case.dy).expected()
    case.ids = ids.flatten(0, 1)
    check_layer(case, fused, rank, (9,) * ranks, expected=expected, transport=transport, **bound)


@every_transport
@pytest.mark.parametrize("capacity_factor", [None, 0.5])
@pytest.mark.parametrize("ranks", [2, 4])
def test_row_order_counts_and_drops(ranks, capacity_factor, transport):
    run_ranks(ranks, _layout, ranks, capacity_factor, transport)


def _bytes_sent(rank):
    ids, width = all_ids(4), 1000
    pairs = torch.stack(
        [(ids // 2 == destination).any(2).sum(1) for destination in range(4)], 1
    )  # [source, destination]
    plan = ep_ops.make_plan(ids[rank], 8, group=dist.group.WORLD, transport="collective")
    x = torch.randn(9, width, dtype=torch.bfloat16, requires_grad=True)
    w_in, w_out = (torch.randn(shape, dtype=torch.bfloat16) for shape in ((2, 4, width), (2, width, 2)))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        ep_ops.fused_moe(x, plan, torch.rand(9, 3), w_in, w_out).sum().backward()
    sizes = [call.args[1].nbytes for call in spy.call_args_list]
    out, back = (int(count) * width * 2 for count in (pairs[rank].sum(), pairs[:, rank].sum()))
    first = int(pairs[rank].sum()) * (width * 2 + 16)  # with the routing weights
    assert sizes[1::2] == [first, back, out, back]
    assert sizes[::2] == [4 * 80] * 4  # before each exchange, a header for each rank


def test_a_token_crosses_to_a_rank_once_each_way():
    run_ranks(4, _bytes_sent)


def _live_bytes():
    """The least of several counts: gloo's thread lets go of a collective's buffers a moment after it has ended."""

    def count():
        time.sleep(0.2)
        gc.collect()
        storages = {o.untyped_storage() for o in gc.get_objects() if type(o) in (torch.Tensor, torch.nn.Parameter)}
        return len(storages), sum(storage.nbytes() for storage in storages)

    return min(count() for _ in range(3))


def _many_steps(rank, transport):
    case, marks = make_case(T=8, E=2), []
    plan = {"group": dist.group.WORLD, "transport": transport}

    def recomputed(*args, **kwargs):
        return checkpoint(fused, *args, use_reentrant=False, **kwargs)

    for step in range(500):
        case.ids = torch.randint(0, 4, (8, 2))
        case.run(recomputed if step % 10 == 0 else fused, experts=4, plan=plan)
        if step in (49, 499):
            marks.append(_live_bytes())
    assert marks[1] == marks[0]


@pytest.mark.slow
@every_transport
def test_500_steps_leave_live_memory_flat(transport):
    run_ranks(2, _many_steps, transport)


def _sleep(rank):
    time.sleep(30)


def test_a_rank_that_hangs_fails_its_test():
    with pytest.raises(RankFailure, match="hang"):
        run_ranks(2, _sleep, timeout=1)


def _exit(rank):
    if rank == 1:
        os._exit(7)


def test_a_rank_that_dies_fails_its_test_with_its_status():
    with pytest.raises(RankFailure, match="rank 1: the process died with status 7"):
        run_ranks(2, _exit)


def _gloo_workers(rank):
    return [group._get_backend(torch.device("cpu")).options._threads for group in (dist.group.WORLD, dist.new_group())]


def test_every_group_of_a_test_has_one_gloo_worker():
    assert run_ranks(2, _gloo_workers) == [[1, 1], [1, 1]]
