"""Ops that communicate. Each is opaque and ordered, and none has a data-dependent size: ``received_sizes`` adds those.

An exchange is two ops, so that other work can run between them. Backward mirrors them: the gradient of a finish
starts the opposite exchange, whose ticket travels as the ticket's gradient, and the gradient of the start finishes it.
"""

from typing import Any

from torch import Tensor

from ep_ops._ops.library import define_call, define_ordered, differentiate
from ep_ops._ops.rows import gather_sum_backward, save_gather_sum
from ep_ops.lowering.transport import groups, reports, shuffle, transfer
from ep_ops.meta import exchange

_ORDER = (
    "Tensor slot_of_token, Tensor token_of_slot, Tensor? splits, SymInt received, bool back, "
    "str group, str transport, str backend"
)
_SHUFFLE = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"


def _has_splits(arguments: dict[str, Any]) -> bool:
    return arguments["splits"] is not None


exchange_reports = define_ordered(
    "exchange_reports(Tensor report, SymInt tokens, int top_k, int num_experts, float? capacity_factor,"
    " int? max_tokens, int? tokens_per_rank, str transport, str group) -> (Tensor, Tensor)",
    lambda report, *rest: exchange.exchange_reports(report, rest[5]),
    reports.exchange_reports,
    lambda arguments: arguments["tokens_per_rank"] is None,
)
received_sizes = define_call(
    "received_sizes(Tensor splits, int experts, int align, bool pad_empty) -> (SymInt, SymInt)",
    exchange.received_sizes,
    reports.received_sizes,
)
start_exchange = define_ordered(
    f"start_exchange(Tensor x, str terms, {_ORDER}) -> Tensor",
    lambda x, *rest: exchange.ticket(x),
    transfer.start,
    _has_splits,
)
start_combine = define_ordered(
    f"start_combine(Tensor rows, Tensor? weights, Tensor row_of_route, Tensor route_of_row, str terms, {_ORDER})"
    " -> Tensor",
    lambda rows, *rest: exchange.ticket(rows),
    transfer.start_combine,
    _has_splits,
)
finish_exchange = define_ordered(
    f"finish_exchange(Tensor ticket, Tensor? after, int width, ScalarType dtype, {_ORDER}) -> Tensor",
    lambda ticket, after, width, dtype, slots, tokens, splits, received, back, *rest: exchange.arrival(
        ticket, slots, received, back, width, dtype
    ),
    transfer.finish,
    _has_splits,
)
plan_shuffle = define_ordered(
    f"plan_shuffle(Tensor splits, SymInt rows, SymInt out_rows, int align, bool pad_empty, str group) -> {_SHUFFLE}",
    lambda splits, rows, out_rows, align, pad_empty, group: exchange.plan_shuffle(
        splits, groups.resolve(group).size(), rows, out_rows
    ),
    shuffle.plan_shuffle,
)
plan_unshuffle = define_ordered(
    f"plan_unshuffle(Tensor splits, Tensor offsets, SymInt rows, SymInt out_rows, str group) -> {_SHUFFLE}",
    lambda splits, offsets, rows, out_rows, group: exchange.plan_shuffle(
        splits, groups.resolve(group).size(), out_rows, rows
    ),
    shuffle.plan_unshuffle,
)


def save_order(ctx: Any, order: tuple[Any, ...]) -> None:
    """Keep the arguments that describe an exchange."""
    # Not save_for_backward: under a checkpoint, unpacking them would start the recomputation, and its exchanges,
    # between this exchange's start and finish. They are small, and nothing mutates them.
    ctx.order = order


def opposite_order(ctx: Any) -> tuple[Any, ...]:
    """The saved exchange, in the other direction."""
    return (*ctx.order[:4], not ctx.order[4], *ctx.order[5:])


def _save_start(ctx: Any, output: Tensor, x: Tensor, terms: str, *order: Any) -> None:
    ctx.width, ctx.dtype = x.shape[1], x.dtype
    save_order(ctx, order)


def _start_backward(ctx: Any, ticket: Tensor) -> tuple[Tensor]:
    return (finish_exchange(ticket, None, ctx.width, ctx.dtype, *opposite_order(ctx)),)


def _save_combine(ctx: Any, output: Tensor, rows: Tensor, weights: Tensor | None, *rest: Any) -> None:
    save_gather_sum(ctx, output, rows, weights, *rest[:2])
    _save_start(ctx, output, rows, *rest[2:])


def _combine_backward(ctx: Any, ticket: Tensor) -> tuple[Tensor, Tensor | None]:
    return gather_sum_backward(ctx, *_start_backward(ctx, ticket))


def _save_finish(ctx: Any, output: Tensor, *inputs: Any) -> None:
    save_order(ctx, inputs[4:])


def _finish_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (start_exchange(grad, "", *opposite_order(ctx)),)


differentiate(start_exchange, _start_backward, _save_start)
differentiate(start_combine, _combine_backward, _save_combine)
differentiate(finish_exchange, _finish_backward, _save_finish)
