"""A layer across ranks: each chunk of the tokens goes out, is multiplied, and comes home.

While chunk i is multiplied, chunk i + 1 is on its way out and chunk i - 1 on its way home. Backward runs the steps in
reverse, which is the same schedule. Exchanges keep their order under the compiler, and each chunk's GEMMs lie between
the finish that they read and the start that reads them, so no pass can move them out of the overlap.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops._arguments import needs_grad
from ep_ops._backend import current_backend
from ep_ops._distributed import planning
from ep_ops._distributed.deferred import Draft
from ep_ops._distributed.planning import Leg
from ep_ops._ops.exchange import describe, finish_exchange, finish_tokens, in_order, start_exchange, start_tokens
from ep_ops._ops.transforms import one_rank_only
from ep_ops._plan import Plan
from ep_ops.lowering.reference.rows import widen
from ep_ops.lowering.torch_private import compat
from ep_ops.meta.exchange import Exchange, Home, pack_header
from ep_ops.meta.operands import Operand, Routes

Experts = Callable[[Routes, Operand, Tensor, Home | None], Tensor]


def run(
    plan: Plan,
    x: Operand,
    topk_weights: Tensor,
    fields: dict[str, object],
    experts: Experts,
    shared: Callable[[Tensor], Tensor] | None,
) -> tuple[Tensor, list[Plan]]:
    """The layer's result, and each chunk's plan. ``fields`` is what the ranks must agree on."""
    one_rank_only(x.tensor, topk_weights)
    width, dtype = x.tensor.shape[1], x.tensor.dtype
    lengths: list[int] | None = None
    if isinstance(plan, Draft):
        header = plan.header("the experts", {"the width": width, "the dtype": dtype} | fields)
        legs, lengths = planning.open_legs(plan, header)
        header = [] if legs[0].report is None else header  # the reports have carried it
    else:
        legs, header = [Leg(_exchange_of(plan), plan)], pack_header("fused_moe", fields)
    scale = _exponents(x.scale) if x.format is not None and x.format.pow2 and x.scale is not None else x.scale
    count, exporting = len(legs), compat.is_exporting()  # an exported program may yet be trained
    trained = [exporting or needs_grad(x.tensor), exporting or needs_grad(topk_weights)]
    pieces = [_cut(part, count, lengths) for part in (x.tensor, topk_weights, x.data, scale)]
    parts = [(*[piece[i] for piece in pieces], leg.ids) for i, leg in enumerate(legs)]

    def start(i: int) -> Tensor:
        report = planning.report_of(plan, legs[i])  # type: ignore[arg-type]
        handle: Tensor = start_tokens(*parts[i], header, trained, False, *legs[i].exchange, *report)
        return handle

    def multiply(i: int, handle: Tensor) -> tuple[Tensor, Plan]:
        way = trained, legs[i].report is not None, False, *legs[i].exchange, i >= 2
        tokens, weights, data, scale, ids, identity = finish_tokens(handle, *describe(parts[i]), *way)
        made = legs[i].plan or planning.arrived(plan, legs[i], ids, identity)  # type: ignore[arg-type]
        operand = Operand(tokens if trained[0] else tokens.detach())
        if x.format is not None:
            operand = Operand(operand.tensor, x.format, data, _from_exponents(scale) if x.format.pow2 else scale)
        home = None
        if needs_grad(handle) and not exporting:
            home = Home(handle, _exchange_of(made), torch.compiler.is_dynamo_compiling())
        return experts(made._routes, operand, weights if trained[1] else weights.detach(), home), made

    def collect(handle: Tensor, made: Plan) -> Tensor:
        result: Tensor = finish_exchange(handle, width, dtype, True, *_exchange_of(made))
        return result

    # After a graph break, a handle in a closure or in an older list would be a result of the graph that finishes it.
    # Zeros would then be added to its gradient, which is a handle too, and known by its memory.
    out = tuple([start(i) for i in range(min(count, 2))])
    extra = None if shared is None else _between(shared, x.tensor)
    back: list[Tensor] = []
    plans: list[Plan] = []
    results: list[Tensor] = []
    for i in range(count):
        if i >= 2:
            results.append(collect(back[i - 2], plans[i - 2]))
        partial, made = multiply(i, out[i])
        plans.append(made)
        back.append(start_exchange(partial, [], True, *_exchange_of(made), i + 2 < count))
        if i + 2 < count:
            out = (*out, start(i + 2))
    for i in range(max(count - 2, 0), count):
        results.append(collect(back[i], plans[i]))
    if count > 1 and lengths is None:
        y = functools.reduce(operator.add, results[1:], widen(results[0])).to(dtype)
    else:
        y = torch.cat(results) if count > 1 else results[0]
    return y if extra is None else y + extra, plans


def _exchange_of(plan: Plan) -> Exchange:
    exchange = plan._exchange(current_backend())
    assert exchange is not None
    return exchange


def _cut(part: Tensor | None, count: int, lengths: list[int] | None) -> Any:
    return [part] * count if part is None or lengths is None or count == 1 else part.split(lengths)


def _exponents(scale: Tensor) -> Tensor:
    """A power of two as its e8m0 byte."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)


def _from_exponents(exponents: Tensor) -> Tensor:
    # The top bit of the mantissa turns the two ends of the range into 2**-127 and NaN.
    bits = exponents.int()
    return (bits << 23 | ((bits == 0) | (bits == 255)).int() << 22).view(torch.float32)


def _between(work: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``work(x)``, which a compiler must leave between the exchanges on either side, forward and backward."""
    if not torch.compiler.is_compiling():
        return work(x)
    one = x.new_ones((), dtype=torch.float32)
    result: Tensor = _Before.apply(work(_After.apply(x, one)), one)
    return result


def _after(value: Tensor, one: Tensor) -> Tensor:
    """A scheduling barrier: multiplying by an opaque 1 keeps ``value`` after the exchanges so far."""
    later: Tensor = value * in_order(one, [])
    return later


def _before(value: Tensor, one: Tensor) -> Tensor:
    in_order(one, [value])
    return value.view_as(value)


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, one: Tensor) -> Tensor:
        ctx.one = one
        return _after(value, one)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _before(grad, ctx.one), None


class _Before(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, one: Tensor) -> Tensor:
        ctx.one = one
        return _before(value, one)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _after(grad, ctx.one), None
