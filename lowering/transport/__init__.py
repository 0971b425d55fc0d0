"""How tokens cross ranks: one exchange from its start to its finish.

A layer is a send, the one-rank layer on the received tokens, and a send back. Each exchange is the other's gradient.

- An op that communicates is opaque and ordered. Otherwise Inductor deletes the exchanges of a rank with no tokens, or
  orders them differently on different ranks, and gradients are silently wrong. ``aot_eager`` hides this.
- No such op has a data-dependent size, which crashes Inductor. A pure op reads the sizes from the host's splits.
- The splits stay in one tensor, so the graph does not grow with the ranks.
- A handle tensor joins a start to its finish, so that other work fits between them. Tokens, ids, routing weights and
  scales share a row of bytes.
- There is one protocol: gloo and NCCL get the same calls. A header of fixed size goes before each payload, so a forward
  pass of ``nn.Experts`` takes 4 collectives if bounded and 5 if dropless. See ``agreement`` and ``streams``.
"""

import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from ep_ops.lowering.transport import carriers, groups, levels
from ep_ops.lowering.transport.agreement import Agreement, ReportAgreement
from ep_ops.lowering.transport.carriers import TRANSPORTS
from ep_ops.lowering.transport.header import Header
from ep_ops.lowering.transport.protocol import Message, Partials, Sends
from ep_ops.meta import wire
from ep_ops.meta.exchange import Exchange

Arrival = Callable[[], list[Tensor]]  # waits for an exchange, and gives its results

# Keyed by the handle's storage, which outlives the views that autograd and Inductor make of it. An exchange that is
# never finished, as when a checkpoint stops its recomputation early, goes away with its handle.
_in_flight: "weakref.WeakKeyDictionary[torch.UntypedStorage, Arrival]" = weakref.WeakKeyDictionary()


def names() -> tuple[str, ...]:
    return ("auto", *sorted(TRANSPORTS))


def check_transport(name: str) -> None:
    if name != "auto" and name not in TRANSPORTS:
        raise ValueError(f"transport is {name!r}; use one of {names()}.")


def start(
    cargo: Message | Partials,
    call: list[str],
    exchange: Exchange,
    hold: bool = False,
    report: ReportAgreement | None = None,
) -> Tensor:
    """Start an exchange and return its handle. Once the exchange is finished, that holds its serial number.

    ``call`` is the header of the call that the exchange opens, or else empty. A ``report`` has a header of its own, and
    the plan's identity then comes last among the results.
    """
    load = cargo.load if isinstance(cargo, Partials) else cargo
    wait, agreement = _start(cargo, load, call, exchange, hold, report)
    handle = agreement.take_handle(load.like)
    _in_flight[handle.untyped_storage()] = _unpacked(wait, load, report) if cargo is load else wait
    return handle


def at_once(cargo: Message | Partials, call: list[str], exchange: Exchange) -> Tensor:
    """A whole exchange of one tensor that needs no gradient, and so no handle."""
    if isinstance(cargo, Partials):
        (arrived,) = _start(cargo, cargo.load, call, exchange)[0]()
    else:
        arrived = _start(cargo, cargo, call, exchange)[0]()
    return cast(Tensor, arrived)


def _start(
    cargo: Message | Partials,
    load: Message,
    call: list[str],
    exchange: Exchange,
    hold: bool = False,
    report: ReportAgreement | None = None,
) -> tuple[Callable[[], Any], Agreement]:
    """The transport's function that waits, and the check of the header."""
    group = groups.resolve(exchange.group)
    agreement = report or Agreement(group, _header(call, load, cargo is not load, exchange, hold), load.like)
    if not exchange.ranks_per_node:
        indices = exchange.send_of_token, exchange.token_of_send, carriers.listed(exchange.splits), exchange.received
        return carriers.start(cargo, Sends(agreement, *indices, exchange.backend, hold), exchange.transport), agreement
    return levels.start(cargo, exchange, agreement, hold), agreement


def _header(call: list[str], load: Message, back: bool, exchange: Exchange, hold: bool) -> Header:
    forward, (width, dtype) = exchange.forward_handle, load.layout[0]
    call = call or ["the call", "the middle of a call" if forward is None else "a backward pass"]
    rows = "the width", str(width), "the dtype", str(dtype)
    way = ["transport", exchange.transport, "the direction", "back" if back else "to the experts"]
    if len(load.layout) > 1:
        way += "what travels with the rows", str(load.layout[1:])
    if hold:  # in backward it follows from which weights are frozen
        way += "whether another exchange starts at once", "True"
    # The rows come early, since a device assertion shows only the start of a header.
    return Header((*call[:2], *rows, *call[2:], *way), exchange.identity, forward=forward)


def _unpacked(wait: Callable[[], Tensor], load: Message, report: ReportAgreement | None) -> Arrival:
    layout = load.layout  # not the load, whose tensors the sender may free by now

    def arrival() -> list[Tensor]:
        first, *others = wire.columns(wait(), layout)
        results = [first, *[each.clone(memory_format=torch.contiguous_format) for each in others]]
        return results if report is None else [*results, report.identity]

    return arrival


def finish(handle: Tensor) -> list[Tensor]:
    arrival = _in_flight.pop(handle.untyped_storage(), None)
    if arrival is None:
        raise RuntimeError(
            "An ep_ops exchange was finished without being started. A selective checkpoint policy must treat the "
            "ops start_exchange and finish_exchange alike, and no CUDA graph may end between them."
        )
    return arrival()
