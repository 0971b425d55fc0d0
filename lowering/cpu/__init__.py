"""Kernels for the CPU. Python holds the logic, and the C++ in ``csrc``, compiled on first use, holds the vector loops.

The layer and the GEMM ops are those of ``lowering/layer.py``. ``plain_steps`` gives them their steps, each of which is
one C++ call, and ``fp8_steps`` puts FP8's casts around those. ``kernels`` has the ops that plan, move and cast rows.

Four kernels multiply rows by their expert's weight. They share ``GroupedGemm``, which gathers tokens as it reads them,
widens packed weights and adds LoRA's term. They differ in the epilogue that takes the sums: ``grouped_mm`` stores them,
``activate_mm`` and ``differentiate_mm`` apply the activation or its derivative, and ``combine_mm`` adds them into their
tokens. ``activation`` compiles each activation into a small library of its own, which those epilogues call.

Each GEMM is cut by expert, row and column, so one busy expert, or one token, has work for 64 threads. A thread keeps
2 MiB for packed pieces of the operands, and no weight is copied whole. ``multiply.h`` picks how a block is multiplied.
An expert with a few rows reads its weights once, fastest from ``[e, out, in]``, and rounds differently; deterministic
mode turns that off. ``isa.h`` has each instruction set's tiles and primitives.

The layer goes through the experts in ``waves``, and holds one wave's activations in fp32: about 16 MiB, or 128 rows for
each thread, or the largest expert's rows, whichever is most. In 16 bits it also holds one fp32 ``[T, D]``.

To add a kernel:

1. Write a struct of its arguments, with a method ``run``, in a header in ``csrc``. It may use C++17, but no OpenMP or
   torch headers: ``run_tasks`` in ``runtime.h`` gives it torch's threads. Check each index with ``require``. A new
   GEMM is a ``GroupedGemm`` and an ``Epilogue``, as in ``grouped_mm.h``.
2. Export it with ``EP_KERNEL`` in ``csrc/kernels.cpp``.
3. Allocate its results in Python, and pass the struct's fields, in order, to ``library.call``.
4. If it serves an op of its own, list it in ``KERNELS`` below. A step of the layer is a method of ``PlainSteps``.
"""

from ep_ops.lowering import layer
from ep_ops.lowering.cpu import activation, fp8_steps, kernels, library, plain_steps
from ep_ops.lowering.reference import rows as pointwise
from ep_ops.lowering.registry import Kernel, Signature, elements, no_float64, unquantized
from ep_ops.meta.formats import DEVICE_E4M3, DTYPES


def _built(signature: Signature) -> str | None:
    return library.obstacle()


def _casts(signature: Signature) -> str | None:
    return None if kernels.casts_to(signature.formats[0][0]) else "the C++ casts only to e4m3fn"


_ANY = (library.computes_in, _built, activation.compiles)

KERNELS = [
    Kernel("sort_routes", kernels.sort_routes, _ANY),
    Kernel("stable_topk", kernels.stable_topk, _ANY),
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
    Kernel("group_sum", plain_steps.group_sum, _ANY),
    Kernel("quantize", kernels.quantize, (_casts, *_ANY)),
    *layer.kernels(plain_steps.PlainSteps, (unquantized, *_ANY)),
    *layer.kernels(fp8_steps.Fp8Steps, (elements((DEVICE_E4M3, *DTYPES)), *_ANY)),
]
