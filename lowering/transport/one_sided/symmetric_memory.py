"""Peer memory on a GPU: one block of torch's symmetric memory. Its private names are confined to this module.

After the rendezvous, nothing here reads the device or makes the host wait, so a CUDA graph can capture an exchange.
"""

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch import Tensor

from ep_ops.lowering import select
from ep_ops.lowering.transport.one_sided.memory import BY_ADDRESS, OFFSET_FIELDS, Unavailable, rows_at
from ep_ops.meta import sizes


class SymmetricMemory:
    """The block starts with a row for each peer's offset, and then has ``size`` bytes. All ranks make it together.

    It is real memory from the start, and is freed as a whole, with the last tensor that lies in it. A rank learns that
    a peer has left when its barrier times out.
    """

    def __init__(self, group: "dist.ProcessGroup", size: int, device: torch.device) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "The one-sided pool cannot be made during a CUDA graph capture. Run an eager step first."
            )
        if (allocator := symm_mem.get_backend(device)) != "CUDA":  # the others free collectively, or lack barriers
            raise Unavailable(
                f"it needs the 'CUDA' backend of torch's symmetric memory, and {device} has {allocator!r}"
            )
        rank, ranks = group.rank(), group.size()
        self.origin = sizes.round_up(ranks * OFFSET_FIELDS * 8, 512)
        # Not symm_mem.empty: that caches freed blocks, so a rank that has let go of an old one would get it back and
        # skip the rendezvous that a rank which still holds its own is waiting in.
        block = symm_mem._SymmetricMemory.empty_strided_p2p((self.origin + size,), (1,), torch.uint8, device)
        self._handle = symm_mem.rendezvous(block, group)
        self._device, self._rank, self._timeout_ms = device, rank, 0
        self._streams: set[torch.cuda.Stream] = set()
        self.storage = block.untyped_storage()
        offset = block.data_ptr() - self._handle.buffer_ptrs[rank]
        self.addresses = torch.tensor([base + offset for base in self._handle.buffer_ptrs], device=device)
        self._inboxes = self.addresses + rank * OFFSET_FIELDS * 8
        self._one_each = torch.arange(ranks + 1, device=device)

    def begin(self, timeout: float) -> None:
        self._timeout_ms = max(int(timeout * 1000), 1)  # zero would wait for ever
        if torch.cuda.is_current_stream_capturing():
            return
        # Barriers share one channel, and the stream of an earlier exchange may still be reading a buffer.
        stream = torch.cuda.current_stream(self._device)
        for other in self._streams - {stream}:
            stream.wait_stream(other)
        self._streams.add(stream)

    def swap(self, table: Tensor) -> Tensor:
        # One inbox is enough: no peer writes its next offset before the barrier that ends this exchange.
        put = select.only("triton", "peer_put", BY_ADDRESS)
        put(table, self._one_each, self._one_each, self._inboxes, top_k=1, most=1, rank=self._rank)
        self.barrier()
        return rows_at(self.storage, 0, table.shape[0], table)

    def barrier(self) -> None:
        self._handle.barrier(channel=0, timeout_ms=self._timeout_ms)
