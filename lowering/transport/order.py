"""What a transport knows about an exchange."""

import dataclasses
import itertools

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import select


@dataclasses.dataclass(frozen=True)
class SendOrder:
    """Which tokens go where. :mod:`ep_ops.meta.exchange` explains the slots."""

    group: "dist.ProcessGroup"
    slot_of_token: Tensor
    token_of_slot: Tensor
    splits: Tensor | None  # on the host: tokens sent, then received, by rank. None in bounded mode
    received: int  # N, which may exceed what arrives; the rest is zeros
    backend: str

    def counts(self) -> tuple[list[int], list[int]]:
        """The slots for each destination, and the slots from each source."""
        if self.splits is None:
            even = [self.received // self.group.size()] * self.group.size()
            return even, even
        sent, received = self.splits[:2].tolist()
        return sent, received

    def bounds(self, counts: list[int]) -> Tensor:
        """``[W + 1]`` on the device: where each rank's share of ``counts`` slots starts, and where the last ends."""
        device = self.token_of_slot.device
        if self.splits is None:  # no copy from the host, which a CUDA graph cannot capture
            return torch.arange(len(counts) + 1, device=device) * counts[0]
        return torch.tensor([0, *itertools.accumulate(counts)], device="cpu").to(device, non_blocking=True)

    def real_slots(self) -> Tensor:
        """``[W]``, in bounded mode: how many of the slots for each destination hold a token. Those come first."""
        ranks = self.group.size()
        return (self.token_of_slot >= 0).view(ranks, self.received // ranks).sum(1)

    def pack(self, x: Tensor, slots: int) -> Tensor:
        """``[T, D] -> [slots, D]``."""
        packed: Tensor = select.run("gather", x, self.slot_of_token, self.token_of_slot[:slots], self.backend)
        return packed

    def sum_partials(self, partials: Tensor) -> Tensor:
        """``[slots, D] -> [T, D]``, in rank order and in fp32."""
        slots, tokens = self.slot_of_token, self.token_of_slot
        if slots.shape[1] == 1:  # nothing to add, so this serves any dtype, bit for bit
            return select.run("gather", partials, tokens[:, None], slots[:, 0], self.backend)
        total: Tensor = select.run("gather_sum", partials, None, slots, tokens, self.backend)
        return total
