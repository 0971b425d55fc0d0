"""What an exchange takes home, before it is written: a transport has it written straight into its own buffer."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ep_ops.lowering import select
from ep_ops.lowering.cpu import rows as cpu_rows


class Partials(NamedTuple):
    like: Tensor  # has their width, dtype and device
    write: Callable[[Tensor], object]  # fills a contiguous [n, D] with the first n of them


def copied(partials: Tensor) -> Partials:
    """Partial sums ``[N, D]`` that already exist."""
    return Partials(partials, lambda out: out.copy_(partials[: out.shape[0]]))


def summed(rows: Tensor, weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor, backend: str) -> Partials:
    """The weighted sums of each received token's ``rows``, which exist nowhere but in the transport's buffer."""
    choice = select.select("gather_sum", (rows, weights, row_of_route, route_of_row), backend)

    def write(out: Tensor) -> Tensor:
        operands = rows, None if weights is None else weights[: out.shape[0]], row_of_route[: out.shape[0]]
        if choice.backend == "reference":
            return out.copy_(choice.kernel(*operands, route_of_row))
        if choice.backend == "cpu":
            return cpu_rows.sum_rows(*operands, out=out)
        from ep_ops.lowering.triton.gather_sum import sum_rows

        return sum_rows(*operands, out=out)

    return Partials(rows, write)
