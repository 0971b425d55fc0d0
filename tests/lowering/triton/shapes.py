"""Layers at production sizes, on the meta device."""

import torch


def meta(*shape, dtype=torch.bfloat16, grad=True):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad and dtype.is_floating_point)


def layer(T=32768, D=4096, F=1024, E=128, K=8, *, dtype=torch.bfloat16, bias=False, grad=True):
    """The arguments of the oracle's ``fused`` and ``composed``."""
    shapes = [(E, 2 * F, D), (E, D, F), *([(E, 2 * F), (E, D)] if bias else [])]
    tokens = meta(T, K, dtype=torch.int64), meta(T, D, dtype=dtype, grad=grad)
    return *tokens, meta(T, K, dtype=torch.float32, grad=grad), *(meta(*s, dtype=dtype, grad=grad) for s in shapes)
