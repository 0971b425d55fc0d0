"""Sharding rules: what each function does with its operands' placements on one mesh dimension.

The public functions apply these around local tensors, instead of leaving them to DTensor's propagation. That would
redistribute operands to fit a rule, and offsets that are sliced or gathered give wrong results without a word.
"""

import enum
from collections.abc import Sequence

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from ep_ops.meta import formats
from ep_ops.meta.formats import WHOLE

# F, in the weights, biases and factors of LoRA that have it.
HIDDEN_DIM = {"w_in": 1, "w_out": 2, "b_in": 1, "lora_b_in": 1, "lora_a_out": 2}


class Split(enum.Enum):
    """What a mesh dimension divides."""

    NOTHING = enum.auto()
    EXPERTS = enum.auto()
    COLUMNS = enum.auto()  # a GEMM's output features
    INNER = enum.auto()  # the dimension that a GEMM sums over
    HIDDEN = enum.auto()  # F: the columns of the first GEMM, and the inner dimension of the second


def shard_dim(placement: Placement) -> int | None:
    """The dimension of a plain ``Shard``; None for ``Replicate``; -1 for anything else, which no rule accepts."""
    if isinstance(placement, Replicate):
        return None
    return placement.dim if isinstance(placement, Shard) else -1  # FSDP's strided shard is no subclass


def tokens_are_split(name: str, placement: Placement) -> bool:
    """Whether ``placement``, of a per-token argument, gives each rank its own tokens."""
    if shard_dim(placement) not in (0, None):
        raise ValueError(f"{name} has placement {placement}; the supported ones are Shard(0) and Replicate().")
    return shard_dim(placement) == 0


def grouped_mm(rows: Placement | None, weight: Placement, bias: Placement | None) -> Split:
    """The rule of ``grouped_mm``. None stands for a plain tensor, or for no bias."""
    rules = {  # the weight's dimension: the split, and the dimensions that it needs of rows and of bias
        None: (Split.NOTHING, None, None),
        0: (Split.EXPERTS, "plain", 0),
        2: (Split.COLUMNS, None, 1),
        1: (Split.INNER, 1, None),
    }
    rule = rules.get(shard_dim(weight))
    if (
        rule is None
        or (rows is not None and shard_dim(rows) != rule[1])
        or (bias is not None and shard_dim(bias) != rule[2])
    ):
        raise ValueError(
            f"grouped_mm got rows, weight and bias placed as {rows}, {weight} and {bias}. It supports all three "
            "Replicate(); Replicate(), Shard(2), Shard(1) (column-parallel); Shard(1), Shard(1), Replicate() "
            "(row-parallel); and plain rows with Shard(0), Shard(0) (expert-parallel)."
        )
    return rule[0]


def experts(placements: dict[str, Placement], is_plan_group: bool) -> Split:
    """The rule of ``fused_moe``, for the placements of whichever of its parameters are given."""
    dims = {name: shard_dim(placement) for name, placement in placements.items()}
    rules: dict[Split, dict[str, int]] = {
        Split.EXPERTS: dict.fromkeys(placements, 0),
        Split.HIDDEN: HIDDEN_DIM,
        Split.NOTHING: {},
    }
    for split, rule in rules.items():
        if (split is Split.EXPERTS) == is_plan_group and all(dim == rule.get(name) for name, dim in dims.items()):
            return split
    where = "the plan's group" if is_plan_group else "a mesh dimension that is not the plan's group"
    got = ", ".join([f"{name} is {placement}" for name, placement in placements.items()])
    raise ValueError(
        f"On {where}, {got}. Expert weights must be Shard(0) on the plan's group. On any other mesh dimension they are "
        "Replicate(), or sharded along F: w_in and b_in Shard(1), w_out Shard(2), b_out Replicate(); and of "
        "LoRA, b_in Shard(1), a_out Shard(2), and the others Replicate()."
    )


def shared_block_dim(placement: Placement, shape: Sequence[int], block: formats.Block, pieces: int) -> int | None:
    """The rule of ``quantize``, where the sharded dimension falls into ``pieces`` over the whole mesh.

    Returns that dimension if one block spans it, so that the ranks must agree on its largest value.
    """
    dim = shard_dim(placement)
    if dim == -1:
        raise ValueError(f"x has placement {placement}; fp8.quantize supports Replicate() and Shard(dim).")
    along = 1 if dim is None or pieces == 1 else formats.per_dim(block, len(shape))[dim]
    if dim is None or along == 1:
        return None
    if shape[dim] % (pieces * abs(along)) != 0:
        raise ValueError(
            f"x has size {shape[dim]} in dimension {dim}, and {pieces} shards of it would cut the blocks {block}. "
            f"Make the size a multiple of {pieces * abs(along)}, or replicate x."
        )
    return dim if along == WHOLE else None


def mm(a: Placement, b: Placement) -> Placement:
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
