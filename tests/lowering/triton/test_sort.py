"""Both sorts give the reference's layout. By itself, a small plan would take only the one for few routes."""

import pytest
import torch

import ep_ops
from ep_ops.lowering.reference import plan
from ep_ops.lowering.triton.launch import logged
from ep_ops.lowering.triton.routing import sort
from ep_ops.testing._memory import PoisonedAllocations


@pytest.fixture(params=[True, False], ids=["few routes", "in chunks"])
def sort_routes(request, monkeypatch):
    monkeypatch.setattr(sort, "_FEW_ROUTES", 2048 if request.param else -1)
    monkeypatch.setattr(sort, "_MAX_CHUNKS", 2)  # so that a chunk takes several steps
    with ep_ops.testing.interpret(), PoisonedAllocations(), logged() as launches:
        yield sort.sort_routes
    assert all((each.kernel is sort.sort_few_routes_kernel) == request.param for each in launches)


@pytest.mark.parametrize(("align", "pad_empty"), [(1, False), (1, True), (16, False), (300, True)])
@pytest.mark.parametrize(("tokens", "experts", "rows"), [(200, 7, 2800), (2, 300, 400), (200, 7, 333)])
def test_layouts_also_where_the_rows_run_out(sort_routes, tokens, experts, rows, align, pad_empty):
    arguments = torch.randint(-1, experts, (tokens, 3)), experts, align, pad_empty
    counts, offsets, row_of_route, route_of_row = plan.sort_routes(*arguments, 100000)
    want = counts, offsets, row_of_route.masked_fill(row_of_route >= rows, -1), route_of_row[:rows]
    torch.testing.assert_close(sort_routes(*arguments, rows), want, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [-2, 5, 2**32])
def test_a_bad_id_ends_in_an_assertion(sort_routes, bad):
    ids = torch.randint(5, (200, 2)).index_put_((torch.tensor(170), torch.tensor(1)), torch.tensor(bad))
    with pytest.raises(RuntimeError, match="neither -1 nor in"):
        sort_routes(ids, 5, 1, False, 400)
