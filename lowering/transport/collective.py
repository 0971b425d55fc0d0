"""The collective transport: pack, ``all_to_all_single``, and on the way back, sum. Also the all-reduce."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.reference.plan import digest_ids
from ep_ops.lowering.transport import agreement, groups, stamps
from ep_ops.lowering.transport.header import Header
from ep_ops.lowering.transport.protocol import Load, Partials, Sends


def refusal(like: Tensor, sends: Sends, automatic: bool) -> None:
    """It carries everything."""


def send(load: Load, sends: Sends) -> Callable[[], Tensor]:
    outgoing, incoming = sends.counts()
    arrived = load.like.new_empty(sends.received, load.like.shape[1])
    if sum(incoming) < sends.received:
        arrived[sum(incoming) :].zero_()
    packed = sends.pack(load, sum(outgoing))
    digests = stamps.write(packed, sends) if sends.stamps else None
    payload = _Payload(arrived[: sum(incoming)], packed, incoming, outgoing, sends)

    def arrival() -> Tensor:
        payload.wait()
        if digests is not None:
            stamps.read(arrived, digests, sends)
        return arrived

    return arrival


def send_back(partials: Partials, sends: Sends) -> Callable[[], list[Tensor]]:
    incoming, outgoing = sends.counts()
    load = partials.load
    arrived = load.like.new_empty(sum(incoming), load.like.shape[1])
    # Never an op's input: Inductor may reuse that memory as soon as the op returns.
    private = load.like.new_empty(sum(outgoing), load.like.shape[1])
    partials.write(private)
    payload, parts = _Payload(arrived, private, incoming, outgoing, sends), load.columns(arrived)

    def arrival() -> list[Tensor]:
        payload.wait()
        return sends.sum_partials(parts)

    return arrival


class _Payload:
    """An all-to-all in flight, or held back.

    On CPU the host waits for each header, and a header waits behind the rows that are on the link. So of two exchanges
    that start together, both headers go first.
    """

    def __init__(self, arrived: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int], sends: Sends) -> None:
        self._call = functools.partial(groups.all_to_all, arrived, sent, incoming, outgoing, sends.group)
        self._arrived, self._sends = arrived, sends
        self._wait: Callable[[], object] | None = None
        with agreement.in_step(sends.group, sends.header, arrived, sends.report):
            groups.held(sends.group).append(self._post)
            if not sends.hold or not values.host_can_read(arrived):
                self._post_all()

    def _post(self) -> None:
        self._wait = self._call()
        del self._call

    def _post_all(self) -> None:
        held = groups.held(self._sends.group)
        while held:
            held.pop(0)()

    def wait(self) -> None:
        if self._wait is None:
            with agreement.in_step(self._sends.group, self._sends.header, self._arrived):
                self._post_all()
        if self._wait is None:
            raise RuntimeError("ep_ops gave up this exchange when the ranks disagreed. Run the layer again.")
        self._wait()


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
