"""Each op alone. A row mover stands beside a device copy of as many bytes, and a GEMM beside torch's own."""

import functools
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import ep_ops
from bench.measure import Headline, Result, Run, Suite, verify
from bench.workloads import LIMITS, Shape, Workload, drawn


class _Contest(NamedTuple):
    op: str
    ours: Callable[[], Tensor]
    plain_torch: Callable[[], Tensor]
    inputs: tuple[Tensor, ...] = ()  # those that get gradients
    forward_bytes: int = 0  # the least that a row mover must read and write
    backward_bytes: int = 0


def run(suite: Suite) -> Iterator[Result]:
    gpu = Shape(32768, 4096, 512, 128, dtype=torch.bfloat16, routing="uniform")
    dtype = torch.bfloat16 if suite.torch_can_time(torch.bfloat16) else torch.float32
    cpu = [Shape(2048, 768, 256), *(drawn(suite, tokens, dtype, "ops") for tokens in (16, 512))]
    for shape in suite.pick(quick=[Shape(32, 32, 16)], cpu=cpu, gpu=[gpu]):
        for result in _each_op(suite, shape):
            result.goals = [Headline(result.case.rpartition(", top")[0], "ep_ops", ["torch"])]
            yield result


def _each_op(suite: Suite, shape: Shape) -> Iterator[Result]:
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
    moved = work.x.nbytes + rows.nbytes
    contests = [
        _Contest("make_plan", lambda: ep_ops.make_plan(ids, shape.experts).offsets, sort),
        _Contest(
            "dispatch",
            lambda: ep_ops.dispatch(work.x, plan),
            lambda: work.x.index_select(0, tokens),
            (work.x,),
            moved,
            moved,
        ),
        _Contest(
            "combine",
            lambda: ep_ops.combine(rows, plan, work.weights),
            lambda: (rows[places] * work.weights[..., None]).sum(1),
            (rows, work.weights),
            moved,
            moved + rows.nbytes,
        ),
        _Contest(
            "pad_groups",
            lambda: ep_ops.pad_groups(rows, plan.offsets, 128)[0],
            functools.partial(pad_by_index, padded_offsets, len(padded)),
            (rows,),
            rows.nbytes + padded.nbytes,
            2 * rows.nbytes,
        ),
        _Contest(
            "grouped_mm",
            lambda: ep_ops.grouped_mm(rows, work.w_in.mT, plan.offsets),
            lambda: F.grouped_mm(rows, work.w_in.mT, offs=plan.offsets),
            (rows, work.w_in),
        ),
    ]
    for contest in contests:
        ops = {"ep_ops": contest.ours, "torch": contest.plain_torch}
        verify(contest.op, [contest.ours()], [contest.plain_torch()], LIMITS[shape.dtype])
        yield Result("ops", f"{contest.op}, {shape}", _race(suite, ops, contest.forward_bytes))
        if not contest.inputs:
            continue
        title, dy = f"{contest.op} backward", torch.randn_like(contest.ours())
        backwards = {
            who: functools.partial(torch.autograd.grad, op(), contest.inputs, dy, retain_graph=True)
            for who, op in ops.items()
        }
        verify(title, backwards["ep_ops"](), backwards["torch"](), LIMITS[shape.dtype])
        yield Result("ops", f"{title}, {shape}", _race(suite, backwards, contest.backward_bytes))


def _race(suite: Suite, runs: Mapping[str, Run], traffic: int) -> dict[str, dict[str, float]]:
    times = suite.race({**runs, **(_copies(traffic, suite) if traffic else {})}, 2)
    table = {who: {"ms": ms} for who, ms in times.items()}
    for row in table.values() if traffic else ():
        row |= {"GB/s": traffic / row["ms"] / 1e6, "% of copy": 100 * times["copy"] / row["ms"]}
        if "fresh copy" in times:
            row["% of fresh copy"] = 100 * times["fresh copy"] / row["ms"]
    return table


def _copies(traffic: int, suite: Suite) -> dict[str, Run]:
    """Copies that read and write ``traffic`` bytes in all. A CPU's results, unlike a GPU's, go to fresh pages."""
    source, target = (torch.ones(traffic // 2, dtype=torch.uint8, device=suite.device) for _ in range(2))

    def fresh() -> Tensor:  # not clone(): under 32 MiB, the allocator hands back pages that it has already touched
        return torch.frombuffer(mmap.mmap(-1, len(source), mmap.MAP_PRIVATE), dtype=torch.uint8).copy_(source)

    return {"copy": functools.partial(target.copy_, source)} | ({} if suite.on_gpu else {"fresh copy": fresh})
