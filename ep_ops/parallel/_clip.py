"""Gradient clipping for a mix of plain tensors and DTensors on different meshes."""

import collections
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """As ``torch.nn.utils.clip_grad_norm_``, which refuses such a mix. Returns the norm, a plain tensor.

    Call it on every rank. A plain gradient counts once, so it must already be the same on all of them.
    """
    families = collections.defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        grad = parameter.grad
        if grad is not None:
            families[(grad.device_mesh, grad.placements) if isinstance(grad, DTensor) else None].append(grad)
    if not families:
        return torch.tensor(0.0)
    norms = [_norm(grads, float(norm_type)) for grads in families.values()]
    total: Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradients' norm is {total.item()}, so they cannot be clipped.")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grads in families.values():
        for grad in grads:
            _local(grad).mul_(factor.to(grad.device))
    return total


def _local(grad: Tensor) -> Tensor:
    return grad.to_local() if isinstance(grad, DTensor) else grad


def _norm(grads: list[Tensor], order: float) -> Tensor:
    """The norm of gradients that share a mesh and placements: one small collective for each sharded dimension."""
    first = grads[0]
    if isinstance(first, DTensor) and any(placement.is_partial() for placement in first.placements):
        return _norm([grad.full_tensor() for grad in grads], order)  # type: ignore[attr-defined]
    shards = [shard for shard in map(_local, grads) if shard.numel()]
    norm = torch.nn.utils.get_total_norm(shards, order).to(first.device, torch.float32)
    if isinstance(first, DTensor):
        for dim, placement in enumerate(first.placements):
            if not placement.is_replicate():
                norms = norm.new_empty(first.device_mesh.size(dim), 1)
                torch.distributed.all_gather(list(norms), norm.view(1), group=first.device_mesh.get_group(dim))
                norm = torch.linalg.vector_norm(norms, order)
    return norm
