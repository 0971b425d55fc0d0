"""An exchange is two ops, ``start_exchange`` and ``finish_exchange``, so that other work can run between them.

Backward mirrors them. The gradient of a finish starts the opposite exchange, whose handle travels as the handle's
gradient, and the gradient of the start finishes it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops._ops.library import Gradients, Saved, define_ordered, differentiate
from ep_ops._ops.rows import gather_sum_backward, save_gather_sum
from ep_ops.lowering import transport
from ep_ops.lowering.transport.agreement import ReportAgreement
from ep_ops.lowering.transport.protocol import Message
from ep_ops.meta import exchange_fakes as fakes
from ep_ops.meta.exchange import EXCHANGE_SCHEMA, REPORT_SCHEMA, Contents, Exchange, Payload, Report, travelling
from ep_ops.meta.operands import Arguments, Routes, read_fields


class InFlight(NamedTuple):
    """An exchange between its :func:`start` and its :func:`finish`."""

    handle: Tensor
    exchange: Exchange
    contents: Contents
    back: bool
    reported: bool = False


class Arrived(NamedTuple):
    """The parts of a ``Payload`` on the receiving rank. Those that it lacked are empty."""

    x: Tensor
    weights: Tensor
    data: Tensor
    scale: Tensor
    ids: Tensor
    identity: Tensor  # the plan's, if a report travelled


def start(
    exchange: Exchange,
    payload: Payload,
    header: Sequence[str] = (),
    *,
    back: bool = False,
    hold: bool = False,
    frozen: Sequence[str] = (),
    report: Report | None = None,
) -> InFlight:
    """Start sending each of T tokens to every rank that it chose.

    Args:
        header: what the ranks must agree on, if this is the first exchange of a call.
        back: the return exchange instead. Each of N partial sums goes to its token's rank, which adds them up.
        hold: another exchange starts right after this one, so both headers should go before either's rows.
        frozen: the parts of the payload that need no gradient.
        report: it travels with the header, which saves a collective.
    """
    optional = {name: part for name, part in payload._asdict().items() if name != "x" and part is not None}
    if report is not None:
        optional = {**optional, **report._asdict()}
    handle = start_exchange(payload.x, list(header), back, *exchange, hold, list(frozen) or None, **optional)
    return InFlight(handle, exchange, Contents.of(payload, frozen), back, report is not None)


def start_sums(exchange: Exchange, rows: Tensor, weights: Tensor | None, routes: Routes, header: list[str]) -> InFlight:
    """The return exchange of each token's weighted sum of ``rows``, which is summed straight into the send buffer."""
    sums = {"topk_weights": weights, "row_of_route": routes.row_of_route, "route_of_row": routes.route_of_row}
    return InFlight(start_exchange(rows, header, True, *exchange, **sums), exchange, Contents.of(Payload(rows)), True)


def finish(sent: InFlight, *, hold: bool = False) -> Arrived:
    """Wait for an exchange. ``hold`` is passed on to the start that is this call's gradient."""
    return Arrived(*finish_exchange(sent.handle, *sent.contents, sent.back, *sent.exchange, hold, sent.reported))


def _start(args: Arguments) -> Tensor:
    present = [name for name in Payload._fields if getattr(args, name) is not None]
    parts = [getattr(args, name) for name in travelling(present)]
    message = Message(parts, args.back, args.row_of_route, args.topk_weights)
    report = None
    if args.report is not None:
        report = ReportAgreement(read_fields(Report, args), args.send_of_token, args.header, args.group)
    return transport.start(message, args.header, read_fields(Exchange, args), args.hold, report)


def _finish(args: Arguments, fake: bool = False) -> tuple[Tensor, ...]:
    like, contents, names = args.handle, read_fields(Contents, args), travelling(args.parts)
    if fake:
        layouts = [contents.layout(name) for name in names]
        tensors = fakes.finish_exchange(like, layouts, args.back, read_fields(Exchange, args), args.reported)
    else:
        tensors = transport.finish(like)
    arrived = dict(zip((*names, "identity"), tensors, strict=False))
    if "x" not in arrived:  # only its bytes came, so zeros that take no memory stand in for it, and get its gradient
        zeros = like.new_empty_strided(arrived["data"].shape, (0, 0), dtype=contents.layout("x")[1])
        arrived["x"] = zeros if fake else zeros.zero_()
    return tuple(arrived[name] if name in arrived else like.new_empty(0) for name in Arrived._fields)


start_exchange = define_ordered(
    f"start_exchange(Tensor x, str[] header, bool back, {EXCHANGE_SCHEMA}, bool hold=False, str[]? frozen=None, "
    "Tensor? weights=None, Tensor? data=None, Tensor? scale=None, Tensor? ids=None, "
    f"Tensor? topk_weights=None, Tensor? row_of_route=None, Tensor? route_of_row=None, {REPORT_SCHEMA}) -> Tensor",
    lambda args: fakes.start_exchange(args.x),
    _start,
    reads_host=lambda args: args.splits is not None,
)
finish_exchange = define_ordered(
    "finish_exchange(Tensor handle, str[] parts, int[] widths, str[] dtypes, str[] frozen, bool back, "
    f"{EXCHANGE_SCHEMA}, bool hold=False, bool reported=False) -> ({', '.join(['Tensor'] * len(Arrived._fields))})",
    lambda args: _finish(args, fake=True),
    _finish,
    reads_host=lambda args: args.splits is not None,
)


# Both formulas keep the exchange as a tuple, so its tensors are not saved for backward. Under a checkpoint, unpacking
# them would start the recomputation, and its exchanges, between this exchange's start and finish. They are small, and
# never change.
def _save_start(args: Arguments, handle: Tensor) -> dict[str, object]:
    returning = Contents.of(read_fields(Payload, args), args.frozen or ()).returning()
    gradients = Contents.of(Payload(*[getattr(args, name) for name in returning])) if returning else None
    saved = {"exchange": read_fields(Exchange, args), "back": args.back, "returning": returning, "contents": gradients}
    summed = args.row_of_route is not None
    return saved | {"summed": summed} | (save_gather_sum(args.x, args.topk_weights, args) if summed else {})


def _start_backward(saved: Saved, handle: Tensor) -> Gradients:
    grads = finish(InFlight(handle, saved.exchange, saved.contents, not saved.back))
    if not saved.summed:
        return dict(zip(saved.returning, grads, strict=False))
    through_sums = gather_sum_backward(saved, grads.x)
    return {"x": through_sums["rows"], "topk_weights": through_sums.get("weights")}


def _save_finish(args: Arguments, results: Sequence[Tensor]) -> dict[str, object]:
    arrived, exchange = Arrived(*results), read_fields(Exchange, args)._replace(forward_handle=args.handle.detach())
    if args.reported:
        exchange = exchange._replace(identity=arrived.identity.detach())
    contents, device = read_fields(Contents, args), args.handle.device
    return {"exchange": exchange, "contents": contents, "back": args.back, "hold": args.hold, "device": device}


def _finish_backward(saved: Saved, d_x: Tensor | None, d_weights: Tensor | None) -> Gradients:
    grads, rows = [], fakes.arriving_rows(saved.exchange, saved.back)
    for name in saved.contents.returning():
        grad, (width, dtype) = d_x if name == "x" else d_weights, saved.contents.layout(name)
        # If nothing here used a part, the other ranks still wait for its gradient.
        grads.append(torch.zeros(rows, width, dtype=dtype, device=saved.device) if grad is None else grad)
    return {"handle": start(saved.exchange, Payload(*grads), back=not saved.back, hold=saved.hold).handle}


differentiate(start_exchange, _save_start, _start_backward)
differentiate(finish_exchange, _save_finish, _finish_backward, leading=2)
