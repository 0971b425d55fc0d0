"""FLOP formulas of the FP8 products, counted as in :mod:`ep_ops._ops.flops`."""

from typing import Any

from torch import Tensor

from ep_ops._ops import fp8
from ep_ops._ops.flops import counts_flops, grouped_rows, product_flops, routed_rows


def _real_rows(row_of_route: Tensor, route_of_row: Tensor) -> int:
    counts = route_of_row >= 0 if type(route_of_row) is Tensor else route_of_row
    return routed_rows(counts, row_of_route, route_of_row)


@counts_flops(fp8.grouped_mm)
def _grouped_mm(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, offsets: Tensor, *rest: Any) -> int:
    return product_flops(grouped_rows(a, offsets), b)


@counts_flops(fp8.grouped_wgrad)
def _grouped_wgrad(a: Tensor, b: Tensor, offsets: Tensor, *rest: Any) -> int:
    return 2 * grouped_rows(a, offsets) * a.shape[1] * b.shape[1]


@counts_flops(fp8.moe_forward)
def _moe_forward(*args: Any) -> int:
    w_in, w_out, rows = args[3], args[5], _real_rows(*args[10:12])
    return product_flops(rows, w_in) + product_flops(rows, w_out)


@counts_flops(fp8.moe_backward)
def _moe_backward(dy: Tensor, pre: Tensor | None, *rest: Any) -> int:
    back_in, back_out, rows, needs = rest[5], rest[7], _real_rows(*rest[12:14]), rest[16]
    first = needs[0] + needs[2] + (pre is None)
    return product_flops(rows, back_in) * first + product_flops(rows, back_out) * (1 + needs[3])
