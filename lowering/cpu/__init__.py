"""Kernels for the CPU: C++ in ``csrc``, compiled on first use, and the functions that call it."""

from ep_ops.lowering.cpu.fp8_steps import fp8_grouped_mm, fp8_grouped_wgrad, fp8_moe_backward, fp8_moe_forward
from ep_ops.lowering.cpu.gemm import group_sum, grouped_mm, grouped_wgrad
from ep_ops.lowering.cpu.moe import moe_backward, moe_forward
from ep_ops.lowering.cpu.plan import index_padding, plan_received, plan_sends, sort_routes
from ep_ops.lowering.cpu.rows import gather, gather_sum, weighted_put

__all__ = [
    "fp8_grouped_mm",
    "fp8_grouped_wgrad",
    "fp8_moe_backward",
    "fp8_moe_forward",
    "gather",
    "gather_sum",
    "group_sum",
    "grouped_mm",
    "grouped_wgrad",
    "index_padding",
    "moe_backward",
    "moe_forward",
    "plan_received",
    "plan_sends",
    "sort_routes",
    "weighted_put",
]
