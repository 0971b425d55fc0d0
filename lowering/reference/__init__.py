"""Plain PyTorch kernels for any device, dtype and format. The other backends are compared with these."""

from ep_ops.lowering.reference import casts, gemm, plan, rows
from ep_ops.lowering.registry import Kernel

KERNELS = [
    *(Kernel(run.__name__, run, inline=True) for run in (rows.gather, rows.gather_sum, rows.combine_backward)),
    *(Kernel(run.__name__, run, capturable=True) for run in (casts.quantize, casts.dequantize)),
    Kernel("quantize_both_ways", casts.quantize_both_ways),
    *(Kernel(run.__name__, run, capturable=True) for run in (plan.sort_routes, plan.index_padding, plan.stable_topk)),
    *(Kernel(run.__name__, run, capturable=True) for run in (plan.plan_sends, plan.plan_received)),
    *(Kernel(run.__name__, run) for run in (gemm.grouped_mm, gemm.grouped_wgrad, gemm.group_sum)),
    *(Kernel(run.__name__, run) for run in (gemm.gather_mm, gemm.combine_mm, gemm.gather_wgrad)),
    *(Kernel(run.__name__, run) for run in (gemm.moe_forward, gemm.moe_backward, rows.gather_sum_into)),
    *(Kernel(run.__name__, run) for run in (rows.gather_into, rows.put_rows, rows.get_rows)),
    *(
        Kernel(run.__name__, run)
        for run in (gemm.moe_backward_rows, gemm.moe_backward_weight, gemm.add_weight_gradient)
    ),
]
