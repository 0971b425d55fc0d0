"""Moving tokens between ranks, differentiably."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops._ops.exchange import finish_exchange, opposite_order, save_order, start_combine, start_exchange


def is_dtensor(value: object) -> bool:
    """Tells a DTensor without importing its package, which is slow to load."""
    return isinstance(value, Tensor) and type(value) is not Tensor and hasattr(value, "device_mesh")


def process_group(group: Any) -> Any:
    """The process group behind a ``group`` argument."""
    if isinstance(group, dist.device_mesh.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group is a {group.ndim}-D DeviceMesh. Pass the experts' dimension, as in mesh['ep'].")
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group or a 1-D DeviceMesh, but it is a {type(group).__name__}.")
    return group


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


class Exchange(NamedTuple):
    """The two directions of one plan. ``terms``, if given, are checked against every other rank's first."""

    slot_of_token: Tensor
    token_of_slot: Tensor
    splits: Tensor | None
    received: int
    group: str
    transport: str
    backend: str

    def send(self, x: Tensor, terms: str = "") -> Tensor:
        """``[T, D] -> [N, D]``: each token to every rank that it chose."""
        return self._run(x, terms, back=False)

    def send_back(self, partials: Tensor, terms: str = "") -> Tensor:
        """``[N, D] -> [T, D]``: each partial sum to its token's rank, where they are added in rank order."""
        return self._run(partials, terms, back=True)

    def combine(self, rows: Tensor, weights: Tensor | None, index: tuple[Tensor, Tensor], terms: str) -> Tensor:
        """``send_back`` of each received token's weighted ``rows``, which are summed straight into the buffer."""
        order = self._order(back=True)
        ticket = start_combine(rows, weights, *index, terms, *order)
        y: Tensor = finish_exchange(ticket, None, rows.shape[1], rows.dtype, *order)
        return y

    def send_during(self, x: Tensor, terms: str, work: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """``send(x), work(x)``, with the work done while the tokens are in flight, forward and backward."""
        order = self._order(back=False)
        if not needs_grad(x):  # then backward has no exchange to hide
            ticket = start_exchange(x, terms, *order)
            result = work(_after(x, ticket))
            return finish_exchange(ticket, result.detach(), x.shape[1], x.dtype, *order), result
        ticket, held = _Start.apply(x, terms, *order)
        arrived, result = _Finish.apply(ticket, work(held), x.shape[1], x.dtype, *order)
        return arrived, result

    def _order(self, *, back: bool) -> tuple[Any, ...]:
        where = (self.group, self.transport, self.backend)
        return (self.slot_of_token, self.token_of_slot, self.splits, self.received, back, *where)

    def _run(self, x: Tensor, terms: str, *, back: bool) -> Tensor:
        order = self._order(back=back)
        arrived: Tensor = finish_exchange(start_exchange(x, terms, *order), None, x.shape[1], x.dtype, *order)
        return arrived


def _after(value: Tensor, ticket: Tensor) -> Tensor:
    """``value``, which a compiler cannot use before the exchange has started: a ticket is 1, but it cannot know."""
    return value * ticket if torch.compiler.is_compiling() else value.view_as(value)


class _Start(torch.autograd.Function):
    """Starts the exchange ahead of the work. Backward finishes the opposite one behind the work's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, terms: str, *order: Any) -> tuple[Tensor, Tensor]:
        save_order(ctx, order)
        ticket = start_exchange(x, terms, *order)
        return ticket, _after(x, ticket)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        arrived = finish_exchange(ticket, grad.detach(), grad.shape[1], grad.dtype, *opposite_order(ctx))
        return arrived + grad, *[None] * (1 + len(ctx.order))


class _Finish(torch.autograd.Function):
    """Finishes the exchange behind the work. Backward starts the opposite one ahead of the work's gradient."""

    @staticmethod
    def forward(
        ctx: Any, ticket: Tensor, result: Tensor, width: int, dtype: torch.dtype, *order: Any
    ) -> tuple[Tensor, Tensor]:
        save_order(ctx, order)
        return finish_exchange(ticket, result, width, dtype, *order), result.view_as(result)

    @staticmethod
    def backward(ctx: Any, d_arrived: Tensor, d_result: Tensor) -> tuple[Tensor | None, ...]:
        ticket = start_exchange(d_arrived, "", *opposite_order(ctx))
        return ticket, _after(d_result, ticket.detach()), *[None] * (2 + len(ctx.order))
