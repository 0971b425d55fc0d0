"""Ops that communicate and then return at once, and a scheduling barrier. ``exchange`` has those that overlap."""

import torch

from ep_ops._ops.library import define_call, define_ordered, detach_results, differentiate
from ep_ops.lowering import placement
from ep_ops.lowering.transport import agreement, collective, groups, shuffle
from ep_ops.meta import exchange_fakes as fakes
from ep_ops.meta.exchange import REPORT_SCHEMA, Report
from ep_ops.meta.operands import read_fields

exchange_reports = define_ordered(
    f"exchange_reports(Tensor ids, str[] header, str group, {REPORT_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    lambda args: fakes.exchange_reports(args.report, args.capacity_factor is None),
    lambda args: agreement.exchange_reports(
        agreement.ReportAgreement(read_fields(Report, args), args.ids, args.header, args.group)
    ),
    reads_host=lambda args: args.capacity_factor is None,
)
# Inductor crashes on an ordered op whose sizes depend on data, so this pure op turns the host's splits into sizes.
received_sizes = define_call(
    "received_sizes(Tensor splits, int experts, int align, bool pad_empty) -> (SymInt, SymInt)",
    lambda args: fakes.received_sizes(),
    lambda args: agreement.received_sizes(*args),
)

_SHUFFLE = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
plan_shuffle = define_ordered(
    f"plan_shuffle(Tensor splits, SymInt rows, SymInt out_rows, int align, bool pad_empty, str group) -> {_SHUFFLE}",
    lambda args: fakes.plan_shuffle(args.splits, groups.resolve(args.group).size(), args.rows, args.out_rows),
    lambda args: shuffle.plan_shuffle(*args),
)
plan_unshuffle = define_ordered(
    f"plan_unshuffle(Tensor splits, Tensor offsets, SymInt rows, SymInt out_rows, str group) -> {_SHUFFLE}",
    lambda args: fakes.plan_shuffle(args.splits, groups.resolve(args.group).size(), args.out_rows, args.rows),
    lambda args: shuffle.plan_unshuffle(*args),
)

# Ordered, unlike torch's functional all-reduce. On a rank with no tokens a gradient is a constant, and the compiler
# would move that rank's all-reduce into the forward pass.
all_reduce = define_ordered(
    "all_reduce(Tensor part, str group, Tensor? identity=None, bool backward=False, Tensor? layer=None) -> Tensor",
    lambda args: args.part.new_empty(args.part.shape),
    lambda args: collective.all_reduce(*args),
    reads_host=lambda args: False,
)
# Every rank holds the same sum and the same gradient of it, which is the gradient of each part.
differentiate(all_reduce, lambda *_: {}, lambda saved, grad: {"part": grad})

# Here splits is the placement, [W, slots]. It is a host tensor that is read at run time, so a new placement changes who
# talks to whom, but not the graph. A static all-reduce would carry every replica through every rank.
sum_replicas = define_ordered(
    "sum_replicas(Tensor grad, Tensor splits, float factor, str group, Tensor? layer=None, Tensor? current=None) "
    "-> Tensor",
    lambda args: args.grad.new_empty(args.grad.shape),
    lambda args: placement.sum_replicas(*args),
)
differentiate(
    sum_replicas,  # it is its own transpose
    lambda args, _: {"placement": (args.splits, args.factor, args.group, args.layer)},
    lambda saved, grad: {"grad": sum_replicas(grad, *saved.placement)},
)

# A scheduling barrier. It copies x, after `work` and the exchanges so far, and before all later exchanges.
in_order = define_ordered(
    "in_order(Tensor x, Tensor[] work) -> Tensor",
    lambda args: args.x.new_empty(args.x.shape),
    lambda args: args.x.clone(memory_format=torch.contiguous_format),
    reads_host=lambda args: False,
)
detach_results(in_order)
