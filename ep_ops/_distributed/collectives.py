"""Moving tensors between ranks, differentiably: tokens by a plan's exchange, and partial sums over whole groups.

The first exchange of a call is given its ``header``, which is compared with every other rank's before anything moves.
"""

from typing import Any

import torch
from torch import Tensor

from ep_ops._ops.exchange import all_reduce, finish_exchange, start_combine, start_exchange
from ep_ops._ops.library import skips_dispatcher
from ep_ops._ops.transforms import one_rank_only
from ep_ops.lowering import transport
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.transport.protocol import Load, Partials
from ep_ops.meta.exchange import Exchange, SameTokens
from ep_ops.meta.operands import Routes


def send(exchange: Exchange, x: Tensor, header: list[str] | None = None, *, back: bool = False) -> Tensor:
    """``[T, D] -> [N, D]``: each token to every rank that it chose.

    On the way ``back``, ``[N, D] -> [T, D]``: each partial sum to its token's rank, where they are added in rank order.
    """
    if not torch.compiler.is_compiling() and skips_dispatcher((x,)):
        return _at_once(Partials(Load([x]), exchange.backend) if back else Load([x]), header or [], exchange)
    handle = start_exchange(x, header or [], back, *exchange)
    arrived: Tensor = finish_exchange(handle, x.shape[1], x.dtype, back, *exchange)
    return arrived


def send_sums(exchange: Exchange, rows: Tensor, weights: Tensor | None, routes: Routes, header: list[str]) -> Tensor:
    """As :func:`send` on the way back, of each token's weighted ``rows``. They are summed straight into the buffer."""
    if not torch.compiler.is_compiling() and skips_dispatcher((rows,) if weights is None else (rows, weights)):
        return _at_once(Partials(Load([rows]), exchange.backend, routes.row_of_route, weights), header, exchange)
    handle = start_combine(rows, weights, routes.row_of_route, routes.route_of_row, header, *exchange)
    arrived: Tensor = finish_exchange(handle, rows.shape[1], rows.dtype, True, *exchange)
    return arrived


_at_once = compat.hidden_from_dynamo(transport.at_once)


def copy_to_groups(value: Tensor, groups: tuple[str | SameTokens, ...], layer: Tensor | None = None) -> Tensor:
    """``value``, which every rank of ``groups`` uses for its part of the work. Its gradient is summed over them."""
    for group in groups:
        one_rank_only(value)
        value = _CopyToGroup.apply(value, *_with_identity(group), layer)
    return value


def scale_gradient(value: Tensor, factor: float) -> Tensor:
    """``value``, whose gradient is multiplied by ``factor``."""
    return value if factor == 1 else _ScaleGradient.apply(value, factor)


def sum_over_groups(part: Tensor, groups: tuple[str | SameTokens, ...], layer: Tensor | None = None) -> Tensor:
    """The sum of every rank's ``part``. Each part's gradient is the sum's."""
    for group in groups:
        part = all_reduce(part, *_with_identity(group), False, layer)
    return part


def _with_identity(group: str | SameTokens) -> SameTokens:
    return SameTokens(group, None) if isinstance(group, str) else group


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


class _CopyToGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: str, identity: Tensor | None, layer: Tensor | None) -> Tensor:
        ctx.group, ctx.identity, ctx.layer = group, identity, layer
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_reduce(grad, ctx.group, ctx.identity, True, ctx.layer), None, None, None
