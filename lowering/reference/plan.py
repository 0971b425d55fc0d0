"""Where each route's row lies, by a stable sort and index arithmetic."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.meta import checks, fakes, sizes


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


def digest_ids(ids: Tensor, rank: int = 0) -> Tensor:
    """``[]`` int64: a hash of fewer than 2**31 ids and their positions, with no host read. Those of ranks add up."""
    first = rank * 2**32 + 1
    spread = torch.arange(first, first + 2 * ids.numel(), 2, device=ids.device) * 0x5851F42D4C957F2D  # this wraps
    for _ in range(2):  # after one round, small multiples of neighbouring positions still cancel
        spread = spread * (spread // 2**32 | 1)
    return (spread * ids.flatten()).sum()


def plan_sends(
    ids: Tensor, num_experts: int, ranks: int, rank: int, routes_per_rank: int | None, tokens_per_rank: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    ids, peers, (tokens, top_k) = ids.long(), torch.arange(ranks, device=ids.device), ids.shape
    least, most = F.pad(ids.flatten(), (0, 1)).aminmax()
    bad_id = torch.where(least < -1, least, torch.where(most >= num_experts, most, -1))
    chosen = ((ids // sizes.cdiv(num_experts, ranks))[..., None] == peers) & (ids < num_experts)[..., None]  # [T, K, W]
    kept = chosen
    if routes_per_rank is not None:
        kept = chosen & (chosen.flatten(0, 1).cumsum(0).view(chosen.shape) <= routes_per_rank)
    sent = kept.any(1)
    counts, earlier = sent.sum(0), sent.cumsum(0) - 1
    if tokens_per_rank is None:
        sends = torch.where(sent, counts.cumsum(0) - counts + earlier, -1)
    else:
        sends = torch.where(sent & (earlier < tokens_per_rank), peers * tokens_per_rank + earlier, -1)
    send_of_token = F.pad(sends, (top_k, 0), value=-1).sort(1).values[:, ranks:].int().contiguous()
    token_of_send = invert(send_of_token.flatten(), sizes.max_sends(tokens, top_k, ranks, tokens_per_rank))
    common = bad_id, ids.new_full((), tokens), digest_ids(ids + 1, rank)
    report = torch.stack([counts, kept.sum((0, 1)), *(each.expand(ranks) for each in common)], 1)
    shifted = torch.where(kept.any(2), ids + 1, 0).int().contiguous()
    return shifted, send_of_token, token_of_send, report, chosen.sum() - kept.sum()


def plan_received(
    ids: Tensor, source_ends: Tensor, num_experts: int, rank: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    token, ranks = torch.arange(ids.shape[0], device=ids.device)[:, None], source_ends.shape[0]
    ids = values.valid_ids(ids.long().masked_fill(token >= source_ends[-1], -1), num_experts)
    experts = num_experts // ranks
    local = torch.where(ids // experts == rank, ids % experts, -1)
    source = (token >= source_ends[:-1]).sum(1, keepdim=True)
    cells = ((local + 1) * ranks + source).flatten()
    recv_counts = ids.new_zeros((experts + 1) * ranks).scatter_add_(0, cells, torch.ones_like(cells))
    return *sort_routes(local, experts, align, pad_empty, rows), recv_counts[ranks:].view(experts, ranks).clone()


def invert(index: Tensor, size: int) -> Tensor:
    """``out[index[i]] = i`` wherever ``index[i]`` is not -1, and -1 elsewhere."""
    inverse = index.new_full((size + 1,), -1)  # an index of -1 writes the spare last element
    inverse[index] = torch.arange(index.shape[0], dtype=index.dtype, device=index.device)
    return inverse[:size]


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


def stable_topk(keys: Tensor, k: int) -> Tensor:
    # This sorts, because torch.topk breaks ties in a way that depends on the device, the shape and torch's release.
    order = keys.nan_to_num(-torch.inf, torch.inf, -torch.inf).sort(dim=-1, descending=True, stable=True).indices
    return order[..., :k].clone(memory_format=torch.contiguous_format)
