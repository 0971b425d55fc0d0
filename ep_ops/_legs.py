"""Planning across ranks. Every token goes once to each rank that it chose, with its ids, and that rank plans for it.

A *draft* holds a routing that no other rank has heard of. It opens into *legs*, one for each chunk of the tokens. Once
a leg's ids have arrived, with the tokens or alone, it has its plan.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops._backend import current_backend
from ep_ops._exchange import send
from ep_ops._ops import exchange as exchange_ops
from ep_ops._ops import plan as plan_ops
from ep_ops._ops.rows import gather
from ep_ops._plan import Plan
from ep_ops.lowering import compat
from ep_ops.meta import checks, sizes
from ep_ops.meta.exchange import Exchange, Terms, level_name, pack_header


class Options(NamedTuple):
    """Those of ``make_plan``, and of ``ExpertParallel``."""

    num_experts: int
    align: int = 1
    pad_empty: bool = False
    capacity_factor: float | None = None
    max_tokens: int | None = None
    transport: str = "auto"
    ranks_per_node: int | None = None
    chunks: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Draft(Plan):
    """Of a plan's tensors it has only the shapes that a layer's checks read."""

    _group: str = ""
    _ids: Any = None
    _rank: int = 0
    _options: Any = None

    @staticmethod
    def of(ids: Tensor, group: Any, options: Options, layout: dict[str, Any]) -> "Draft":
        cells = ids.new_empty((options.num_experts // group.size(), group.size(), 0))
        own = {"_send_of_token": ids, "_ids": ids, "_rank": group.rank(), "_options": options}
        return Draft(cells, cells, ids, ids, group.group_name, cells, **own, **layout)


class Room(NamedTuple):
    """In bounded mode, the most that one rank sends another: routes, tokens, and tokens on the first level."""

    routes: int
    tokens: int
    first: int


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
    header = call_header(draft, "make_plan", {})
    (leg,), _ = open_legs(draft, header, alone=True)
    if leg.plan is not None:
        made = leg.plan
    else:
        parts, way = (leg.ids, None, None, None, None), ([False, False], True, False, *leg.exchange)
        handle = exchange_ops.start_tokens(*parts, header, *way, False, leg.report, *terms(draft))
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


def call_header(draft: Draft, call: str, fields: dict[str, object]) -> list[str]:
    options = draft._options
    shape = {"ranks_per_node": _shown(options.ranks_per_node), "chunks": _shown(options.chunks)}
    return pack_header(call, fields | {"transport": options.transport} | shape)


def _shown(value: object) -> object:
    return sizes.static(value) if isinstance(value, int) and not isinstance(value, bool) else repr(value)


def terms(draft: Draft) -> Terms:
    options = draft._options
    factor = None if options.capacity_factor is None else float(options.capacity_factor)
    return Terms(options.num_experts, factor, options.max_tokens)


def open_legs(draft: Draft, header: list[str], alone: bool = False) -> tuple[list[Leg], list[int] | None]:
    """The legs, and how many of the tokens each takes in turn. With None, each takes some routes of all of them.

    ``alone`` says that no tokens will take the ids along.
    """
    options, ids, ranks = draft._options, draft._ids, draft._ranks
    room, needed = _room(draft)
    if needed > sizes.MAX_ROWS or options.num_experts % ranks != 0 or not _fits(options, ranks):
        # Allocate nothing, but still report: the other ranks wait for that.
        _report(draft, _sends(draft, ids, 0, 0)[3], ids, header)
        checks.levels(options.chunks, options.ranks_per_node, ranks)
        checks.even_experts(options.num_experts, ranks)
        raise ValueError(
            f"max_tokens={options.max_tokens} with capacity_factor={options.capacity_factor} needs {needed} rows on "
            f"each of {ranks} ranks, but the limit is {sizes.MAX_ROWS}. Set max_tokens to the most tokens that one "
            "rank has in a call."
        )
    chunks, tokens = sizes.static(options.chunks), ids.shape[0]
    lengths = [tokens * (chunk + 1) // chunks - tokens * chunk // chunks for chunk in range(chunks)]
    pieces = [ids] if chunks == 1 else ids.split(lengths)
    if room is None:
        return [_dropless_leg(draft, piece, header, alone) for piece in pieces], lengths

    shifted, *sends, report, dropped = _sends(draft, ids, room.routes, room.tokens)
    if chunks == 1 and not _node_size(draft):
        return [_bounded_leg(draft, room, shifted, sends, None, report, dropped)], lengths
    identity, kept = _report(draft, report, ids, header)[2], shifted - 1  # the drops are now those of one flat exchange
    in_turn = room.first == options.max_tokens or chunks == 1
    pieces = ([kept] if chunks == 1 else kept.split(lengths)) if in_turn else _interleaved(draft, kept, room.first)
    first = sizes.cdiv(room.first, chunks)
    room, legs = Room(min(room.routes, first * sizes.static(ids.shape[1])), min(room.tokens, first), first), []
    for piece in pieces:
        if _node_size(draft):
            rows = _bounded_rows(draft, room)
            legs.append(_relayed(draft, piece + 1, identity, room, ranks * room.tokens, rows, dropped))
        else:
            shifted, *sends, _, _ = _sends(draft, piece, None, room.tokens)
            legs.append(_bounded_leg(draft, room, shifted, sends, identity, None, dropped))
    return legs, lengths if in_turn else None


def arrived(draft: Draft, leg: Leg, ids: Tensor, identity: Tensor | None = None) -> Plan:
    """The leg's plan, from the ids that came, and the ``identity`` that came if its report did."""
    options, exchange = draft._options, leg.exchange
    layout = options.num_experts, draft._rank, options.align, options.pad_empty, leg.rows, exchange.backend
    counts, offsets, row_of_route, route_of_row, recv_counts = plan_ops.plan_received(ids - 1, leg.source_ends, *layout)
    identity = exchange.identity if leg.report is None else identity
    planned = counts, offsets, row_of_route, route_of_row, exchange.group, recv_counts, leg.ids > 0, identity
    sends = exchange.transport, leg.dropped, exchange.send_of_token, exchange.token_of_send, exchange.splits
    relay = exchange.relay_send_of_token, exchange.relay_token_of_send, exchange.relay_splits, exchange.relay_order
    return Plan(*planned, *sends, draft._mesh, draft._placements, draft._all_tokens, exchange.ranks_per_node, *relay)


def _fits(options: Options, ranks: int) -> bool:
    try:
        checks.levels(options.chunks, options.ranks_per_node, ranks)
    except (TypeError, ValueError):
        return False
    return True


def _node_size(draft: Draft) -> int:
    """The ranks of a node, or zero if there is one level only."""
    size = sizes.static(draft._options.ranks_per_node or 1)
    return size if 1 < size < draft._ranks else 0


def _room(draft: Draft) -> tuple[Room | None, int]:
    """And the most rows that any tensor then has."""
    options, ranks, top_k = draft._options, draft._ranks, sizes.static(draft._ids.shape[1])
    if options.capacity_factor is None:
        return None, 0
    routes = sizes.route_capacity(float(options.capacity_factor), options.max_tokens, top_k, ranks)
    together = (_node_size(draft) if _fits(options, ranks) else 0) or 1
    room = Room(routes, *[sizes.token_capacity(n * routes, options.max_tokens) for n in (1, together)])
    return room, max(_bounded_rows(draft, room), ranks * room.tokens * top_k)  # a received token brings all its ids


def _bounded_rows(draft: Draft, room: Room) -> int:
    options, ranks = draft._options, draft._ranks
    return sizes.max_rows(ranks * room.routes, options.num_experts // ranks, options.align, options.pad_empty)


def _sends(draft: Draft, ids: Tensor, routes: int | None, tokens: int | None, together: int = 1) -> Any:
    """``plan_sends``, to ranks or to sets of ``together``."""
    targets = draft._ranks // together
    return plan_ops.plan_sends(ids, draft._options.num_experts, targets, draft._rank, routes, tokens, current_backend())


def _report(draft: Draft, report: Tensor, ids: Tensor, header: list[str]) -> Any:
    return exchange_ops.exchange_reports(report, ids, header, draft._group, *terms(draft))


def _dropless_leg(draft: Draft, ids: Tensor, header: list[str], alone: bool) -> Leg:
    options, way = draft._options, (draft._options.transport, current_backend())
    shifted, *sends, report, dropped = _sends(draft, ids, None, None)
    if alone and not _node_size(draft):
        results = exchange_ops.start_ids(report, shifted, header, draft._group, *sends, *way, *terms(draft))
    else:
        results = _report(draft, report, ids, header)
    source_ends, splits, identity, *handle = results
    received, rows = exchange_ops.received_sizes(splits, draft.offsets.shape[0], options.align, options.pad_empty)
    torch._check(rows % options.align == 0)
    checks.row_count("This rank's part of topk_ids", received * sizes.static(ids.shape[1]))
    if _node_size(draft):
        return _relayed(draft, shifted, identity, None, received, rows, dropped)
    exchange = Exchange(sends[0], sends[1], splits, received, draft._group, *way, identity)
    leg = Leg(exchange, None, shifted, None, source_ends, rows, dropped)
    if not handle:
        return leg
    came = exchange_ops.finish_exchange(handle[0], shifted.shape[1], shifted.dtype, False, *exchange)
    return Leg(exchange, arrived(draft, leg, came))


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
    return Leg(exchange, None, shifted, report, source_ends, _bounded_rows(draft, room), dropped)


def _interleaved(draft: Draft, ids: Tensor, first: int) -> list[Tensor]:
    """The routes in chunks that take turns at each destination's sends.

    A run of consecutive tokens may fill a destination's room alone, so each such chunk would have to send all of it.
    """
    together, chunks = _node_size(draft) or 1, sizes.static(draft._options.chunks)
    sends = _sends(draft, ids, None, first, together)[1].unsqueeze(1)
    target = (ids // (draft.offsets.shape[0] * together)).unsqueeze(2)
    turn = torch.where(sends // max(first, 1) == target, sends % max(first, 1), 0).sum(2) % chunks
    return [ids.masked_fill(turn != chunk, -1) for chunk in range(chunks)]


def _relayed(
    draft: Draft, shifted: Tensor, identity: Tensor, room: Room | None, received: int, rows: int, dropped: Tensor
) -> Leg:
    """A leg in two levels. Its ids go ahead, since a relay must plan before it can send the tokens on."""
    size, backend, top_k = _node_size(draft), current_backend(), sizes.static(shifted.shape[1])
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
    exchange = Exchange(*rail[:3], received, *way, size, *node[:3], order)
    leg = Leg(exchange, None, shifted, None, ends.long(), rows, dropped)
    return Leg(exchange, arrived(draft, leg, gather(by_relay, place, arrival, backend).narrow(1, 0, top_k)))
