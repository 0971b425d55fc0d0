"""The table of transports, and the choice of one for an exchange within one process group."""

import warnings
import weakref

import torch.distributed as dist

from ep_ops.lowering import select
from ep_ops.lowering.transport import collective, one_sided
from ep_ops.lowering.transport.header import disagreement
from ep_ops.lowering.transport.one_sided.memory import AcrossHosts, Mismatch, Unavailable
from ep_ops.lowering.transport.protocol import Arrival, Message, Sends, Transport

# "auto" takes the first that accepts an exchange. The last accepts all.
TRANSPORTS: dict[str, Transport] = {"one_sided": one_sided, "collective": collective}

# The groups whose "auto" has fallen back. The reason holds a size, so Python's own filter would not see the repeats.
warned: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


def start(message: Message, sends: Sends, wanted: str) -> Arrival:
    """Every rank takes the same branch: each condition is one that the ranks have agreed on."""
    automatic, reason = wanted == "auto", f"transport is {wanted!r}"
    for name in TRANSPORTS if automatic else (wanted, "collective"):
        transport = TRANSPORTS[name]
        if refusal := transport.refusal(message.like, sends, automatic):
            reason = refusal
            continue
        try:
            arrival = (transport.send_back if message.back else transport.send)(message, sends)
        except Mismatch:
            raise disagreement(sends.group, sends.agreement.header) from None
        except Unavailable as error:
            if not automatic:
                text = f"transport={name!r} cannot run: {error}. transport='collective' needs no such buffers."
                raise RuntimeError(text) from None
            reason = f"{name} cannot run: {error}"
            if not isinstance(error, AcrossHosts) and sends.group not in warned:
                warned.add(sends.group)
                warnings.warn(f"ep_ops falls back to the slower collective transport: {error}.", stacklevel=1)
            continue
        select.announce(select.Choice("exchange", name, reason, transport))
        return arrival
    raise AssertionError("the collective transport refuses nothing")
