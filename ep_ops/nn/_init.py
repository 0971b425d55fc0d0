"""The shapes of the experts' parameters, and initial values that do not depend on how those are sharded."""

import torch
from torch import Tensor

from ep_ops._arguments import is_dtensor
from ep_ops.meta.activation import Activation


def pre_activation_width(activation: object, hidden_dim: int) -> int:
    """The rows of an expert's ``w_in``: 2F, unless the activation is known to have no gate."""
    return hidden_dim if isinstance(activation, Activation) and not activation.gated else 2 * hidden_dim


@torch.no_grad()
def init_experts_(parameter: Tensor, bound: float, expert_of_slot: list[int] | None = None) -> None:
    """Fill ``parameter [E, ...]`` from ``U(-bound, bound)``. ``expert_of_slot`` gives the expert at each index, or -1.

    Each expert has a generator of its own, seeded by its id and by one draw from torch's CPU generator. So ranks that
    share a seed get different experts, and the very weights that one process would.
    """
    if parameter.is_meta:
        return
    seed = int(torch.randint(2**31, (), device="cpu"))
    local, (slots, *inner_indices) = _local_part(parameter)
    generator = torch.Generator(local.device)
    for place, slot in enumerate(slots.tolist()):
        expert = slot if expert_of_slot is None else expert_of_slot[slot]
        if expert < 0:
            local[place] = 0
            continue
        values = torch.empty(parameter.shape[1:], dtype=torch.float32, device=local.device)
        values.uniform_(-bound, bound, generator=generator.manual_seed(seed + expert))
        for dim, index in enumerate(inner_indices):
            if index.shape[0] != values.shape[dim]:
                values = values.index_select(dim, index)
        local[place] = values


def _local_part(parameter: Tensor) -> tuple[Tensor, list[Tensor]]:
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
