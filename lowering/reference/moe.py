"""The whole expert layer from the other reference kernels, in fp32 between its ends."""

import torch
from torch import Tensor

from ep_ops.lowering.reference.activation import activate, activate_backward
from ep_ops.lowering.reference.gemm import group_sum, grouped_mm, grouped_wgrad
from ep_ops.lowering.reference.rows import batch_invariant, gather, gather_sum, weighted_put, widen
from ep_ops.meta import fakes
from ep_ops.meta.activation import decode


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
    pre = grouped_mm(gather(x, row_of_route, route_of_row), w_in.mT, offsets, b_in, x.dtype)
    hidden = batch_invariant(lambda some: activate(some, decode(activation)), widen(pre))
    out = grouped_mm(hidden, w_out.mT, offsets, b_out, hidden.dtype)
    return gather_sum(out, weights, row_of_route, route_of_row).to(x.dtype), pre if keep_pre else x.new_empty(0)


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
    index = (row_of_route, route_of_row)
    rows = gather(x, *index)
    pre = widen(grouped_mm(rows, w_in.mT, offsets, b_in, x.dtype) if pre is None else pre)
    hidden = activate(pre, decode(activation))
    out = grouped_mm(hidden, w_out.mT, offsets, b_out, pre.dtype)
    d_out, d_weights = weighted_put(widen(dy), out, weights, *index)
    d_pre = torch.empty_like(pre)
    activate_backward(grouped_mm(d_out, w_out, offsets, None, pre.dtype), pre, decode(activation), d_pre=d_pre)
    computed = (
        gather_sum(grouped_mm(d_pre, w_in, offsets, None, pre.dtype), None, *index),
        d_weights,
        grouped_wgrad(d_pre, rows, offsets),
        grouped_wgrad(d_out, hidden, offsets),
        group_sum(d_pre, offsets, pre.dtype),
        group_sum(d_out, offsets, pre.dtype),
    )
    grads = fakes.moe_backward(
        dy, pre, x, weights, w_in, w_out, b_in, b_out, counts, offsets, *index, activation, needs, transposed
    )
    return tuple(grad.copy_(value) if need else grad for grad, value, need in zip(grads, computed, needs, strict=True))
