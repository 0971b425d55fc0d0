"""Moving tensors between ranks, differentiably: tokens by a plan's exchange, and partial sums over whole groups.

The first exchange of a call is given its ``header``, which is compared with every other rank's before anything moves.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops._arguments import needs_grad
from ep_ops._ops.exchange import all_reduce, finish_exchange, start_exchange
from ep_ops._ops.transforms import one_rank_only
from ep_ops.meta.exchange import Exchange, SameTokens
from ep_ops.meta.operands import Operand


def send(exchange: Exchange, x: Tensor, header: list[str] | None = None, *, back: bool = False) -> Tensor:
    """``[T, D] -> [N, D]``: each token to every rank that it chose.

    On the way ``back``, ``[N, D] -> [T, D]``: each partial sum to its token's rank, where they are added in rank order.
    """
    handle = start_exchange(x, header or [], back, *exchange)
    arrived: Tensor = finish_exchange(handle, None, x.shape[1], x.dtype, back, *exchange)
    return arrived


def send_tokens(
    exchange: Exchange, x: Operand, header: list[str], work: Callable[[Tensor], Tensor] | None
) -> tuple[Operand, Tensor | None]:
    """The tokens that this rank receives, and ``work(x)``, done while they are in flight, forward and backward.

    Quantized tokens travel as bytes and scales, and their gradient comes back in their own dtype. The received
    ``tensor`` is then zeros that take no memory: it is there to get that gradient.
    """
    tokens, scale, result = x.tensor, None, None
    if work is not None or x.data is not None:
        one_rank_only(tokens)
    if x.format is not None and x.scale is not None:
        scale = (
            _from_exponents(send(exchange, _exponents(x.scale), header))
            if x.format.pow2
            else send(exchange, x.scale, header)
        )
        header = []
    payload = tokens if x.data is None else x.data
    width, dtype = payload.shape[1], payload.dtype
    if work is None:
        handle = start_exchange(payload, header, False, *exchange)
        arrived = finish_exchange(handle, None, width, dtype, False, *exchange)
        if x.data is None:
            return Operand(arrived), None
        values = _Received.apply(tokens, *exchange.backward_of(handle))
    elif needs_grad(tokens):
        handle, held = _Start.apply(tokens, x.data, header, *exchange)
        values, result, *data = _Finish.apply(handle, work(held), width, dtype, tokens.dtype, *exchange)
        arrived = data[0] if data else values
    else:  # backward has no exchange to hide
        handle = start_exchange(payload, header, False, *exchange)
        result = work(_after(tokens, handle))
        values = arrived = finish_exchange(handle, result.detach(), width, dtype, False, *exchange)
        values = values if x.data is None else _zeros(arrived, tokens.dtype)
    return Operand(values, x.format, None if x.data is None else arrived, scale), result


def _exponents(scale: Tensor) -> Tensor:
    """A power of two as its e8m0 byte."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)


def _from_exponents(exponents: Tensor) -> Tensor:
    # The top bit of the mantissa turns the two ends of the range into 2**-127 and NaN.
    bits = exponents.int()
    return (bits << 23 | ((bits == 0) | (bits == 255)).int() << 22).view(torch.float32)


def _zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_zeros((), dtype=dtype).expand(like.shape)


def _after(value: Tensor, handle: Tensor) -> Tensor:
    """``value``, which a compiler cannot use before the exchange has started: a handle is 1, but it cannot know."""
    return value * handle if torch.compiler.is_compiling() else value.view_as(value)


# These are no ops of their own, because each returns a view of an input, or nothing real, which an op may not.
_NO_GRADIENTS = (None,) * len(Exchange._fields)


class _Received(torch.autograd.Function):
    """Stands for the tokens whose bytes have arrived. Backward sends their gradient home."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *exchange: Any) -> Tensor:
        ctx.exchange = exchange
        return x.new_zeros(()).expand(Exchange(*exchange).received, x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return send(Exchange(*ctx.exchange), grad, back=True), *_NO_GRADIENTS


class _Start(torch.autograd.Function):
    """Starts ``x``, or its bytes, on their way ahead of the work. Backward awaits the gradient behind the work's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor | None, header: list[str], *exchange: Any) -> tuple[Tensor, Tensor]:
        ctx.exchange = exchange
        handle = start_exchange(x if data is None else data, header, False, *exchange)
        return handle, _after(x, handle)

    @staticmethod
    def backward(ctx: Any, handle: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        home = finish_exchange(handle, grad.detach(), grad.shape[1], grad.dtype, True, *ctx.exchange)
        return home + grad, None, None, *_NO_GRADIENTS


class _Finish(torch.autograd.Function):
    """Awaits the tokens behind the work. Backward starts their gradient home ahead of the work's.

    It returns the tokens in ``dtype``, the work's result and, if what was ``sent`` has another dtype, those bytes.
    """

    @staticmethod
    def forward(
        ctx: Any, handle: Tensor, result: Tensor, width: int, sent: torch.dtype, dtype: torch.dtype, *exchange: Any
    ) -> tuple[Tensor, ...]:
        ctx.exchange = tuple(Exchange(*exchange).backward_of(handle))
        arrived = finish_exchange(handle, result, width, sent, False, *exchange)
        if sent == dtype:
            return arrived, result.view_as(result)
        return _zeros(arrived, dtype), result.view_as(result), arrived

    @staticmethod
    def backward(ctx: Any, d_tokens: Tensor, d_result: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        handle = start_exchange(d_tokens, [], True, *ctx.exchange)
        return handle, _after(d_result, handle.detach()), None, None, None, *_NO_GRADIENTS


def copy_to_groups(value: Tensor, groups: tuple[str | SameTokens, ...]) -> Tensor:
    """``value``, which every rank of ``groups`` uses for its part of the work. Its gradient is summed over them."""
    for group in groups:
        one_rank_only(value)
        value = _CopyToGroup.apply(value, *_with_identity(group))
    return value


def sum_over_groups(part: Tensor, groups: tuple[str | SameTokens, ...]) -> Tensor:
    """The sum of every rank's ``part``. Each part's gradient is the sum's."""
    for group in groups:
        part = all_reduce(part, *_with_identity(group))
    return part


def _with_identity(group: str | SameTokens) -> SameTokens:
    return SameTokens(group, None) if isinstance(group, str) else group


class _CopyToGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: str, identity: Tensor | None) -> Tensor:
        ctx.group, ctx.identity = group, identity
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return all_reduce(grad, ctx.group, ctx.identity, True), None, None
