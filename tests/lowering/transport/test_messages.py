"""A call makes the same collectives whether or not the host may read what arrives."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.ep_ops.parallel.test_chunks_and_levels import batches, modules, step
from tests.lowering.transport.test_symmetric_memory import no_host_traffic
from tests.support.ranks import run_ranks


def as_on_a_gpu():
    return mock.patch("ep_ops.lowering.values.host_can_read", return_value=False)


def collectives(call):
    """The size of each, and the call's result."""
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        result = call()
    return [each.args[1].shape for each in spy.call_args_list], result


def _sizes(rank):
    batch, header = list(batches(2))[1][rank], (2, 10)
    for mode, fp8, chunks in itertools.product(("tight", "dropless"), (None, "mxfp8"), (1, 3)):
        _, experts = modules(mode, experts={"fp8": fp8}, transport="collective", chunks=chunks)
        call = functools.partial(step, experts, *batch)
        on_cpu, want = collectives(call)
        with no_host_traffic() if mode == "tight" else as_on_a_gpu():
            on_gpu, got = collectives(call)
        assert on_gpu == on_cpu
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        if chunks == 1:  # a dropless plan's report, and then a header before each of four payloads
            assert [size == header for size in on_gpu] == [True] * (mode == "dropless") + [True, False] * 4


def test_there_is_one_protocol_for_every_device():
    run_ranks(2, _sizes)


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


def test_a_report_that_the_host_does_not_read_is_checked_all_the_same():
    run_ranks(2, _faults)
