"""Where each route's row lies, by a stable sort and index arithmetic."""

import functools

import torch
from torch import Tensor

from ep_ops.lowering import routing, values
from ep_ops.lowering.inlining import capturable
from ep_ops.lowering.routing import invert
from ep_ops.meta import checks, fakes, sizes


@capturable
def sort_routes(
    ids: Tensor, groups: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # No route, -1, sorts last, as one more group.
    keys = values.valid_ids(ids, groups).flatten().remainder(groups + 1).int()
    keys, routes = keys.sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(groups, dtype=torch.int32, device=ids.device), right=True)
    offsets, row_of_sorted = _spread(ends, keys, align, pad_empty)
    row_of_route = torch.empty_like(row_of_sorted).scatter_(0, routes, row_of_sorted)
    return _counts(ends), offsets, row_of_route.view(ids.shape), invert(row_of_route, rows)


plan_sends = capturable(functools.partial(routing.plan_sends, sort_routes))
plan_received = capturable(functools.partial(routing.plan_received, sort_routes))


@capturable
def index_padding(
    offsets: Tensor, rows: int, padded_rows: int, align: int, pad_empty: bool
) -> tuple[Tensor, Tensor, Tensor]:
    if offsets.shape[0] == 0:
        padded_offsets, padded_of_row, row_of_padded = fakes.index_padding(offsets, rows, padded_rows, align, pad_empty)
        return padded_offsets, padded_of_row.fill_(-1), row_of_padded.fill_(-1)
    ends = offsets.long().clamp(0, rows).cummax(0).values
    group_of_row = torch.searchsorted(ends, torch.arange(rows, device=offsets.device), right=True)
    padded_offsets, padded_of_row = _spread(ends, group_of_row, align, pad_empty)
    short = "padded has fewer rows than offsets, align and pad_empty call for"
    if values.host_can_read(offsets):
        values.group_ranges(offsets, rows)
        if padded_offsets[-1] > padded_rows:
            raise ValueError(f"{short}: {padded_rows} instead of {int(padded_offsets[-1])}.")
    else:
        values.assert_on_device((ends == offsets).all(), checks.BAD_OFFSETS_MESSAGE)
        values.assert_on_device(padded_offsets[-1] <= padded_rows, short)
        padded_of_row = padded_of_row.masked_fill(padded_of_row >= padded_rows, -1)
    return padded_offsets, padded_of_row, invert(padded_of_row, padded_rows)


def _counts(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))


def _spread(ends: Tensor, group_of_row: Tensor, align: int, pad_empty: bool) -> tuple[Tensor, Tensor]:
    """The padded offsets, and where each unpadded row moves; -1 for rows past the last group."""
    groups = ends.shape[0]
    if align == 1 and not pad_empty:  # nothing moves, and a one-token step would feel each op below
        rows = torch.arange(group_of_row.shape[0], dtype=torch.int32, device=ends.device)
        return ends.int(), rows.masked_fill_(group_of_row == groups, -1)
    counts = _counts(ends)
    padded = sizes.padded_counts(counts, align, pad_empty)
    offsets = padded.cumsum(0)
    shift = (offsets - padded) - (ends - counts)
    moved = torch.arange(group_of_row.shape[0], device=ends.device) + shift[group_of_row.clamp(max=groups - 1)]
    return offsets.int(), moved.masked_fill(group_of_row == groups, -1).int()
