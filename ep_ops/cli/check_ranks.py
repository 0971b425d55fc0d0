"""The checks across ranks: the collective against one process, and the one-sided transport against the collective."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

import ep_ops
from ep_ops._backend import current_backend
from ep_ops._distributed.deferred import Options
from ep_ops._distributed.planning import defer_plan
from ep_ops.cli.check_kernels import LIMITS, Check, with_gradients

_LOCAL_EXPERTS, _TOP_K = 2, 3


class SpreadLayer:
    """Seeded inputs of one layer over all ranks, which hold different numbers of tokens."""

    def __init__(self, device: torch.device, dtype: torch.dtype, tokens: int, dim: int, hidden: int) -> None:
        generator, rank, self.ranks = torch.Generator().manual_seed(0), dist.get_rank(), dist.get_world_size()

        def normal(*shape: int, fan_in: int = 1) -> Tensor:
            return (torch.randn(shape, generator=generator) / fan_in**0.5).to(device, dtype)

        assert dist.group.WORLD is not None
        self.group = dist.group.WORLD
        self.experts, self.max_tokens = _LOCAL_EXPERTS * self.ranks, tokens
        self.w_in = normal(self.experts, 2 * hidden, dim, fan_in=dim)
        self.w_out = normal(self.experts, dim, hidden, fan_in=hidden)
        self.local = slice(rank * _LOCAL_EXPERTS, (rank + 1) * _LOCAL_EXPERTS)
        self.local_weights = self.w_in[self.local], self.w_out[self.local]
        generator.manual_seed(1 + rank)
        tokens -= tokens * rank // (2 * self.ranks)
        self.ids = torch.randint(-1, self.experts, (tokens, _TOP_K), generator=generator).to(device)
        self.weights = torch.rand(tokens, _TOP_K, generator=generator).to(device)
        self.x = normal(tokens, dim)

    def plan(self, transport: str | None, bounded: bool) -> ep_ops.Plan:
        """With no transport, this rank holds every expert."""
        if transport is None:
            return ep_ops.make_plan(self.ids, self.experts)
        factor, tokens = (self.ranks, self.max_tokens) if bounded else (None, None)
        return ep_ops.make_plan(
            self.ids, self.experts, group=self.group, capacity_factor=factor, max_tokens=tokens, transport=transport
        )

    def round_trip(self, transport: str | None, bounded: bool = False) -> list[Tensor]:
        plan = self.plan(transport, bounded)
        return with_gradients(lambda x, w: ep_ops.combine(ep_ops.dispatch(x, plan), plan, w), self.x, self.weights)

    def fused(self, transport: str | None, bounded: bool = False) -> list[Tensor]:
        plan = self.plan(transport, bounded)
        w_in, w_out = (self.w_in, self.w_out) if transport is None else self.local_weights
        return with_gradients(lambda x, w: ep_ops.fused_moe(x, plan, w, w_in, w_out), self.x, self.weights)

    def pipelined(self, transport: str, bounded: bool) -> list[Tensor]:
        """As ``ExpertParallel`` runs it: in chunks and, with enough ranks, in two levels."""
        options = Options(self.experts, transport=transport, ranks_per_node=None if self.ranks % 2 else 2, chunks=3)
        if bounded:
            options = options._replace(capacity_factor=self.ranks, max_tokens=self.max_tokens)
        plan, (w_in, w_out) = defer_plan(self.ids, self.group, options), self.local_weights
        return with_gradients(lambda x, w: ep_ops.fused_moe(x, plan, w, w_in, w_out), self.x, self.weights)

    def shuffle(self, transport: str) -> list[Tensor]:
        splits = torch.bincount(self.ids[:, 0].clamp(min=0), minlength=self.experts)
        capacity = self.ranks * self.max_tokens + 8 * _LOCAL_EXPERTS
        there = ep_ops.all_to_all_2d(self.x, splits, self.group, out_rows=capacity, align=8, transport=transport)
        return [*there, *ep_ops.all_to_all_2d_inverse(*there, self.group, out_rows=len(self.x), transport=transport)]

    def many_steps(self, transport: str, steps: int) -> list[Tensor]:
        """Exchanges that reuse each other's buffers with no pause, while the ranks take turns to lag."""
        plans, sums = [self.plan(transport, bounded) for bounded in (False, True)], []
        for step in range(steps):
            if step % self.ranks == dist.get_rank():
                self.w_in.float().sort()
            plan = plans[step % 3 == 0]
            sums.append(ep_ops.combine(ep_ops.dispatch(self.x * (step + 1), plan), plan, self.weights).float().sum(1))
        return sums

    def replayed(self, transport: str) -> list[Tensor]:
        """A bounded forward pass, captured in a CUDA graph and replayed on other tokens."""
        x, (w_in, w_out) = torch.zeros_like(self.x), self.local_weights

        def forward() -> Tensor:
            return ep_ops.fused_moe(x, self.plan(transport, bounded=True), self.weights, w_in, w_out)

        forward()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = forward()
        x.copy_(self.x)
        graph.replay()
        return [y.clone()]


def checks(device: torch.device, small: bool) -> Iterator[Check]:
    if not dist.is_initialized():
        return
    backend = current_backend()

    def same_bits(name: str, precision: str, run: Callable[[str], Sequence[Tensor]]) -> Check:
        def collective() -> Sequence[Tensor]:
            with ep_ops.backend(backend):  # equal bits need the same kernels, not the reference's
                return run("collective")

        return Check(f"one_sided: {name}", precision, functools.partial(run, "one_sided"), 0, collective)

    for precision, (dtype, limit) in LIMITS.items():
        layer = SpreadLayer(device, dtype, *((7, 16, 8) if small else (300, 512, 128)))
        for mode, bounded in (("dropless", False), ("bounded", True)):
            for name, method in (("dispatch, combine", layer.round_trip), ("fused_moe", layer.fused)):
                run = functools.partial(method, bounded=bounded)
                spread, alone = functools.partial(run, "collective"), functools.partial(run, None)
                yield Check(f"collective: {name}, {mode}", precision, spread, limit, alone)
                yield same_bits(f"{name}, {mode}", precision, run)
            run, name = functools.partial(layer.pipelined, bounded=bounded), f"chunks and levels, {mode}"
            yield Check(f"collective: {name}", precision, functools.partial(run, "collective"), limit, alone)
            yield same_bits(name, precision, run)
        yield same_bits("all_to_all_2d and its inverse", precision, layer.shuffle)
    steps = 3 if small else 100
    yield same_bits(f"{steps} steps with lagging ranks", precision, functools.partial(layer.many_steps, steps=steps))
    if device.type == "cuda":
        yield same_bits("replay of a CUDA graph", precision, layer.replayed)
