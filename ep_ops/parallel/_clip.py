"""Gradient clipping for a mix of plain tensors and DTensors on different meshes."""

import collections
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ep_ops.lowering.placement import holders
from ep_ops.parallel._layout import Sharded, reordered_layouts
from ep_ops.parallel._move import local_slots


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Clip the gradients of ``parameters``, plain or on any meshes. All ranks call it.

    ``max_norm``, ``norm_type`` and ``error_if_nonfinite`` are as in torch. Returns the norm, counting replicas and
    plain gradients once.
    """
    layouts = {id(each): layout for layout in reordered_layouts() for each in layout.parameters().values()}
    alike = collections.defaultdict(list)  # gradients by mesh and placements
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if (grad := parameter.grad) is not None:
            sharding = (grad.device_mesh, grad.placements) if isinstance(grad, DTensor) else None
            alike[sharding].append((grad, layouts.get(id(parameter))))
    if not alike:
        return torch.tensor(0.0)
    norms = [_norm(grads, float(norm_type)) for grads in alike.values()]
    total: Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradients' norm is {total.item()}, so they cannot be clipped.")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grads in alike.values():
        for grad, _ in grads:
            _local(grad).mul_(factor.to(grad.device))
    return total


def _local(grad: Tensor) -> Tensor:
    return grad.to_local() if isinstance(grad, DTensor) else grad


def _counted(grad: Tensor, layout: Sharded | None) -> list[Tensor]:
    """The parts of ``grad`` that this rank adds to the norm: of an expert with replicas, only the first copy."""
    if layout is None or layout.num_slots == layout.num_experts or not isinstance(grad, DTensor):
        return [_local(grad)]
    order, local = layout.placement.slots, _local(grad)
    primary = {copies[0] for copies in holders(order).values()}
    return [local[i] for i, slot in enumerate(local_slots(grad, len(order[0]))) if (layout.rank, slot) in primary]


def _norm(grads: list[tuple[Tensor, Sharded | None]], order: float) -> Tensor:
    """The norm of gradients that share a mesh and placements: one small collective for each sharded dimension."""
    first, _ = grads[0]
    if isinstance(first, DTensor) and any(placement.is_partial() for placement in first.placements):
        return _norm([(grad.full_tensor(), None) for grad, _ in grads if isinstance(grad, DTensor)], order)
    shards = [shard for grad, layout in grads for shard in _counted(grad, layout) if shard.numel()]
    norm = torch.nn.utils.get_total_norm(shards, order).to(first.device, torch.float32)
    if isinstance(first, DTensor):
        for dim, placement in enumerate(first.placements):
            if not placement.is_replicate():
                norms = norm.new_empty(first.device_mesh.size(dim), 1)
                torch.distributed.all_gather(list(norms), norm.view(1), group=first.device_mesh.get_group(dim))
                norm = torch.linalg.vector_norm(norms, order)
    return norm
