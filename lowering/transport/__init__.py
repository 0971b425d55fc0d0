"""How tokens cross ranks: one exchange from its start to its finish.

``start`` compares a header with the other ranks (``agreement``, ``header``), and hands the rows to a transport
(``selection``): ``collective`` or ``one_sided``, in one level or in two (``levels``). To add a transport, write a
``protocol.Transport`` and list it in ``selection``.

- An op that communicates is opaque and ordered. Otherwise Inductor deletes the exchanges of a rank with no tokens, or
  orders them differently on different ranks, and gradients are silently wrong. ``aot_eager`` hides this.
- No such op has a data-dependent size, which crashes Inductor. A pure op reads the sizes from the host's splits.
- The splits stay in one tensor, so the graph does not grow with the ranks.
- A handle tensor joins a start to its finish, so that other work fits between them. Tokens, ids, routing weights and
  scales share a row of bytes.
- There is one protocol: gloo and NCCL get the same calls. A header of fixed size goes before each payload, so a forward
  pass of ``nn.Experts`` takes 4 collectives if bounded and 5 if dropless.
"""

import weakref

import torch
from torch import Tensor

from ep_ops.lowering.transport import groups, levels, selection
from ep_ops.lowering.transport.agreement import Agreement, ReportAgreement
from ep_ops.lowering.transport.header import Header
from ep_ops.lowering.transport.protocol import Arrival, Message, Sends, listed
from ep_ops.lowering.transport.selection import TRANSPORTS
from ep_ops.meta import wire
from ep_ops.meta.exchange import Exchange

# Keyed by the handle's storage, which outlives the views that autograd and Inductor make of it. An exchange that is
# never finished, as when a checkpoint stops its recomputation early, goes away with its handle.
_in_flight: "weakref.WeakKeyDictionary[torch.UntypedStorage, Arrival]" = weakref.WeakKeyDictionary()


def names() -> tuple[str, ...]:
    return ("auto", *sorted(TRANSPORTS))


def check_transport(name: str) -> None:
    if name != "auto" and name not in TRANSPORTS:
        raise ValueError(f"transport is {name!r}; use one of {names()}.")


def start(
    message: Message, call: list[str], exchange: Exchange, hold: bool = False, report: ReportAgreement | None = None
) -> Tensor:
    """Start an exchange and return its handle. Once the exchange is finished, that holds its serial number.

    ``call`` is the header of the call that the exchange opens, or else empty. A ``report`` has a header of its own, and
    the plan's identity then comes last among the results.
    """
    wait, agreement = _start(message, call, exchange, hold, report)
    serial, agreement.serial = agreement.serial, 0  # if the agreement kept the handle, it would never be freed
    handle = serial if isinstance(serial, Tensor) else message.like.new_full((), serial, dtype=torch.float32)
    layout = message.layout  # the closure must not keep the message's tensors alive

    def unpacked() -> list[Tensor]:
        (rows,) = wait()
        first, *others = wire.columns(rows, layout)
        results = [first, *[each.clone(memory_format=torch.contiguous_format) for each in others]]
        return results if report is None else [*results, report.identity]

    _in_flight[handle.untyped_storage()] = wait if message.back else unpacked
    return handle


def at_once(message: Message, call: list[str], exchange: Exchange) -> Tensor:
    """A whole exchange of one tensor that needs no gradient, and so no handle."""
    wait, _ = _start(message, call, exchange, False, None)
    (arrived,) = wait()
    return arrived


def _start(
    message: Message, call: list[str], exchange: Exchange, hold: bool, report: ReportAgreement | None
) -> tuple[Arrival, Agreement]:
    agreement = report or Agreement(
        groups.resolve(exchange.group), _header(call, message, exchange, hold), message.like
    )
    if exchange.ranks_per_node:
        return levels.start(message, exchange, agreement, hold), agreement
    indices = exchange.send_of_token, exchange.token_of_send, listed(exchange.splits), exchange.received
    return selection.start(message, Sends(agreement, *indices, exchange.backend, hold), exchange.transport), agreement


def _header(call: list[str], message: Message, exchange: Exchange, hold: bool) -> Header:
    forward, ((width, dtype), *piggybacked) = exchange.forward_handle, message.layout
    key, name, *fields = call or ["the call", "the middle of a call" if forward is None else "a backward pass"]
    rows = "the width", str(width), "the dtype", str(dtype)
    way = ["transport", exchange.transport, "the direction", "back" if message.back else "to the experts"]
    if piggybacked:
        way += "what travels with the rows", str(piggybacked)
    if hold:  # ranks whose backward passes differ may differ in this alone
        way += "whether another exchange starts at once", "True"
    # The rows come early, since a device assertion shows only the start of a header.
    return Header((key, name, *rows, *fields, *way), exchange.identity, forward=forward)


def finish(handle: Tensor) -> list[Tensor]:
    arrival = _in_flight.pop(handle.untyped_storage(), None)
    if arrival is None:
        raise RuntimeError(
            "An ep_ops exchange was finished without being started. A selective checkpoint policy must treat the "
            "ops start_exchange and finish_exchange alike, and no CUDA graph may end between them."
        )
    return arrival()
