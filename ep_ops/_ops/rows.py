"""Ops that move rows. Each one's gradient is made of the others, so they differentiate to any order."""

from typing import Any

from torch import Tensor

from ep_ops._ops.library import define, differentiate
from ep_ops.meta import fakes

_INDEX = "Tensor row_of_route, Tensor route_of_row, str backend"

gather = define(f"gather(Tensor x, {_INDEX}) -> Tensor", fakes.gather)
gather_sum = define(f"gather_sum(Tensor rows, Tensor? weights, {_INDEX}) -> Tensor", fakes.gather_sum)
weighted_put = define(
    f"weighted_put(Tensor dy, Tensor? rows, Tensor weights, {_INDEX}) -> (Tensor, Tensor)", fakes.weighted_put
)


def _save_gather(ctx: Any, output: Tensor, x: Tensor, *rest: Any) -> None:
    ctx.save_for_backward(*rest[:2])


def _gather_backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor]:
    return (gather_sum(d_rows, None, *ctx.saved_tensors, ctx.backend),)


def save_gather_sum(ctx: Any, output: Tensor, rows: Tensor, weights: Tensor | None, *rest: Any) -> None:
    # Only the weights' gradient needs the rows.
    ctx.save_for_backward(rows if weights is not None and weights.requires_grad else None, weights, *rest[:2])


def gather_sum_backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
    rows, weights, *index = ctx.saved_tensors
    if weights is None:
        return gather(dy, *index, ctx.backend), None
    d_rows, d_weights = weighted_put(dy, rows, weights, *index, ctx.backend)
    return d_rows, None if rows is None else d_weights


def _save_weighted_put(ctx: Any, output: tuple[Tensor, Tensor], *inputs: Any) -> None:
    ctx.save_for_backward(*inputs[:5])


def _weighted_put_backward(ctx: Any, by_rows: Tensor, by_weights: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    dy, rows, weights, *index = ctx.saved_tensors
    d_dy = gather_sum(by_rows, weights, *index, ctx.backend)
    _, d_weights = weighted_put(dy, by_rows, weights, *index, ctx.backend)
    if rows is None:
        return d_dy, None, d_weights
    d_rows, _ = weighted_put(dy, None, by_weights, *index, ctx.backend)
    return d_dy + gather_sum(rows, by_weights, *index, ctx.backend), d_rows, d_weights


differentiate(gather, _gather_backward, _save_gather)
differentiate(gather_sum, gather_sum_backward, save_gather_sum)
differentiate(weighted_put, _weighted_put_backward, _save_weighted_put)
