"""Tokens cross ranks as FP8 bytes and scales. Their gradient comes back in the tokens' own dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops._exchange import Exchange, _after
from ep_ops._ops.exchange import finish_exchange, opposite_order, save_order, start_exchange
from ep_ops.fp8._operands import Tokens
from ep_ops.meta import fp8_recipe
from ep_ops.meta.fp8_recipe import Recipe


def send(
    tokens: Tokens, exchange: Exchange, recipe: Recipe, terms: str, work: Callable[[Tensor], Tensor] | None
) -> tuple[Tokens, Tensor | None]:
    """The tokens that this rank receives, and ``work(x)``, done while they are in flight, forward and backward.

    The received ``source`` is zeros that take no memory: it is there to get the gradient.
    """
    x, cast = tokens.source, fp8_recipe.activations(recipe)
    terms = f"{terms}; the dtype of x={x.dtype}; the width of x={x.shape[1]}"
    if cast.pow2:
        scale = _from_exponents(exchange.send(_exponents(tokens.scale), terms))
    else:
        scale = exchange.send(tokens.scale, terms)
    order = exchange._order(back=False)
    if work is None:
        data = exchange.send(tokens.data)
        return Tokens(_Received.apply(x, data.shape[0], *order), data, scale), None
    ticket, held = _Start.apply(x, tokens.data, *order)
    source, data, result = _Finish.apply(ticket, work(held), x.shape[1], x.dtype, x.requires_grad, *order)
    return Tokens(source, data, scale), result


def _exponents(scale: Tensor) -> Tensor:
    """A power of two as its e8m0 byte."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)


def _from_exponents(exponents: Tensor) -> Tensor:
    # The top bit of the mantissa turns the two ends of the range into 2**-127 and NaN.
    bits = exponents.int()
    return (bits << 23 | ((bits == 0) | (bits == 255)).int() << 22).view(torch.float32)


class _Received(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, received: int, *order: Any) -> Tensor:
        save_order(ctx, order)
        return x.new_zeros(()).expand(received, x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        order = opposite_order(ctx)
        home = finish_exchange(start_exchange(grad, "", *order), None, grad.shape[1], grad.dtype, *order)
        return home, *[None] * (1 + len(order))


class _Start(torch.autograd.Function):
    """Starts the bytes on their way ahead of the work. Backward awaits the gradient behind the work's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor, *order: Any) -> tuple[Tensor, Tensor]:
        save_order(ctx, order)
        ticket = start_exchange(data, "", *order)
        return ticket, _after(x, ticket)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        home = finish_exchange(ticket, grad.detach(), grad.shape[1], grad.dtype, *opposite_order(ctx))
        return home + grad, *[None] * (1 + len(ctx.order))


class _Finish(torch.autograd.Function):
    """Awaits the bytes behind the work. Backward starts the gradient home ahead of the work's, if x needs it."""

    @staticmethod
    def forward(
        ctx: Any, ticket: Tensor, result: Tensor, width: int, dtype: torch.dtype, returns: bool, *order: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        save_order(ctx, order)
        ctx.returns = returns
        data = finish_exchange(ticket, result, width, torch.uint8, *order)
        source = data.new_zeros((), dtype=dtype).expand(data.shape)
        if not returns:
            ctx.mark_non_differentiable(source)
        return source, data, result.view_as(result)

    @staticmethod
    def backward(ctx: Any, d_source: Tensor, _: Tensor, d_result: Tensor) -> tuple[Tensor | None, ...]:
        rest = [None] * (3 + len(ctx.order))
        if not ctx.returns:
            return None, d_result, *rest
        ticket = start_exchange(d_source, "", *opposite_order(ctx))
        return ticket, _after(d_result, ticket.detach()), *rest
