"""Sharding rules of ``fp8.quantize`` and ``fp8.mm``, for one mesh dimension at a time."""

from collections.abc import Sequence

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from ep_ops.meta import fp8_blocks
from ep_ops.meta.fp8_recipe import WHOLE
from ep_ops.meta.sharding import shard_dim


def shared_block_dim(placement: Placement, shape: Sequence[int], block: fp8_blocks.Block, pieces: int) -> int | None:
    """The rule of ``quantize``, where the sharded dimension falls into ``pieces`` over the whole mesh.

    Returns that dimension if one block spans it, so that the ranks must agree on its largest value.
    """
    dim = shard_dim(placement)
    if dim == -1:
        raise ValueError(f"x has placement {placement}; fp8.quantize supports Replicate() and Shard(dim).")
    along = 1 if dim is None or pieces == 1 else fp8_blocks.per_dim(block, len(shape))[dim]
    if dim is None or along == 1:
        return None
    if shape[dim] % (pieces * abs(along)) != 0:
        raise ValueError(
            f"x has size {shape[dim]} in dimension {dim}, and {pieces} shards of it would cut the blocks {block}. "
            f"Make the size a multiple of {pieces * abs(along)}, or replicate x."
        )
    return dim if along == WHOLE else None


def product(a: Placement, b: Placement) -> Placement:
    """The rule of ``mm``: the placement of ``a @ b``."""
    rules: dict[tuple[int | None, int | None], Placement] = {
        (None, None): Replicate(),
        (0, None): Shard(0),
        (None, 1): Shard(1),
        (1, 0): Partial(),
    }
    placement = rules.get((shard_dim(a), shard_dim(b)))
    if placement is None:
        raise ValueError(
            f"fp8.mm got a and b placed as {a} and {b}. It supports both Replicate(); Shard(0), Replicate(); "
            "Replicate(), Shard(1) (column-parallel); and Shard(1), Shard(0) (row-parallel)."
        )
    return placement
