"""The one-sided transport across real processes: its bits, its races and its errors."""

import gc
import pathlib
import random
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import ep_ops
from ep_ops._distributed.exchange import send
from ep_ops._ops.exchange import finish, start
from ep_ops.lowering.transport import groups, one_sided
from ep_ops.lowering.transport.one_sided.memory import rows_at
from ep_ops.lowering.transport.one_sided.shared_memory import SharedMemory
from ep_ops.meta.exchange import Payload
from tests.conftest import on_backend
from tests.lowering.transport.traffic import Traffic, usage
from tests.support.oracle import composed, fused, make_case
from tests.support.ranks import run_ranks

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _every_dtype(rank, backend):
    tokens = (5, 0, 9)
    with on_backend(backend), mock.patch.object(groups, "all_to_all", side_effect=AssertionError):
        for seed, dtype in enumerate(FLOATS):
            for bounded in (False, True):
                traffic = Traffic(seed, tokens, width=(8, 5)[seed % 2], dtype=dtype, bounded=bounded)
                traffic.x = traffic.x.T.contiguous().T if bounded else traffic.x
                traffic.check()
        # With one slot a token nothing is added, so every bit pattern of every dtype comes home as it left.
        traffic = Traffic(0, tokens, top_k=1)
        routed = traffic.ids[rank] >= 0
        for dtype in (torch.float8_e4m3fn, torch.bfloat16, torch.int64, torch.complex128):
            bits = torch.randint(256, (tokens[rank], 48), dtype=torch.uint8)
            home = send(traffic.exchange, send(traffic.exchange, bits.view(dtype)), back=True)
            assert home.dtype == dtype and torch.equal(home.view(torch.uint8), bits * routed)
    with on_backend(backend):
        assert send(traffic.exchange, torch.empty(tokens[rank], 0)).shape == (traffic.exchange.received, 0)


@pytest.mark.versions
@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_tokens_go_there_and_back_in_every_dtype_with_no_collective(backend):
    run_ranks(3, _every_dtype, backend)


def _real_rows_only(rank):
    traffic = Traffic(0, (40, 3), bounded=True)
    put = one_sided.put

    def watched(load, order, pool, places):
        peer = 1 - rank
        theirs = rows_at(pool.memory.storage, places[peer], 40, load.like).fill_(7)
        put(load, order, pool, places)
        assert (theirs != 7).any(1).sum() == (traffic.ids[rank] == peer).any(1).sum() < 40

    with mock.patch.object(one_sided, "put", side_effect=watched) as spy:
        received = traffic.check()
    assert spy.call_count == 1 and usage().leased >= received.nbytes  # the result is the buffer itself


def test_bounded_mode_writes_only_real_rows_and_to_where_they_are_read():
    run_ranks(2, _real_rows_only)


def _pipeline(rank, mode):
    """Three layers, and two microbatches whose forward passes both come before either backward pass."""
    results = {}
    for transport in ("collective", "one_sided"):
        plan = {"group": dist.group.WORLD, "transport": transport}
        cases = [make_case(T=7, E=2, dtype=torch.bfloat16, seed=10 * rank + layer) for layer in range(3)]
        leaves = [{name: tensor.requires_grad_() for name, tensor in case.tensors.items()} for case in cases]
        kinds = {"compiled": (fused,), "compiled and checkpointed": (composed,)}.get(mode, (fused, composed))

        def run(ids, x, kind, tensors, plan=plan):
            return kind(ids, **{**tensors, "x": x}, experts=4, plan=plan)

        def recomputed(*args, run=run):
            return checkpoint(run, *args, use_reentrant=False)

        layer = recomputed if "checkpointed" in mode else run
        layer = torch.compile(layer, fullgraph=True) if "compiled" in mode else layer
        outputs = []
        for batch in range(2):
            x = leaves[batch]["x"]
            for depth, case in enumerate(cases):
                ids = torch.where(case.ids < 0, -1, (2 * case.ids + torch.arange(2) + batch) % 4)
                x = layer(ids, x, kinds[depth % len(kinds)], leaves[depth])
            outputs.append(x)
        assert mode != "eager" or transport == "collective" or usage().leased > 0
        for y in outputs:
            y.float().square().sum().backward()
        results[transport] = [y.detach() for y in outputs], [t.grad for each in leaves for t in each.values()]
    torch.testing.assert_close(results["one_sided"], results["collective"], rtol=0, atol=0)
    assert all(grad.any() for grad in results["one_sided"][1] if grad is not None)


@pytest.mark.parametrize(
    "mode", ["eager", "checkpointed", "compiled", pytest.param("compiled and checkpointed", marks=pytest.mark.slow)]
)
def test_layers_and_microbatches_in_flight_give_the_bits_of_the_collective(mode):
    run_ranks(2, _pipeline, mode)


def _shared_kibibytes():
    (line,) = (line for line in pathlib.Path("/proc/self/status").read_text().splitlines() if "RssShmem" in line)
    return int(line.split()[1])


def _stress(rank):
    """Ranks dawdle at every step, keep results for different times, and finish in any order or not at all."""
    mine, shared = random.Random(rank), random.Random(-1)
    ep_ops.limit_buffers(dist.group.WORLD, 2**18)  # small, so that leases are reused at once, and run out

    def dawdling(function):
        def run(*args):
            if mine.random() < 0.15:
                time.sleep(mine.random() * 0.003)
            return function(*args)

        return run

    routings = [
        Traffic(seed, [shared.randrange(1, 60) for _ in range(3)], width=64, bounded=seed % 3 == 0)
        for seed in range(12)
    ]
    answers = [(traffic.received(), traffic.returned()) for traffic in routings]
    pending, kept, marks, staged = [], [], [], 0
    with (
        mock.patch.multiple(one_sided, put=dawdling(one_sided.put), get=dawdling(one_sided.get)),
        mock.patch.multiple(SharedMemory, swap=dawdling(SharedMemory.swap), barrier=dawdling(SharedMemory.barrier)),
    ):
        for step in range(1000):
            which, back, scale = shared.randrange(12), shared.random() < 0.5, 2.0 ** (step % 31)
            traffic, (received, returned) = routings[which], answers[which]
            load = (received * (rank + 1) if back else traffic.x) * scale
            before = usage().leased
            pending.append(
                (start(traffic.exchange, Payload(load), back=back), (returned if back else received) * scale)
            )
            staged += not back and usage().leased == before
            load.fill_(torch.nan)
            while len(pending) > mine.randrange(6):
                sent, want = pending.pop(mine.randrange(len(pending)))
                if mine.random() < 0.9:
                    kept.append((finish(sent).x, want))
            while len(kept) > 16:
                assert torch.equal(*kept.pop(mine.randrange(len(kept)))), step
            if step in (299, 999):
                marks.append((usage().reserved, len(list(pathlib.Path("/proc/self/fd").iterdir()))))
    assert all(torch.equal(*pair) for pair in kept) and 0 < staged < 400
    assert marks[0] == marks[1] and _shared_kibibytes() <= 3 * 2**8 + 64
    del pending, kept, sent
    assert usage().leased == 0


def test_1000_exchanges_with_random_delays_have_no_race_and_flat_memory():
    run_ranks(3, _stress)


def _leases(rank):
    case = make_case(T=9, E=2, seed=rank)
    leaves = {name: tensor.requires_grad_() for name, tensor in case.tensors.items()}
    options = {"experts": 2 * dist.get_world_size(), "plan": {"group": dist.group.WORLD, "transport": "one_sided"}}
    gc.disable()  # leases must not wait for the collector
    y = fused(case.ids, **leaves, **options)
    held = usage().leased
    assert held > 0
    del y  # a forward with no backward
    assert usage().leased == 0
    with torch.inference_mode():
        inferred = fused(case.ids, **leaves, **options)
    assert usage().leased == 0
    want = case.run(fused, **options)
    assert usage().leased == 0 and torch.equal(inferred, want["y"])

    y = fused(case.ids, **leaves, **options)
    ep_ops.free_buffers(dist.group.WORLD)
    assert usage() == (0, 0, 2**31)
    with torch.inference_mode():  # a pool made here serves outside too
        Traffic(0, (30, 30)).check()
    Traffic(1, (30, 30)).check()
    y.backward(case.dy)
    assert all(torch.equal(leaf.grad, want[name]) for name, leaf in leaves.items())


@pytest.mark.versions
def test_a_lease_lasts_as_long_as_its_backward_pass_needs_it():
    run_ranks(2, _leases)


def _limits(rank):
    group = dist.group.WORLD
    with pytest.raises(ValueError, match="max_bytes"):
        ep_ops.limit_buffers(group, 1000)
    with pytest.raises(ValueError, match="max_bytes: 131072 on rank 0, 262144 on rank 1"):
        ep_ops.limit_buffers(group, 2**17 << rank)
    ep_ops.limit_buffers(group, 2**17)
    traffic = Traffic(0, (50, 50), width=128)
    kept = [traffic.check() for _ in range(20)]  # ten times the half that is leased out
    assert all(torch.equal(each, traffic.received()) for each in kept)
    assert 0 < usage().leased <= 2**16 and usage().reserved == usage().limit == 2**17

    with pytest.raises(RuntimeError, match=r"rank 0 needs a buffer of [\d,]+ bytes.*131,072.*limit_buffers"):
        Traffic(0, (50, 50), width=512).check()
    with pytest.warns(UserWarning, match="falls back .*limit_buffers") as caught:
        Traffic(0, (50, 50), width=512, transport="auto").check()
    assert len(caught) == 1
    traffic.check()


def test_the_pool_keeps_to_its_limit():
    run_ranks(2, _limits)


def _different_plans(rank):
    plans = Traffic(0, (9, 9, 9)), Traffic(1, (9, 9, 9))
    with pytest.raises(ValueError, match=r"the plan: \w+ on ranks 0, 1, \w+ on rank 2"):
        ep_ops.dispatch(plans[0].x, plans[rank == 2].plan)
    exchange = plans[0].exchange
    with pytest.raises(ValueError, match="direction"):
        send(exchange, plans[0].received(), back=True) if rank == 1 else send(exchange, plans[0].x)
    with pytest.raises(ValueError, match="the call: dispatch on ranks 0, 2, the middle of a call on rank 1"):
        send(exchange, plans[0].x) if rank == 1 else ep_ops.dispatch(plans[0].x, plans[0].plan)
    with pytest.raises(ValueError, match="transport: collective on rank 0, one_sided on ranks 1, 2"):
        transport = "one_sided" if rank else "collective"
        ep_ops.all_to_all_2d(plans[0].x, torch.full((3,), 3), dist.group.WORLD, out_rows=9, transport=transport)
    plans[1].check()


def test_ranks_that_bring_different_plans_all_raise_before_anything_is_written():
    run_ranks(3, _different_plans)


def _interrupted(rank):
    traffic = Traffic(0, (9, 9))
    put = mock.Mock(side_effect=KeyboardInterrupt) if rank else one_sided.put
    expected = pytest.raises(KeyboardInterrupt) if rank else pytest.raises(RuntimeError, match="rank 1 left")
    with mock.patch.object(one_sided, "put", put), expected:
        traffic.check()
    with pytest.raises(RuntimeError, match=r"cut short.*free_buffers"):
        traffic.check()
    ep_ops.free_buffers(dist.group.WORLD)
    traffic.check()


def test_an_interrupted_exchange_stops_the_pool_until_it_is_freed():
    run_ranks(2, _interrupted)


def test_a_pretended_group_makes_no_pool():
    with ep_ops.testing.pretend_world(4) as group:
        for transport in ("auto", "one_sided"):
            plan = ep_ops.make_plan(torch.tensor([[0, 5]]), 8, group=group, transport=transport)
            assert ep_ops.combine(ep_ops.dispatch(torch.ones(1, 4), plan), plan).shape == (1, 4)
        assert ep_ops.buffer_usage(group).reserved == 0
