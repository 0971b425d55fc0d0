"""What ``train`` prints."""

import argparse
import collections
import contextlib
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ep_ops.lowering import select
from ep_ops.lowering.cpu import build
from ep_ops.nn import Experts


class Report:
    """Every rank makes the same calls, and the first one prints."""

    def __init__(self, args: argparse.Namespace, layers: list[Experts], device: torch.device) -> None:
        self._args, self._layers, self._device = args, layers, device
        self._world = args.ep * args.fsdp
        self._rank = dist.get_rank() if self._world > 1 else 0
        self._last: tuple[int, float] | None = None  # the step and the time of the line before

    def say(self, line: str) -> None:
        if self._rank == 0:
            print(line, flush=True)

    def start(self, model: torch.nn.Module, source: str, size: int) -> None:
        args = self._args
        millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
        precision = args.dtype + (f", experts in FP8 ({args.fp8})" if args.fp8 else "")
        device = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "cpu"
        self.say(f"data     {size:,} bytes from {source}")
        self.say(
            f"model    {millions:.2f}M parameters, {args.layers} layers, top {args.top_k} of {args.experts} experts"
        )
        self.say(f"ranks    {self._world} on {device} (ep {args.ep}, fsdp {args.fsdp}), {precision}")
        if not args.eager:
            self.say("compiling with fullgraph=True; the first time takes a minute or two")

    @contextlib.contextmanager
    def watching_kernels(self, *, first: bool) -> Iterator[None]:
        """Around the first step: print the kernels that it selects."""
        if not first:
            yield
            return
        ops = collections.defaultdict(set)
        with select.observe(lambda choice: ops[choice.backend].add(choice.op)):
            yield
        for backend, names in ops.items():
            how = f" (compiled C++, {build.host_isa()})" if backend == "cpu" else ""
            self.say(f"kernels  {backend}: {', '.join(sorted(names))}{how}")
        if not ops:
            self.say("kernels  triton, already selected and inlined in the cached graph")

    def step(self, step: int, loss: Tensor, started: float) -> float:
        """Print one line of progress, covering the steps since the last. Returns the loss over all ranks."""
        args = self._args
        load = torch.zeros(len(self._layers), args.ep, args.experts // args.ep, device=self._device)
        load[:, self._rank % args.ep] = torch.stack([experts.recv_counts.sum(1) for experts in self._layers])
        dropped = torch.stack([experts.dropped for experts in self._layers]).sum()
        totals = torch.cat([torch.stack([loss.float() / self._world, dropped.float()]), load.flatten()])
        if self._world > 1:
            dist.all_reduce(totals)
        totals = totals.cpu()
        for experts in self._layers:
            experts.reset_counts()

        now = time.perf_counter()
        last_step, last_time = self._last or (step - 1, started)
        self._last = (step, now)
        speed = (step - last_step) * args.batch * args.seq_len / (now - last_time)
        mean_loss, lost = totals[:2].tolist()
        load = totals[2:].view(len(self._layers), -1)
        relative = load / load.mean(1, keepdim=True)
        line = (
            f"step {step:>{len(str(args.steps))}}/{args.steps}  loss {mean_loss:.5f}  {speed:>9,.0f} tokens/s  "
            f"expert load {relative.min():.2f} to {relative.max():.2f} x mean"
        )
        self.say(line + (f"  dropped {lost / (lost + load.sum()):.1%}" if args.capacity_factor else ""))
        return float(mean_loss)
