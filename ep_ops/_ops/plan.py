"""Ops that compute indices and counts. Their results are integers, so they have no gradients."""

import torch
from torch import Tensor

from ep_ops._ops.library import LIBRARY, arguments_of, define, define_call, skips_dispatcher
from ep_ops._ops.transforms import VmapInfo
from ep_ops.lowering import routing
from ep_ops.lowering.registry import Call
from ep_ops.lowering.torch_private import compat, functorch
from ep_ops.meta import exchange_fakes, fakes
from ep_ops.meta.operands import Arguments

sort_routes = define(
    "sort_routes(Tensor ids, int groups, int align, bool pad_empty, SymInt rows, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    fakes.sort_routes,
)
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

stable_topk = define(
    'stable_topk(Tensor keys, SymInt k, str backend="auto") -> Tensor',
    fakes.stable_topk,
    lambda args: Call((args.keys, args.k), args.backend),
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
    if not skips_dispatcher((counts,)):
        (add_counts if functorch.is_active() else Tensor.add_)(total, unless_recomputing(counts))
    elif not routing.is_recomputing():
        total.add_(counts)
