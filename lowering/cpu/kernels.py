"""The ops that plan, move or cast rows. Each passes the fields of its C++ kernel's struct, in order."""

import itertools

import torch
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.cpu.library import Argument, call, fields
from ep_ops.lowering.cpu.weights import weight_fields
from ep_ops.lowering.reference import casts
from ep_ops.lowering.reference import plan as reference
from ep_ops.lowering.steps import row_major
from ep_ops.meta import exchange_fakes, fakes
from ep_ops.meta.formats import DEVICE_E4M3, Format, extent
from ep_ops.meta.operands import packed
from ep_ops.meta.wire import PeerRows

_MOST_PASSES = 32  # the top-k kernel makes one for each result, so for more of them a sort is faster
_NO_PEERS = fields((None, 0))  # the rest of a `RowStore` in csrc/rows.h whose rows are a tensor's


def _wide(ids: Tensor) -> Tensor:
    return ids if ids.dtype in (torch.int32, torch.int64) else ids.long()


def sort_routes(
    ids: Tensor, groups: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    layout = fakes.sort_routes(ids, groups, align, pad_empty, rows)
    call("sort_routes", align, pad_empty, _wide(ids), *layout, explain=lambda: values.valid_ids(ids, groups))
    return layout


def index_padding(
    offsets: Tensor, rows: int, padded_rows: int, align: int, pad_empty: bool
) -> tuple[Tensor, Tensor, Tensor]:
    arguments = (offsets, rows, padded_rows, align, pad_empty)
    layout = fakes.index_padding(*arguments)
    call("index_padding", align, pad_empty, offsets, *layout, explain=lambda: reference.index_padding(*arguments))
    return layout


def plan_sends(
    ids: Tensor, num_experts: int, ranks: int, rank: int, routes_per_rank: int | None, tokens_per_rank: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    results = exchange_fakes.plan_sends(ids, num_experts, ranks, rank, routes_per_rank, tokens_per_rank)
    routes = ids.numel() if routes_per_rank is None else routes_per_rank
    tokens = -1 if tokens_per_rank is None else tokens_per_rank
    call("plan_sends", num_experts, rank, routes, tokens, _wide(ids), *results)
    return results


def plan_received(
    ids: Tensor, source_ends: Tensor, num_experts: int, rank: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    def explain() -> None:
        values.valid_ids(ids[: int(source_ends[-1])], num_experts)

    results = exchange_fakes.plan_received(ids, source_ends, num_experts, rank, align, pad_empty, rows)
    inputs = _wide(ids), _wide(source_ends)
    call("plan_received", align, pad_empty, num_experts, rank, *inputs, *results, explain=explain)
    return results


def stable_topk(keys: Tensor, k: int) -> Tensor:
    if k > _MOST_PASSES or keys.dim() != 2 or not keys.is_floating_point():
        return reference.stable_topk(keys, k)
    out = fakes.stable_topk(keys, k)
    call("stable_topk", keys, out)
    return out


def gather(x: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    return gather_into(x, route_of_row, max(row_of_route.shape[1], 1), fakes.gather(x, row_of_route, route_of_row))


def gather_into(x: Tensor, route_of_row: Tensor, top_k: int, out: Tensor) -> Tensor:
    """``gather`` into ``out``, whose rows are dense."""
    call("gather", row_major(x), route_of_row, top_k, out, _NO_PEERS)
    return out


def gather_sum(rows: Tensor, topk_weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    out = fakes.gather_sum(rows, topk_weights, row_of_route, route_of_row)
    call("gather_sum", row_major(rows), _NO_PEERS, topk_weights, row_of_route, out, True)
    return out


def sum_rows(rows: Tensor, topk_weights: Tensor | None, row_of_route: Tensor, out: Tensor) -> Tensor:
    """``gather_sum`` into ``out``, which may be memory that ranks share."""
    call("gather_sum", row_major(rows), _NO_PEERS, topk_weights, row_of_route, out, False)
    return out


def put_rows(x: Tensor, token_of_send: Tensor, top_k: int, peers: PeerRows) -> None:
    call("gather", row_major(x), token_of_send, top_k, *_row_store(peers))


def get_rows(out: Tensor, send_of_token: Tensor, peers: PeerRows) -> None:
    call("peer_get", *_row_store(peers), None, send_of_token, out, True)


def _row_store(peers: PeerRows) -> tuple[Argument, ...]:
    """``RowStore`` in ``csrc/rows.h``."""
    addresses = [peers.storage.data_ptr() + place + peers.column for place in peers.places]
    return None, torch.tensor([*itertools.accumulate(peers.counts, initial=0), *addresses], device="cpu"), peers.pitch


def combine_backward(
    dy: Tensor, rows: Tensor | None, topk_weights: Tensor, row_of_route: Tensor, route_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = fakes.combine_backward(dy, rows, topk_weights, row_of_route, route_of_row)
    rows = None if rows is None else row_major(rows)
    call("combine_backward", row_major(dy), rows, topk_weights, route_of_row, d_rows, d_weights)
    return d_rows, d_weights


def casts_to(fmt: Format) -> bool:
    """Whether :func:`quantize` takes ``fmt``."""
    return fmt.element in (DEVICE_E4M3, "e4m3fn")


def quantize(x: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    data, scale = fakes.quantize(x, fmt)
    quantize_into(x, fmt, data, scale)
    return data, scale


def quantize_into(x: Tensor, fmt: Format, data: Tensor, scale: Tensor) -> None:
    """Into contiguous results. It is fastest if the rows of ``x`` are dense."""
    if x.numel() == 0 or not casts_to(fmt):
        for target, result in zip((data, scale), casts.quantize(x, fmt), strict=True):
            target.copy_(result)
        return
    block = extent(x.shape[-2], fmt.rows), extent(x.shape[-1], fmt.columns)
    call("quantize", *block, fmt.pow2, *[each if each.dim() == 3 else each[None] for each in (x, data, scale)])


def dequantize(data: Tensor, scale: Tensor, fmt: Format, out: Tensor | None = None) -> Tensor:
    """``[M, N]`` in fp32."""
    out = scale.new_empty(data.shape) if out is None else out
    call("dequantize", *weight_fields(packed(fmt, data.contiguous()[None], scale[None])), out)
    return out
