"""The table of transports, and the choice of one for an exchange within one process group."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import select
from ep_ops.lowering.transport import collective, one_sided
from ep_ops.lowering.transport.errors import AcrossHosts, Unavailable
from ep_ops.lowering.transport.header import disagreement
from ep_ops.lowering.transport.one_sided.memory import Mismatch
from ep_ops.lowering.transport.protocol import Message, Partials, Sends, Transport

# "auto" takes the first that accepts an exchange. The last accepts all.
TRANSPORTS: dict[str, Transport] = {"one_sided": one_sided, "collective": collective}

# The groups whose "auto" has fallen back. The reason holds a size, so Python's own filter would not see the repeats.
warned: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


def listed(splits: Tensor | None) -> list[list[int]] | None:
    return None if splits is None else splits.tolist()


def start(cargo: Message | Partials, sends: Sends, wanted: str) -> Callable[[], Any]:
    """Every rank takes the same branch: each condition is one that the ranks have agreed on."""
    like = (cargo.load if isinstance(cargo, Partials) else cargo).like
    automatic, reason = wanted == "auto", f"transport is {wanted!r}"
    for name in TRANSPORTS if automatic else (wanted, "collective"):
        transport = TRANSPORTS[name]
        if refusal := transport.refusal(like, sends, automatic):
            reason = refusal
            continue
        try:
            arrival = transport.send_back(cargo, sends) if isinstance(cargo, Partials) else transport.send(cargo, sends)
        except Mismatch:
            raise disagreement(sends.group, sends.agreement.header) from None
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
