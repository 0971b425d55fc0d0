"""Planning across ranks. Every token goes once to each rank that it chose, with its ids, and that rank plans for it.

A draft opens into *legs*, one for each chunk of the tokens. Once a leg's ids have arrived, with the tokens or alone, it
has its plan.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops._backend import current_backend
from ep_ops._distributed.collectives import send
from ep_ops._distributed.deferred import Draft, Options, Room
from ep_ops._ops import exchange as exchange_ops
from ep_ops._ops import plan as plan_ops
from ep_ops._ops.rows import gather
from ep_ops._plan import Plan
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.transport import levels
from ep_ops.meta import checks, sizes
from ep_ops.meta.exchange import Exchange, level_name, pack_header


class Leg(NamedTuple):
    """One chunk's exchange, with its ``plan``, or else with the ids and perhaps the report that are still to travel."""

    exchange: Exchange
    plan: Plan | None = None
    ids: Any = None  # plus one, so that zeros are no route
    report: Tensor | None = None
    source_ends: Any = None
    rows: int = 0
    dropped: Tensor | None = None


def settle(plan: Plan) -> Plan:
    """A draft's plan, in one chunk."""
    if not isinstance(plan, Draft):
        return plan
    draft = dataclasses.replace(plan, _options=Options(*plan._options[:-1]))
    header = draft.header("make_plan", {})
    (leg,), _ = open_legs(draft, header)
    if leg.plan is not None:
        made = leg.plan
    elif leg.report is None:
        made = arrived(draft, leg, send(leg.exchange, leg.ids))
    else:
        parts, frozen = (leg.ids, None, None, None, None), [False, False]
        handle = exchange_ops.start_tokens(*parts, header, frozen, False, *leg.exchange, *report_of(draft, leg))
        way = frozen, True, False, *leg.exchange
        results = exchange_ops.finish_tokens(handle, *exchange_ops.describe(parts), *way)
        made = arrived(draft, leg, results[0], results[-1])
    if made._splits is not None and not torch.compiler.is_compiling():
        # Otherwise a compiled function that takes this plan would specialize on the first routing's sizes.
        relay = made._relay_send_of_token, made._relay_token_of_send, made._relay_order
        for tensor in (made._row_of_route, made._route_of_row, *relay):
            if tensor is not None:
                compat.mark_rows_unbacked(tensor)
    return made


def unchunked(plan: Plan, obstacle: str) -> Plan:
    """A draft's plan, for a caller that cannot use ``fused_moe``."""
    if isinstance(plan, Draft) and plan._options.chunks != 1:
        raise ValueError(f"chunks={plan._options.chunks} pipelines the fused layer, but {obstacle}. Leave out chunks.")
    return settle(plan)


def open_legs(draft: Draft, header: list[str]) -> tuple[list[Leg], list[int] | None]:
    """The legs, and how many of the tokens each takes in turn. With None, each takes some routes of all of them."""
    options, ids, ranks = draft._options, draft._ids, draft._ranks
    if (problem := draft.problem()) is not None:
        # Allocate nothing, but still report: the other ranks wait for that.
        _report(draft, _sends(draft, ids, 0, 0)[3], ids, header)
        raise problem
    if draft.node_size():
        levels.set_up(draft._group, draft.node_size())
    room = draft.room()
    chunks, tokens = sizes.static(options.chunks), ids.shape[0]
    lengths = [tokens * (chunk + 1) // chunks - tokens * chunk // chunks for chunk in range(chunks)]
    pieces = [ids] if chunks == 1 else ids.split(lengths)
    if room is None:
        return [_dropless_leg(draft, piece, header) for piece in pieces], lengths

    shifted, *sends, report, dropped = _sends(draft, ids, room.routes, room.tokens)
    if chunks == 1 and not draft.node_size():
        return [_bounded_leg(draft, room, shifted, sends, None, report, dropped)], lengths
    identity, kept = _report(draft, report, ids, header)[2], shifted - 1  # the drops are now those of one flat exchange
    in_turn = room.first == options.max_tokens or chunks == 1
    pieces = ([kept] if chunks == 1 else kept.split(lengths)) if in_turn else _interleaved(draft, kept, room.first)
    first = sizes.cdiv(room.first, chunks)
    room, legs = Room(min(room.routes, first * sizes.static(ids.shape[1])), min(room.tokens, first), first), []
    for piece in pieces:
        if draft.node_size():
            rows = draft.rows(room)
            legs.append(_relayed(draft, piece + 1, identity, room, ranks * room.tokens, rows, dropped))
        else:
            shifted, *sends, _, _ = _sends(draft, piece, None, room.tokens)
            legs.append(_bounded_leg(draft, room, shifted, sends, identity, None, dropped))
    return legs, lengths if in_turn else None


def report_of(draft: Draft, leg: Leg) -> tuple[Any, ...]:
    """The last arguments of the leg's ``start_tokens``, if its report is still to travel."""
    return () if leg.report is None else (False, leg.report, *draft.terms(), draft._layer)


def arrived(draft: Draft, leg: Leg, ids: Tensor, identity: Tensor | None = None) -> Plan:
    """The leg's plan, from the ids that came, and the ``identity`` that came if its report did."""
    options, exchange = draft._options, leg.exchange
    sorting = options.num_experts, draft._rank, options.align, options.pad_empty, leg.rows, exchange.backend
    counts, offsets, row_of_route, route_of_row, recv_counts = plan_ops.plan_received(
        ids - 1, leg.source_ends, *sorting
    )
    identity = exchange.identity if leg.report is None else identity
    planned = counts, offsets, row_of_route, route_of_row, exchange.group, recv_counts, leg.ids > 0, identity
    sends = exchange.transport, leg.dropped, exchange.send_of_token, exchange.token_of_send, exchange.splits
    relay = exchange.relay_send_of_token, exchange.relay_token_of_send, exchange.relay_splits, exchange.relay_order
    layout = draft._mesh, draft._placements, draft._all_tokens
    return Plan(*planned, *sends, *layout, exchange.ranks_per_node, *relay, draft._layer)


def _sends(draft: Draft, ids: Tensor, routes: int | None, tokens: int | None, together: int = 1) -> Any:
    """``plan_sends``, to ranks or to sets of ``together``."""
    targets = draft._ranks // together
    return plan_ops.plan_sends(ids, draft._options.num_experts, targets, draft._rank, routes, tokens, current_backend())


def _report(draft: Draft, report: Tensor, ids: Tensor, header: list[str]) -> Any:
    return exchange_ops.exchange_reports(report, ids, header, draft._group, *draft.terms(), draft._layer)


def _dropless_leg(draft: Draft, ids: Tensor, header: list[str]) -> Leg:
    options, way = draft._options, (draft._options.transport, current_backend())
    shifted, *sends, report, dropped = _sends(draft, ids, None, None)
    source_ends, splits, identity = _report(draft, report, ids, header)
    received, rows = exchange_ops.received_sizes(splits, draft.offsets.shape[0], options.align, options.pad_empty)
    torch._check(rows % options.align == 0)
    checks.row_count("This rank's part of topk_ids", received * sizes.static(ids.shape[1]))
    if draft.node_size():
        return _relayed(draft, shifted, identity, None, received, rows, dropped)
    exchange = Exchange(sends[0], sends[1], splits, received, draft._group, *way, identity)
    return Leg(exchange, None, shifted, None, source_ends, rows, dropped)


def _bounded_leg(
    draft: Draft,
    room: Room,
    shifted: Tensor,
    sends: list[Tensor],
    identity: Tensor | None,
    report: Tensor | None,
    dropped: Tensor,
) -> Leg:
    way = draft._group, draft._options.transport, current_backend(), identity
    source_ends = torch.arange(1, draft._ranks + 1, device=shifted.device) * room.tokens
    exchange = Exchange(sends[0], sends[1], None, draft._ranks * room.tokens, *way)
    return Leg(exchange, None, shifted, report, source_ends, draft.rows(room), dropped)


def _interleaved(draft: Draft, ids: Tensor, first: int) -> list[Tensor]:
    """The routes in chunks that take turns at each destination's sends.

    A run of consecutive tokens may fill a destination's room alone, so each such chunk would have to send all of it.
    """
    together, chunks = draft.node_size() or 1, sizes.static(draft._options.chunks)
    sends = _sends(draft, ids, None, first, together)[1].unsqueeze(1)
    target = (ids // (draft.offsets.shape[0] * together)).unsqueeze(2)
    turn = torch.where(sends // max(first, 1) == target, sends % max(first, 1), 0).sum(2) % chunks
    return [torch.where(turn == chunk, ids, -1) for chunk in range(chunks)]


def _relayed(
    draft: Draft, shifted: Tensor, identity: Tensor, room: Room | None, received: int, rows: int, dropped: Tensor
) -> Leg:
    """A leg in two levels. Its ids go ahead, since a relay must plan before it can send the tokens on."""
    size, backend, top_k = draft.node_size(), current_backend(), sizes.static(shifted.shape[1])
    nodes, experts = draft._ranks // size, draft.offsets.shape[0] * size

    def level(name: str, ids: Tensor, count: int, targets: int, tokens: int | None, transport: str) -> Exchange:
        group, splits = level_name(draft._group, name, size), None
        _, sends, inverse, report, _ = plan_ops.plan_sends(ids, count, targets, 0, None, tokens, backend)
        if tokens is None:
            _, splits, _ = exchange_ops.exchange_reports(
                report, ids, pack_header(f"planning a {name}", {}), group, count
            )
            arriving, _ = exchange_ops.received_sizes(splits, 1, 1, False)
        else:
            arriving = targets * tokens
        return Exchange(sends, inverse, splits, arriving, group, transport, backend, identity)

    rail = level("rail", shifted - 1, experts * nodes, nodes, None if room is None else room.first, "collective")
    relayed = send(rail, F.pad(shifted, (0, 1), value=draft._rank + 1))  # with their source
    local = relayed.narrow(1, 0, top_k) - (1 + draft._rank // size * experts)
    local = local.masked_fill((local < 0) | (local >= experts), -1)
    node = level("node", local, experts, size, None if room is None else nodes * room.tokens, draft._options.transport)
    by_relay = send(Exchange(*node[:3], received, node.group, node.transport, backend, identity), relayed)
    source = by_relay.narrow(1, top_k, 1) - 1
    _, ends, place, arrival = plan_ops.sort_routes(source, draft._ranks, 1, False, received, backend)
    order = torch.stack([arrival, place.squeeze(1)], 1)
    way = draft._group, draft._options.transport, backend, identity
    relay = node.send_of_token, node.token_of_send, node.splits, order
    exchange = Exchange(rail.send_of_token, rail.token_of_send, rail.splits, received, *way, size, *relay)
    leg = Leg(exchange, None, shifted, None, ends.long(), rows, dropped)
    return Leg(exchange, arrived(draft, leg, gather(by_relay, place, arrival, backend).narrow(1, 0, top_k)))
