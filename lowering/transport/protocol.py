"""What a transport is, and what it is told about an exchange. :mod:`ep_ops.meta.exchange` explains the sends."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import select
from ep_ops.meta import wire

if TYPE_CHECKING:
    from ep_ops.lowering.transport.agreement import Agreement


Arrival = Callable[[], list[Tensor]]  # waits for an exchange, and gives its results


@dataclasses.dataclass
class Message:
    """Tensors with equally many rows, which travel together. A transport has them written into its own buffer.

    Attributes:
        back: they are partial sums that return to their tokens' ranks, and not tokens on their way to the experts.
        row_of_route, topk_weights: if given, the one part holds the experts' rows, and their weighted sums travel.
        order: which of the sums comes at each place, or -1. By default they keep their order.
        like: has the width, dtype and device of the rows that travel.
        places: the byte at which each part starts in a row, which has ``pitch`` bytes.
    """

    parts: Sequence[Tensor]
    back: bool = False
    row_of_route: Tensor | None = None
    topk_weights: Tensor | None = None
    order: Tensor | None = None

    def __post_init__(self) -> None:
        first, self.layout = self.parts[0], [(part.shape[1], part.dtype) for part in self.parts]
        self.like, self.places, self.pitch = first, [0], first.shape[1] * first.element_size()
        if len(self.parts) > 1:
            self.places, self.pitch = wire.places(self.layout), wire.pitch(self.layout)
            self.like = first.new_empty((0, self.pitch), dtype=torch.uint8)

    def columns(self, rows: Tensor) -> list[Tensor]:
        return wire.columns(rows, self.layout)

    def gather(self, route_of_row: Tensor, top_k: int, rows: Tensor, backend: str) -> None:
        """Fill ``rows`` with the tokens ``route_of_row // top_k``."""
        for part, out in zip(self.parts, self.columns(rows), strict=True):
            select.run("gather_into", part, route_of_row, top_k, out, backend=backend)

    def write_sums(self, rows: Tensor, backend: str) -> None:
        """Fill ``rows`` with as many of the partial sums as it holds."""
        count, index, weights = rows.shape[0], self.row_of_route, self.topk_weights
        if index is not None:
            chosen = slice(count) if self.order is None else self.order[:count].clamp(min=0)
            weights = None if weights is None else weights[chosen]
            select.run("gather_sum_into", self.like, weights, index[chosen], rows, backend=backend)
        elif self.order is not None:
            self.gather(self.order[:count], 1, rows, backend)
        else:
            for part, out in zip(self.parts, self.columns(rows), strict=True):
                out.copy_(part[:count])


@dataclasses.dataclass
class Sends:
    """One level of an ``Exchange``, with the check of its header, which the transport runs.

    Attributes:
        splits: the sends to each destination, and those from each source. None in bounded mode.
        hold: another exchange starts at once, so this one's rows may wait for that one's header.
    """

    agreement: "Agreement"
    send_of_token: Tensor
    token_of_send: Tensor
    splits: list[list[int]] | None
    received: int
    backend: str
    hold: bool = False

    @property
    def group(self) -> "dist.ProcessGroup":
        return self.agreement.group

    @property
    def top_k(self) -> int:
        return max(self.send_of_token.shape[1], 1)

    def counts(self) -> tuple[list[int], list[int]]:
        """The sends to each destination, and those from each source. In bounded mode, the capacity."""
        if self.splits is None:
            even = [self.received // self.group.size()] * self.group.size()
            return even, even
        return self.splits[0], self.splits[1]

    def bounds(self, counts: list[int]) -> Tensor:
        """``[W + 1]`` on the device: where each rank's ``counts`` sends start, and where the last ends."""
        device = self.token_of_send.device
        if self.splits is None:  # no copy from the host, which a CUDA graph cannot capture
            return torch.arange(len(counts) + 1, device=device) * counts[0]
        return torch.tensor([0, *itertools.accumulate(counts)], device="cpu").to(device, non_blocking=True)

    def real_sends(self) -> Tensor:
        """``[W]``, in bounded mode: how many of the sends to each destination hold a token. Those come first."""
        ranks = self.group.size()
        return (self.token_of_send >= 0).view(ranks, self.received // ranks).sum(1)

    def pack(self, message: Message, count: int) -> Tensor:
        """The rows of the first ``count`` sends."""
        rows = message.like.new_empty(count, message.like.shape[1])
        message.gather(self.token_of_send[:count], self.top_k, rows, self.backend)
        return rows

    def sum_partials(self, parts: list[Tensor]) -> list[Tensor]:
        """``[sends, n] -> [T, n]`` for each part, in rank order and in fp32."""
        send_of_token, tokens, backend = self.send_of_token, self.token_of_send, self.backend
        if send_of_token.shape[1] == 1:  # nothing to add, so this serves any dtype, bit for bit
            return [select.run("gather", part, tokens[:, None], send_of_token[:, 0], backend=backend) for part in parts]
        return [select.run("gather_sum", part, None, send_of_token, tokens, backend=backend) for part in parts]


def listed(splits: Tensor | None) -> list[list[int]] | None:
    return None if splits is None else splits.tolist()


class Transport(Protocol):
    """A way to move rows between ranks. A module with these functions will do.

    Every rank makes the same calls, and neither direction reads its input after it returns.
    Both directions compare the header with the peers' before rows move, as ``sends.agreement.in_step`` does.
    Each returns the function that waits for the exchange.
    """

    def refusal(self, like: Tensor, sends: Sends, automatic: bool) -> str | None:
        """Why this transport declines rows like these, if it does. Every rank must reach the same answer."""

    def send(self, message: Message, sends: Sends) -> Arrival:
        """Start T rows to the experts' ranks, where one tensor of N rows arrives. It may raise ``Unavailable``."""

    def send_back(self, message: Message, sends: Sends) -> Arrival:
        """Start N partial sums back to their tokens' ranks, where each part's are added in rank order."""
