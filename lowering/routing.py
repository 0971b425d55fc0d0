"""Index arithmetic in plain PyTorch: the router's discrete steps, and an index's inverse."""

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


def invert(index: Tensor, size: int) -> Tensor:
    """``out[index[i]] = i`` wherever ``index[i]`` is not -1, and -1 elsewhere."""
    inverse = index.new_full((size + 1,), -1)  # the extra element takes the writes of every -1
    positions = torch.arange(index.shape[0], dtype=index.dtype, device=index.device)
    return inverse.scatter_(0, torch.where(index < 0, size, index).long(), positions)[:size]
