"""``dispatch`` and ``combine``, and the steps on either side of the experts that ``fused_moe`` shares with them."""

import torch
from torch import Tensor

from ep_ops._arguments import is_dtensor
from ep_ops._backend import current_backend
from ep_ops._distributed import exchange
from ep_ops._distributed.deferred import AnyPlan
from ep_ops._ops.library import call
from ep_ops._ops.notes import note_plan
from ep_ops._ops.rows import gather, gather_sum
from ep_ops._plan import Plan, PlanBase
from ep_ops.meta import checks


def dispatch(x: Tensor, plan: Plan) -> Tensor:
    """Copy ``x [T, D]``, in any dtype, to ``plan``'s rows ``[R, D]``. Padding is zeros."""
    check_plan(plan)
    x = local_tokens("x", x, plan, "T, D")
    _note(plan)
    if plan._group is not None:
        return exchange.dispatch(x, plan)
    return call(gather, x, plan._row_of_route, plan._route_of_row, current_backend())


def combine(rows: Tensor, plan: Plan, topk_weights: Tensor | None = None) -> Tensor:
    """Sum each token's ``rows [R, D]`` by ``plan``, times ``topk_weights [T, K]``, into ``[T, D]``.

    Padding is never read.
    """
    check_plan(plan)
    checks.floating("rows", rows, "R, D")
    if is_dtensor(rows):
        raise ValueError("rows is a DTensor, but rows belong to one rank. Pass the plain tensor.")
    checks.same_device("rows", rows, "the plan", plan.offsets)
    checks.size("rows", rows.shape[0], "rows", plan.num_rows, "plan.num_rows is")
    _note(plan)
    weights = None if topk_weights is None else local_tokens("topk_weights", topk_weights, plan, "T, K")
    if plan._group is not None:
        return placed(exchange.combine(rows, plan, weights, topk_weights), plan)
    return call(gather_sum, rows, weights, plan._row_of_route, plan._route_of_row, current_backend())


def _note(plan: Plan) -> None:
    if torch.compiler.is_dynamo_compiling() and current_backend() != "reference":
        note_plan(*plan._routes)


def check_plan(plan: object) -> None:
    if not isinstance(plan, PlanBase):
        raise TypeError(f"plan must come from ep_ops.make_plan, but it is a {type(plan).__name__}.")


def local_tokens(name: str, value: Tensor, plan: AnyPlan, dims: str) -> Tensor:
    """This rank's part of a per-token argument, checked against the plan. If ``dims`` has K, these are weights."""
    checks.tensor(name, value, dims)
    if plan._mesh is not None or is_dtensor(value):
        from ep_ops._distributed import dtensor

        value = dtensor.local_tokens(name, value, plan)
    ids = plan._like_ids
    checks.same_device(name, value, "the plan", ids)
    checks.size(name, value.shape[0], "tokens", ids.shape[0], "the plan was made for")
    if dims == "T, K":
        checks.float_dtype(name, value.dtype)
        checks.size(name, value.shape[1], "columns", ids.shape[1], "topk_ids had")
    return value


def placed(y: Tensor, plan: AnyPlan) -> Tensor:
    """``y``, as a DTensor if the plan's ids were one."""
    if plan._mesh is None:
        return y
    from ep_ops._distributed import dtensor

    return dtensor.placed_tokens(y, plan)
