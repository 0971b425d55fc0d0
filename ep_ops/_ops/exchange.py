"""Ops that communicate. Each is opaque and ordered, and none has a data-dependent size: ``received_sizes`` adds those.

An exchange is two ops, so that other work can run between them. Backward mirrors them: the gradient of a finish
starts the opposite exchange, whose handle travels as the handle's gradient, and the gradient of the start finishes it.
"""

from typing import Any

from torch import Tensor

from ep_ops._ops.library import Gradients, Saved, define_call, define_ordered, differentiate
from ep_ops._ops.rows import gather_sum_backward, save_gather_sum
from ep_ops.lowering import placement, transport
from ep_ops.lowering.transport import agreement, collective, groups, protocol, shuffle
from ep_ops.meta import exchange as fakes
from ep_ops.meta.exchange import EXCHANGE_SCHEMA, Exchange

_SHUFFLE = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"


def _exchange(args: Any) -> Exchange:
    return Exchange(*[getattr(args, name) for name in Exchange._fields])


def _is_dropless(args: Any) -> bool:
    return args.splits is not None


def _start_combine(args: Any) -> Tensor:
    partials = protocol.summed(args.rows, args.weights, args.row_of_route, args.backend)
    return transport.start(partials, args.header, _exchange(args))


exchange_reports = define_ordered(
    "exchange_reports(Tensor report, Tensor ids, int num_experts, float? capacity_factor, int? max_tokens,"
    " int? tokens_per_rank, str transport, str group) -> (Tensor, Tensor, Tensor)",
    lambda args: fakes.exchange_reports(args.report, args.tokens_per_rank),
    lambda args: agreement.exchange_reports(*args),
    lambda args: args.tokens_per_rank is None,
)
received_sizes = define_call(
    "received_sizes(Tensor splits, int experts, int align, bool pad_empty) -> (SymInt, SymInt)",
    lambda args: fakes.received_sizes(),
    lambda args: agreement.received_sizes(*args),
)
start_exchange = define_ordered(
    f"start_exchange(Tensor x, str[] header, bool back, {EXCHANGE_SCHEMA}) -> Tensor",
    lambda args: fakes.start_exchange(args.x),
    lambda args: transport.start(protocol.copied(args.x) if args.back else args.x, args.header, _exchange(args)),
    _is_dropless,
)
# As start_exchange on the way back, of gather_sum(rows, weights, row_of_route, route_of_row).
start_combine = define_ordered(
    "start_combine(Tensor rows, Tensor? weights, Tensor row_of_route, Tensor route_of_row, str[] header, "
    f"{EXCHANGE_SCHEMA}) -> Tensor",
    lambda args: fakes.start_exchange(args.rows),
    _start_combine,
    _is_dropless,
)
# The kernel needs only the handle. `after` is work that must come first.
finish_exchange = define_ordered(
    f"finish_exchange(Tensor handle, Tensor? after, int width, ScalarType dtype, bool back, {EXCHANGE_SCHEMA})"
    " -> Tensor",
    lambda args: fakes.finish_exchange(args.handle, args.width, args.dtype, args.back, _exchange(args)),
    lambda args: transport.finish(args.handle),
    _is_dropless,
)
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
    "all_reduce(Tensor part, str group, Tensor? identity=None, bool backward=False) -> Tensor",
    lambda args: args.part.new_empty(args.part.shape),
    lambda args: collective.all_reduce(*args),
    lambda args: False,
)
# As with an exchange, splits is a host tensor that is read at run time: here the placement, [W, slots]. So a new one
# changes who talks to whom but not the graph. A static all-reduce would carry every replica through every rank.
sum_replicas = define_ordered(
    "sum_replicas(Tensor grad, Tensor splits, float factor, str group) -> Tensor",
    lambda args: args.grad.new_empty(args.grad.shape),
    lambda args: placement.sum_replicas(*args),
)


def _save_start(args: Any, sent: Tensor, back: bool) -> dict[str, Any]:
    # As a tuple, the exchange's tensors are not saved for backward. Under a checkpoint, unpacking them would start the
    # recomputation, and its exchanges, between this exchange's start and finish. They are small, and never change.
    return {"exchange": _exchange(args), "back": back, "width": sent.shape[1], "dtype": sent.dtype}


def _returned(saved: Saved, handle: Tensor) -> Tensor:
    grad: Tensor = finish_exchange(handle, None, saved.width, saved.dtype, not saved.back, *saved.exchange)
    return grad


def _finish_backward(saved: Saved, grad: Tensor) -> Gradients:
    return {"handle": start_exchange(grad, [], not saved.back, *saved.exchange)}


differentiate(
    start_exchange,
    lambda args, _: _save_start(args, args.x, args.back),
    lambda saved, handle: {"x": _returned(saved, handle)},
)
differentiate(
    start_combine,
    lambda args, result: save_gather_sum(args, result) | _save_start(args, args.rows, True),
    lambda saved, handle: gather_sum_backward(saved, _returned(saved, handle)),
)
differentiate(
    finish_exchange,
    lambda args, _: {"exchange": _exchange(args).backward_of(args.handle), "back": args.back},
    _finish_backward,
)
# Every rank holds the same sum and the same gradient of it, which is the gradient of each part.
differentiate(all_reduce, lambda *_: {}, lambda saved, grad: {"part": grad})
differentiate(
    sum_replicas,  # it is its own transpose
    lambda args, _: {"placement": (args.splits, args.factor, args.group)},
    lambda saved, grad: {"grad": sum_replicas(grad, *saved.placement)},
)
