"""Triton kernels and their launchers. No launcher reads a tensor's values, so Inductor inlines them all."""

from ep_ops.lowering.triton.fp8_quantize import fp8_quantize
from ep_ops.lowering.triton.fp8_steps import fp8_grouped_mm, fp8_grouped_wgrad, fp8_moe_backward, fp8_moe_forward
from ep_ops.lowering.triton.gather import gather
from ep_ops.lowering.triton.gather_sum import gather_sum
from ep_ops.lowering.triton.gemm import grouped_mm
from ep_ops.lowering.triton.group_sum import group_sum
from ep_ops.lowering.triton.moe import moe_backward, moe_forward
from ep_ops.lowering.triton.sort_routes import plan_received, plan_sends, sort_routes
from ep_ops.lowering.triton.weighted_put import weighted_put
from ep_ops.lowering.triton.wgrad import grouped_wgrad

__all__ = [
    "fp8_grouped_mm",
    "fp8_grouped_wgrad",
    "fp8_moe_backward",
    "fp8_moe_forward",
    "fp8_quantize",
    "gather",
    "gather_sum",
    "group_sum",
    "grouped_mm",
    "grouped_wgrad",
    "moe_backward",
    "moe_forward",
    "plan_received",
    "plan_sends",
    "sort_routes",
    "weighted_put",
]
