"""How tokens cross ranks: the table of transports, and one exchange from its start to its finish."""

import warnings
import weakref

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import select
from ep_ops.lowering.transport import agreement, collective, groups, one_sided
from ep_ops.lowering.transport.protocol import AcrossHosts, Arrival, Partials, Sends, Transport, Unavailable
from ep_ops.meta.exchange import Exchange, unpack_header

# "auto" takes the first that accepts an exchange. The last accepts all.
TRANSPORTS: dict[str, Transport] = {"one_sided": one_sided, "collective": collective}

# The groups whose "auto" has fallen back. The reason holds a size, so Python's own filter would not see the repeats.
warned: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()

# Keyed by the handle's storage, which outlives the views that autograd and Inductor make of it. An exchange that is
# never finished, as when a checkpoint stops its recomputation early, goes away with its handle.
_in_flight: "weakref.WeakKeyDictionary[torch.UntypedStorage, Arrival]" = weakref.WeakKeyDictionary()


def names() -> tuple[str, ...]:
    return ("auto", *sorted(TRANSPORTS))


def check_transport(name: str) -> None:
    if name != "auto" and name not in TRANSPORTS:
        raise ValueError(f"transport is {name!r}; use one of {names()}.")


def start(load: Tensor | Partials, header: list[str], exchange: Exchange) -> Tensor:
    """Start an exchange and return its handle. With an empty ``header``, an earlier exchange vouches for it."""
    group, like = groups.resolve(exchange.group), load.like if isinstance(load, Partials) else load
    if header:
        rows = {"the width": like.shape[1], "the dtype": like.dtype, "transport": exchange.transport}
        fields = unpack_header(header) | rows
        # A GPU reads the result only in dropless mode and only for a new header, so steady steps never wait for it.
        agreement.agree(group, fields, like, read=exchange.splits is not None and agreement.is_new(group, fields))
    sends = Sends(
        group, exchange.send_of_token, exchange.token_of_send, exchange.splits, exchange.received, exchange.backend
    )
    handle = like.new_ones((), dtype=torch.float32)
    _in_flight[handle.untyped_storage()] = _carry(load, like, sends, exchange.transport)
    return handle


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
