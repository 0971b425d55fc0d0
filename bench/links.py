"""What chunks and two levels gain on a slow link, between the two hosts of :mod:`bench.hosts`. It needs root.

``python -m bench.links [--quick]``. Contenders take turns, and each time is a median of the slowest rank's.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import ep_ops
from bench import report, workloads
from bench.hosts import HostsError, Link, two_hosts
from bench.measure import Run, Suite, verify
from bench.workloads import Shape

CPU = torch.device("cpu")
SLOW_LINK = 40e6  # bytes a second


class SlowestRank(Suite):
    """Every rank gets the same times, so all make the same calls."""

    def seconds(self, run: Run, repeats: int = 1) -> float:
        dist.barrier()
        elapsed = torch.tensor(super().seconds(run, repeats))
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return elapsed.item()


def set_rate(link: Link, bytes_per_second: float | None) -> None:
    if dist.get_rank() == 0:
        link.limit(bytes_per_second)
    dist.barrier()


def bytes_sent(link: Link, run: Run) -> list[int]:
    """What each host sends while every rank calls ``run``."""
    before = link.sent()
    dist.barrier()
    run()
    dist.barrier()
    after = link.sent()
    dist.barrier()
    return [end - start for start, end in zip(before, after, strict=True)]


def _layer(
    shape: Shape, experts: int, hidden: int, mesh: DeviceMesh | None = None, **options: Any
) -> Callable[[bool], list[Tensor]]:
    """A function that runs ``nn.Experts``, with a backward pass or without."""
    torch.manual_seed(0)
    module = ep_ops.nn.Experts(experts, shape.dim, hidden)
    if mesh is not None:
        parallelize_module(module, mesh, ep_ops.parallel.ExpertParallel(**options), src_data_rank=None)
    torch.manual_seed(1 + dist.get_rank())
    weights, ids = torch.randn(shape.tokens, experts).softmax(1).topk(shape.top_k)
    x, dy = torch.randn(2, shape.tokens, shape.dim)
    inputs = (x.requires_grad_(), weights.requires_grad_(), *module.parameters())

    def run(backward: bool) -> list[Tensor]:
        with torch.set_grad_enabled(backward):
            y = module(x, ids, weights)
        return [y.detach(), *torch.autograd.grad(y, inputs, dy)[:2]] if backward else [y]

    return run


def _line(name: str, ms: float, note: str = "") -> str:
    return f"  {name:<36}{ms:>9.1f} ms  {note}".rstrip()


def _chunks(rank: int, link: Link, quick: bool) -> list[str]:
    suite, mesh = SlowestRank(CPU, quick), init_device_mesh("cpu", (2,))
    shape = Shape(*((256, 128, 128) if quick else (2048, 1024, 1024)), experts=8, top_k=2, routing="uniform")
    layers = (
        _layer(shape, shape.experts // 2, shape.hidden),  # as many experts and rows as a rank has, and no exchange
        _layer(shape, shape.experts, 1, mesh),  # the same messages, and next to no GEMMs
        _layer(shape, shape.experts, shape.hidden, mesh),
        _layer(shape, shape.experts, shape.hidden, mesh, chunks=4),
    )
    verify("chunks=4", layers[3](True), layers[2](True), workloads.LIMITS[shape.dtype])
    lines = []
    for title, backward in (("forward", False), ("forward and backward", True)):
        experts, exchange, whole, chunked = (functools.partial(layer, backward) for layer in layers)
        set_rate(link, None)
        free = suite.race({"experts": experts, "layer": whole}, budget=0)
        sent = torch.tensor(max(bytes_sent(link, exchange)))
        dist.broadcast(sent, 0)
        rate = 1e3 * sent.item() / free["experts"]
        set_rate(link, rate)
        # Packing takes time too, and when one rank is late, gloo's all-to-all moves one direction after the other.
        for _ in range(2):
            rate = min(rate * 1e3 * suite.seconds(exchange) / free["experts"], 1e10)  # tiny shapes never balance
            set_rate(link, rate)
        slow = suite.race({"exchange": exchange, "whole": whole, "chunked": chunked}, budget=8)
        balance = slow["exchange"] / free["experts"]
        warning = "" if 0.85 < balance < 1.15 else ": NOT BALANCED, so do not quote this run"
        lines += [
            f"2 hosts of 1 rank, {title}: {shape}; link {rate / 1e6:.1f} MB/s",
            _line("the layer, on an unlimited link", free["layer"]),
            _line("the experts alone", free["experts"]),
            _line("the exchange alone", slow["exchange"], f"{balance:.2f} of the experts' time{warning}"),
            _line("chunks=1", slow["whole"]),
            _line("chunks=4", slow["chunked"], f"{slow['whole'] / slow['chunked']:.2f}x"),
        ]
    return lines


def _levels(rank: int, link: Link, quick: bool) -> list[str]:
    tokens, dim = (64, 128) if quick else (768, 2048)  # four ranks of 768 tokens take the whole recording
    shape = Shape(4 * tokens, dim, 0)
    ids = workloads.routing(shape).chunk(4)[rank]
    x, weights = torch.randn(tokens, dim).bfloat16(), torch.randn(ids.shape).softmax(1)

    def round_trip(name: str, **options: Any) -> Run:
        plan = ep_ops.make_plan(ids, shape.experts, group=dist.group.WORLD, **options)

        def run() -> Tensor:
            return ep_ops.combine(ep_ops.dispatch(x, plan), plan, weights)

        verify(name, [run()], [x], workloads.LIMITS[x.dtype])
        return run

    set_rate(link, None)
    runs = {"flat": round_trip("flat"), "ranks_per_node=2": round_trip("two levels", ranks_per_node=2)}
    sent = {name: sum(bytes_sent(link, run)) for name, run in runs.items()}
    set_rate(link, SLOW_LINK)
    times = SlowestRank(CPU, quick).race(runs, budget=6)
    case = f"T={tokens} D={dim}, top {shape.top_k} of {shape.experts}, bf16, granite's routing"
    return [f"2 hosts of 2 ranks, dispatch + combine: {case}; link {SLOW_LINK / 1e6:.1f} MB/s"] + [
        _line(name, ms, f"{times['flat'] / ms:.2f}x, {sent[name] / 1e6:.2f} MB on the link")
        for name, ms in times.items()
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.links", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny cases, to see that it runs")
    args = parser.parse_args(argv)
    try:
        with two_hosts() as hosts:
            print(f"{report.describe_machine(CPU)['device']}; torch {torch.__version__}; one thread a rank")
            for ranks_per_host, function in ((1, _chunks), (2, _levels)):
                print("", *hosts.call(ranks_per_host, function, hosts.link, args.quick)[0], sep="\n", flush=True)
    except HostsError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
