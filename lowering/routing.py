"""The router's discrete steps, in plain PyTorch."""

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ep_ops.lowering import values

_tracker = ModuleTracker()


def stable_topk(keys: Tensor, k: int) -> Tensor:
    # This sorts, because torch.topk breaks ties in a way that depends on the device, the shape and torch's release.
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :k].clone(memory_format=torch.contiguous_format)


def checked_replay(ids: Tensor, num_experts: int) -> Tensor:
    return values.valid_ids(ids, num_experts, "replay").clone(memory_format=torch.contiguous_format)


def unless_recomputing(counts: Tensor) -> Tensor:
    """``counts``, or zeros during a backward pass, where a checkpoint runs the forward pass a second time."""
    return counts.new_zeros(counts.shape) if _tracker.is_bw else counts.clone(memory_format=torch.contiguous_format)
