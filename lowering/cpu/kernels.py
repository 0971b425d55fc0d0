"""The functions that call the C++ kernels. Each passes the fields of its kernel's struct, in order."""

import array
import functools
import itertools

import torch
from torch import Tensor

from ep_ops.lowering import values
from ep_ops.lowering.cpu.activation import address
from ep_ops.lowering.cpu.library import Argument, call, dense_rows
from ep_ops.lowering.cpu.weights import weight_fields
from ep_ops.lowering.programs.translate import program_of
from ep_ops.lowering.reference import plan as reference
from ep_ops.meta import exchange_fakes, fakes
from ep_ops.meta.formats import DEVICE_E4M3, Format, extent
from ep_ops.meta.operands import Layer, Needs, Operand, Routes, SavedRows, packed
from ep_ops.meta.program import LAYOUTS
from ep_ops.meta.wire import PeerRows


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


def gather(x: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    return gather_into(x, route_of_row, max(row_of_route.shape[1], 1), fakes.gather(x, row_of_route, route_of_row))


def gather_into(x: Tensor, route_of_row: Tensor, top_k: int, out: Tensor) -> Tensor:
    """``gather`` into ``out``, whose rows are dense."""
    call("gather", dense_rows(x), route_of_row, out, top_k)
    return out


def gather_sum(rows: Tensor, topk_weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    out = fakes.gather_sum(rows, topk_weights, row_of_route, route_of_row)
    call("gather_sum", dense_rows(rows), topk_weights, row_of_route, out, True)
    return out


def sum_rows(rows: Tensor, topk_weights: Tensor | None, row_of_route: Tensor, out: Tensor) -> Tensor:
    """``gather_sum`` into ``out``, which may be memory that ranks share."""
    call("gather_sum", dense_rows(rows), topk_weights, row_of_route, out, False)
    return out


def put_rows(x: Tensor, token_of_send: Tensor, top_k: int, peers: PeerRows) -> None:
    table = _peer_table(peers)
    call(
        "peer_put",
        table.buffer_info()[0],
        len(peers.places),
        peers.pitch,
        peers.column,
        dense_rows(x),
        token_of_send,
        top_k,
    )


def get_rows(out: Tensor, send_of_token: Tensor, peers: PeerRows) -> None:
    table = _peer_table(peers)
    call("peer_get", table.buffer_info()[0], len(peers.places), peers.pitch, peers.column, send_of_token, out)


def _peer_table(peers: PeerRows) -> "array.array[int]":
    base = peers.storage.data_ptr()
    return array.array("q", [*itertools.accumulate(peers.counts, initial=0), *[base + place for place in peers.places]])


def combine_backward(
    dy: Tensor, rows: Tensor | None, topk_weights: Tensor, row_of_route: Tensor, route_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = fakes.combine_backward(dy, rows, topk_weights, row_of_route, route_of_row)
    rows = None if rows is None else dense_rows(rows)
    call("combine_backward", dense_rows(dy), rows, topk_weights, route_of_row, d_rows, d_weights)
    return d_rows, d_weights


def casts_rows(fmt: Format) -> bool:
    """Whether :func:`quantize` takes ``fmt``."""
    return fmt.rows == 1 and fmt.element in (DEVICE_E4M3, "e4m3fn")


def quantize(x: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    data, scale = fakes.quantize(x, fmt)
    rows = [each.flatten(0, -2) for each in (x, data, scale)]
    call("quantize_rows", extent(x.shape[-1], fmt.columns), fmt.pow2, *rows)
    return data, scale


def dequantize(data: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    """``[M, N]`` in fp32."""
    out = scale.new_empty(data.shape)
    call("dequantize", *weight_fields(packed(fmt, data.contiguous()[None], scale[None])), out)
    return out


@functools.cache
def has_amx() -> bool:
    """Whether torch's bf16 GEMM runs on AMX, which has several times the peak of the vector units."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16")) and torch.backends.mkldnn.is_available()


def policy(out_dtype: torch.dtype) -> tuple[bool, bool]:
    """The fields of ``Policy`` in ``csrc/multiply.h``."""
    torch_gemm = out_dtype == torch.bfloat16 and has_amx() and bool(torch.backends.mkldnn.enabled)
    return torch.are_deterministic_algorithms_enabled(), torch_gemm


def grouped_mm(rows: Operand, weight: Operand, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    out = fakes.grouped_mm(rows, weight, offsets, bias, out_dtype)
    explain = functools.partial(values.group_ranges, offsets, out.shape[0])
    operands = (*weight_fields(weight), dense_rows(rows.tensor))
    call("grouped_mm", *policy(out_dtype), *operands, offsets, bias, out, explain=explain)
    return out


def grouped_wgrad(a: Operand, b: Operand, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    out = fakes.grouped_wgrad(a, b, offsets, out_dtype)
    explain = functools.partial(values.group_ranges, offsets, a.tensor.shape[0])
    call("grouped_wgrad", *policy(out_dtype), dense_rows(a.tensor), dense_rows(b.tensor), offsets, out, explain=explain)
    return out


def gather_mm(rows: Operand, weight: Operand, bias: Tensor | None, routes: Routes, out_dtype: torch.dtype) -> Tensor:
    out = fakes.gather_mm(rows, weight, bias, routes, out_dtype)
    call("gather_mm", *policy(out_dtype), *routes, *weight_fields(weight), dense_rows(rows.tensor), bias, out)
    return out


def combine_mm(
    rows: Operand, weight: Operand, bias: Tensor | None, routes: Routes, out_dtype: torch.dtype, weights: Tensor | None
) -> Tensor:
    y = fakes.combine_mm(rows, weight, bias, routes, out_dtype, weights)
    call("combine_mm", *policy(out_dtype), *routes, *weight_fields(weight), dense_rows(rows.tensor), bias, weights, y)
    return y


def gather_wgrad(tokens: Operand, rows: Operand, routes: Routes, out_dtype: torch.dtype, transposed: bool) -> Tensor:
    out = fakes.gather_wgrad(tokens, rows, routes, out_dtype, transposed)
    call("gather_wgrad", *policy(out_dtype), *routes, dense_rows(tokens.tensor), dense_rows(rows.tensor), out)
    return out


def group_sum(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    out, explain = fakes.group_sum(rows, offsets, out_dtype), lambda: values.group_ranges(offsets, rows.shape[0])
    call("group_sum", dense_rows(rows), offsets, out, explain=explain)
    return out


@functools.cache
def _activation_fields(activation: str) -> tuple[int, int]:
    return address(activation), LAYOUTS.index(program_of(activation).layout)


def activate(
    pre: Tensor, activation: str, captured: Tensor | None, d_hidden: Tensor | None = None, terms: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """In fp32: the activation and, given its gradient, that of ``pre``.

    ``terms [R, n * F]``, if given, gets each row's terms of the gradient of ``captured``.
    """
    width = pre.shape[1] // (1 if program_of(activation).layout == "none" else 2)
    hidden = pre.new_empty((pre.shape[0], width), dtype=torch.float32)
    d_pre = None if d_hidden is None else hidden.new_empty(pre.shape)
    call("activate_rows", *_activation_fields(activation), captured, pre, d_hidden, hidden, d_pre, terms)
    return hidden, d_pre


def _layer_fields(layer: Layer) -> tuple[Argument, ...]:
    x, routes = layer.x.tensor, layer.routes
    tensors = (*weight_fields(layer.w_in), *weight_fields(layer.w_out), dense_rows(x), layer.topk_weights)
    settings = (*policy(x.dtype), *_activation_fields(layer.activation), layer.captured)
    plan = (routes.counts, routes.offsets, routes.route_of_row)
    return *settings, *tensors, layer.b_in, layer.b_out, *plan, *layer.lora[:4], float(layer.lora_scale())


def moe_forward(layer: Layer, keep_pre: bool) -> tuple[Tensor, Tensor]:
    y, pre = fakes.moe_forward(layer, keep_pre)
    call("moe_forward", *_layer_fields(layer), y, pre if keep_pre else None)
    return y, pre


def moe_backward(
    layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, transposed: list[bool]
) -> tuple[Tensor, ...]:
    grads = fakes.moe_backward(layer, dy, pre, needs, transposed)
    _backward(layer, dy, pre, needs, grads, (None, None))
    return grads


def moe_backward_rows(
    layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, rows_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    results = fakes.moe_backward_rows(layer, dy, pre, needs, rows_dtype)
    d_pre, _, hidden, _ = results[len(needs) :]
    kept = (d_pre if needs.w_in else None, hidden if needs.w_out else None)
    _backward(layer, dy, pre, needs._replace(w_in=False, w_out=False), results, kept)
    return results


def moe_backward_weight(
    tokens: Operand, rows: SavedRows, routes: Routes, out_dtype: torch.dtype, rows_first: bool, transposed: bool
) -> Tensor:
    out = fakes.moe_backward_weight(tokens, rows, routes, out_dtype, rows_first, transposed)
    sides = (dense_rows(tokens.tensor), dense_rows(rows.values))
    call("gather_wgrad", *policy(out_dtype), *routes, *sides, out.mT if rows_first else out)
    return out


def _backward(
    layer: Layer,
    dy: Tensor,
    pre: Tensor | None,
    needs: Needs,
    grads: tuple[Tensor, ...],
    kept: tuple[Tensor | None, Tensor | None],
) -> None:
    wanted = [grads[index] if need else None for index, need in enumerate(needs)]
    parts = grads[6].new_empty(layer.w_in.tensor.shape[0], grads[6].numel()) if needs.captured else None
    call("moe_backward", *_layer_fields(layer), dense_rows(dy), pre, *wanted[:6], parts, *wanted[7:], *kept)
    if parts is not None:
        torch.sum(parts, 0, out=grads[6].view(-1))
