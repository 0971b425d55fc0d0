"""How tokens cross ranks: the table of transports, and one exchange from its start to its finish."""

import warnings
import weakref

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import select, values
from ep_ops.lowering.transport import agreement, collective, groups, one_sided
from ep_ops.lowering.transport.header import Header, disagreement, next_serial
from ep_ops.lowering.transport.one_sided import pool
from ep_ops.lowering.transport.one_sided.memory import Mismatch
from ep_ops.lowering.transport.protocol import AcrossHosts, Arrival, Partials, Sends, Transport, Unavailable
from ep_ops.meta.exchange import Exchange

# "auto" takes the first that accepts an exchange. The last accepts all.
TRANSPORTS: dict[str, Transport] = {"one_sided": one_sided, "collective": collective}

# The groups whose "auto" has fallen back. The reason holds a size, so Python's own filter would not see the repeats.
warned: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()

# Keyed by the handle's storage, which outlives the views that autograd and Inductor make of it. An exchange that is
# never finished, as when a checkpoint stops its recomputation early, goes away with its handle.
_in_flight: "weakref.WeakKeyDictionary[torch.UntypedStorage, Arrival]" = weakref.WeakKeyDictionary()
# On CPU, each exchange's number, by its handle. Ranks on GPUs cannot count alike: a CUDA graph replays without Python.
_serials: "weakref.WeakKeyDictionary[torch.UntypedStorage, int]" = weakref.WeakKeyDictionary()


def names() -> tuple[str, ...]:
    return ("auto", *sorted(TRANSPORTS))


def check_transport(name: str) -> None:
    if name != "auto" and name not in TRANSPORTS:
        raise ValueError(f"transport is {name!r}; use one of {names()}.")


def start(load: Tensor | Partials, call: list[str], exchange: Exchange) -> Tensor:
    """Start an exchange and return its handle. ``call`` is the header of the call that it opens, or else empty."""
    group, like = groups.resolve(exchange.group), load.like if isinstance(load, Partials) else load
    header, on_host = _header(call, like, isinstance(load, Partials), exchange), values.host_can_read(like)
    if on_host:  # the transport compares the header, but to make a pool already takes collectives
        if exchange.transport != "collective" and pool.is_untried(group, like.device):
            agreement.agree(group, header, like, read=True)
    elif call:
        # A GPU reads the result only in dropless mode and only for a new header, so steady steps never wait for it.
        agreement.agree(group, header, like, read=exchange.splits is not None and agreement.is_new(group, header))
    indices = exchange.send_of_token, exchange.token_of_send
    sends = Sends(group, *indices, exchange.splits, exchange.received, exchange.backend, header)
    handle = like.new_ones((), dtype=torch.float32)
    _in_flight[handle.untyped_storage()] = _carry(load, like, sends, exchange.transport)
    if on_host:
        _serials[handle.untyped_storage()] = next_serial(group)
    return handle


def _header(call: list[str], like: Tensor, back: bool, exchange: Exchange) -> Header:
    forward = exchange.forward_handle
    call = call or ["the call", "the middle of a call" if forward is None else "a backward pass"]
    rows = "the width", str(like.shape[1]), "the dtype", str(like.dtype)
    way = "transport", exchange.transport, "the direction", "back" if back else "to the experts"
    serial = _serials.get(forward.untyped_storage(), 0) if forward is not None and values.host_can_read(like) else 0
    # The rows come early, since a device assertion shows only the start of a header.
    return Header((*call[:2], *rows, *call[2:], *way), exchange.identity, serial)


def _carry(load: Tensor | Partials, like: Tensor, sends: Sends, wanted: str) -> Arrival:
    """Every rank takes the same branch: each condition is one that the ranks have agreed on."""
    automatic, reason = wanted == "auto", f"transport is {wanted!r}"
    for name in TRANSPORTS if automatic else (wanted, "collective"):
        transport = TRANSPORTS[name]
        if refusal := transport.refusal(like, sends, automatic):
            reason = refusal
            continue
        try:
            arrival = transport.send_back(load, sends) if isinstance(load, Partials) else transport.send(load, sends)
        except Mismatch:
            raise disagreement(sends.group, sends.header) from None
        except Unavailable as error:
            if not automatic:
                message = f"transport={name!r} cannot run: {error}. transport='collective' needs no such buffers."
                raise RuntimeError(message) from None
            reason = f"{name} cannot run: {error}"
            if not isinstance(error, AcrossHosts) and sends.group not in warned:
                warned.add(sends.group)
                warnings.warn(f"ep_ops falls back to the slower collective transport: {error}.", stacklevel=1)
            continue
        select.announce(select.Choice("exchange", name, reason, transport))
        return arrival
    raise AssertionError("the collective transport refuses nothing")


def finish(handle: Tensor) -> Tensor:
    arrival = _in_flight.pop(handle.untyped_storage(), None)
    if arrival is None:
        raise RuntimeError(
            "An ep_ops exchange was finished without being started. A selective checkpoint policy must treat "
            "ep_ops.start_exchange, start_combine and finish_exchange alike, and no CUDA graph may end between them."
        )
    return arrival()
