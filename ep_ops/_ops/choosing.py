"""The discrete steps of routing."""

import torch
from torch import Tensor

from ep_ops._ops.library import LIBRARY, define_call
from ep_ops.lowering import effects, values


def _best(keys: Tensor, k: int) -> Tensor:
    # Not topk: which of two equal keys that returns depends on the device, the shape and the release.
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :k].clone(memory_format=torch.contiguous_format)


# The indices of the k largest keys of the last dimension, best first. Of two equal keys the earlier wins.
best = define_call(
    "best(Tensor keys, SymInt k) -> Tensor",
    lambda keys, k: keys.new_empty(*keys.shape[:-1], k, dtype=torch.int64),
    _best,
)
# A backward graph is fused differently, so scores that it recomputes may round differently and choose other experts.
effects.never_recompute(LIBRARY, best)


def _checked_replay(ids: Tensor, num_experts: int) -> Tensor:
    try:
        return values.valid_ids(ids, num_experts).clone(memory_format=torch.contiguous_format)
    except ValueError as error:
        raise ValueError(str(error).replace("topk_ids", "replay")) from None


checked_replay = define_call(
    "checked_replay(Tensor ids, int num_experts) -> Tensor",
    lambda ids, num_experts: ids.new_empty(ids.shape, dtype=torch.int64),
    _checked_replay,
)
