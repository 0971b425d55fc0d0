"""Kernels for the CPU: C++ in ``csrc``, compiled on first use, and the functions that call it.

A kernel is a struct of its arguments, which ``library`` fills in order, in a header that ``kernels.cpp`` exports. They
need C++17, and no OpenMP or torch headers: ``runtime.h`` takes threads and memory from torch's stable C interface.
``isa.h`` has each instruction set's tiles and primitives, and ``multiply.h`` picks one of three ways to multiply.

Each GEMM is cut by expert, row and column, so one busy expert, or one token, has work for 64 threads. A thread keeps
2 MiB for packed pieces of the operands, and no weight is copied whole. An expert with a few rows takes a kernel that
reads its weights once, fastest from ``[e, out, in]``, and rounds differently; deterministic mode turns it off.

The layer goes through the experts in waves, and holds one wave's activations in fp32: about 16 MiB, or 128 rows for
each thread, or the largest expert's rows, whichever is most. In 16 bits it also holds one fp32 ``[T, D]``.
"""

from ep_ops.lowering import layer
from ep_ops.lowering.cpu import activation, kernels, library, steps
from ep_ops.lowering.reference import rows as pointwise
from ep_ops.lowering.registry import Kernel, Signature, elements, no_float64, unquantized
from ep_ops.meta.formats import DEVICE_E4M3, DTYPES


def _built(signature: Signature) -> str | None:
    return library.obstacle()


def _casts_rows(signature: Signature) -> str | None:
    return None if kernels.casts_rows(signature.formats[0][0]) else "the C++ casts only to e4m3fn, along rows"


_ANY = (library.computes_in, _built, activation.compiles)
_PLAIN = (unquantized, *_ANY)

KERNELS = [
    Kernel("sort_routes", kernels.sort_routes, _ANY),
    Kernel("index_padding", kernels.index_padding, _ANY),
    Kernel("plan_sends", kernels.plan_sends, _ANY),
    Kernel("plan_received", kernels.plan_received, _ANY),
    # Under Inductor the row movers take the reference's pointwise form, which fuses with its neighbours.
    Kernel("gather", kernels.gather, (no_float64, _built), inline=True, traced=pointwise.gather),
    Kernel("gather_sum", kernels.gather_sum, _ANY, inline=True, traced=pointwise.gather_sum),
    Kernel("combine_backward", kernels.combine_backward, _ANY, inline=True, traced=pointwise.combine_backward),
    Kernel("gather_into", kernels.gather_into, (no_float64, _built)),
    Kernel("put_rows", kernels.put_rows, (no_float64, _built)),
    Kernel("get_rows", kernels.get_rows, _ANY),
    Kernel("gather_sum_into", kernels.sum_rows, _ANY),
    Kernel("group_sum", kernels.group_sum, _ANY),
    Kernel("quantize", kernels.quantize, (_casts_rows, *_ANY)),
    Kernel("grouped_mm", kernels.grouped_mm, _PLAIN),
    Kernel("grouped_wgrad", kernels.grouped_wgrad, _PLAIN),
    *(Kernel(run.__name__, run, _PLAIN) for run in (kernels.gather_mm, kernels.combine_mm, kernels.gather_wgrad)),
    Kernel("moe_forward", kernels.moe_forward, _PLAIN),
    Kernel("moe_backward", kernels.moe_backward, _PLAIN),
    *(Kernel(run.__name__, run, _PLAIN) for run in (kernels.moe_backward_rows, kernels.moe_backward_weight)),
    *layer.kernels(steps.CpuSteps, (elements((DEVICE_E4M3, *DTYPES)), *_ANY)),
]
