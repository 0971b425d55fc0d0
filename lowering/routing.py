"""The router's discrete steps, in plain PyTorch."""

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ep_ops.lowering import values

_tracker = ModuleTracker()


def checked_replay(ids: Tensor, num_experts: int) -> Tensor:
    return values.valid_ids(ids, num_experts, "replay").clone(memory_format=torch.contiguous_format)


def is_recomputing() -> bool:
    """Whether this is a backward pass, where a checkpoint runs the forward pass a second time."""
    return _tracker.is_bw


def unless_recomputing(counts: Tensor) -> Tensor:
    return counts.new_zeros(counts.shape) if is_recomputing() else counts.clone(memory_format=torch.contiguous_format)
