"""Cuts a deferred plan into chunks, and works out each one's exchange: dropless or bounded, in one level or two."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops._backend import current_backend
from ep_ops._distributed.deferred import Capacity, DeferredPlan
from ep_ops._distributed.exchange import send
from ep_ops._ops import plan as plan_ops
from ep_ops._ops.collectives import exchange_reports, received_sizes
from ep_ops._ops.rows import gather
from ep_ops._plan import Plan
from ep_ops.lowering.transport import levels
from ep_ops.meta import checks, sizes
from ep_ops.meta.exchange import Exchange, Report, level_name, pack_header


class Sends(NamedTuple):
    """The results of the op ``plan_sends``."""

    ids: Tensor  # the kept ids plus one, so that the zeros in an unused row of a buffer are no route
    send_of_token: Tensor
    token_of_send: Tensor
    report: Tensor
    dropped: Tensor


class PendingPlan(NamedTuple):
    """What a chunk's plan is made of, but for the ids that the other ranks have yet to send."""

    deferred: DeferredPlan
    ids: Tensor  # as in Sends
    source_ends: Tensor  # [W], where each rank's tokens will end among the received ones
    rows: int  # R
    dropped: Tensor
    report: Report | None = None  # if that has yet to travel too

    def complete(self, exchange: Exchange, ids: Tensor, identity: Tensor | None = None) -> Plan:
        """The plan, from the ``ids`` that arrived, and the ``identity`` that arrived if the report did."""
        deferred, options = self.deferred, self.deferred.options
        sorting = options.num_experts, deferred.rank, options.align, options.pad_empty, self.rows, exchange.backend
        *routes, recv_counts = plan_ops.plan_received(ids - 1, self.source_ends, *sorting)
        return Plan(
            *routes,
            _recv_counts=recv_counts,
            _kept=self.ids > 0,
            _identity=exchange.identity if self.report is None else identity,
            _dropped=self.dropped,
            **(Plan._fields_of(exchange) | deferred._base_fields()),
        )


class Chunk(NamedTuple):
    """The exchange of one chunk of the tokens, and its plan."""

    exchange: Exchange
    plan: Plan | PendingPlan


def open_chunks(deferred: DeferredPlan, header: list[str]) -> tuple[list[Chunk], list[int] | None]:
    """The chunks, and how many consecutive tokens each takes. With None, each takes some routes of all the tokens."""
    ids, count = deferred.ids, sizes.static(deferred.options.chunks)
    if (problem := deferred.problem()) is not None:
        # Allocate nothing, but still report: the other ranks wait for that.
        _exchange_reports(deferred, _plan_sends(deferred, ids, 0, 0), header)
        raise problem
    if deferred.node_size():
        levels.set_up(deferred._group, deferred.node_size())
    lengths = [ids.shape[0] * (i + 1) // count - ids.shape[0] * i // count for i in range(count)]
    capacity = deferred.capacity()
    if capacity is None:
        return [_dropless_chunk(deferred, piece, header) for piece in _split(ids, lengths)], lengths

    sends = _plan_sends(deferred, ids, capacity.routes, capacity.tokens)
    if count == 1 and not deferred.node_size():  # the report then travels with the tokens
        return [_bounded_chunk(deferred, capacity, sends, sends.dropped, None)], lengths
    # Routes are dropped before they are cut into chunks and levels, so that those options never change the result.
    _, _, identity = _exchange_reports(deferred, sends, header)
    kept = sends.ids - 1
    consecutive = capacity.first_level == deferred.options.max_tokens or count == 1
    pieces = _split(kept, lengths) if consecutive else _interleave(deferred, kept, capacity.first_level)
    capacity = capacity.of_chunk(count, sizes.static(ids.shape[1]))
    chunks = []
    for piece in pieces:
        if deferred.node_size():
            received, rows = deferred._ranks * capacity.tokens, deferred.rows(capacity)
            chunks.append(_two_level_chunk(deferred, piece + 1, identity, capacity, received, rows, sends.dropped))
        else:
            own = _plan_sends(deferred, piece, None, capacity.tokens)
            chunks.append(_bounded_chunk(deferred, capacity, own, sends.dropped, identity))
    return chunks, lengths if consecutive else None


def _dropless_chunk(deferred: DeferredPlan, ids: Tensor, header: list[str]) -> Chunk:
    """The reports say how much each rank receives. Reading them is dropless mode's one wait for the device."""
    options, sends = deferred.options, _plan_sends(deferred, ids, None, None)
    source_ends, splits, identity = _exchange_reports(deferred, sends, header)
    received, rows = received_sizes(splits, deferred._local_experts, options.align, options.pad_empty)
    torch._check(rows % options.align == 0)
    checks.row_count("This rank's part of topk_ids", received * sizes.static(ids.shape[1]))
    if deferred.node_size():
        return _two_level_chunk(deferred, sends.ids, identity, None, received, rows, sends.dropped)
    exchange = _exchange(sends, splits, received, deferred._group, options.transport, identity)
    return Chunk(exchange, PendingPlan(deferred, sends.ids, source_ends, rows, sends.dropped))


def _bounded_chunk(
    deferred: DeferredPlan, capacity: Capacity, sends: Sends, dropped: Tensor, identity: Tensor | None
) -> Chunk:
    """Every rank sends every rank ``capacity.tokens`` rows. Without an ``identity``, the report has yet to travel."""
    received, report = deferred._ranks * capacity.tokens, deferred.report(sends.report) if identity is None else None
    source_ends = torch.arange(1, deferred._ranks + 1, device=sends.ids.device) * capacity.tokens
    exchange = _exchange(sends, None, received, deferred._group, deferred.options.transport, identity)
    return Chunk(exchange, PendingPlan(deferred, sends.ids, source_ends, deferred.rows(capacity), dropped, report))


def _two_level_chunk(
    deferred: DeferredPlan,
    ids: Tensor,
    identity: Tensor,
    capacity: Capacity | None,
    received: int,
    rows: int,
    dropped: Tensor,
) -> Chunk:
    """A token crosses once to each node that it chose, where a relay passes it on. ``ids`` are as in :class:`Sends`.

    The ids travel ahead of the tokens, since a relay must plan before it can pass anything on.
    """
    size, top_k, transport = deferred.node_size(), sizes.static(ids.shape[1]), deferred.options.transport
    nodes, node_experts, backend = deferred._ranks // size, deferred._local_experts * size, current_backend()

    def plan_level(
        name: str, ids: Tensor, experts: int, targets: int, limit: int | None
    ) -> tuple[Sends, Tensor | None, int]:
        sends = Sends(*plan_ops.plan_sends(ids, experts, targets, 0, None, limit, backend))
        if limit is not None:
            return sends, None, targets * limit
        header, group = pack_header(f"planning a {name}", {}), level_name(deferred._group, name, size)
        _, splits, _ = exchange_reports(ids, header, group, *Report(sends.report, experts))
        arriving, _ = received_sizes(splits, 1, 1, False)
        return sends, splits, arriving

    # First to the relays. Each token takes along the rank that it comes from.
    limit = None if capacity is None else capacity.first_level
    rail, rail_splits, at_relay = plan_level("rail", ids - 1, node_experts * nodes, nodes, limit)
    first = _exchange(rail, rail_splits, at_relay, level_name(deferred._group, "rail", size), "collective", identity)
    relayed = send(first, F.pad(ids, (0, 1), value=deferred.rank + 1))

    # Then to the ranks of the relay's node.
    local = relayed.narrow(1, 0, top_k) - (1 + deferred.rank // size * node_experts)
    local = local.masked_fill((local < 0) | (local >= node_experts), -1)
    limit = None if capacity is None else nodes * capacity.tokens
    node, node_splits, _ = plan_level("node", local, node_experts, size, limit)
    second = _exchange(node, node_splits, received, level_name(deferred._group, "node", size), transport, identity)
    by_relay = send(second, relayed)

    # They have arrived sorted by relay. The plan has them by source, as with one level, so that results are the same.
    source = by_relay.narrow(1, top_k, 1) - 1
    _, source_ends, place, arrival = plan_ops.sort_routes(source, deferred._ranks, 1, False, received, backend)
    order = torch.stack([arrival, place.squeeze(1)], 1)
    to_relay = rail.send_of_token, rail.token_of_send, rail_splits
    from_relay = node.send_of_token, node.token_of_send, node_splits, order
    exchange = Exchange(*to_relay, received, deferred._group, transport, backend, identity, size, *from_relay)
    by_source = gather(by_relay, place, arrival, backend).narrow(1, 0, top_k)
    return Chunk(exchange, PendingPlan(deferred, ids, source_ends.long(), rows, dropped).complete(exchange, by_source))


def _split(ids: Tensor, lengths: list[int]) -> list[Tensor]:
    return [ids] if len(lengths) == 1 else list(ids.split(lengths))


def _interleave(deferred: DeferredPlan, ids: Tensor, limit: int) -> list[Tensor]:
    """The routes in chunks that take turns at the ``limit`` sends to each destination.

    A run of consecutive tokens may use up a destination's capacity alone, so each such chunk would need all of it.
    """
    node_size, count = deferred.node_size() or 1, sizes.static(deferred.options.chunks)
    sends = _plan_sends(deferred, ids, None, limit, node_size).send_of_token.unsqueeze(1)
    target = (ids // (deferred._local_experts * node_size)).unsqueeze(2)
    turn = torch.where(sends // max(limit, 1) == target, sends % max(limit, 1), 0).sum(2) % count
    return [torch.where(turn == chunk, ids, -1) for chunk in range(count)]


def _plan_sends(
    deferred: DeferredPlan, ids: Tensor, routes: int | None, tokens: int | None, together: int = 1
) -> Sends:
    """With at most that many ``routes`` and ``tokens`` to each rank, or to each set of ``together`` ranks."""
    experts, targets = deferred.options.num_experts, deferred._ranks // together
    return Sends(*plan_ops.plan_sends(ids, experts, targets, deferred.rank, routes, tokens, current_backend()))


def _exchange_reports(deferred: DeferredPlan, sends: Sends, header: list[str]) -> tuple[Tensor, Tensor, Tensor]:
    return exchange_reports(sends.ids, header, deferred._group, *deferred.report(sends.report))


def _exchange(
    sends: Sends, splits: Tensor | None, received: int, group: str, transport: str, identity: Tensor | None
) -> Exchange:
    indices = sends.send_of_token, sends.token_of_send
    return Exchange(*indices, splits, received, group, transport, current_backend(), identity)
