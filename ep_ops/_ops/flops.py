"""FLOP formulas for ``FlopCounterMode``, and for the partitioner under ``activation_memory_budget``.

They count the rows that are really multiplied, which means reading a tensor. A traced tensor has no values, and there
they count the most rows that its shapes allow.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ep_ops._ops import gemm, moe


def counts_flops(op: torch._ops.OpOverload) -> Callable[[Callable[..., int]], Any]:
    """Register a formula that takes ``op``'s own arguments."""

    def register(formula: Callable[..., int]) -> Any:
        return register_flop_formula(op.overloadpacket, get_raw=True)(lambda *args, out_val=None: formula(*args))

    return register


def _has_values(tensor: object) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def grouped_rows(rows: Tensor, offsets: Tensor) -> int:
    """The rows inside groups, padding included."""
    return int(offsets[-1]) if _has_values(offsets) and offsets.numel() else rows.shape[0]


def routed_rows(counts: Tensor, row_of_route: Tensor, route_of_row: Tensor) -> int:
    """The real rows of a plan."""
    return int(counts.sum()) if _has_values(counts) else torch.sym_min(row_of_route.numel(), route_of_row.shape[0])


def product_flops(rows: int, weight: Tensor) -> int:
    """Of multiplying ``rows`` rows by one matrix of ``weight [e, a, b]`` each."""
    return 2 * rows * weight.shape[1] * weight.shape[2]


@counts_flops(gemm.grouped_mm)
def _grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor, *rest: Any) -> int:
    return product_flops(grouped_rows(rows, offsets), weight)


@counts_flops(gemm.grouped_wgrad)
def _grouped_wgrad(a: Tensor, b: Tensor, offsets: Tensor, backend: str) -> int:
    return 2 * grouped_rows(a, offsets) * a.shape[1] * b.shape[1]


@counts_flops(moe.moe_forward)
def _moe_forward(x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor, *rest: Any) -> int:
    _, _, counts, _, row_of_route, route_of_row, *_ = rest
    rows = routed_rows(counts, row_of_route, route_of_row)
    return product_flops(rows, w_in) + product_flops(rows, w_out)


@counts_flops(moe.moe_backward)
def _moe_backward(dy: Tensor, pre: Tensor | None, x: Tensor, weights: Tensor, *rest: Any) -> int:
    w_in, w_out, _, _, counts, _, row_of_route, route_of_row, _, needs, *_ = rest
    rows = routed_rows(counts, row_of_route, route_of_row)
    return product_flops(rows, w_in) * (needs[0] + needs[2] + (pre is None)) + product_flops(rows, w_out) * (
        1 + needs[3]
    )
