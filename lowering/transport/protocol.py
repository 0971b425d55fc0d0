"""What a transport is, and what it is told about an exchange. :mod:`ep_ops.meta.exchange` explains the sends."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import select
from ep_ops.lowering.transport.header import Header

Arrival = Callable[[], Tensor]  # waits for an exchange, and gives its result


class Unavailable(RuntimeError):
    """A transport cannot carry an exchange. Where the host can tell, every rank raises this together."""


class AcrossHosts(Unavailable):
    """The ranks are not on one host. That is no fault, so "auto" moves on without a warning."""


@dataclasses.dataclass(frozen=True)
class Sends:
    """An ``Exchange``, with its process group looked up, and its header."""

    group: "dist.ProcessGroup"
    send_of_token: Tensor
    token_of_send: Tensor
    splits: Tensor | None
    received: int
    backend: str
    header: Header = dataclasses.field(default_factory=lambda: Header(()))

    def counts(self) -> tuple[list[int], list[int]]:
        """The sends to each destination, and those from each source. In bounded mode, the room for them."""
        if self.splits is None:
            even = [self.received // self.group.size()] * self.group.size()
            return even, even
        sent, received = self.splits[:2].tolist()
        return sent, received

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

    def pack(self, x: Tensor, count: int) -> Tensor:
        """``[T, D] -> [count, D]``."""
        return select.run("gather", x, self.send_of_token, self.token_of_send[:count], backend=self.backend)

    def sum_partials(self, partials: Tensor) -> Tensor:
        """``[sends, D] -> [T, D]``, in rank order and in fp32."""
        sends, tokens = self.send_of_token, self.token_of_send
        if sends.shape[1] == 1:  # nothing to add, so this serves any dtype, bit for bit
            return select.run("gather", partials, tokens[:, None], sends[:, 0], backend=self.backend)
        return select.run("gather_sum", partials, None, sends, tokens, backend=self.backend)


class Partials(NamedTuple):
    """Partial sums on their way home, before they are written: a transport has them written into its own buffer."""

    like: Tensor  # has their width, dtype and device
    write: Callable[[Tensor], object]  # fills a contiguous [n, D] with the first n of them


def copied(partials: Tensor) -> Partials:
    """Partial sums ``[N, D]`` that already exist."""
    return Partials(partials, lambda out: out.copy_(partials[: out.shape[0]]))


def summed(rows: Tensor, topk_weights: Tensor | None, row_of_route: Tensor, backend: str) -> Partials:
    """The weighted sums of each received token's ``rows``, which exist nowhere but in the transport's buffer."""

    def write(out: Tensor) -> Tensor:
        first = None if topk_weights is None else topk_weights[: out.shape[0]]
        return select.run("gather_sum_into", rows, first, row_of_route[: out.shape[0]], out, backend=backend)

    return Partials(rows, write)


class Transport(Protocol):
    """A module will do. Every rank makes the same calls, and neither direction reads its input after it returns.

    On CPU both directions compare ``sends.header`` with the peers' before rows move, as ``agreement.in_step`` does.
    """

    def refusal(self, like: Tensor, sends: Sends, automatic: bool) -> str | None:
        """Why rows like these should go another way, judged only by what the ranks have agreed on."""

    def send(self, x: Tensor, sends: Sends) -> Arrival:
        """Start ``[T, D] -> [N, D]``, to the experts' ranks. It may raise :class:`Unavailable`."""

    def send_back(self, partials: Partials, sends: Sends) -> Arrival:
        """Start ``[N, D] -> [T, D]``: partial sums go home, and are added there in rank order."""
