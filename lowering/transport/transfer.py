"""One exchange of tokens, from its start to its finish, whatever transport carries it.

A transport is a module with two functions. ``send`` takes ``[T, D]`` to the experts' ranks; ``send_back`` takes partial
sums home and adds them there. Each starts the exchange, and returns the function that waits for it. Neither reads its
input after it returns.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops.lowering.transport import agreement, collective, groups, one_sided, partials, pools
from ep_ops.lowering.transport.memory import AcrossHosts, Unavailable
from ep_ops.lowering.transport.order import SendOrder
from ep_ops.lowering.transport.partials import Partials

Arrival = Callable[[], Tensor]

# Keyed by the ticket's storage, which outlives the views that autograd and Inductor make of it. An exchange that is
# never finished, as when a checkpoint stops its recomputation early, goes away with its ticket.
_in_flight: "weakref.WeakKeyDictionary[torch.UntypedStorage, Arrival]" = weakref.WeakKeyDictionary()


def start(x: Tensor, terms: str, *described: Any) -> Tensor:
    """Start an exchange and return its ticket. Empty ``terms`` mean that an earlier exchange has vouched for it."""
    order, back, transport = _parse(*described)
    return _start(partials.copied(x) if back else x, terms, order, transport)


def start_combine(
    rows: Tensor, weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor, terms: str, *described: Any
) -> Tensor:
    """As :func:`start` on the way back, of ``gather_sum(rows, weights, row_of_route, route_of_row)``."""
    order, back, transport = _parse(*described)
    assert back
    return _start(partials.summed(rows, weights, row_of_route, route_of_row, order.backend), terms, order, transport)


def _parse(
    slot_of_token: Tensor,
    token_of_slot: Tensor,
    splits: Tensor | None,
    received: int,
    back: bool,
    group_name: str,
    transport: str,
    backend: str,
) -> tuple[SendOrder, bool, str]:
    order = SendOrder(groups.resolve(group_name), slot_of_token, token_of_slot, splits, received, backend)
    return order, back, transport


def _start(load: Tensor | Partials, terms: str, order: SendOrder, transport: str) -> Tensor:
    like = load.like if isinstance(load, Partials) else load
    if terms:
        terms = f"{terms}; the width={like.shape[1]}; the dtype={like.dtype}; transport={transport}"
        # A GPU reads the verdict only in dropless mode and only for new terms, so steady steps never wait for it.
        read = order.splits is not None and agreement.is_new(order.group, terms)
        agreement.agree(order.group, terms, like, read=read)
    ticket = like.new_ones((), dtype=torch.float32)
    _in_flight[ticket.untyped_storage()] = _carry(load, like, order, transport)
    return ticket


def _carry(load: Tensor | Partials, like: Tensor, order: SendOrder, transport: str) -> Arrival:
    """Every rank takes the same branch: each condition is one that the ranks have agreed on."""
    wanted = transport == "one_sided" or (transport == "auto" and like.device.type == "cpu")
    if wanted and like.shape[1] > 0 and not groups.is_pretended(order.group):  # otherwise no data moves
        try:
            return one_sided.send_back(load, order) if isinstance(load, Partials) else one_sided.send(load, order)
        except Unavailable as error:
            if transport != "auto":
                message = f"transport='one_sided' cannot run: {error}. transport='collective' needs no such buffers."
                raise RuntimeError(message) from None
            if not isinstance(error, AcrossHosts):
                _warn_once(order, str(error))
    return collective.send_back(load, order) if isinstance(load, Partials) else collective.send(load, order)


def _warn_once(order: SendOrder, reason: str) -> None:
    # The reason holds a size that changes with every routing, so Python's own filter would not see the repeats.
    state = pools.of_group(order.group)
    if not state.warned:
        state.warned = True
        warnings.warn(f"ep_ops falls back to the slower collective transport: {reason}.", stacklevel=1)


def finish(ticket: Tensor, *described_again: object) -> Tensor:
    """Wait for an exchange. The other arguments serve the fake implementation and autograd."""
    arrival = _in_flight.pop(ticket.untyped_storage(), None)
    if arrival is None:
        raise RuntimeError(
            "An ep_ops exchange was finished without being started. A selective checkpoint policy must treat "
            "ep_ops.start_exchange, start_combine and finish_exchange alike, and no CUDA graph may end between them."
        )
    return arrival()
