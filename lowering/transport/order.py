"""What a transport knows about an exchange."""

import dataclasses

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

    def pack(self, x: Tensor, slots: int) -> Tensor:
        """``[T, D] -> [slots, D]``."""
        packed: Tensor = select.run("gather", x, self.slot_of_token, self.token_of_slot[:slots], self.backend)
        return packed

    def sum_partials(self, partials: Tensor) -> Tensor:
        """``[slots, D] -> [T, D]``, in rank order and in fp32."""
        total: Tensor
        if self.slot_of_token.shape[1] == 1:  # nothing to add, so this serves any dtype, bit for bit
            total = select.run("gather", partials, self.token_of_slot[:, None], self.slot_of_token[:, 0], self.backend)
        else:
            total = select.run("gather_sum", partials, None, self.slot_of_token, self.token_of_slot, self.backend)
        return total
