"""How many collectives a call makes, and what a GPU still catches when its header travels with the rows."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_ops
from tests.ep_ops.parallel.test_chunks_and_levels import MOST, batches, modules
from tests.lowering.transport.test_symmetric_memory import no_host_traffic
from tests.support.ranks import run_ranks


def as_on_a_gpu():
    return mock.patch("ep_ops.lowering.values.host_can_read", return_value=False)


def collectives(call):
    """Of a steady step, and its result."""
    call()
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        result = call()
    return spy.call_count, result


def _counts(rank):
    ids, x, weights, _ = list(batches(2))[1][rank]
    for mode, fp8 in itertools.product(("tight", "dropless"), (None, "rowwise", "mxfp8")):
        _, experts = modules(mode, experts={"fp8": fp8, "bias": False}, transport="collective")
        bound = {"capacity_factor": 0.5, "max_tokens": MOST} if mode == "tight" else {}

        def module(experts=experts):
            return experts(x, ids, weights)

        def functions(experts=experts, bound=bound):
            plan = ep_ops.make_plan(ids, 8, group=dist.group.WORLD, transport="collective", **bound)
            return ep_ops.fused_moe(x, plan, weights, experts.w_in, experts.w_out, fp8=experts.fp8)

        on_gloo, want = collectives(module)
        assert on_gloo == (4 if bound else 5)  # a header before each payload
        with no_host_traffic() if bound else as_on_a_gpu():
            found = collectives(module), collectives(functions)
        assert [count for count, _ in found] == ([2, 3] if bound else [3, 4])
        assert all(torch.equal(y, want) for _, y in found)


def test_a_forward_pass_makes_two_collectives_in_bounded_mode_and_three_in_dropless():
    run_ranks(2, _counts)


def _room_for_ids(rank):
    def rows(tokens, top_k):
        ids = torch.randint(-1, 4, (tokens, top_k), generator=torch.Generator().manual_seed(rank))
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            plan = ep_ops.make_plan(ids, 4, group=dist.group.WORLD, transport="collective")
        return spy.call_count, ep_ops.dispatch(torch.arange(tokens).float()[:, None], plan)

    steps = [(40, 3), (50, 3), (30 * rank, 5), (400, 3), (400, 3), (2, 1), (2, 1), (0, 2), (40, 3)]
    with as_on_a_gpu():
        counts, got = zip(*[rows(*step) for step in steps], strict=True)
    assert counts == (2, 1, 1, 2, 1, 1, 1, 1, 2)  # the room grows, and shrinks again
    torch.testing.assert_close(got, tuple(rows(*step)[1] for step in steps), rtol=0, atol=0)


def test_a_dropless_plans_ids_travel_with_its_reports_when_they_fit():
    run_ranks(2, _room_for_ids)


def _faults(rank):
    """On CPU a device assertion raises at once, and gloo aborts on the wrong size that would hang NCCL."""
    ids, x, weights, _ = list(batches(2))[1][rank]
    experts = modules("tight", transport="collective")[1]
    with as_on_a_gpu():
        with pytest.raises(RuntimeError, match="disagree"):  # from the start
            modules("roomy" if rank else "tight", experts={"fp8": "rowwise"})[1](x, ids, weights)
        want = experts(x, ids, weights)
        for odd, message in (
            ((x, ids[:, :1], weights[:, :1]), "disagree"),
            ((x.clone().requires_grad_(), ids, weights), "disagree"),
            ((x, ids + 8, weights), "On some rank"),
            ([each.repeat(2, 1) for each in (x, ids, weights)], "max_tokens"),
        ):
            with pytest.raises((RuntimeError, ValueError), match=message):
                experts(*(odd if rank else (x, ids, weights)))
            assert torch.equal(experts(x, ids, weights), want)


def test_a_header_that_travels_with_the_rows_catches_what_one_ahead_of_them_does():
    run_ranks(2, _faults)
