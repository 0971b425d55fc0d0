"""A dropless plan's reports, and the start of its ids.

On a GPU the ids travel with the reports if they fit, which saves a collective. No rank knows what another has to send,
so that message has the room that recent plans needed. Every rank hears every need, so all keep the same room.
"""

import weakref

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering import select, transport, values
from ep_ops.lowering.transport import agreement, groups
from ep_ops.lowering.transport.protocol import Load
from ep_ops.meta import sizes
from ep_ops.meta.exchange import Exchange

_rooms: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()  # in ids, for each peer


def start(report: agreement.Report, ids: Tensor, exchange: Exchange) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The results of ``exchange_reports``, and the handle of ``ids``. ``exchange`` lacks what the reports tell."""
    group, top_k = report.group, ids.shape[1]
    rides = not values.host_can_read(ids) and top_k > 0 and groups.moves_data(group)
    room = _rooms.get(group, 0)
    if rides:
        counts = report.numbers[:, 0]
        report.need, report.rider = counts.amax() * top_k, _packed(ids, counts, room, exchange)
    source_ends, splits, identity = agreement.exchange_reports(report)
    received = max(sum(report.splits[1]), sizes.MIN_ROUTED_SIZE)
    if rides and not room // 8 <= report.most_need <= room:
        _rooms[group] = 2 * report.most_need
    if rides and report.most_need <= room:
        assert report.rider is not None
        arrived = _unpacked(report.rider, source_ends, received, top_k, exchange.backend)
        handle = transport.in_flight(ids, lambda: [arrived])
    else:
        handle = transport.start(
            Load([ids]), [], exchange._replace(splits=splits, received=received, identity=identity)
        )
    return source_ends, splits, identity, handle


def _packed(ids: Tensor, counts: Tensor, room: int, exchange: Exchange) -> Tensor:
    """``[W, room / 2]`` int64. Each row starts with the ids of the sends to its rank."""
    ranks, top_k, sends = counts.shape[0], ids.shape[1], exchange.token_of_send
    index = (counts.cumsum(0) - counts)[:, None] + torch.arange(room // top_k, device=ids.device)
    routes = F.pad(sends, (0, 1), value=-1)[index.flatten().clamp(max=sends.shape[0])]
    rows = select.run("gather", ids, exchange.send_of_token, routes, backend=exchange.backend)
    message = counts.new_zeros(ranks, room // 2)
    if room:
        message.view(torch.int32)[:, : index.shape[1] * top_k] = rows.view(ranks, index.shape[1] * top_k)
    return message


def _unpacked(message: Tensor, source_ends: Tensor, received: int, top_k: int, backend: str) -> Tensor:
    """``[N, K]``, with zeros past the last source's."""
    slots = 2 * message.shape[1] // top_k
    if slots == 0:
        return message.new_zeros((received, top_k), dtype=torch.int32)
    rows = message.view(torch.int32)[:, : slots * top_k].reshape(-1, top_k)
    token = torch.arange(received, device=message.device)
    source = torch.searchsorted(source_ends, token, right=True)
    index = torch.where(source < message.shape[0], source * slots + token - F.pad(source_ends, (1, 0))[source], -1)
    arrived: Tensor = select.run("gather", rows, rows[:, :1], index.int(), backend=backend)
    return arrived
