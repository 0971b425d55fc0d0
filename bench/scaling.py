"""What padding, more tokens and more ranks cost."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator

import torch
from torch import Tensor

import ep_ops
from bench import exchange
from bench.measure import MIB, Headline, Result, Suite, verify
from bench.workloads import LIMITS, Layer, Shape, Workload, ours


def _shape(suite: Suite, tokens: int) -> Shape:
    gpu = Shape(tokens, 4096, 1024, dtype=torch.bfloat16)
    return suite.pick(quick=Shape(tokens // 128, 32, 16), cpu=Shape(tokens, 512, 256), gpu=gpu)


def padding(suite: Suite) -> Iterator[Result]:
    """1,024 rows an expert on average: with each group padded, and with twice the rows that the routes need."""
    work = Workload(_shape(suite, 4096), suite.device)

    def padded(align: int, spare_slots: int) -> Layer:
        def layer(ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
            ids, weights = (torch.nn.functional.pad(t, (0, spare_slots), value=-1) for t in (ids, weights))
            return ep_ops.fused_moe(x, ep_ops.make_plan(ids, len(w_in), align=align), weights, w_in, w_out)

        return layer

    layers = {"align 1": padded(1, 0), "align 128": padded(128, 0), "half the rows unused": padded(1, work.shape.top_k)}
    with ep_ops.backend("reference"):
        want = work.step(ours)
    for name, layer in layers.items():
        verify(name, work.step(layer), want, LIMITS[work.shape.dtype])
    times = suite.race({name: functools.partial(work.step, layer) for name, layer in layers.items()}, 14)
    yield Result("padding", f"training step, {work.shape}", {name: {"ms": ms} for name, ms in times.items()})


def growth(suite: Suite) -> Iterator[Result]:
    small = _shape(suite, 4096 if suite.on_gpu else 1024)
    runs = {}
    for shape in (small, dataclasses.replace(small, tokens=10 * small.tokens)):
        work = Workload(shape, suite.device)
        with ep_ops.backend("reference"):
            want = work.step(ours)
        verify(str(shape), work.step(ours), want, LIMITS[shape.dtype])
        runs[f"T={shape.tokens}"] = functools.partial(work.step, ours)
    rows = {name: {"ms": ms, "peak MiB": suite.peak_mib(runs[name])} for name, ms in suite.race(runs, 8).items()}
    yield Result("growth", f"training step, from {small}", rows)

    ids = torch.randint(1024, (2**10 if suite.quick else 2**20, 8), device=suite.device)
    plan = functools.partial(ep_ops.make_plan, ids, 1024)
    verify("make_plan", [plan().counts], [ids.flatten().bincount(minlength=1024)], 0)
    peak = suite.peak_mib(plan)
    row = {"ms": suite.race({"": plan}, 1)[""], "peak MiB": peak, "bytes a route": peak * MIB / ids.numel()}
    yield Result("growth", f"make_plan, T={len(ids)}, top 8 of 1024", {"ep_ops": row})


def ranks(suite: Suite) -> Iterator[Result]:
    world = max(2, 2 ** (torch.cuda.device_count().bit_length() - 1))
    default = "ep_ops collective" if torch.cuda.device_count() >= world else "ep_ops one_sided"
    measured = exchange.run(ranks=world, quick=suite.quick)
    for (case, tokens), rows in itertools.groupby(measured, operator.itemgetter("case", "tokens")):
        headline = Headline(f"dispatch and combine, {world} ranks, T={tokens}", default, [exchange.PEER])
        result = Result("ranks", case, {row["contender"]: {"ms": row["ms"]} for row in rows}, headline=headline)
        others = [name for name in result.rows if name.startswith("ep_ops") and name != default]
        result.goals = [Headline(f"{headline.label}, {name}", name, [exchange.PEER]) for name in others]
        yield result
