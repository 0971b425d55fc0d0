"""The collective transport: pack, ``all_to_all_single``, and on the way back, sum."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.order import SendOrder
from ep_ops.lowering.transport.partials import Partials


def send(x: Tensor, order: SendOrder) -> Callable[[], Tensor]:
    outgoing, incoming = order.counts()
    arrived = x.new_empty(order.received, x.shape[1])
    arrived[sum(incoming) :].zero_()
    wait = _all_to_all(arrived[: sum(incoming)], order.pack(x, sum(outgoing)), incoming, outgoing, order.group)

    def arrival() -> Tensor:
        wait()
        return arrived

    return arrival


def send_back(partials: Partials, order: SendOrder) -> Callable[[], Tensor]:
    incoming, outgoing = order.counts()
    like = partials.like
    arrived = like.new_empty(sum(incoming), like.shape[1])
    # Never an op's input: Inductor may reuse that memory as soon as the op returns.
    private = like.new_empty(sum(outgoing), like.shape[1])
    partials.write(private)
    wait = _all_to_all(arrived, private, incoming, outgoing, order.group)

    def arrival() -> Tensor:
        wait()
        return order.sum_partials(arrived)

    return arrival


def _all_to_all(
    arrived: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int], group: "dist.ProcessGroup"
) -> Callable[[], object]:
    if groups.is_pretended(group) or sent.shape[1] == 0:
        return arrived.zero_
    # As bytes, because gloo knows few dtypes.
    work = dist.all_to_all_single(_bytes(arrived), _bytes(sent), incoming, outgoing, group=group, async_op=True)
    assert work is not None
    return work.wait


def _bytes(rows: Tensor) -> Tensor:
    return rows.view(-1).view(torch.uint8).view(rows.shape[0], rows.shape[1] * rows.element_size())
