"""Ops that compute indices and counts. Their results are integers, so they have no gradients."""

import torch
from torch import Tensor

from ep_ops._ops.library import LIBRARY, arguments_of, define, define_call, run_now, skips_dispatcher
from ep_ops._ops.transforms import VmapInfo
from ep_ops.lowering import routing
from ep_ops.lowering.registry import Call
from ep_ops.lowering.torch_private import compat, functorch
from ep_ops.meta import exchange_fakes, fakes
from ep_ops.meta.operands import Arguments
from ep_ops.meta.rules import Rule

sort_routes = define(
    "sort_routes(Tensor ids, int groups, int align, bool pad_empty, SymInt rows, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    fakes.sort_routes,
)
_SORT_RULE = Rule("sort_routes", ["ids"])
index_padding = define(
    "index_padding(Tensor offsets, SymInt rows, SymInt padded_rows, int align, bool pad_empty, str backend)"
    " -> (Tensor, Tensor, Tensor)",
    fakes.index_padding,
)
plan_sends = define(
    "plan_sends(Tensor ids, int num_experts, int ranks, int rank, int? routes_per_rank, int? tokens_per_rank,"
    " str backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    exchange_fakes.plan_sends,
)
plan_received = define(
    "plan_received(Tensor ids, Tensor source_ends, int num_experts, int rank, int align, bool pad_empty, SymInt rows,"
    " str backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    exchange_fakes.plan_received,
)

# The indices of the k largest keys of the last dimension, best first. Of two equal keys the earlier wins.
stable_topk = define_call(
    "stable_topk(Tensor keys, SymInt k) -> Tensor",
    lambda args: args.keys.new_empty(*args.keys.shape[:-1], args.k, dtype=torch.int64),
    lambda args: routing.stable_topk(*args),
)
# A backward graph is fused differently, so scores that it recomputes may round differently and choose other experts.
compat.never_recompute(LIBRARY, stable_topk)

checked_replay = define_call(
    "checked_replay(Tensor ids, int num_experts) -> Tensor",
    lambda args: args.ids.new_empty(args.ids.shape, dtype=torch.int64),
    lambda args: routing.checked_replay(*args),
)
# An op, so that the question is asked when a compiled block runs inside a checkpoint, not when it is traced.
unless_recomputing = define_call(
    "unless_recomputing(Tensor counts) -> Tensor",
    lambda args: args.counts.new_empty(args.counts.shape),
    lambda args: routing.unless_recomputing(*args),
)


def sorted_routes(
    ids: Tensor, groups: int, align: int, pad_empty: bool, rows: int, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not torch.compiler.is_compiling() and skips_dispatcher((ids,)):
        return run_now(_SORT_RULE, (ids,), (ids,), Call((ids, groups, align, pad_empty, rows), backend))
    return sort_routes(ids, groups, align, pad_empty, rows, backend)


def _add(args: Arguments) -> None:
    args.total.add_(args.counts)


def _add_batch(info: VmapInfo, dims: tuple[int | None, int | None], total: Tensor, counts: Tensor) -> tuple[None, None]:
    """One module counts the whole batch. In an ensemble, whose buffers are batched too, each counts its own."""
    counts = counts.expand(info.batch_size, *counts.shape) if dims[1] is None else counts.movedim(dims[1], 0)
    add_counts(*((total, counts.sum(0)) if dims[0] is None else (total.movedim(dims[0], 0), counts)))
    return None, None


# For torch.func, which lets no aten op write to a buffer from outside the transform.
add_counts = define_call("add_counts(Tensor(a!) total, Tensor counts) -> ()", lambda args: None, _add, _add_batch)
LIBRARY.impl(add_counts, lambda *args: _add(arguments_of(add_counts)(*args)), "Functionalize")


def count_once(total: Tensor, counts: Tensor) -> None:
    """Add ``counts`` to ``total``, unless this forward pass is a checkpoint's recomputation."""
    (add_counts if functorch.is_active() else Tensor.add_)(total, unless_recomputing(counts))
