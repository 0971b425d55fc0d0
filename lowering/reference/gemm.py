"""The grouped GEMMs as a loop over groups, which reads the offsets on the host, and the layer as the chain rule."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ep_ops.lowering.reference import casts
from ep_ops.lowering.reference.activation import activate, activate_backward
from ep_ops.lowering.reference.casts import multiplied
from ep_ops.lowering.reference.rows import batch_invariant, gather, gather_sum, take, widen
from ep_ops.lowering.values import group_ranges
from ep_ops.meta import fakes
from ep_ops.meta.operands import Layer, Needs, Operand, Routes, SavedRows, factors_of, term_dtype


def busy_groups(offsets: Tensor, rows: int) -> dict[int, slice]:
    """The rows of each group that has any."""
    return {group: slice(start, end) for group, (start, end) in enumerate(group_ranges(offsets, rows)) if end > start}


def _rounded(weight: Operand, rows: Operand) -> Operand:
    """A plain fp32 weight acts as its rounding to the dtype of the rows."""
    return weight if weight.format or rows.format else Operand(weight.tensor.to(rows.tensor.dtype))


def grouped_mm(rows: Operand, weight: Operand, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    return _product(rows, _rounded(weight, rows), offsets, bias, out_dtype)


def _product(rows: Operand, weight: Operand, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    out, left = fakes.grouped_mm(rows, weight, offsets, bias, out_dtype).zero_(), multiplied(rows)
    for group, own in busy_groups(offsets, out.shape[0]).items():
        right = multiplied(weight, group).to(left.dtype)
        sums = batch_invariant(lambda some, right=right: some @ right, left[own])  # type: ignore[misc]
        out[own] = sums if bias is None else sums + bias[group]
    return out


def grouped_wgrad(a: Operand, b: Operand, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    out = fakes.grouped_wgrad(a, b, offsets, out_dtype)
    for group, (start, end) in enumerate(group_ranges(offsets, a.tensor.shape[0])):
        left, right = (multiplied(Operand(side.tensor[start:end].T, side.format)) for side in (a, b))
        out[group] = left @ right.T
    return out


def group_sum(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    out = fakes.group_sum(rows, offsets, out_dtype)
    for group, (start, end) in enumerate(group_ranges(offsets, rows.shape[0])):
        out[group] = widen(rows[start:end]).sum(0)
    return out


def _by_row(routes: Routes, tokens: Operand) -> Operand:
    """The values of ``tokens`` that are multiplied, for each row."""
    return Operand(gather(multiplied(tokens), routes.row_of_route, routes.route_of_row))


def gather_mm(rows: Operand, weight: Operand, bias: Tensor | None, routes: Routes, out_dtype: torch.dtype) -> Tensor:
    return _product(_by_row(routes, rows), _rounded(weight, rows), routes.offsets, bias, out_dtype)


def combine_mm(
    rows: Operand, weight: Operand, bias: Tensor | None, routes: Routes, out_dtype: torch.dtype, weights: Tensor | None
) -> Tensor:
    out = grouped_mm(rows, weight, routes.offsets, bias, term_dtype(out_dtype))
    return gather_sum(out, weights, routes.row_of_route, routes.route_of_row).to(out_dtype)


def gather_wgrad(tokens: Operand, rows: Operand, routes: Routes, out_dtype: torch.dtype, transposed: bool) -> Tensor:
    gathered = Operand(_by_row(routes, Operand(tokens.tensor)).tensor, tokens.format)
    sums = grouped_wgrad(gathered, rows, routes.offsets, out_dtype)
    return fakes.gather_wgrad(tokens, rows, routes, out_dtype, transposed).copy_(sums)


def _between(layer: Layer, dtype: torch.dtype) -> torch.dtype:
    """The dtype of the rows inside the layer. With quantized operands their rounding is part of the result."""
    return torch.promote_types(dtype, torch.float32) if layer.x.format is None else term_dtype(dtype)


def _pre(layer: Layer, dtype: torch.dtype) -> Tensor:
    return _product(_by_row(layer.routes, layer.x), layer.w_in.transposed(), layer.routes.offsets, layer.b_in, dtype)


def _merged(layer: Layer) -> Layer:
    """LoRA by its definition: the layer on ``w + scale * b @ a``."""

    def merged(weight: Operand, a: Tensor | None, b: Tensor | None) -> Operand:
        weight = _rounded(weight, layer.x)
        return weight if a is None or b is None else Operand(multiplied(weight) + scale * widen(b) @ widen(a))

    lora, scale = layer.lora, layer.lora_scale()
    w_in, w_out = merged(layer.w_in, lora.a_in, lora.b_in), merged(layer.w_out, lora.a_out, lora.b_out)
    return layer._replace(w_in=w_in, w_out=w_out)


def moe_forward(layer: Layer, keep_pre: bool) -> tuple[Tensor, Tensor]:
    routes, dtype, layer = layer.routes, layer.x.tensor.dtype, _merged(layer)
    pre = _pre(layer, dtype)
    values = batch_invariant(lambda some: activate(some, layer.activation, layer.captured), widen(pre))
    hidden = Operand(values, layer.x.format)
    out = _product(hidden, layer.w_out.transposed(), routes.offsets, layer.b_out, _between(layer, dtype))
    y = gather_sum(out, layer.topk_weights, routes.row_of_route, routes.route_of_row)
    return y.to(dtype), pre if keep_pre else pre.new_empty(0)


def moe_backward(
    layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, transposed: list[bool]
) -> tuple[Tensor, ...]:
    grads = fakes.moe_backward(layer, dy, pre, needs, transposed)
    _backward(layer, dy, pre, needs, grads)
    return grads


def moe_backward_rows(
    layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, rows_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    results = fakes.moe_backward_rows(layer, dy, pre, needs, rows_dtype)
    *grads, d_pre_values, d_pre_scale, weighted_values, weighted_scale = results
    d_pre, weighted = _backward(layer, dy, pre, needs._replace(w_in=False, w_out=False), grads)
    busy = busy_groups(layer.routes.offsets, d_pre.tensor.shape[0])
    for need, rows, values, scale in (
        (needs.w_in, d_pre, d_pre_values, d_pre_scale),
        (needs.w_out, weighted, weighted_values, weighted_scale),
    ):
        if need and rows.format is not None:
            groups = [casts.quantize(rows.tensor[own].T, rows.format) for own in busy.values()]
            casts.store_columns(groups, SavedRows(values, scale, rows.format))
        elif need:
            values.copy_(rows.tensor)
    return results


def moe_backward_weight(
    tokens: Operand, rows: SavedRows, routes: Routes, out_dtype: torch.dtype, rows_first: bool, transposed: bool
) -> Tensor:
    out = fakes.moe_backward_weight(tokens, rows, routes, out_dtype, rows_first, transposed).zero_()
    gathered = _by_row(routes, Operand(tokens.tensor) if tokens.data is None else tokens).tensor
    busy = busy_groups(routes.offsets, gathered.shape[0])
    if rows.format is None:
        sides = (widen(rows.values[own].T) for own in busy.values())
    else:
        sides = (casts.values(data, scale, rows.format) for data, scale in casts.load_columns(rows, busy.values()))
    for (group, own), by_row in zip(busy.items(), sides, strict=True):
        by_token = multiplied(Operand(gathered[own].T, tokens.format))
        out[group] = by_row @ by_token.T if rows_first else by_token @ by_row.T
    return out


def add_weight_gradient(
    tokens: Operand, rows: SavedRows, routes: Routes, out: Tensor, scale: float, rows_first: bool
) -> None:
    sums = moe_backward_weight(
        tokens, rows, routes, torch.promote_types(tokens.tensor.dtype, torch.float32), rows_first, False
    )
    for group in busy_groups(routes.offsets, routes.route_of_row.shape[0]):
        out[group].add_(sums[group], alpha=scale)


def _backward(
    layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, grads: Iterable[Tensor]
) -> tuple[Operand, Operand]:
    """Write ``grads``. Returns the gradient of ``pre``, and the activation times the routing weights."""
    layer = _merged(layer)
    offsets, row_of_route, route_of_row = layer.routes.offsets, layer.routes.row_of_route, layer.routes.route_of_row
    x_format, grad_format, between = layer.x.format, layer.grad_format, _between(layer, dy.dtype)
    pre = widen(_pre(layer, dy.dtype) if pre is None else pre)
    real, weight = (route_of_row >= 0)[:, None], take(layer.topk_weights.reshape(-1, 1), route_of_row).to(pre.dtype)
    dy_rows = _by_row(layer.routes, Operand(dy)).tensor

    # y = sum(weight * (hidden @ w_out.T + b_out)).
    # The routing weight multiplies d_hidden and not dy, because it would change the scales with which dy is quantized.
    d_hidden = widen(_product(Operand(dy_rows, grad_format), layer.w_out.for_backward(), offsets, None, between))
    hidden = activate(pre, layer.activation, layer.captured)
    d_weight = (d_hidden * hidden).sum(1, keepdim=True)
    if layer.b_out is not None:
        d_weight += _product(Operand(dy_rows), Operand(layer.b_out[:, :, None]), offsets, None, pre.dtype)
    weighted = Operand(torch.where(real, weight * hidden, 0), x_format)
    derivatives = activate_backward(weight * d_hidden, pre, layer.activation, layer.captured)
    d_pre_values, *captured_terms = (torch.where(real, terms, 0) for terms in derivatives)
    d_pre = Operand(d_pre_values, grad_format)
    w_in = layer.w_in.for_backward()
    a_in, b_in, a_out, b_out = (
        dy if factor is None else layer.lora_scale() * widen(factor) for factor in factors_of(layer.lora)
    )

    def dw_in() -> Tensor:
        return grouped_wgrad(d_pre, Operand(_by_row(layer.routes, layer.x).tensor, x_format), offsets, pre.dtype)

    def dw_out() -> Tensor:
        return grouped_wgrad(Operand(dy_rows, grad_format), weighted, offsets, pre.dtype)

    formulas: dict[str, Callable[[], Tensor]] = {
        "x": lambda: gather_sum(_product(d_pre, w_in, offsets, None, between), None, row_of_route, route_of_row),
        "topk_weights": lambda: take(d_weight, row_of_route)[..., 0],
        "w_in": dw_in,
        "w_out": dw_out,
        "b_in": lambda: group_sum(d_pre.tensor, offsets, pre.dtype),
        "b_out": lambda: group_sum((weight * dy_rows).to(between), offsets, pre.dtype),
        "captured": lambda: captured_terms[0].sum(1),
        "lora_a_in": lambda: b_in.mT @ dw_in(),
        "lora_b_in": lambda: dw_in() @ a_in.mT,
        "lora_a_out": lambda: b_out.mT @ dw_out(),
        "lora_b_out": lambda: dw_out() @ a_out.mT,
    }
    for name, grad in zip(Needs._fields, grads, strict=False):
        if getattr(needs, name):
            grad.copy_(formulas[name]())
    return d_pre, weighted
