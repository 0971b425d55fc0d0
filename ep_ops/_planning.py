"""``make_plan``: on one rank, across ranks, and from DTensor ids."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ep_ops._arguments import is_dtensor, process_group
from ep_ops._backend import current_backend
from ep_ops._exchange import send
from ep_ops._ops import exchange as exchange_ops
from ep_ops._ops import plan as plan_ops
from ep_ops._plan import Plan
from ep_ops.lowering import compat
from ep_ops.lowering.transport import check_transport
from ep_ops.meta import checks, sizes
from ep_ops.meta.exchange import Exchange


def make_plan(
    topk_ids: Tensor,
    num_experts: int,
    *,
    align: int = 1,
    pad_empty: bool = False,
    group: Any = None,
    capacity_factor: float | None = None,
    max_tokens: int | None = None,
    transport: str = "auto",
) -> Plan:
    """Sort the routes ``topk_ids [T, K]`` by local expert, then source rank, token and top-k position.

    Args:
        topk_ids: expert ids in any integer dtype; -1 is no route.
        num_experts: E, over all ranks.
        align: each group, and the number of rows, is a multiple of this.
        pad_empty: an empty group takes ``align`` rows instead of none.
        group: a process group or a 1-D ``DeviceMesh``. Rank r holds experts ``[r * e, (r + 1) * e)``.
        capacity_factor: with ``max_tokens``, selects bounded mode: static shapes, no host read, and a rank sends each
            rank at most ``ceil(capacity_factor * max_tokens * K / W)`` routes. Without it nothing is dropped.
        max_tokens: the most tokens on any rank, in bounded mode.
        transport: ``"collective"``, ``"one_sided"`` or ``"auto"``. The choice does not change the bits.
    """
    checks.routing(topk_ids, num_experts, align)
    checks.capacity(capacity_factor, max_tokens, group is not None or is_dtensor(topk_ids))
    check_transport(transport)
    if is_dtensor(topk_ids):
        from ep_ops import _dtensor

        group, exchanged, layout = _dtensor.token_layout(topk_ids, group)
        ids = topk_ids.to_local()  # type: ignore[attr-defined]
        if exchanged:
            plan = _exchange_plan(ids, num_experts, align, pad_empty, group, capacity_factor, max_tokens, transport)
        else:
            plan = _replicated_plan(ids, num_experts, align, pad_empty, group)
        return dataclasses.replace(plan, **layout)
    if group is not None:
        group = process_group(group)
        return _exchange_plan(topk_ids, num_experts, align, pad_empty, group, capacity_factor, max_tokens, transport)
    rows = checks.padded_rows("topk_ids", topk_ids.shape[0] * topk_ids.shape[1], num_experts, align, pad_empty)
    return Plan(*plan_ops.sorted_routes(topk_ids, num_experts, align, pad_empty, rows, current_backend()))


def _exchange_plan(
    ids: Tensor,
    num_experts: int,
    align: int,
    pad_empty: bool,
    group: Any,
    capacity_factor: float | None,
    max_tokens: int | None,
    transport: str,
) -> Plan:
    """Every token goes once to each rank that it chose, with its ids; that rank then plans for what it received."""
    backend, ranks, top_k = current_backend(), group.size(), sizes.static(ids.shape[1])
    routes_per_rank = tokens_per_rank = None
    rows = needed = 0
    if capacity_factor is not None and max_tokens is not None:
        capacity_factor = float(capacity_factor)
        routes_per_rank = sizes.route_capacity(capacity_factor, max_tokens, top_k, ranks)
        tokens_per_rank = sizes.token_capacity(routes_per_rank, max_tokens)
        rows = sizes.max_rows(ranks * routes_per_rank, num_experts // ranks, align, pad_empty)
        needed = max(rows, ranks * tokens_per_rank * top_k)  # a received token brings all its ids
        if needed > sizes.MAX_ROWS:  # allocate nothing, but still report: the other ranks wait for that
            routes_per_rank = tokens_per_rank = 0
    shifted_ids, send_of_token, token_of_send, report, dropped = plan_ops.plan_sends(
        ids, num_experts, ranks, routes_per_rank, tokens_per_rank, backend
    )
    source_ends, splits, identity = exchange_ops.exchange_reports(
        report, shifted_ids, num_experts, capacity_factor, max_tokens, tokens_per_rank, transport, group.group_name
    )
    checks.even_experts(num_experts, ranks)  # after the reports, so that one rank's odd count fails on all of them
    if tokens_per_rank is None:
        received, rows = exchange_ops.received_sizes(splits, num_experts // ranks, align, pad_empty)
        torch._check(rows % align == 0)
        checks.row_count("This rank's part of topk_ids", received * top_k)
    elif needed > sizes.MAX_ROWS:
        raise ValueError(
            f"max_tokens={max_tokens} with capacity_factor={capacity_factor} needs {needed} rows on each of {ranks} "
            f"ranks, but the limit is {sizes.MAX_ROWS}. Set max_tokens to the most tokens that one rank has in a call."
        )
    else:
        splits, received = None, ranks * tokens_per_rank
    exchange = Exchange(send_of_token, token_of_send, splits, received, group.group_name, transport, backend, identity)
    counts, offsets, row_of_route, route_of_row, recv_counts = plan_ops.plan_received(
        send(exchange, shifted_ids) - 1, source_ends, num_experts, group.rank(), align, pad_empty, rows, backend
    )
    if splits is not None and not torch.compiler.is_compiling():
        # Otherwise a compiled function that takes this plan would specialize on the first routing's sizes.
        compat.mark_rows_unbacked(row_of_route)
        compat.mark_rows_unbacked(route_of_row)
    return Plan(
        counts,
        offsets,
        row_of_route,
        route_of_row,
        _group=group.group_name,
        _recv_counts=recv_counts,
        _kept=shifted_ids > 0,
        _identity=identity,
        _transport=transport,
        _dropped=dropped,
        _send_of_token=send_of_token,
        _token_of_send=token_of_send,
        _splits=splits,
    )


def _replicated_plan(ids: Tensor, num_experts: int, align: int, pad_empty: bool, group: Any) -> Plan:
    """Every rank has all the tokens, and serves the routes to its own experts."""
    rank, ranks = group.rank(), group.size()
    checks.even_experts(num_experts, ranks)
    source_ends = (torch.arange(ranks, device=ids.device) >= rank) * ids.shape[0]
    rows = checks.padded_rows("topk_ids", ids.shape[0] * ids.shape[1], num_experts // ranks, align, pad_empty)
    counts, offsets, row_of_route, route_of_row, recv_counts = plan_ops.plan_received(
        ids, source_ends, num_experts, rank, align, pad_empty, rows, current_backend()
    )
    kept, identity = ids.long() >= 0, ids.int() + 1
    return Plan(counts, offsets, row_of_route, route_of_row, group.group_name, recv_counts, kept, identity)
