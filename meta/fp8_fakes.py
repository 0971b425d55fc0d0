"""Fake implementations of the FP8 ops.

An operand is ``[..., outer, inner]`` and comes with its scales. Without them it is still in high precision, and the
op quantizes it: a compiler then cannot move that work, or its result, from backward into forward.
"""

import torch
from torch import Tensor

from ep_ops.meta import fp8_blocks
from ep_ops.meta.fp8_recipe import Cast, decode
from ep_ops.meta.sizes import static


def quantized(like: Tensor, shape: tuple[int, ...], cast: Cast) -> tuple[Tensor, Tensor]:
    """Bytes of ``shape``, and their scales."""
    shape = (*shape[:-1], static(shape[-1]))
    scales = fp8_blocks.scale_shape(shape, (cast.rows, cast.columns))
    return like.new_empty(shape, dtype=torch.uint8), like.new_empty(scales, dtype=torch.float32)


def fp8_quantize(x: Tensor, casts: str) -> tuple[Tensor, Tensor]:
    """The bytes and scales of ``x [M, N]`` or ``[e, M, N]``, both contiguous."""
    return quantized(x, x.shape, *decode(casts))


def fp8_dequantize(data: Tensor, scale: Tensor, casts: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)


def fp8_grouped_mm(
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor | None,
    offsets: Tensor,
    bias: Tensor | None,
    casts: str,
    dtype: torch.dtype,
) -> Tensor:
    """``[R, N]``, from ``a [R, K]`` and ``b [e, N, K]``. ``casts`` are theirs."""
    _, width, _ = map(static, b.shape)
    return a.new_empty((a.shape[0], width), dtype=dtype)


def fp8_grouped_wgrad(a: Tensor, b: Tensor, offsets: Tensor, casts: str, dtype: torch.dtype) -> Tensor:
    """``[e, M, N]``: each group's ``a.T @ b``. ``casts`` are those of ``a.T`` and ``b.T``, within a group."""
    return a.new_empty((static(offsets.shape[0]), static(a.shape[1]), static(b.shape[1])), dtype=dtype)


def fp8_moe_forward(
    x: Tensor,
    x_scale: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_in_scale: Tensor | None,
    w_out: Tensor,
    w_out_scale: Tensor | None,
    b_in: Tensor | None,
    b_out: Tensor | None,
    offsets: Tensor,
    row_of_route: Tensor,
    route_of_row: Tensor,
    casts: str,
    activation: str,
    dtype: torch.dtype,
    keep_pre: bool,
) -> tuple[Tensor, Tensor]:
    """As ``moe_forward``. ``casts`` are those of activations, w_in and w_out."""
    for size in (*w_in.shape, *w_out.shape, row_of_route.shape[1]):
        static(size)
    pre = (route_of_row.shape[0], w_in.shape[1]) if keep_pre else (0,)
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(pre, dtype=dtype)


def fp8_moe_backward(
    dy: Tensor,
    pre: Tensor | None,
    x: Tensor,
    x_scale: Tensor,
    weights: Tensor,
    w_in: Tensor | None,
    w_in_scale: Tensor | None,
    back_in: Tensor,
    back_in_scale: Tensor | None,
    back_out: Tensor,
    back_out_scale: Tensor | None,
    b_in: Tensor | None,
    b_out: Tensor | None,
    offsets: Tensor,
    row_of_route: Tensor,
    route_of_row: Tensor,
    casts: str,
    activation: str,
    needs: list[bool],
    transposed: list[bool],
    in_dtype: torch.dtype,
    out_dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """As ``moe_backward``, but a ``transposed`` weight's gradient has the transposed shape.

    ``back_in`` and ``back_out`` are the transposed weights; ``w_in`` serves only to recompute ``pre``. ``casts`` are
    those of activations, gradients, w_in, back_in and back_out.
    """

    def weight(back: Tensor, flip: bool, dtype: torch.dtype) -> Tensor:
        return dy.new_empty(back.shape if flip else back.mT.shape, dtype=dtype)

    makers = (
        lambda: dy.new_empty(dy.shape),
        lambda: weights.new_empty(weights.shape),
        lambda: weight(back_in, transposed[0], in_dtype),
        lambda: weight(back_out, transposed[1], out_dtype),
        lambda: dy.new_empty(0) if b_in is None else b_in.new_empty(b_in.shape),
        lambda: dy.new_empty(0) if b_out is None else b_out.new_empty(b_out.shape),
    )
    return tuple(make() if need else dy.new_empty(0) for make, need in zip(makers, needs, strict=True))
