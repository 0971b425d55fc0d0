"""Exchanges whose results every rank can work out alone."""

import torch
import torch.distributed as dist

import ep_ops
from ep_ops._backend import current_backend
from ep_ops._distributed.exchange import send


class Traffic:
    """One routing of every rank's tokens, with one expert a rank. All ranks draw the same numbers."""

    def __init__(self, seed, tokens, *, width=8, top_k=3, dtype=torch.float32, bounded=False, transport="one_sided"):
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        generator = torch.Generator().manual_seed(seed)
        self.ids = [torch.randint(-1, self.ranks, (count, top_k), generator=generator) for count in tokens]
        self.xs = [torch.randn(count, width, generator=generator).to(dtype) for count in tokens]
        self.x, self.capacity = self.xs[self.rank], max(tokens) if bounded else None
        bound = {"capacity_factor": self.ranks, "max_tokens": self.capacity} if bounded else {}
        group = dist.group.WORLD
        self.plan = ep_ops.make_plan(self.ids[self.rank], self.ranks, group=group, transport=transport, **bound)
        self.exchange = self.plan._exchange(current_backend())

    def received(self):
        """What ``send(x)`` must give: each source's tokens in order, and zeros in every unused row."""
        want, start = self.x.new_zeros(self.exchange.received, self.x.shape[1]), 0
        for ids, x in zip(self.ids, self.xs, strict=True):
            mine = x[(ids == self.rank).any(1)]
            want[start : start + len(mine)] = mine
            start += self.capacity or len(mine)
        return want

    def returned(self):
        """What ``send_back(received * (rank + 1))`` must give."""
        total = torch.zeros_like(self.x, dtype=torch.promote_types(self.x.dtype, torch.float32))
        for peer in range(self.ranks):
            total += torch.where((self.ids[self.rank] == peer).any(1, keepdim=True), self.x * (peer + 1), 0)
        return total.to(self.x.dtype)

    def check(self):
        """Go there and back, and return the received tokens."""
        received = send(self.exchange, self.x)
        assert torch.equal(received, self.received())
        assert torch.equal(send(self.exchange, received * (self.rank + 1), back=True), self.returned())
        return received


def usage():
    return ep_ops.buffer_usage(dist.group.WORLD)
