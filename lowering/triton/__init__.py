"""Triton kernels and their launchers. No launcher reads a tensor's values, so Inductor inlines them all.

``steps`` gives ``lowering/layer.py`` its steps. They launch the kernels of ``gemm``, ``fp8`` and
``routing``, with the tiles that ``heuristics`` chooses for the GPU, unless ``tuning`` has timed better ones. ``repeat``
is the fast path of eager decoding. To add an op's kernel, put it in one of those packages and list it in ``KERNELS``.

The layer's forward pass is a ``schedule`` of tiles, a GEMM that gathers and activates, a plain GEMM, and a weighted
sum. Backward is a GEMM that differentiates the activation, two weight gradients, a plain GEMM and two sums. With up to
16 rows an expert there is no schedule: each program finds its tile in the offsets. With LoRA, a narrow GEMM by the
first factor comes before each of those four GEMMs, which then applies the second factor in its epilogue.

Inductor copies a kernel's source, with the jit and constexpr functions that it names, into one module. So those names
must be unique across these packages, and a kernel can use no other global of its module.

``tests/lowering/triton/test_audit.py`` compiles every launch at production sizes, and fails on spills, on missing
matrix instructions or pipelining, and on narrow loads.
"""

import dataclasses
import functools

from ep_ops.lowering import layer
from ep_ops.lowering.registry import Kernel, elements, no_float64, unquantized
from ep_ops.lowering.triton import steps
from ep_ops.lowering.triton.fp8 import numbers, quantize
from ep_ops.lowering.triton.gemm import wgrad
from ep_ops.lowering.triton.repeat import repeated
from ep_ops.lowering.triton.routing import exchange_plan, rows, sort

_FP8 = elements(numbers.ELEMENTS)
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
    _inline("quantize", quantize.quantize, supports=(_FP8, no_float64)),
    Kernel("quantize_both_ways", quantize.quantize_both_ways, (_FP8, no_float64)),
    *layer.kernels(steps.PlainSteps, (unquantized, no_float64), inline=True),
    *layer.kernels(steps.Fp8Steps, (_FP8, no_float64), inline=True),
    # For the transports.
    Kernel("gather_into", rows.gather_into, (no_float64,)),
    Kernel("gather_sum_into", rows.sum_rows, (no_float64,)),
    Kernel("peer_put", rows.peer_put),
    Kernel("peer_get", rows.peer_get),
]
KERNELS = [dataclasses.replace(each, run=repeated(each.run)) if each.op in _DECODING else each for each in _KERNELS]
