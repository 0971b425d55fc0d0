"""On a GPU, in bounded mode, a call's header and a plan's report travel in the first row for each peer.

That saves a collective, but they are read only after the rows have moved, and NCCL hangs on rows of another size. So a
header that this rank has not brought before goes ahead, in a message as large as the last new one of its call. Peers
whose header is new too send the same. Peers that go on as before send their rows, which have that size.
"""

import weakref

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering.transport import agreement, groups
from ep_ops.lowering.transport.header import DIGEST
from ep_ops.lowering.transport.protocol import Load, Sends
from ep_ops.meta.wire import STAMP

_shapes: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, tuple[int, int]]]" = weakref.WeakKeyDictionary()


def announce(load: Load, sends: Sends) -> None:
    """Check a header that is new, before the rows set out."""
    group, header = sends.group, sends.header
    if not agreement.is_new(group, header, sends.received):
        return
    shapes = _shapes.setdefault(group, {})
    if header.call in shapes:
        probe = load.like.new_zeros(shapes[header.call])
        own = write(probe, sends)
        agreement.assert_same(group, header, _stamps(groups.swap(probe, group), group)[:, 0], own)
    else:
        agreement.agree(group, header, load.like, read=False)
    shapes[header.call] = sends.received, load.like.shape[1]


def write(rows: Tensor, sends: Sends) -> Tensor:
    """Stamp ``rows``, and return this rank's digests."""
    stamps, digests = _stamps(rows, sends.group), sends.header.message(rows, sends.group.size(), 0)[:, DIGEST]
    stamps[:, 0] = digests
    if sends.report is not None:
        stamps[:, 1:] = sends.report.numbers[:, agreement.FACTS]
    return digests


def read(rows: Tensor, own: Tensor, sends: Sends) -> None:
    stamps = _stamps(rows, sends.group)
    agreement.assert_same(sends.group, sends.header, stamps[:, 0], own)
    if sends.report is not None:
        sends.report.hear(stamps[:, 1:])


def _stamps(rows: Tensor, group: "dist.ProcessGroup") -> Tensor:
    return rows[:: rows.shape[0] // group.size(), -STAMP:].view(torch.int64)
