"""Statistics that a recomputed forward pass must not count again."""

from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ep_ops._ops.library import define_call

_tracker = ModuleTracker()

# An op, so that the question is asked when a compiled block runs inside a checkpoint, not when it is traced.
unless_recomputing = define_call(
    "unless_recomputing(Tensor counts) -> Tensor",
    lambda counts: counts.new_empty(counts.shape),
    lambda counts: counts.new_zeros(counts.shape) if _tracker.is_bw else counts.new_empty(counts.shape).copy_(counts),
)


def count_once(total: Tensor, counts: Tensor) -> None:
    """Add ``counts`` to ``total``, unless this forward pass is a checkpoint's recomputation."""
    total.add_(unless_recomputing(counts))
