"""Trades shards of many matrices for a few whole ones, and back, among the ranks that shard their insides."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops._arguments import is_dtensor
from ep_ops.lowering.placement import shard_range


class Split(NamedTuple):
    """How one dimension of a mesh divides a matrix, or the part of it that earlier splits left."""

    group: "dist.ProcessGroup"
    dim: int  # -2 for rows, -1 for columns
    sizes: tuple[int, ...]  # by rank of the group


def splits_of(tensor: Tensor, name: str = "A parameter") -> tuple[Split, ...]:
    """The splits of the last two dimensions of ``tensor``, in the order in which they were made."""
    if not is_dtensor(tensor):
        return ()
    mesh, plain, strided = tensor.device_mesh, list[tuple[int, int, int]](), list[tuple[int, int, int]]()
    refusal = f"{name} is placed as {tensor.placements}; use Shard, Replicate, or the placements of fully_shard."
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate() or mesh.size(axis) == 1:
            continue
        if not hasattr(placement, "dim"):
            raise ValueError(refusal)
        if (dim := placement.dim % tensor.dim() - tensor.dim()) >= -2:
            factor = getattr(placement, "split_factor", 1)
            (plain if factor == 1 else strided).append((axis, dim, factor))
    splits: list[Split] = []
    shape = list(tensor.shape)
    # FSDP's strided shard comes first on the mesh, but divides what the later dimensions leave.
    for axis, dim, factor in (*plain, *reversed(strided)):
        if factor not in (1, math.prod(len(split.sizes) for split in splits if split.dim == dim)):
            raise ValueError(refusal)
        splits.append(Split(mesh.get_group(axis), dim, _shard_sizes(shape[dim], mesh.size(axis))))
        shape[dim] = splits[-1].sizes[mesh.get_local_rank(axis)]
    return tuple(splits)


def gather_matrices(shards: Tensor, splits: Sequence[Split]) -> Tensor:
    """This rank's shards ``[n, m, k]`` of n matrices give its share of those matrices, whole: ``[n', M, K]``."""
    for group, dim, sizes in reversed(splits):
        parts = shards.split(_shard_sizes(len(shards), len(sizes)))
        shapes = [_resized(parts[group.rank()].shape, dim, size) for size in sizes]
        shards = torch.cat(_all_to_all(parts, shapes, group), dim)
    return shards


def scatter_matrices(whole: Tensor, splits: Sequence[Split], count: int) -> Tensor:
    """The inverse of :func:`gather_matrices`, for ``count`` matrices among all the ranks."""
    if not splits:
        return whole
    group, dim, sizes = splits[-1]
    counts = _shard_sizes(count, len(sizes))
    parts = scatter_matrices(whole, splits[:-1], counts[group.rank()]).split(list(sizes), dim)
    return torch.cat(_all_to_all(parts, [_resized(parts[group.rank()].shape, 0, each) for each in counts], group))


def _all_to_all(parts: Sequence[Tensor], shapes: Sequence[list[int]], group: "dist.ProcessGroup") -> list[Tensor]:
    """Sends each rank its part, and receives one of the given shape from each. gloo exchanges only flat buffers."""
    sent, sizes = torch.cat([part.flatten() for part in parts]), [math.prod(shape) for shape in shapes]
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [part.numel() for part in parts], group=group)
    return [part.view(shape) for part, shape in zip(received.split(sizes), shapes, strict=True)]


def _shard_sizes(size: int, parts: int) -> tuple[int, ...]:
    return tuple(len(shard_range(size, parts, part)) for part in range(parts))


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dim] = size
    return resized
