"""Autocast, applied in the public functions. ``register_autocast`` would cast routing weights and scales too."""

from typing import TypeVar

import torch
from torch import Tensor

Operand = TypeVar("Operand", Tensor, None, Tensor | None)
_CAST = (torch.float32, torch.bfloat16, torch.float16)


def autocast(operand: Operand) -> Operand:
    """An activation, a weight or a bias in the autocast dtype, if autocast is on for its device."""
    if not isinstance(operand, Tensor) or operand.dtype not in _CAST:
        return operand
    device = "cpu" if operand.is_cpu else operand.device.type  # the second takes several times as long
    if device == "meta" or not torch.is_autocast_enabled(device):
        return operand
    return operand.to(torch.get_autocast_dtype(device))
