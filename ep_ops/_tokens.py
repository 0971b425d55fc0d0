"""``dispatch`` and ``combine``, and the steps on either side of the experts that ``fused_moe`` shares with them."""

import torch
from torch import Tensor

from ep_ops._arguments import is_dtensor
from ep_ops._backend import current_backend
from ep_ops._distributed import exchange
from ep_ops._distributed.deferred import AnyPlan
from ep_ops._ops.notes import note_plan
from ep_ops._ops.rows import gather, gather_sum
from ep_ops._plan import Plan, PlanBase
from ep_ops.meta import checks


def dispatch(x: Tensor, plan: Plan) -> Tensor:
    """Copy ``x [T, D]``, in any dtype, to ``plan``'s rows ``[R, D]``. Padding is zeros."""
    x = local_tokens("x", x, plan, "T, D")
    _note(plan)
    if plan._group is not None:
        return exchange.dispatch(x, plan)
    return gather(x, plan._row_of_route, plan._route_of_row, current_backend())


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
    weights = None if topk_weights is None else local_weights(topk_weights, plan)
    if plan._group is not None:
        return placed(exchange.combine(rows, plan, weights, topk_weights), plan)
    return gather_sum(rows, weights, plan._row_of_route, plan._route_of_row, current_backend())


def _note(plan: Plan) -> None:
    if torch.compiler.is_dynamo_compiling() and current_backend() != "reference":
        note_plan(*plan._routes)


def check_plan(plan: object) -> None:
    if not isinstance(plan, PlanBase):
        raise TypeError(f"plan must come from ep_ops.make_plan, but it is a {type(plan).__name__}.")


def local_tokens(name: str, value: Tensor, plan: AnyPlan, dims: str) -> Tensor:
    """This rank's part of a per-token argument, checked against the plan."""
    check_plan(plan)
    checks.tensor(name, value, dims)
    if plan._mesh is not None or is_dtensor(value):
        from ep_ops._distributed import dtensor

        value = dtensor.local_tokens(name, value, plan)
    checks.same_device(name, value, "the plan", plan._like_ids)
    checks.size(name, value.shape[0], "tokens", plan._like_ids.shape[0], "the plan was made for")
    return value


def local_weights(topk_weights: Tensor, plan: AnyPlan) -> Tensor:
    """This rank's routing weights, checked against the plan."""
    topk_weights = local_tokens("topk_weights", topk_weights, plan, "T, K")
    checks.float_dtype("topk_weights", topk_weights.dtype)
    checks.size("topk_weights", topk_weights.shape[1], "columns", plan._like_ids.shape[1], "topk_ids had")
    return topk_weights


def placed(y: Tensor, plan: AnyPlan) -> Tensor:
    """``y``, as a DTensor if the plan's ids were one."""
    if plan._mesh is None:
        return y
    from ep_ops._distributed import dtensor

    return dtensor.placed_tokens(y, plan)
