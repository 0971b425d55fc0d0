"""Plain PyTorch kernels for any device: the oracle that the other backends are held to."""

from ep_ops.lowering.reference.fp8_casts import fp8_dequantize, fp8_quantize
from ep_ops.lowering.reference.fp8_steps import fp8_grouped_mm, fp8_grouped_wgrad, fp8_moe_backward, fp8_moe_forward
from ep_ops.lowering.reference.gemm import group_sum, grouped_mm, grouped_wgrad
from ep_ops.lowering.reference.moe import moe_backward, moe_forward
from ep_ops.lowering.reference.plan import index_padding, plan_received, plan_sends, sort_routes
from ep_ops.lowering.reference.rows import gather, gather_sum, weighted_put

__all__ = [
    "fp8_dequantize",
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
    "index_padding",
    "moe_backward",
    "moe_forward",
    "plan_received",
    "plan_sends",
    "sort_routes",
    "weighted_put",
]
