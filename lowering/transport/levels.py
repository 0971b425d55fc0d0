"""An exchange in two levels: along a *rail*, the ranks with one index in their nodes, and then inside each node.

The rank that takes a token off the rail is its *relay*. It sends the rows on as they are, and adds their partial sums.
The level inside a node runs in line; the one between nodes is in flight from the start to the finish.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.transport import carriers, groups
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header
from ep_ops.lowering.transport.one_sided import pool
from ep_ops.lowering.transport.protocol import Message, Partials, Sends
from ep_ops.lowering.transport.streams import SideWork
from ep_ops.meta.exchange import Exchange, level_name


@compat.called_while_tracing
def set_up(group_name: str, ranks_per_node: int) -> None:
    """Make the process groups of both levels, unless they exist. All ranks call this together."""
    group = groups.resolve(group_name)
    two_levels = 1 < ranks_per_node < group.size() and group.size() % ranks_per_node == 0
    if not two_levels or level_name(group_name, "node", ranks_per_node) in groups.levels(group):
        return
    with compat.outside_tracing():
        if groups.moves_data(group):  # ranks that made different groups would wait for each other until the timeout
            like = torch.empty(0, device=groups.control_device(group))
            Agreement(group, Header.of(f"the set-up of ranks_per_node={ranks_per_node}", {}), like, read=True).check()
        groups.make_levels(group, ranks_per_node)


def start(cargo: Message | Partials, exchange: Exchange, agreement: Agreement, hold: bool) -> Callable[[], Any]:
    """Each level compares headers before its own payload. Only the whole group's meets a rank wherever that is."""
    side, header = SideWork(agreement.group), agreement.header
    with side.reading(agreement.message):
        agreement.check()
    wait = (
        _send_back(cargo, exchange, header, hold)
        if isinstance(cargo, Partials)
        else _send(cargo, exchange, header, hold)
    )

    def arrival() -> Any:
        side.join()
        return wait()

    return arrival


def _send(load: Message, exchange: Exchange, header: Header, hold: bool) -> Callable[[], Tensor]:
    rail, node, order = _levels(exchange, header, hold)
    relayed = carriers.start(load, rail, "collective")

    def arrival() -> Tensor:
        arrived = Message([carriers.start(Message([relayed()]), node, exchange.transport)()])
        # They came by relay. The plan has them by source, as with one level.
        rows = torch.empty_like(arrived.like)
        arrived.gather(order[:, 0].contiguous(), 1, rows, exchange.backend)
        return rows

    return arrival


def _send_back(partials: Partials, exchange: Exchange, header: Header, hold: bool) -> Callable[[], list[Tensor]]:
    rail, node, order = _levels(exchange, header, hold)
    sums = carriers.start(partials._replace(order=order[:, 1].contiguous()), node, exchange.transport)()
    arrival: Callable[[], list[Tensor]] = carriers.start(Partials(Message(sums), exchange.backend), rail, "collective")
    return arrival


def _levels(exchange: Exchange, header: Header, hold: bool) -> tuple[Sends, Sends, Tensor]:
    relay, order, backend = exchange.relay_send_of_token, exchange.relay_order, exchange.backend
    assert relay is not None and exchange.relay_token_of_send is not None and order is not None
    rail, node = (
        groups.resolve(level_name(exchange.group, each, exchange.ranks_per_node)) for each in ("rail", "node")
    )
    pool.of_group(node).limit = pool.of_group(groups.resolve(exchange.group)).limit
    first = exchange.send_of_token, exchange.token_of_send, carriers.listed(exchange.splits), relay.shape[0]
    second = relay, exchange.relay_token_of_send, carriers.listed(exchange.relay_splits), exchange.received
    on_rail, in_node = Agreement(rail, header, order), Agreement(node, header, order)
    return Sends(on_rail, *first, backend, hold), Sends(in_node, *second, backend), order
