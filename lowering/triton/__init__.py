"""Triton kernels and their launchers. No launcher reads a tensor's values, so Inductor inlines them all.

A plan is a counting sort. The layer's forward pass is a ``schedule`` of tiles, a GEMM that gathers and activates, a
plain GEMM, and a weighted sum. Backward is a GEMM that differentiates the activation, two weight gradients, a plain
GEMM and two sums. With up to 16 rows an expert there is no schedule: each program finds its tile in the offsets. LoRA
adds a narrow GEMM before each of the four, whose result is one more step of that one.

``grouped_gemm`` is persistent, and walks bands of 8 row tiles column by column, so that programs that run together
share their operands in L2. ``grouped_wgrad`` is not, because groups differ in length. ``tiles`` has the rules for
each GPU and their reasons, ``candidates`` what tuning may choose instead, and ``repeat`` the fast path of decoding.

``tests/lowering/triton/test_audit.py`` compiles every launch at production sizes, and fails on spills, on missing
matrix instructions or pipelining, and on narrow loads.
"""

import dataclasses
import functools

from ep_ops.lowering import layer
from ep_ops.lowering.registry import Kernel, elements, no_float64, unquantized
from ep_ops.lowering.triton import exchange_plan, fp8_numbers, fp8_quantize, fp8_steps, peer, rows, sort, steps, wgrad
from ep_ops.lowering.triton.repeat import repeated

_FP8 = elements(fp8_numbers.ELEMENTS)
_inline = functools.partial(Kernel, supports=(no_float64,), inline=True)

_DECODING = ("sort_routes", "gather", "gather_sum", "quantize", "grouped_mm", "gather_mm", "combine_mm", "moe_forward")

_KERNELS = [
    _inline("sort_routes", sort.sort_routes),
    _inline("plan_sends", exchange_plan.plan_sends),
    _inline("plan_received", exchange_plan.plan_received),
    _inline("gather", rows.gather),
    _inline("gather_sum", rows.gather_sum),
    _inline("combine_backward", rows.combine_backward),
    _inline("group_sum", wgrad.group_sum),
    _inline("quantize", fp8_quantize.quantize, supports=(_FP8, no_float64)),
    Kernel("quantize_both_ways", fp8_quantize.quantize_both_ways, (_FP8, no_float64)),
    *layer.kernels(steps.PlainSteps, (unquantized, no_float64), inline=True),
    *layer.kernels(fp8_steps.Fp8Steps, (_FP8, no_float64), inline=True),
    # For the transports.
    Kernel("gather_into", rows.gather_into, (no_float64,)),
    Kernel("gather_sum_into", rows.sum_rows, (no_float64,)),
    Kernel("peer_put", peer.peer_put),
    Kernel("peer_get", peer.peer_get),
]
KERNELS = [dataclasses.replace(each, run=repeated(each.run)) if each.op in _DECODING else each for each in _KERNELS]
