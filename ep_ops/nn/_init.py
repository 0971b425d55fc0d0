"""Random values for the experts' parameters, which do not depend on how those are sharded."""

from typing import Any

import torch
from torch import Tensor

from ep_ops._arguments import is_dtensor


@torch.no_grad()
def init_experts_(parameter: Tensor, bound: float, expert_of_slot: list[int] | None = None) -> None:
    """Fill ``parameter [E, ...]``, or one whose slots hold the experts ``expert_of_slot``, from ``U(-bound, bound)``.

    Each expert has a generator of its own, seeded by its id and by one draw from torch's CPU generator. So ranks that
    share a seed get different experts, and the very weights that one process would.
    """
    if parameter.is_meta:
        return
    seed = int(torch.randint(2**31, (), device="cpu"))
    local, owned = _local_part(parameter)
    generator = torch.Generator(local.device)
    for place, slot in enumerate(owned[0].tolist()):
        expert = slot if expert_of_slot is None else expert_of_slot[slot]
        if expert < 0:
            local[place] = 0
            continue
        values = torch.empty(parameter.shape[1:], dtype=torch.float32, device=local.device)
        values.uniform_(-bound, bound, generator=generator.manual_seed(seed + expert))
        for dim, index in enumerate(owned[1:]):
            if index.shape[0] != values.shape[dim]:
                values = values.index_select(dim, index)
        local[place] = values


def _local_part(parameter: Any) -> tuple[Tensor, list[Tensor]]:
    """This rank's shard, and for each dimension the global indices that it holds."""
    indices = [torch.arange(size, device=parameter.device) for size in parameter.shape]
    if not is_dtensor(parameter):
        return parameter, indices
    from torch.distributed.tensor import Replicate, distribute_tensor

    def owned(dim: int, index: Tensor) -> Tensor:
        placements = [p if getattr(p, "dim", None) == dim else Replicate() for p in parameter.placements]
        shaped = index.view([-1 if d == dim else 1 for d in range(parameter.dim())])
        return distribute_tensor(shaped, parameter.device_mesh, placements, src_data_rank=None).to_local().flatten()

    return parameter.to_local(), [owned(dim, index) for dim, index in enumerate(indices)]
