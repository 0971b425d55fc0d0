"""Each op alone. A row mover stands beside a device copy of as many bytes, and a GEMM beside torch's own."""

import functools
import mmap
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ep_ops
from bench.measure import Result, Run, Suite, verify
from bench.workloads import LIMITS, Shape, Workload


def run(suite: Suite) -> Iterator[Result]:
    gpu = Shape(32768, 4096, 512, 128, dtype=torch.bfloat16, routing="uniform")
    shape = suite.pick(quick=Shape(32, 32, 16), cpu=Shape(2048, 768, 256), gpu=gpu)
    work = Workload(shape, suite.device)
    ids, plan = work.ids, ep_ops.make_plan(work.ids, shape.experts)
    routes = ids.flatten().argsort(stable=True)
    tokens, places = routes // shape.top_k, routes.argsort().view(ids.shape)
    rows = ep_ops.dispatch(work.x, plan).detach().requires_grad_()

    def sort() -> Tensor:
        experts, order = ids.flatten().sort(stable=True)
        order.argsort()
        return torch.searchsorted(experts, torch.arange(shape.experts, device=ids.device), right=True)

    def pad_by_index(padded_offsets: Tensor, size: int) -> Tensor:
        shift = F.pad(padded_offsets - plan.offsets, (1, 0))[:-1].repeat_interleave(plan.counts, output_size=len(rows))
        return rows.new_zeros(size, shape.dim).index_copy(0, torch.arange(len(rows), device=ids.device) + shift, rows)

    padded, padded_offsets = ep_ops.pad_groups(rows.detach(), plan.offsets, 128)
    contests: list[tuple[str, Callable[[], Tensor], Callable[[], Tensor], tuple[Tensor, ...], tuple[int, ...]]] = [
        # the op, ours, plain torch, the inputs with gradients, and the least bytes moved forward and backward
        ("make_plan", lambda: ep_ops.make_plan(ids, shape.experts).offsets, sort, (), ()),
        (
            "dispatch",
            lambda: ep_ops.dispatch(work.x, plan),
            lambda: work.x.index_select(0, tokens),
            (work.x,),
            (work.x.nbytes + rows.nbytes,) * 2,
        ),
        (
            "combine",
            lambda: ep_ops.combine(rows, plan, work.weights),
            lambda: (rows[places] * work.weights[..., None]).sum(1),
            (rows, work.weights),
            (work.x.nbytes + rows.nbytes, work.x.nbytes + 2 * rows.nbytes),
        ),
        (
            "pad_groups",
            lambda: ep_ops.pad_groups(rows, plan.offsets, 128)[0],
            functools.partial(pad_by_index, padded_offsets, len(padded)),
            (rows,),
            (rows.nbytes + padded.nbytes, 2 * rows.nbytes),
        ),
        (
            "grouped_mm",
            lambda: ep_ops.grouped_mm(rows, work.w_in.mT, plan.offsets),
            lambda: F.grouped_mm(rows, work.w_in.mT, offs=plan.offsets),
            (rows, work.w_in),
            (),
        ),
    ]
    for name, mine, plain, inputs, traffic in contests:
        passes: dict[str, dict[str, Any]] = {name: {"ep_ops": mine, "torch": plain}}
        if inputs:
            dy = torch.randn_like(mine())
            passes[f"{name} backward"] = {
                who: functools.partial(torch.autograd.grad, op(), inputs, dy, retain_graph=True)
                for who, op in passes[name].items()
            }
        for index, (title, runs) in enumerate(passes.items()):
            got, want = (runs[who]() for who in ("ep_ops", "torch"))
            verify(title, got if index else [got], want if index else [want], LIMITS[shape.dtype])
            if traffic:
                runs |= _copies(traffic[index], suite)
            times = suite.race(runs, 2)
            table = {who: {"ms": ms} for who, ms in times.items()}
            for row in table.values() if traffic else ():
                row |= {"GB/s": traffic[index] / row["ms"] / 1e6, "% of copy": 100 * times["copy"] / row["ms"]}
                if "fresh copy" in times:
                    row["% of fresh copy"] = 100 * times["fresh copy"] / row["ms"]
            yield Result("ops", f"{title}, {shape}", table)


def _copies(traffic: int, suite: Suite) -> dict[str, Run]:
    """Copies that read and write ``traffic`` bytes in all. A CPU's results, unlike a GPU's, go to fresh pages."""
    source, target = (torch.ones(traffic // 2, dtype=torch.uint8, device=suite.device) for _ in range(2))

    def fresh() -> Tensor:  # not clone(): under 32 MiB, the allocator hands back pages that it has already touched
        return torch.frombuffer(mmap.mmap(-1, len(source), mmap.MAP_PRIVATE), dtype=torch.uint8).copy_(source)

    return {"copy": functools.partial(target.copy_, source)} | ({} if suite.on_gpu else {"fresh copy": fresh})
