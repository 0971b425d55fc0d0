"""The whole expert layer as a sequence of launches. Gathers and activations ride inside the GEMMs."""

import torch
from torch import Tensor

from ep_ops.lowering.inlining import inlined
from ep_ops.lowering.triton.gather_sum import sum_rows
from ep_ops.lowering.triton.gemm import grouped_gemm, tile_for
from ep_ops.lowering.triton.group_sum import sum_groups
from ep_ops.lowering.triton.launch import row_major
from ep_ops.lowering.triton.schedule import Schedule, make_schedule
from ep_ops.lowering.triton.wgrad import weight_gradient
from ep_ops.meta import fakes
from ep_ops.meta.activation import decode
from ep_ops.meta.sizes import cdiv, static


@inlined
def moe_forward(
    x: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    counts: Tensor,
    offsets: Tensor,
    row_of_route: Tensor,
    route_of_row: Tensor,
    activation: str,
    keep_pre: bool,
) -> tuple[Tensor, Tensor]:
    layout = (counts, offsets, row_of_route, route_of_row)
    y, pre = fakes.moe_forward(x, weights, w_in, w_out, b_in, b_out, *layout, activation, keep_pre)
    rows = route_of_row.shape[0]
    schedule = make_schedule(x, offsets, rows, check=False)
    hidden = grouped_gemm(
        row_major(x),
        w_in.mT,
        schedule,
        out=x.new_empty(rows, w_out.shape[2]),
        bias=b_in,
        gathered=(route_of_row.contiguous(), static(row_of_route.shape[1])),
        zero_tail=keep_pre,
        epilogue="activate",
        activation=decode(activation),
        pre=pre if keep_pre else None,
    )
    # Contiguous rows and a sum afterwards beat a scatter from the epilogue, and they need no atomics.
    out = grouped_gemm(hidden, w_out.mT, schedule, out=x.new_empty(rows, x.shape[1]), bias=b_out)
    return sum_rows(out, weights, row_of_route, out=y), pre


@inlined
def moe_backward(
    dy: Tensor,
    pre: Tensor | None,
    x: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    counts: Tensor,
    offsets: Tensor,
    row_of_route: Tensor,
    route_of_row: Tensor,
    activation: str,
    needs: list[bool],
    transposed: list[bool],
) -> tuple[Tensor, ...]:
    layout = (counts, offsets, row_of_route, route_of_row)
    grads = fakes.moe_backward(dy, pre, x, weights, w_in, w_out, b_in, b_out, *layout, activation, needs, transposed)
    dx, d_weights, dw_in, dw_out, db_in, db_out = (g if need else None for g, need in zip(grads, needs, strict=True))
    rows, top_k = route_of_row.shape[0], static(row_of_route.shape[1])
    routes, weights = route_of_row.contiguous(), weights.contiguous()
    x, dy = row_major(x), row_major(dy)
    schedule = make_schedule(x, offsets, rows, check=False)
    if pre is None:
        pre = x.new_empty(rows, w_in.shape[1])
        grouped_gemm(x, w_in.mT, schedule, out=pre, bias=b_in, gathered=(routes, top_k))

    shares = cdiv(static(w_out.shape[2]), tile_for(dy, w_out, schedule, "differentiate").n)
    dots = None if d_weights is None else x.new_empty((rows, shares), dtype=torch.float32)
    scaled_hidden = None if dw_out is None else x.new_empty(rows, w_out.shape[2])
    d_pre = grouped_gemm(
        dy,
        w_out,
        schedule,
        out=x.new_empty(rows, w_in.shape[1]),
        gathered=(routes, top_k),
        epilogue="differentiate",
        activation=decode(activation),
        pre=pre.contiguous(),
        weights=weights,
        scaled_hidden=scaled_hidden,
        dots=dots,
    )
    if d_weights is not None and dots is not None:
        _routing_gradient(dy, dots, b_out, schedule, row_of_route, routes, out=d_weights)
    if dw_out is not None and scaled_hidden is not None:
        weight_gradient(
            dy, scaled_hidden, offsets, rows, out=dw_out, transposed=transposed[1], a_routes=routes, top_k=top_k
        )
        del scaled_hidden
    if dw_in is not None:
        weight_gradient(d_pre, x, offsets, rows, out=dw_in, transposed=transposed[0], b_routes=routes, top_k=top_k)
    if db_in is not None:
        sum_groups(d_pre, offsets, out=db_in)
    if db_out is not None:
        sum_groups(dy, offsets, out=db_out, route_of_row=routes, weights=weights)
    if dx is not None:
        sum_rows(grouped_gemm(d_pre, w_in, schedule, out=x.new_empty(rows, x.shape[1])), None, row_of_route, out=dx)
    return grads


def _routing_gradient(
    dy: Tensor,
    dots: Tensor,
    b_out: Tensor | None,
    schedule: Schedule,
    row_of_route: Tensor,
    route_of_row: Tensor,
    *,
    out: Tensor,
) -> None:
    """``out [T, K] = <dy @ w_out, activation> + <dy, b_out>``, the first term from its shares in ``dots``."""
    per_row = dots.sum(1, keepdim=True)
    if b_out is not None:
        gathered = (route_of_row, static(row_of_route.shape[1]))
        column = b_out.to(dy.dtype)[:, :, None]
        per_row = per_row + grouped_gemm(dy, column, schedule, out=dots.new_empty(schedule.rows, 1), gathered=gathered)
    routes = row_of_route.numel()
    out.copy_(sum_rows(per_row, None, row_of_route.reshape(routes, 1), out=out.new_empty(routes, 1)).view(out.shape))
