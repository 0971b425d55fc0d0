"""Row movers. Under Inductor they take the reference's pointwise form instead, which fuses with its neighbours."""

from torch import Tensor

from ep_ops.lowering.cpu.library import call, dense_rows
from ep_ops.lowering.inlining import inlined_as
from ep_ops.lowering.reference import rows as reference
from ep_ops.meta import fakes


@inlined_as(reference.gather)
def gather(x: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    out = fakes.gather(x, row_of_route, route_of_row)
    call("gather", dense_rows(x), route_of_row, out, max(row_of_route.shape[1], 1))
    return out


@inlined_as(reference.gather_sum)
def gather_sum(rows: Tensor, weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    out = fakes.gather_sum(rows, weights, row_of_route, route_of_row)
    call("gather_sum", dense_rows(rows), weights, row_of_route, out, True)
    return out


def sum_rows(rows: Tensor, weights: Tensor | None, row_of_route: Tensor, *, out: Tensor) -> Tensor:
    """``gather_sum`` into ``out``, which may be memory that ranks share."""
    call("gather_sum", dense_rows(rows), weights, row_of_route, out, False)
    return out


@inlined_as(reference.weighted_put)
def weighted_put(
    dy: Tensor, rows: Tensor | None, weights: Tensor, row_of_route: Tensor, route_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = fakes.weighted_put(dy, rows, weights, row_of_route, route_of_row)
    rows = None if rows is None else dense_rows(rows)
    call("weighted_put", dense_rows(dy), rows, weights, route_of_row, d_rows, d_weights)
    return d_rows, d_weights
