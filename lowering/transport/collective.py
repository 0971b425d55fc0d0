"""The collective transport: pack, ``all_to_all_single``, and on the way back, sum."""

from torch import Tensor

from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.protocol import Arrival, Partials, Sends


def refusal(like: Tensor, sends: Sends, automatic: bool) -> None:
    """It carries everything."""


def send(x: Tensor, sends: Sends) -> Arrival:
    outgoing, incoming = sends.counts()
    arrived = x.new_empty(sends.received, x.shape[1])
    arrived[sum(incoming) :].zero_()
    wait = groups.all_to_all(arrived[: sum(incoming)], sends.pack(x, sum(outgoing)), incoming, outgoing, sends.group)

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
    wait = groups.all_to_all(arrived, private, incoming, outgoing, sends.group)

    def arrival() -> Tensor:
        wait()
        return sends.sum_partials(arrived)

    return arrival
