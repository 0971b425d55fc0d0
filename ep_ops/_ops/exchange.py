"""Ops that communicate. Each is opaque and ordered, and none has a data-dependent size: ``received_sizes`` adds those.

An exchange is two ops, so that other work can run between them. Backward mirrors them: the gradient of a finish
starts the opposite exchange, whose handle travels as the handle's gradient, and the gradient of the start finishes it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_ops._ops.library import Gradients, Saved, define_call, define_ordered, detach_results, differentiate
from ep_ops._ops.rows import gather_sum_backward, save_gather_sum
from ep_ops.lowering import placement, transport
from ep_ops.lowering.transport import agreement, collective, groups, shuffle
from ep_ops.lowering.transport.protocol import Load, Partials
from ep_ops.meta import exchange_fakes as fakes
from ep_ops.meta.exchange import EXCHANGE_SCHEMA, Exchange, Terms
from ep_ops.meta.sizes import static

_SHUFFLE = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
_TERMS = "int num_experts=0, float? capacity_factor=None, int? max_tokens=None, Tensor? layer=None"
_PARTS = ("x", "weights", "data", "scale", "ids")  # of start_tokens; with data, x itself stays where it is


def _exchange(args: Any) -> Exchange:
    return Exchange(*[getattr(args, name) for name in Exchange._fields])


def _is_dropless(args: Any) -> bool:
    return args.splits is not None


def _report(args: Any, routing: Tensor) -> agreement.Report:
    terms = Terms(args.num_experts, args.capacity_factor, args.max_tokens)
    return agreement.Report(args.report, routing, args.header, args.group, terms, args.layer)


def _start(args: Any, load: Load, report: agreement.Report | None = None) -> Tensor:
    cargo = Partials(load, args.backend) if args.back else load
    return transport.start(cargo, args.header, _exchange(args), args.hold, report)


def _start_combine(args: Any) -> Tensor:
    partials = Partials(Load([args.rows]), args.backend, args.row_of_route, args.weights)
    return transport.start(partials, args.header, _exchange(args))


def _travelling(widths: Sequence[int]) -> list[int]:
    """The indices of the parts that a message holds, with the tokens first."""
    return [index for index in (2 if widths[2] >= 0 else 0, 1, 3, 4) if widths[index] >= 0]


def describe(parts: Sequence[Tensor | None]) -> tuple[list[int], list[str]]:
    """The parts of a ``start_tokens``, as its ``finish_tokens`` is told of them."""
    widths = [-1 if part is None else static(part.shape[1]) for part in parts]
    return widths, ["" if part is None else str(part.dtype)[len("torch.") :] for part in parts]


def _start_tokens(args: Any) -> Tensor:
    parts = args[: len(_PARTS)]
    load = Load([parts[index] for index in _travelling(describe(parts)[0])])
    return _start(args, load, None if args.report is None else _report(args, args.send_of_token))


def _finish_tokens(args: Any, real: bool) -> tuple[Tensor, ...]:
    like, indices = args.handle, _travelling(args.widths)
    if real:
        arrived = transport.finish(like)
    else:
        layout = [(args.widths[index], getattr(torch, args.dtypes[index])) for index in indices]
        arrived = fakes.finish_tokens(like, layout, args.back, _exchange(args))
    results = dict(zip((*indices, len(_PARTS)), arrived, strict=False))  # the last is the identity of a report's plan
    if 0 not in results:  # zeros that take no memory: they are there to get the gradient
        results[0] = like.new_empty_strided(arrived[0].shape, (0, 0), dtype=getattr(torch, args.dtypes[0]))
        results[0] = results[0].zero_() if real else results[0]
    if args.reported and not real:
        results[len(_PARTS)] = like.new_empty((), dtype=torch.int64)
    return tuple(results[index] if index in results else like.new_empty(0) for index in range(len(_PARTS) + 1))


exchange_reports = define_ordered(
    f"exchange_reports(Tensor report, Tensor ids, str[] header, str group, {_TERMS}) -> (Tensor, Tensor, Tensor)",
    lambda args: fakes.exchange_reports(args.report, args.capacity_factor is None),
    lambda args: agreement.exchange_reports(_report(args, args.ids)),
    lambda args: args.capacity_factor is None,
)
received_sizes = define_call(
    "received_sizes(Tensor splits, int experts, int align, bool pad_empty) -> (SymInt, SymInt)",
    lambda args: fakes.received_sizes(),
    lambda args: agreement.received_sizes(*args),
)
# `hold` says that another exchange starts at once. On a finish, it says so of the start that is its gradient.
start_exchange = define_ordered(
    f"start_exchange(Tensor x, str[] header, bool back, {EXCHANGE_SCHEMA}, bool hold=False) -> Tensor",
    lambda args: fakes.start_exchange(args.x),
    lambda args: _start(args, Load([args.x])),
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
finish_exchange = define_ordered(
    f"finish_exchange(Tensor handle, int width, ScalarType dtype, bool back, {EXCHANGE_SCHEMA}, bool hold=False)"
    " -> Tensor",
    lambda args: fakes.finish_exchange(args.handle, args.width, args.dtype, args.back, _exchange(args)),
    lambda args: transport.finish(args.handle)[0],
    _is_dropless,
)
# Several tensors in one message. `trained` says whether the gradients of x and of weights come back.
start_tokens = define_ordered(
    "start_tokens(Tensor x, Tensor? weights, Tensor? data, Tensor? scale, Tensor? ids, str[] header, bool[] trained, "
    f"bool back, {EXCHANGE_SCHEMA}, bool hold=False, Tensor? report=None, {_TERMS}) -> Tensor",
    lambda args: fakes.start_exchange(args.x),
    _start_tokens,
    _is_dropless,
)
# `reported` says that the start had a report, which gives the plan's identity.
finish_tokens = define_ordered(
    "finish_tokens(Tensor handle, int[] widths, str[] dtypes, bool[] trained, bool reported, bool back, "
    f"{EXCHANGE_SCHEMA}, bool hold=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda args: _finish_tokens(args, False),
    lambda args: _finish_tokens(args, True),
    _is_dropless,
)
# A copy of x. The compiler makes it after `work` and the exchanges so far, and before all later ones.
in_order = define_ordered(
    "in_order(Tensor x, Tensor[] work) -> Tensor",
    lambda args: args.x.new_empty(args.x.shape),
    lambda args: args.x.clone(memory_format=torch.contiguous_format),
    lambda args: False,
)
detach_results(in_order)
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
    lambda args: False,
)
# As with an exchange, splits is a host tensor that is read at run time: here the placement, [W, slots]. So a new one
# changes who talks to whom but not the graph. A static all-reduce would carry every replica through every rank.
sum_replicas = define_ordered(
    "sum_replicas(Tensor grad, Tensor splits, float factor, str group, Tensor? layer=None, Tensor? current=None) "
    "-> Tensor",
    lambda args: args.grad.new_empty(args.grad.shape),
    lambda args: placement.sum_replicas(*args),
)


def _save_start(args: Any, sent: Tensor, back: bool) -> dict[str, Any]:
    # As a tuple, the exchange's tensors are not saved for backward. Under a checkpoint, unpacking them would start the
    # recomputation, and its exchanges, between this exchange's start and finish. They are small, and never change.
    return {"exchange": _exchange(args), "back": back, "width": sent.shape[1], "dtype": sent.dtype}


def _returned(saved: Saved, handle: Tensor) -> Tensor:
    grad: Tensor = finish_exchange(handle, saved.width, saved.dtype, not saved.back, *saved.exchange)
    return grad


def _finish_backward(saved: Saved, grad: Tensor) -> Gradients:
    return {"handle": start_exchange(grad, [], not saved.back, *saved.exchange, saved.hold)}


def start_gradients(grads: Sequence[Tensor], back: bool, exchange: Exchange, hold: bool = False) -> Tensor:
    """Start the gradients of those of a message's tokens and routing weights that are trained."""
    parts, trained = [*grads, None, None, None, None][: len(_PARTS)], [True, len(grads) > 1]
    handle: Tensor = start_tokens(*parts, [], trained, back, *exchange, hold)
    return handle


def _save_start_tokens(args: Any, handle: Tensor) -> dict[str, Any]:
    names = [name for name, trained in zip(_PARTS, args.trained, strict=False) if trained]
    parts = [*[getattr(args, name) for name in names], *[None] * (len(_PARTS) - len(names))]
    return {"exchange": _exchange(args), "back": args.back, "returning": names, "layout": describe(parts)}


def _start_tokens_backward(saved: Saved, handle: Tensor) -> Gradients:
    trained = [True, len(saved.returning) > 1]
    grads = finish_tokens(handle, *saved.layout, trained, False, not saved.back, *saved.exchange)
    return dict(zip(saved.returning, grads, strict=False))


def _save_finish_tokens(args: Any, results: Sequence[Tensor]) -> dict[str, Any]:
    exchange = _exchange(args).backward_of(args.handle)
    if args.reported:
        exchange = exchange._replace(identity=results[-1].detach())
    wanted = [(index, results[index].dtype) for index in range(2) if args.trained[index]]
    return {"exchange": exchange, "back": args.back, "hold": args.hold, "wanted": wanted, "widths": args.widths}


def _finish_tokens_backward(saved: Saved, *grads: Tensor | None) -> Gradients:
    some = next(grad for grad in grads if grad is not None)
    parts = [
        some.new_zeros(some.shape[0], saved.widths[index], dtype=dtype) if (grad := grads[index]) is None else grad
        for index, dtype in saved.wanted
    ]
    return {"handle": start_gradients(parts, not saved.back, saved.exchange, saved.hold)}


differentiate(start_tokens, _save_start_tokens, _start_tokens_backward)
differentiate(finish_tokens, _save_finish_tokens, _finish_tokens_backward, leading=2)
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
    lambda args, _: {"exchange": _exchange(args).backward_of(args.handle), "back": args.back, "hold": args.hold},
    _finish_backward,
)
# Every rank holds the same sum and the same gradient of it, which is the gradient of each part.
differentiate(all_reduce, lambda *_: {}, lambda saved, grad: {"part": grad})
differentiate(
    sum_replicas,  # it is its own transpose
    lambda args, _: {"placement": (args.splits, args.factor, args.group, args.layer)},
    lambda saved, grad: {"grad": sum_replicas(grad, *saved.placement)},
)
