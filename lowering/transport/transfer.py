"""One exchange of tokens, from its start to its finish, whatever transport carries it."""

import dataclasses
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering.transport import agreement, collective, groups
from ep_ops.lowering.transport.order import SendOrder

Arrival = Callable[[], Tensor]


@dataclasses.dataclass(frozen=True)
class Transport:
    """``send`` takes ``[T, D]`` to the experts' ranks; ``send_back`` takes ``[N, D]`` home and sums it there.

    Each starts the exchange, and returns the function that waits for it. Neither reads its input after it returns.
    """

    send: Callable[[Tensor, SendOrder], Arrival]
    send_back: Callable[[Tensor, SendOrder], Arrival]


TRANSPORTS = {"collective": Transport(collective.send, collective.send_back)}

# Keyed by the ticket's storage, which outlives the views that autograd and Inductor make of it. An exchange that is
# never finished, as when a checkpoint stops its recomputation early, goes away with its ticket.
_in_flight: "weakref.WeakKeyDictionary[torch.UntypedStorage, Arrival]" = weakref.WeakKeyDictionary()


def choose_transport(transport: str, group: "dist.ProcessGroup", device: torch.device) -> Transport:
    return TRANSPORTS["collective" if transport == "auto" else transport]


def start(
    x: Tensor,
    terms: str,
    slot_of_token: Tensor,
    token_of_slot: Tensor,
    splits: Tensor | None,
    received: int,
    back: bool,
    group_name: str,
    transport: str,
    backend: str,
) -> Tensor:
    """Start an exchange and return its ticket. Empty ``terms`` mean that an earlier exchange has vouched for it."""
    group = groups.resolve(group_name)
    if terms:
        terms = f"{terms}; the width={x.shape[1]}; the dtype={x.dtype}"
        # A GPU reads the verdict only in dropless mode and only for new terms, so steady steps never wait for it.
        agreement.agree(group, terms, x, read=splits is not None and agreement.is_new(group, terms))
    order = SendOrder(group, slot_of_token, token_of_slot, splits, received, backend)
    carrier = choose_transport(transport, group, x.device)
    ticket = x.new_ones((), dtype=torch.float32)
    _in_flight[ticket.untyped_storage()] = (carrier.send_back if back else carrier.send)(x, order)
    return ticket


def finish(ticket: Tensor, *described_again: object) -> Tensor:
    """Wait for an exchange. The other arguments serve the fake implementation and autograd."""
    arrival = _in_flight.pop(ticket.untyped_storage(), None)
    if arrival is None:
        raise RuntimeError(
            "An ep_ops exchange was finished without being started. A selective checkpoint policy must treat "
            "ep_ops.start_exchange and ep_ops.finish_exchange alike, and no CUDA graph may end between them."
        )
    return arrival()
