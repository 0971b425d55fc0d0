"""An exchange in two levels: along a *rail*, the ranks with one index in their nodes, and then inside each node.

The rank that takes a token off the rail is its *relay*. It sends the rows on as they are, and adds their partial sums.
The level inside a node blocks until it is done; the one between nodes is in flight from the start to the finish.
"""

import dataclasses

import torch
from torch import Tensor

from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.transport import groups, selection
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header
from ep_ops.lowering.transport.one_sided import pool
from ep_ops.lowering.transport.protocol import Arrival, Message, Sends, listed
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


def start(message: Message, exchange: Exchange, agreement: Agreement, hold: bool) -> Arrival:
    """Start both levels, each of which compares headers within its own group before its rows move.

    The whole group does so first, because a rank that has gone on to another call would never join a level's check.
    """
    with agreement.on_side_stream():
        agreement.check()
    rail, node, order = _levels(exchange, agreement.header, hold)
    if message.back:
        by_relay = dataclasses.replace(message, order=order[:, 1].contiguous())
        message = Message(selection.start(by_relay, node, exchange.transport)(), back=True)
    wait, back = selection.start(message, rail, "collective"), message.back

    def arrival() -> list[Tensor]:
        agreement.join()
        if back:
            return wait()
        arrived = Message(selection.start(Message(wait()), node, exchange.transport)())
        rows = torch.empty_like(arrived.like)
        arrived.gather(order[:, 0].contiguous(), 1, rows, exchange.backend)  # from the relays' order to the sources'
        return [rows]

    return arrival


def _levels(exchange: Exchange, header: Header, hold: bool) -> tuple[Sends, Sends, Tensor]:
    relay, order, backend = exchange.relay_send_of_token, exchange.relay_order, exchange.backend
    assert relay is not None and exchange.relay_token_of_send is not None and order is not None
    rail, node = (
        groups.resolve(level_name(exchange.group, each, exchange.ranks_per_node)) for each in ("rail", "node")
    )
    pool.of_group(node).limit = pool.of_group(groups.resolve(exchange.group)).limit
    first = exchange.send_of_token, exchange.token_of_send, listed(exchange.splits), relay.shape[0]
    second = relay, exchange.relay_token_of_send, listed(exchange.relay_splits), exchange.received
    on_rail, in_node = Agreement(rail, header, order), Agreement(node, header, order)
    return Sends(on_rail, *first, backend, hold), Sends(in_node, *second, backend), order
