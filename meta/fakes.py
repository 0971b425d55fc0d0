"""Fake implementations of the rank-local ops: each allocates its op's outputs and nothing else.

Many kernels call these for their output buffers. For all of them, ``opcheck`` in the tests compares the sizes, dtypes
and strides. Widths go through ``static``, since a symbolic one would cost the kernels their vector loads.
"""

import torch
from torch import Tensor

from ep_ops.meta import formats
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.operands import Layer, Needs, Operand, Routes, SavedRows, factors_of
from ep_ops.meta.sizes import COLUMN_TILE, max_row_tiles, static


def _indices(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(*shape, dtype=torch.int32)


def sort_routes(
    ids: Tensor, groups: int, align: int, pad_empty: bool, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """``counts [e]``, ``offsets [e]``, ``row_of_route [T, K]`` and ``route_of_row [R]``; -1 where there is none."""
    row_of_route = _indices(ids, ids.shape[0], static(ids.shape[1]))
    return ids.new_empty(groups, dtype=torch.int64), _indices(ids, groups), row_of_route, _indices(ids, rows)


def stable_topk(keys: Tensor, k: int) -> Tensor:
    """The indices of the last dimension's k largest keys, best first. The earlier wins a tie. NaN counts as -inf."""
    return keys.new_empty(*keys.shape[:-1], k, dtype=torch.int64)


def index_padding(
    offsets: Tensor, rows: int, padded_rows: int, align: int, pad_empty: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """``padded_offsets [e]``, ``padded_of_row [rows]`` and ``row_of_padded [padded_rows]``."""
    return _indices(offsets, static(offsets.shape[0])), _indices(offsets, rows), _indices(offsets, padded_rows)


def gather(x: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    """``rows [R, D]``: each row's token, or zeros."""
    static(row_of_route.shape[1])
    return x.new_empty(route_of_row.shape[0], static(x.shape[1]))


def gather_sum(rows: Tensor, topk_weights: Tensor | None, row_of_route: Tensor, route_of_row: Tensor) -> Tensor:
    """``y [T, D]``: the weighted sum of each token's rows."""
    static(row_of_route.shape[1])
    return rows.new_empty(row_of_route.shape[0], static(rows.shape[1]))


def combine_backward(
    dy: Tensor, rows: Tensor | None, topk_weights: Tensor, row_of_route: Tensor, route_of_row: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of ``gather_sum``: ``d_rows [R, D]``, and ``d_weights [T, K]`` or, without ``rows``, ``[0]``."""
    return gather(dy, row_of_route, route_of_row), topk_weights.new_empty((0,) if rows is None else topk_weights.shape)


def quantize(x: Tensor, fmt: Format, shape: tuple[int, ...] | None = None) -> tuple[Tensor, Tensor]:
    """Contiguous bytes and scales, for ``x [M, N]`` or ``[e, M, N]``, or for another ``shape``."""
    *outer, width = x.shape if shape is None else shape
    shape = (*outer, static(width))
    scales = formats.scale_shape(shape, (fmt.rows, fmt.columns))
    return x.new_empty(shape, dtype=torch.uint8), x.new_empty(scales, dtype=torch.float32)


def column_form(offsets: Tensor, rows: int, width: int, fmt: Format) -> tuple[Tensor, Tensor]:
    """Bytes ``[tiles, width, 128]`` and scales ``[blocks, width]``, for rows quantized along each group's columns.

    Tiles start with their group, and its last one is filled with zeros. A whole group's scale is repeated for each of
    its tiles. The tiles past the last group are unwritten.
    """
    data, scale = column_shapes(static(offsets.shape[0]), rows, width, fmt)
    return offsets.new_empty(data, dtype=torch.uint8), offsets.new_empty(scale, dtype=torch.float32)


def column_shapes(groups: int, rows: int, width: int, fmt: Format) -> tuple[tuple[int, ...], tuple[int, ...]]:
    tiles = max_row_tiles(rows, groups, COLUMN_TILE)
    return (tiles, width, COLUMN_TILE), (tiles * (1 if fmt.columns == WHOLE else COLUMN_TILE // fmt.columns), width)


def dequantize(data: Tensor, scale: Tensor, fmt: Format, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)


def grouped_mm(rows: Operand, weight: Operand, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    """``out [R, out]``."""
    _, _, width = map(static, weight.tensor.shape)
    return rows.tensor.new_empty((rows.tensor.shape[0], width), dtype=out_dtype)


def grouped_wgrad(a: Operand, b: Operand, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    """``[e, M, N]``: each group's ``a.T @ b``. The formats are those of ``a.T`` and ``b.T``, within a group."""
    shape = static(offsets.shape[0]), static(a.tensor.shape[1]), static(b.tensor.shape[1])
    return a.tensor.new_empty(shape, dtype=out_dtype)


def group_sum(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    """``[e, N]``: the sum of each group's rows."""
    return rows.new_empty((static(offsets.shape[0]), static(rows.shape[1])), dtype=out_dtype)


def gather_mm(rows: Operand, weight: Operand, bias: Tensor | None, routes: Routes, out_dtype: torch.dtype) -> Tensor:
    """``out [R, out]``, where ``rows`` holds tokens."""
    *_, width = map(static, (routes.row_of_route.shape[1], *weight.tensor.shape))
    return rows.tensor.new_empty((routes.route_of_row.shape[0], width), dtype=out_dtype)


def combine_mm(
    rows: Operand, weight: Operand, bias: Tensor | None, routes: Routes, out_dtype: torch.dtype, weights: Tensor | None
) -> Tensor:
    """``y [T, out]``."""
    *_, width = map(static, (routes.row_of_route.shape[1], *weight.tensor.shape))
    return rows.tensor.new_empty((routes.row_of_route.shape[0], width), dtype=out_dtype)


def gather_wgrad(tokens: Operand, rows: Operand, routes: Routes, out_dtype: torch.dtype, transposed: bool) -> Tensor:
    """``[e, D, N]``, as ``grouped_wgrad`` of each row's token and the row."""
    static(routes.row_of_route.shape[1])
    shape = [static(size) for size in (routes.offsets.shape[0], tokens.tensor.shape[1], rows.tensor.shape[1])]
    return gradient(rows.tensor.new_empty((), dtype=out_dtype).expand(shape), transposed)


def moe_forward(layer: Layer, keep_pre: bool) -> tuple[Tensor, Tensor]:
    """``y [T, D]``, and the pre-activation ``[R, 2F]`` or, without ``keep_pre``, ``[0]``."""
    x, w_in, routes = layer.x.tensor, layer.w_in.tensor, layer.routes
    if type(x) is not Tensor:  # it is being traced
        for size in (*w_in.shape, *layer.w_out.tensor.shape, routes.row_of_route.shape[1]):
            static(size)
        for factor in factors_of(layer.lora):
            list(map(static, () if factor is None else factor.shape))
    pre = x.new_empty(routes.route_of_row.shape[0], w_in.shape[1]) if keep_pre else x.new_empty(0)
    return x.new_empty(*x.shape), pre


def moe_backward(
    layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, transposed: list[bool]
) -> tuple[Tensor, ...]:
    """The gradients that ``needs`` names, and ``[0]`` for the others. ``transposed`` is of w_in and w_out.

    Those of LoRA's factors all lie in memory as ``[e, r, features]``, the form that their GEMMs write fastest.
    """
    (in_transposed, out_transposed), (_, *others) = transposed, layer.differentiable()
    flips = Needs(False, False, in_transposed, out_transposed, False, False, lora_b_in=True, lora_b_out=True)
    return tuple(
        gradient(of, flip) if need and of is not None else dy.new_empty(0)
        for of, need, flip in zip((dy, *others), needs, flips, strict=False)
    )


def moe_backward_rows(
    layer: Layer, dy: Tensor, pre: Tensor | None, needs: Needs, rows_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """A gradient for each field of ``needs``, with ``[0]`` for the two weights. Then two pairs of values and scales.

    The pairs are the gradient of ``pre``, if w_in needs a gradient, and the activation times the routing weights, if
    w_out does. Plain values are in ``rows_dtype`` and have no scales, and rows that have no route may be unwritten.
    """
    grads = moe_backward(layer, dy, pre, needs._replace(w_in=False, w_out=False), [False, False])
    rows = layer.routes.route_of_row.shape[0]

    def kept(need: bool, width: int, fmt: Format | None) -> tuple[Tensor, Tensor]:
        if need and fmt is not None:
            return column_form(layer.routes.offsets, rows, static(width), fmt)
        return dy.new_empty((rows, static(width)), dtype=rows_dtype) if need else dy.new_empty(0), dy.new_empty(0)

    return (
        *grads,
        *[dy.new_empty(0) for _ in needs[len(grads) :]],
        *kept(needs.w_in, layer.w_in.tensor.shape[1], layer.grad_format),
        *kept(needs.w_out, layer.w_out.tensor.shape[2], layer.x.format),
    )


def moe_backward_weight(
    tokens: Operand, rows: SavedRows, routes: Routes, out_dtype: torch.dtype, rows_first: bool, transposed: bool
) -> Tensor:
    """``[e, D, C]`` as ``gather_wgrad`` gives it or, with ``rows_first``, ``[e, C, D]``."""
    static(routes.row_of_route.shape[1])
    groups, dim, width = map(static, (routes.offsets.shape[0], tokens.tensor.shape[1], rows.values.shape[1]))
    shape = (groups, width, dim) if rows_first else (groups, dim, width)
    return gradient(rows.values.new_empty((), dtype=out_dtype).expand(shape), transposed)


def gradient(of: Tensor, transposed: bool) -> Tensor:
    """Contiguous, or stored transposed as its weight is, which saves autograd a copy."""
    if not transposed:
        return of.new_empty(of.shape)
    _, height, width = of.shape
    return of.new_empty_strided(of.shape, (max(height * width, 1), 1, max(height, 1)))
