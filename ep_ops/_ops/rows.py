"""Ops that move rows. Each one's gradient is made of the others, so they differentiate to any order."""

from torch import Tensor

from ep_ops._ops.library import Gradients, Saved, define, differentiate
from ep_ops.meta import fakes
from ep_ops.meta.operands import Arguments

_INDEX = "Tensor row_of_route, Tensor route_of_row, str backend"

gather = define(f"gather(Tensor x, {_INDEX}) -> Tensor", fakes.gather)
gather_sum = define(f"gather_sum(Tensor rows, Tensor? weights, {_INDEX}) -> Tensor", fakes.gather_sum)
combine_backward = define(
    f"combine_backward(Tensor dy, Tensor? rows, Tensor topk_weights, {_INDEX}) -> (Tensor, Tensor)",
    fakes.combine_backward,
)


def _save_index(args: Arguments, result: object = None) -> dict[str, object]:
    # Every formula keeps the backend, so that backward uses the forward's choice.
    return {"row_of_route": args.row_of_route, "route_of_row": args.route_of_row, "backend": args.backend}


def _index(saved: Saved) -> tuple[Tensor, Tensor, str]:
    return saved.row_of_route, saved.route_of_row, saved.backend


def save_gather_sum(rows: Tensor, weights: Tensor | None, args: Arguments) -> dict[str, object]:
    trained = weights is not None and weights.requires_grad  # only their gradient needs the rows
    return {"rows": rows if trained else None, "weights": weights, **_save_index(args)}


def gather_sum_backward(saved: Saved, dy: Tensor) -> Gradients:
    if saved.weights is None:
        return {"rows": gather(dy, *_index(saved))}
    d_rows, d_weights = combine_backward(dy, saved.rows, saved.weights, *_index(saved))
    return {"rows": d_rows, "weights": d_weights}


def _second_order(saved: Saved, by_rows: Tensor, by_weights: Tensor) -> Gradients:
    index = _index(saved)
    d_dy = gather_sum(by_rows, saved.topk_weights, *index)
    _, d_weights = combine_backward(saved.dy, by_rows, saved.topk_weights, *index)
    if saved.rows is None:
        return {"dy": d_dy, "topk_weights": d_weights}
    d_rows, _ = combine_backward(saved.dy, None, by_weights, *index)
    return {"dy": d_dy + gather_sum(saved.rows, by_weights, *index), "rows": d_rows, "topk_weights": d_weights}


differentiate(
    gather, _save_index, lambda saved, d_rows: {"x": gather_sum(d_rows, None, *_index(saved))}, linear_in=[{"x"}]
)
differentiate(
    gather_sum,
    lambda args, _: save_gather_sum(args.rows, args.weights, args),
    gather_sum_backward,
    linear_in=[{"rows"}, {"weights"}],
)
differentiate(
    combine_backward, lambda args, _: args._asdict(), _second_order, linear_in=[{"dy"}, {"rows", "topk_weights"}]
)
