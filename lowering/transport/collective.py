"""The collective transport: pack, ``all_to_all_single``, and on the way back, sum. Also the all-reduce."""

import torch
from torch import Tensor

from ep_ops.lowering.reference.plan import digest_ids
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header
from ep_ops.lowering.transport.protocol import Arrival, Message, Sends


def refusal(like: Tensor, sends: Sends, automatic: bool) -> None:
    """This transport accepts every exchange."""


def send(message: Message, sends: Sends) -> Arrival:
    outgoing, incoming = sends.counts()
    arrived = message.like.new_empty(sends.received, message.like.shape[1])
    if sum(incoming) < sends.received:
        arrived[sum(incoming) :].zero_()
    packed = sends.pack(message, sum(outgoing))
    return _all_to_all(arrived[: sum(incoming)], packed, incoming, outgoing, sends, lambda: [arrived])


def send_back(message: Message, sends: Sends) -> Arrival:
    incoming, outgoing = sends.counts()
    arrived = message.like.new_empty(sum(incoming), message.like.shape[1])
    # The op's input cannot be sent as it is, because Inductor may reuse that memory as soon as the op returns.
    private = message.like.new_empty(sum(outgoing), message.like.shape[1])
    message.write_sums(private, sends.backend)
    parts = message.columns(arrived)
    return _all_to_all(arrived, private, incoming, outgoing, sends, lambda: sends.sum_partials(parts))


def _all_to_all(
    arrived: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int], sends: Sends, results: Arrival
) -> Arrival:
    """Compare headers and start an all-to-all. With ``sends.hold``, the next exchange or the wait starts it.

    A header waits behind the rows that are on the link, and on CPU the host waits for it. So of two exchanges that
    start together, both headers go first.
    """
    group, held, waits = sends.group, groups.held(sends.group), []
    with sends.agreement.on_side_stream(), sends.agreement.in_step():
        held.append(lambda: waits.append(groups.all_to_all(arrived, sent, incoming, outgoing, group)))
        while held and not sends.hold:
            held.pop(0)()

    def arrival() -> list[Tensor]:
        if not waits:
            again = Agreement(group, sends.agreement.header, arrived)
            with again.on_side_stream(), again.in_step():
                while held:
                    held.pop(0)()
            again.join()
        if not waits:
            raise RuntimeError("ep_ops gave up this exchange when the ranks disagreed. Run the layer again.")
        sends.agreement.join()
        waits[0]()
        return results()

    return arrival


def all_reduce(part: Tensor, group_name: str, identity: Tensor | None, backward: bool, layer: Tensor | None) -> Tensor:
    """The sum, in at least fp32. ``identity`` is that of the plan whose partial sums these are, if there is one."""
    group = groups.resolve(group_name)
    wide = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype
    total = part.new_empty(part.shape, dtype=wide).copy_(part)
    plan = None if identity is None else digest_ids(identity)
    call = "a backward pass's sum over the ranks" if backward else "a sum over the ranks"
    header = Header.of(call, {"the shape": list(part.shape), "the dtype": wide}, plan, layer)
    with Agreement(group, header, part).in_step():
        groups.all_reduce(total, group)
    return total.to(part.dtype)
