"""The collective transport: pack, ``all_to_all_single``, and on the way back, sum. Also the all-reduce."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ep_ops.lowering.reference.plan import digest_ids
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header
from ep_ops.lowering.transport.protocol import Arrival, Message, Sends
from ep_ops.lowering.transport.streams import SideWork


def refusal(like: Tensor, sends: Sends, automatic: bool) -> None:
    """It carries everything."""


def send(message: Message, sends: Sends) -> Arrival:
    outgoing, incoming = sends.counts()
    arrived = message.like.new_empty(sends.received, message.like.shape[1])
    if sum(incoming) < sends.received:
        arrived[sum(incoming) :].zero_()
    packed = sends.pack(message, sum(outgoing))
    transfer = _AllToAll(arrived[: sum(incoming)], packed, incoming, outgoing, sends)

    def arrival() -> list[Tensor]:
        transfer.wait()
        return [arrived]

    return arrival


def send_back(message: Message, sends: Sends) -> Arrival:
    incoming, outgoing = sends.counts()
    arrived = message.like.new_empty(sum(incoming), message.like.shape[1])
    # Never an op's input: Inductor may reuse that memory as soon as the op returns.
    private = message.like.new_empty(sum(outgoing), message.like.shape[1])
    message.write_sums(private, sends.backend)
    transfer, parts = _AllToAll(arrived, private, incoming, outgoing, sends), message.columns(arrived)

    def arrival() -> list[Tensor]:
        transfer.wait()
        return sends.sum_partials(parts)

    return arrival


class _AllToAll:
    """An all-to-all in flight, or held back.

    A header waits behind the rows that are on the link, and on CPU the host waits for it. So of two exchanges that
    start together, both headers go first.
    """

    def __init__(self, arrived: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int], sends: Sends) -> None:
        self._call = functools.partial(groups.all_to_all, arrived, sent, incoming, outgoing, sends.group)
        self._arrived, self._sends, self._side = arrived, sends, SideWork(sends.group)
        self._wait: Callable[[], object] | None = None
        with self._after_header(sends.agreement):
            groups.held(sends.group).append(self._post)
            if not sends.hold:
                self._post_all()

    @contextlib.contextmanager
    def _after_header(self, agreement: Agreement) -> Iterator[None]:
        with self._side.reading(agreement.message), agreement.in_step():
            yield

    def _post(self) -> None:
        self._wait = self._call()
        del self._call

    def _post_all(self) -> None:
        held = groups.held(self._sends.group)
        while held:
            held.pop(0)()

    def wait(self) -> None:
        if self._wait is None:
            with self._after_header(Agreement(self._sends.group, self._sends.agreement.header, self._arrived)):
                self._post_all()
        if self._wait is None:
            raise RuntimeError("ep_ops gave up this exchange when the ranks disagreed. Run the layer again.")
        self._side.join()
        self._wait()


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
