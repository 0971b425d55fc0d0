"""Plain PyTorch kernels for any device: the oracle that the other backends are held to."""

from ep_ops.lowering.reference.gemm import group_sum, grouped_mm, grouped_wgrad
from ep_ops.lowering.reference.moe import moe_backward, moe_forward
from ep_ops.lowering.reference.plan import index_padding, plan_received, plan_sends, sort_routes
from ep_ops.lowering.reference.rows import gather, gather_sum, weighted_put

__all__ = [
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
