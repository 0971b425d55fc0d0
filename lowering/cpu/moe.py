"""The whole expert layer: one compiled call forward, and one backward."""

import functools
import math

from torch import Tensor

from ep_ops.lowering.cpu.gemm import policy
from ep_ops.lowering.cpu.library import call, dense_rows
from ep_ops.meta import fakes
from ep_ops.meta.activation import decode

# As csrc/activation.h numbers them.
_FUNCTIONS = {("swiglu", "none"): 0, ("geglu", "none"): 1, ("gelu", "none"): 1, ("relu2", "none"): 3}
_FUNCTIONS |= {("geglu", "tanh"): 2, ("gelu", "tanh"): 2}


@functools.cache
def _activation_fields(text: str) -> tuple[int, int, float, float, float]:
    activation = decode(text)
    function = _FUNCTIONS[activation.name, activation.approximate]
    layout = 2 if activation.interleaved else int(activation.gated)
    return function, layout, activation.alpha, activation.limit or math.inf, activation.up_bias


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
    operands = (weights, w_in, w_out, b_in, b_out, counts, offsets)
    y, pre = fakes.moe_forward(x, *operands, row_of_route, route_of_row, activation, keep_pre)
    layer = (*policy(x.dtype), *_activation_fields(activation), dense_rows(x), *operands, route_of_row)
    call("moe_forward", *layer, y, pre if keep_pre else None)
    return y, pre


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
    operands = (weights, w_in, w_out, b_in, b_out, counts, offsets)
    grads = fakes.moe_backward(dy, pre, x, *operands, row_of_route, route_of_row, activation, needs, transposed)
    layer = (*policy(x.dtype), *_activation_fields(activation), dense_rows(x), *operands, route_of_row)
    wanted = (grad if need else None for grad, need in zip(grads, needs, strict=True))
    call("moe_backward", *layer, dense_rows(dy), pre, *wanted)
    return grads
