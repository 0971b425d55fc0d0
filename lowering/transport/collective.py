"""The collective transport: pack, ``all_to_all_single``, and on the way back, sum. Also the all-reduce."""

import torch
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.transport import agreement, groups
from ep_ops.lowering.transport.header import Header, digest_ids
from ep_ops.lowering.transport.protocol import Arrival, Partials, Sends


def refusal(like: Tensor, sends: Sends, automatic: bool) -> None:
    """It carries everything."""


def send(x: Tensor, sends: Sends) -> Arrival:
    outgoing, incoming = sends.counts()
    arrived = x.new_empty(sends.received, x.shape[1])
    arrived[sum(incoming) :].zero_()
    packed = sends.pack(x, sum(outgoing))
    with agreement.in_step(sends.group, sends.header, x):
        wait = groups.all_to_all(arrived[: sum(incoming)], packed, incoming, outgoing, sends.group)

    def arrival() -> Tensor:
        wait()
        return arrived

    return arrival


def send_back(partials: Partials, sends: Sends) -> Arrival:
    incoming, outgoing = sends.counts()
    like = partials.like
    arrived = like.new_empty(sum(incoming), like.shape[1])
    # Never an op's input: Inductor may reuse that memory as soon as the op returns.
    private = like.new_empty(sum(outgoing), like.shape[1])
    partials.write(private)
    with agreement.in_step(sends.group, sends.header, like):
        wait = groups.all_to_all(arrived, private, incoming, outgoing, sends.group)

    def arrival() -> Tensor:
        wait()
        return sends.sum_partials(arrived)

    return arrival


def all_reduce(part: Tensor, group_name: str, identity: Tensor | None, backward: bool) -> Tensor:
    """The sum, in at least fp32. ``identity`` is that of the plan whose partial sums these are, if there is one."""
    group = groups.resolve(group_name)
    wide = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype
    total = part.new_empty(part.shape, dtype=wide).copy_(part)
    plan = digest_ids(identity) if identity is not None and values.host_can_read(part) else None
    call = "a backward pass's sum over the ranks" if backward else "a sum over the ranks"
    with agreement.in_step(group, Header.of(call, {"the shape": list(part.shape), "the dtype": wide}, plan), part):
        groups.all_reduce(total, group)
    return total.to(part.dtype)
