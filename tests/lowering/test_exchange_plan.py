"""The C++ and Triton kernels of a plan across ranks give the reference's results."""

import contextlib
import re

import pytest
import torch

import ep_ops
from ep_ops.lowering.reference import plan as reference
from ep_ops.lowering.triton.routing import exchange_plan
from ep_ops.testing._memory import PoisonedAllocations

ROOMS = [(None, None), (None, 40), (None, 3), (None, 0), (11, 11), (11, 4), (11, None), (1, 1), (0, 0)]


@pytest.fixture(params=["cpu", "triton"])
def backend(request, monkeypatch):
    # Small tiles and few programs, so that there are several chunks, and a chunk takes several steps.
    monkeypatch.setattr(exchange_plan, "_TILE", 32)
    monkeypatch.setattr(exchange_plan, "_PROGRAMS", 16)
    with ep_ops.testing.interpret() if request.param == "triton" else contextlib.nullcontext(), PoisonedAllocations():
        yield request.param


def check_sends(results, ids, *arguments):
    """Where a token's -1s lie among its sends is a kernel's own choice. Their order is not."""

    def canonical(shifted, send_of_token, token_of_send, report, dropped):
        sends = send_of_token.flatten()
        (routes,) = (sends >= 0).nonzero(as_tuple=True)
        inverse = torch.full_like(token_of_send, -1).index_put_((sends[routes],), routes.int())
        assert torch.equal(token_of_send, inverse) and (sends >= -1).all()
        return shifted, sends[routes], token_of_send // max(ids.shape[1], 1), report, dropped

    torch.testing.assert_close(canonical(*results), canonical(*reference.plan_sends(ids, *arguments)), rtol=0, atol=0)


def sends(backend, *arguments):
    results = torch.ops.ep_ops.plan_sends(*arguments, backend)
    check_sends(results, *arguments)
    return results


def received(backend, *arguments):
    results = torch.ops.ep_ops.plan_received(*arguments, backend)
    torch.testing.assert_close(results, reference.plan_received(*arguments), rtol=0, atol=0)
    return results


@pytest.mark.parametrize("room", ROOMS, ids=str)
def test_sends_with_any_room(backend, room):
    sends(backend, torch.randint(-1, 7, (37, 3)), 7, 3, 2, *room)


@pytest.mark.parametrize("room", [(None, None), (2, 2)], ids=str)
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "ranks"),
    [(0, 2, 4, 2), (4, 0, 4, 2), (1, 1, 1, 1), (70, 1, 4, 1), (3, 1024, 6, 2), (5, 2, 5, 4)],
)
def test_sends_of_any_shape(backend, tokens, top_k, experts, ranks, room):
    sends(backend, torch.randint(-1, experts, (tokens, top_k)), experts, ranks, ranks - 1, *room)


def test_a_destination_that_fills_at_the_end_of_a_chunk(backend):
    *_, report, dropped = sends(backend, torch.zeros(40, 2, dtype=torch.int64), 4, 2, 0, 32, 32)
    assert report[:, :2].tolist() == [[16, 32], [0, 0]] and dropped == 48


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_ids_of_any_dtype_and_strides(backend, dtype):
    top = min(torch.iinfo(dtype).max, 299)
    ids = torch.randint(top, (3, 18)).index_fill_(1, torch.tensor(4), top).to(dtype).T[::2]
    sends(backend, ids, 300, 2, 1, None, None)
    received(backend, ids // 32, torch.tensor([[4, 0], [9, 0]])[:, 0], 10, 0, 1, False, 27)


@pytest.mark.parametrize(("bad", "named"), [([8], 8), ([-2, 9], -2), ([2**32, 8], 2**32), ([2**63 - 1], 2**63 - 1)])
def test_the_report_names_a_bad_id_and_describes_the_ids_as_given(backend, bad, named):
    ids = torch.randint(8, (40, 2))
    ids[-len(bad) :, 1] = torch.tensor(bad)
    report = sends(backend, ids, 8, 2, 1023, 5, 5)[3]
    assert report[:, 2:].tolist() == [[named, 40, reference.digest_ids(ids + 1, 1023)]] * 2


@pytest.mark.parametrize("room", [(None, None), (3, 2)], ids=str)
def test_a_thousand_ranks(room):
    shifted = sends("cpu", torch.randint(-1, 2048, (300, 8)), 2048, 1024, 1023, *room)[0]
    received("cpu", shifted - 1, torch.randint(300, (1024,)).sort().values, 2048, 5, 1, False, 2400)


@pytest.mark.parametrize(("align", "pad_empty"), [(1, False), (4, True)])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "ends"),
    [(0, 2, 4, [0, 0]), (4, 0, 4, [1, 4]), (1, 1, 1, [1]), (200, 3, 6, [0, 130, 190]), (30, 4, 70, [3, 3, 9, 30, 30])],
)
def test_received_of_any_shape(backend, tokens, top_k, experts, ends, align, pad_empty):
    ids = torch.randint(-1, experts, (tokens, top_k))
    received(backend, ids, torch.tensor(ends), experts, len(ends) // 2, align, pad_empty, 640)


@pytest.mark.parametrize("bad", [-2, 8, 2**32])
def test_a_bad_id_fails_unless_it_is_past_the_last_source(backend, bad):
    ids = torch.tensor([[4, 5], [0, 7], [6, bad]])
    assert received(backend, ids, torch.tensor([1, 2]), 8, 1, 1, False, 6)[0].tolist() == [1, 1, 0, 1]
    with pytest.raises((ValueError, RuntimeError), match=re.escape("neither -1 nor in [0, 8)")):
        torch.ops.ep_ops.plan_received(ids, torch.tensor([1, 3]), 8, 1, 1, False, 6, backend)


@pytest.mark.slow
@pytest.mark.parametrize("room", [(None, None), (5, 5)], ids=str)
def test_one_compiled_graph_serves_any_number_of_tokens(room):
    def plan(ids, marks):
        ids = ids[marks.nonzero()[:, 0]]  # only the data knows how many
        sent = torch.ops.ep_ops.plan_sends(ids, 6, 2, 1, *room, "triton")
        return sent, torch.ops.ep_ops.plan_received(ids, ends, 6, 1, 1, False, ids.numel(), "triton")

    ids, ends = torch.randint(-1, 6, (300, 3)), torch.tensor([1, 280])
    with ep_ops.testing.interpret(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(plan, fullgraph=True)
        for tokens in (300, 1, 0):
            sent, layout = compiled(ids, torch.arange(300) < tokens)
            check_sends(sent, ids[:tokens], 6, 2, 1, *room)
            torch.testing.assert_close(layout, reference.plan_received(ids[:tokens], ends, 6, 1, 1, False, 3 * tokens))
