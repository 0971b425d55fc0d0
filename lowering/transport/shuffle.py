"""The layout of ``all_to_all_2d``: rank-major rows on one side, aligned expert-major rows on the other.

The collective needs its splits on the host, so both directions read the device twice: once for their values, and
once for every rank's check of them.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering.reference.plan import invert
from ep_ops.lowering.transport import groups
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header
from ep_ops.meta import sizes

_FAR = 2**40  # splits are clamped to this: it is past any row, but their sums cannot overflow


def plan_shuffle(
    splits: Tensor, rows: int, out_rows: int, align: int, pad_empty: bool, group_name: str
) -> tuple[Tensor, ...]:
    group = groups.resolve(group_name)
    call = "all_to_all_2d"
    sent, arrived = _swap_splits(call, splits.reshape(group.size(), -1), group)
    totals = sizes.padded_counts(arrived.sum(0), align, pad_empty)
    starts = (totals.cumsum(0) - totals) + (arrived.cumsum(0) - arrived)
    least, reach = int(sent.min()), int(sent.sum())
    _check_everywhere(call, group, splits, "splits", least, reach, rows, int(totals.sum()), out_rows)
    return _layout(splits, arrived.T, starts, sent, arrived, rows, out_rows)


def plan_unshuffle(
    out_splits: Tensor, out_offsets: Tensor, rows: int, out_rows: int, group_name: str
) -> tuple[Tensor, ...]:
    group = groups.resolve(group_name)
    call = "all_to_all_2d_inverse"
    held, returning = _swap_splits(call, out_splits.reshape(-1, group.size()).T, group)
    starts = out_offsets.cpu().long().clamp(-_FAR, _FAR).reshape(-1, group.size()).T
    in_order = starts.T.flatten()
    ends = in_order + held.T.flatten()
    least = min(int(held.min()), int((in_order - F.pad(ends, (1, 0))[:-1]).min()))
    name = "out_splits and out_offsets"
    _check_everywhere(call, group, out_splits, name, least, int(ends.max()), rows, int(returning.sum()), out_rows)
    return _layout(out_splits, returning, starts, returning, held, out_rows, rows)


def _swap_splits(call: str, table: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, Tensor]:
    """Host copies of ``table [W, e]``, and of what every source has for this rank."""
    header = Header.of(call, {"the number of splits": table.numel()})
    table = table.long().contiguous()
    with Agreement(group, header, table).in_step():
        arrived = groups.swap(table, group)
    sent, arrived = torch.stack([table, arrived]).cpu().clamp(-_FAR, _FAR)
    return sent, arrived


def _check_everywhere(call: str, group: "dist.ProcessGroup", like: Tensor, name: str, *facts: int) -> None:
    """Share this rank's ``facts``, so that all ranks raise or none does.

    They are its smallest split or gap, the input rows that it reads and has, and the output rows that it needs and has.
    """
    numbers = like.new_tensor([facts] * group.size(), dtype=torch.int64)
    agreement = Agreement(group, Header.of(f"the middle of {call}", {}), numbers, numbers, read=True)
    agreement.check()
    table = [row[: len(facts)] for row in agreement.arrived]
    for rank, (least, reach, rows, _, _) in enumerate(table):
        if least < 0:
            raise ValueError(f"{call}: {name} on rank {rank} describe a negative or overlapping range of rows.")
        if reach > rows:
            raise ValueError(f"{call}: {name} on rank {rank} reach row {reach}, but the input has {rows} rows.")
    short = [f"rank {rank} needs {needs} and has {has}" for rank, (*_, needs, has) in enumerate(table) if needs > has]
    if short:
        raise ValueError(f"{call}: out_rows is too small: {'; '.join(short[:8])}.")


def _layout(
    like: Tensor, other_splits: Tensor, starts: Tensor, packed: Tensor, spread: Tensor, packed_rows: int, rows: int
) -> tuple[Tensor, ...]:
    """``packed``, ``spread`` and ``starts`` are ``[W, e]`` on the host: the splits of both sides, and the offsets."""
    device, total = like.device, int(spread.sum())
    cells = spread.flatten()
    shift = (starts.flatten() - (cells.cumsum(0) - cells)).to(device)
    moved = torch.arange(total, device=device) + shift.repeat_interleave(cells.to(device), output_size=total)
    spread_of_received = F.pad(moved, (0, rows - total), value=-1).int()
    identity = torch.arange(packed_rows, dtype=torch.int32, device=device)
    return (
        other_splits.flatten().to(like, copy=True),
        starts.T.flatten().to(like, copy=True),
        torch.stack([packed.sum(1), spread.sum(1)]),
        identity.masked_fill_(identity >= int(packed.sum()), -1),
        spread_of_received,
        invert(spread_of_received, rows),
    )
