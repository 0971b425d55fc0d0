"""DTensors whose first dimension is slots: which of them a rank holds, and moving them to another order."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ep_ops.lowering import placement
from ep_ops.lowering.placement import Order


def logical_order(num_experts: int, ranks: int) -> tuple[tuple[int, ...], ...]:
    """The order of a ``Shard(0)`` DTensor ``[E, ...]``. Where the ranks do not divide E, the last ones hold fewer."""
    return tuple(tuple(_chunk(num_experts, ranks, rank)) for rank in range(ranks))


def length(order: Order) -> int:
    """The first dimension of a tensor in this order."""
    return sum(map(len, order))


def check_movable(name: str, tensor: Any, order: Order, mesh: DeviceMesh) -> None:
    """``tensor`` has one index of its first dimension for each slot of ``order``, divided over ``mesh``."""
    if not isinstance(tensor, DTensor) or tensor.dim() == 0 or tensor.shape[0] != length(order):
        got = f"a {type(tensor).__name__}" + (f" of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "")
        raise ValueError(f"{name} is {got}; to follow its experts it must be a DTensor [{length(order)}, ...].")
    if type(tensor.to_local()) not in (Tensor, torch.nn.Parameter):
        raise ValueError(f"{name} holds a {type(tensor.to_local()).__name__}; only plain tensors can change slots.")
    dividing = _dividing(tensor)
    if len(dividing) not in (1, 2) or _ranks(tensor.device_mesh, dividing[-1]) != _ranks(mesh, 0):
        raise ValueError(
            f"{name} is placed as {tensor.placements} on {tensor.device_mesh}; it must be Shard(0) on the experts' "
            "ranks, as its parameter is."
        )


def held_slots(tensor: DTensor, slots: int) -> range:
    """Which of this rank's ``slots`` its local tensor holds: all, unless FSDP divides them further."""
    outer = _dividing(tensor)[:-1]
    if not outer:
        return range(slots)
    return _chunk(slots, tensor.device_mesh.size(outer[0]), tensor.device_mesh.get_local_rank(outer[0]))


@torch.no_grad()
def reordered(tensor: Any, before: Order, after: Order, mesh: DeviceMesh) -> Any:
    """A copy of ``tensor`` in the order ``after``, with the same placements. Every rank of its mesh takes part."""
    rank, device = mesh.get_local_rank(), tensor.to_local().device
    local = tensor.to_local().to(device if device.type == "meta" else mesh.device_type)  # it may be offloaded
    for dim in _dividing(tensor)[:-1]:
        local = _gathered(local, len(before[rank]), tensor.device_mesh.get_group(dim))
    local = placement.reorder(local, before, after, mesh.get_group())
    mine = held_slots(tensor, len(after[rank]))
    if len(mine) != len(local):
        local = local[mine.start : mine.stop].clone()
    shape = torch.Size((length(after), *tensor.shape[1:]))
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, tensor.device_mesh, tensor.placements, shape=shape, stride=stride).to(device)


@torch.no_grad()
def reorder_(tensor: Any, before: Order, after: Order, mesh: DeviceMesh) -> None:
    """As :func:`reordered`, in place: compiled code, FSDP and CUDA graphs all hold on to the memory."""
    tensor.to_local().copy_(reordered(tensor, before, after, mesh).to_local())
    torch.autograd.graph.increment_version(tensor)


def _dividing(tensor: DTensor) -> list[int]:
    """The mesh dimensions that divide the slots: FSDP's if it does, then the experts'."""
    return [dim for dim, placement in enumerate(tensor.placements) if getattr(placement, "dim", None) == 0]


def _ranks(mesh: DeviceMesh, dim: int) -> list[int]:
    return dist.get_process_group_ranks(mesh.get_group(dim))


def _chunk(size: int, parts: int, part: int) -> range:
    step = -(-size // parts)
    return range(min(part * step, size), min((part + 1) * step, size))


def _gathered(part: Tensor, size: int, group: Any) -> Tensor:
    step = len(_chunk(size, group.size(), 0))
    whole = part.new_empty(group.size(), step, *part.shape[1:])
    if not part.is_meta and step:
        padded = F.pad(part, (0, 0) * (part.dim() - 1) + (0, step - len(part)))
        dist.all_gather(list(whole), padded.contiguous(), group=group)
    return whole.flatten(0, 1)[:size]
