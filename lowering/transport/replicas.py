"""The sum over ranks that hold the same tokens."""

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering.transport import groups


def all_reduce(part: Tensor, group_name: str) -> Tensor:
    group = groups.resolve(group_name)
    wide = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype
    total = part.new_empty(part.shape, dtype=wide).copy_(part)
    if not groups.is_pretended(group):
        dist.all_reduce(total, group=group)
    return total.to(part.dtype)
