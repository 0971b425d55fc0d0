"""Fake implementations of the rank-local ops: each allocates its op's outputs and nothing else.

Kernels call these to get their output buffers, so the two cannot disagree on a size, a dtype or a stride.
"""

import torch
from torch import Tensor

from ep_ops.meta.sizes import static


def _indices(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def sort_routes(
    ids: Tensor, groups: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """``counts [e]``, ``offsets [e]``, ``row_of_route [T, K]`` and ``route_of_row [R]``; -1 where there is none."""
    row_of_route = _indices(ids, ids.shape[0], static(ids.shape[1]))
    return ids.new_empty(groups, dtype=torch.int64), _indices(ids, groups), row_of_route, _indices(ids, rows)


def index_padding(
    offsets: Tensor, rows: int, padded_rows: int, align: int, pad_empty: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """``padded_offsets [e]``, ``padded_of_row [rows]`` and ``row_of_padded [padded_rows]``."""
    return _indices(offsets, static(offsets.shape[0])), _indices(offsets, rows), _indices(offsets, padded_rows)


def gather(x: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    """``rows [R, D]``: each row's token, or zeros."""
    static(row_of_route.shape[1])
    return x.new_empty(route_of_row.shape[0], static(x.shape[1]))


def gather_sum(rows: Tensor, weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    """``y [T, D]``: the weighted sum of each token's rows."""
    static(row_of_route.shape[1])
    return rows.new_empty(row_of_route.shape[0], static(rows.shape[1]))


def weighted_put(
    dy: Tensor, rows: Tensor | None, weights: Tensor, row_of_route: Tensor, route_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of ``gather_sum``: ``d_rows [R, D]``, and ``d_weights [T, K]`` or, without ``rows``, ``[0]``."""
    return gather(dy, row_of_route, route_of_row), weights.new_empty((0,) if rows is None else weights.shape)


def grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    """``out [R, out]``."""
    _, _, width = map(static, weight.shape)
    return rows.new_empty((rows.shape[0], width), dtype=out_dtype)


def grouped_wgrad(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """``[e, M, N]``: each group's ``a.T @ b``."""
    return a.new_empty(static(offsets.shape[0]), static(a.shape[1]), static(b.shape[1]))


def group_sum(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    """``[e, N]``: the sum of each group's rows."""
    return rows.new_empty((static(offsets.shape[0]), static(rows.shape[1])), dtype=out_dtype)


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
    """``y [T, D]``, and the pre-activation ``[R, 2F]`` or, without ``keep_pre``, ``[0]``."""
    for size in (*w_in.shape, *w_out.shape, row_of_route.shape[1]):
        static(size)
    return x.new_empty(x.shape), x.new_empty((route_of_row.shape[0], w_in.shape[1]) if keep_pre else (0,))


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
    """The gradients of x, weights, w_in, w_out, b_in and b_out; ``[0]`` for each that ``needs`` leaves out.

    ``transposed`` says which of the two weights are stored transposed. A gradient in its weight's layout saves
    autograd a copy.
    """

    def gradient(of: Tensor | None, needed: bool, flip: bool) -> Tensor:
        if of is None or not needed:
            return x.new_empty(0)
        if flip:
            _, height, width = of.shape
            return of.new_empty_strided(of.shape, (max(height * width, 1), 1, max(height, 1)))
        return of.new_empty(of.shape)

    flips = (False, False, *transposed, False, False)
    return tuple(map(gradient, (x, weights, w_in, w_out, b_in, b_out), needs, flips))
