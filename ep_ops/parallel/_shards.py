"""DTensors whose first dimension is slots: which of them a rank holds, and whether they can move."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ep_ops._weights.packed import PackedTensor
from ep_ops.lowering.placement import Order, shard_range


def logical_order(num_experts: int, ranks: int) -> tuple[tuple[int, ...], ...]:
    """The order of a ``Shard(0)`` DTensor ``[E, ...]``. Where the ranks do not divide E, the last ones hold fewer."""
    return tuple(tuple(shard_range(num_experts, ranks, rank)) for rank in range(ranks))


def length(order: Order) -> int:
    """The first dimension of a tensor in this order."""
    return sum(map(len, order))


def check_movable(name: str, tensor: object, order: Order, mesh: DeviceMesh) -> DTensor:
    """``tensor``, if it has one index of its first dimension for each slot of ``order``, divided over ``mesh``."""
    if not isinstance(tensor, DTensor) or tensor.dim() == 0 or tensor.shape[0] != length(order):
        got = f"a {type(tensor).__name__}" + (f" of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "")
        raise ValueError(f"{name} is {got}; to follow its experts it must be a DTensor [{length(order)}, ...].")
    if (kind := type(tensor.to_local())) not in (Tensor, torch.nn.Parameter, PackedTensor):
        raise ValueError(f"{name} holds a {kind.__name__}; only plain tensors and PackedTensors can change slots.")
    dividing = _dividing(tensor)
    if len(dividing) not in (1, 2) or _ranks(tensor.device_mesh, dividing[-1]) != _ranks(mesh, 0):
        raise ValueError(
            f"{name} is placed as {tensor.placements} on {tensor.device_mesh}; it must be Shard(0) on the experts' "
            "ranks, as its parameter is."
        )
    return tensor


def local_slots(tensor: DTensor, slots: int) -> range:
    """Which of this rank's ``slots`` its local tensor holds: all, unless FSDP divides them further."""
    outer = _dividing(tensor)[:-1]
    if not outer:
        return range(slots)
    return shard_range(slots, tensor.device_mesh.size(outer[0]), tensor.device_mesh.get_local_rank(outer[0]))


def outer_group(tensor: DTensor) -> dist.ProcessGroup | None:
    """The group over which FSDP divides each rank's slots further, or None."""
    outer = _dividing(tensor)[:-1]
    return tensor.device_mesh.get_group(outer[0]) if outer else None


def _dividing(tensor: DTensor) -> list[int]:
    """The mesh dimensions that divide the slots: FSDP's if it does, then the experts'."""
    return [dim for dim, placement in enumerate(tensor.placements) if getattr(placement, "dim", None) == 0]


def _ranks(mesh: DeviceMesh, dim: int) -> list[int]:
    return dist.get_process_group_ranks(mesh.get_group(dim))
