"""Kernels for the CPU: loops over cache-sized pieces, around torch's own matrix products."""

from ep_ops.lowering.cpu.decode import sort_routes
from ep_ops.lowering.cpu.fp8_steps import fp8_grouped_mm, fp8_grouped_wgrad, fp8_moe_backward, fp8_moe_forward
from ep_ops.lowering.cpu.gemm import grouped_mm, grouped_wgrad
from ep_ops.lowering.cpu.moe import moe_backward, moe_forward
from ep_ops.lowering.cpu.rows import gather, gather_sum, weighted_put

__all__ = [
    "fp8_grouped_mm",
    "fp8_grouped_wgrad",
    "fp8_moe_backward",
    "fp8_moe_forward",
    "gather",
    "gather_sum",
    "grouped_mm",
    "grouped_wgrad",
    "moe_backward",
    "moe_forward",
    "sort_routes",
    "weighted_put",
]
