"""Keeps the compiler from dropping, merging, reordering or repeating an op that communicates."""

import torch


def keep_in_order(library: torch.library.Library, op: torch._ops.OpOverload) -> None:
    library._register_effectful_op(op.name(), torch.library.EffectType.ORDERED)
