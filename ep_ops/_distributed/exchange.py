"""Whole exchanges, which finish before they return, and the parts of ``dispatch`` and ``combine`` that cross ranks.

The first exchange of a call is given a ``header``, which is compared with every other rank's before anything moves.
"""

from torch import Tensor

from ep_ops._arguments import needs_grad
from ep_ops._backend import current_backend
from ep_ops._distributed.collectives import copy_to_groups, sum_over_groups
from ep_ops._ops.exchange import finish, start, start_sums
from ep_ops._ops.library import skips_dispatcher
from ep_ops._ops.rows import gather, gather_sum
from ep_ops._plan import Plan
from ep_ops._weights import writes
from ep_ops.lowering import select, transport
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.transport.protocol import Message
from ep_ops.meta.exchange import Exchange, Payload, pack_header

_at_once = compat.hidden_from_dynamo(transport.at_once)


def send(exchange: Exchange, x: Tensor, header: list[str] | None = None, *, back: bool = False) -> Tensor:
    """``[T, D] -> [N, D]``: each token to every rank that it chose.

    On the way ``back``, ``[N, D] -> [T, D]``: each partial sum to its token's rank, where they are added in rank order.
    """
    if _needs_no_ops(x):
        return _at_once(Message([x], back), header or [], exchange)
    return finish(start(exchange, Payload(x), header or [], back=back)).x


def dispatch(x: Tensor, plan: Plan) -> Tensor:
    backend, index = current_backend(), (plan._row_of_route, plan._route_of_row)
    if not plan._exchanges:  # every rank has all the tokens
        return gather(copy_to_groups(x, plan._sum_groups, plan._layer), *index, backend)
    x = send(plan._exchange(backend), x, pack_header("dispatch", {"whether x needs a gradient": needs_grad(x)}))
    return select.run("gather", x, *index, backend=backend) if _needs_no_ops(x) else gather(x, *index, backend)


def combine(rows: Tensor, plan: Plan, weights: Tensor | None, given_weights: Tensor | None) -> Tensor:
    """``weights`` is this rank's part of ``given_weights``."""
    if not plan._exchanges:
        weights = None if weights is None else copy_to_groups(weights, plan._sum_groups, plan._layer)
        part = gather_sum(rows, weights, plan._row_of_route, plan._route_of_row, current_backend())
        return sum_over_groups(writes.watch_dtensors(part, given_weights), plan._sum_groups, plan._layer)
    exchange = plan._exchange(current_backend())
    if weights is not None:
        fields = {"whether topk_weights needs a gradient": needs_grad(weights)}
        weights = send(exchange, weights, pack_header("combine with topk_weights", fields))
    header = pack_header("combine", {"whether the result needs a gradient": needs_grad(rows, weights)})
    if _needs_no_ops(rows, weights):
        return _at_once(Message([rows], True, plan._row_of_route, weights), header, exchange)
    return finish(start_sums(exchange, rows, weights, plan._routes, header)).x


def _needs_no_ops(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or differentiates this call. Decoding then saves the dispatcher's time."""
    return skips_dispatcher(tuple(t for t in tensors if t is not None))
