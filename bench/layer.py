"""The whole layer, beside its peers and the bound."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

import ep_ops
from bench import limits, peers
from bench.measure import Headline, Result, Run, Suite, reason, saved_mib, verify
from bench.workloads import LIMITS, Layer, Shape, Workload, drawn, ours

Outputs = TypeVar("Outputs")
BF16 = torch.bfloat16
OURS, COMPILED, PEAK = "ep_ops", "ep_ops, compiled", "FMA peak"
FP8_LIMIT = 10 ** (-21 / 20)
_TINY = [Shape(32, 32, 16)]
_GPU = [
    Shape(24576, 1536, 256, 128, dtype=BF16, routing="uniform"),
    Shape(32768, 4096, 512, 128, dtype=BF16, routing="uniform"),
    Shape(32768, 4096, 1024, 128, dtype=BF16, routing="uniform"),
    Shape(32768, 2048, 768, 128, dtype=BF16, routing="uniform"),
]


def training(suite: Suite) -> Iterator[Result]:
    """A training step, with the compiled contenders, memory and compile time."""
    cpu = [Shape(2048, 768, 256), Shape(2048, 1024, 512), Shape(256, 1024, 512, dtype=BF16)]
    for shape in suite.pick(quick=_TINY, cpu=cpu, gpu=_GPU):
        others = peers.peers(suite.on_gpu, shape.dtype, compiled=not suite.quick)
        others = others if suite.torch_can_time(shape.dtype) else {}
        makers = {OURS: lambda _: ours, **others}
        if not suite.quick:
            makers[COMPILED] = lambda _: torch.compile(ours, fullgraph=True, dynamic=False)
        result = contest(suite, "layer", shape, makers, train=True, memory=True)
        result.headline = Headline(f"training step, {shape.brief}", OURS if suite.quick else COMPILED, list(others))
        yield result


def sizes(suite: Suite) -> Iterator[Result]:
    """Other routings, and inference down to one token."""
    tokens, dim, hidden, dtype = suite.pick(
        quick=(32, 32, 16, BF16), cpu=(1024, 768, 256, torch.float32), gpu=(16384, 2048, 768, BF16)
    )
    makers = {OURS: lambda _: ours, **peers.peers(suite.on_gpu, dtype, compiled=False)}
    for routing in ("uniform", "skewed"):
        yield contest(suite, "sizes", Shape(tokens, dim, hidden, dtype=dtype, routing=routing), makers, train=True)
    for count in suite.pick(quick=[1], cpu=[128, 16, 1], gpu=[4096, 256, 16, 1]):
        yield contest(suite, "sizes", Shape(count, dim, hidden, dtype=BF16), makers, train=False)


def with_recipe(name: str) -> Callable[[Shape], Layer]:
    return lambda _: functools.partial(ours, fp8=name)


def fp8(suite: Suite) -> Iterator[Result]:
    """Each recipe's step, casts included, beside our own bf16. A CPU only emulates FP8."""
    recipes = {f"{OURS}, {name}": with_recipe(name) for name in ("rowwise", "blockwise", "mxfp8")}
    makers = {OURS: lambda _: ours, **recipes}
    cpu = [Shape(512, 256, 128, dtype=BF16), drawn(suite, 512, BF16, "fp8")]
    for shape in suite.pick(quick=[Shape(32, 32, 16, dtype=BF16)], cpu=cpu, gpu=_GPU[1:3]):
        result = contest(suite, "fp8", shape, makers, train=True, limit=FP8_LIMIT)
        target = 1.3 if suite.on_gpu else 1 / 2.5
        result.goals = [Headline(f"{name} step, {shape.brief}", name, [OURS], target) for name in recipes]
        yield result


def contest(
    suite: Suite,
    section: str,
    shape: Shape,
    makers: dict[str, Callable[[Shape], Layer]],
    *,
    train: bool,
    memory: bool = False,
    limit: float | None = None,
) -> Result:
    torch.compiler.reset()
    work = Workload(shape, suite.device)
    run = work.step if train else work.infer
    with ep_ops.backend("reference"):
        want = run(ours)
    result, layers = Result(section, f"{'training step' if train else 'inference'}, {shape}", {}), {}
    for name in sorted(makers, key=lambda name: not name.startswith(OURS)):
        try:
            layer = makers[name](shape)
            started = time.perf_counter()
            verify(name, run(layer), want, limit or LIMITS[shape.dtype])
            first_call = time.perf_counter() - started
        except Exception as error:
            if name.startswith(OURS):
                raise
            result.skipped[name] = reason(error)
            continue
        layers[name], result.rows[name] = layer, {"first call s": first_call} if memory else {}
    del want

    bound_forward, bound_step = peers.bound(work)
    result.rows["bound"] = {}
    # A training forward pass, which keeps what backward needs, so that step - forward is the backward pass.
    passes: list[tuple[str, Callable[[Layer], object], Run]] = [("ms", run, bound_step if train else bound_forward)]
    if memory:
        passes.append(("forward ms", work.forward, bound_forward))
    for column, method, fastest in passes:
        runs: dict[str, Run] = {name: functools.partial(method, layer) for name, layer in layers.items()}
        headline = column == "ms" and memory
        runs["bound"] = fastest
        if train and column == "ms" and not suite.on_gpu:
            runs[PEAK], result.rows[PEAK] = limits.multiply_adds(3 * shape.forward_flops, shape.dtype), {}
        for name, ms in suite.race(runs, 45 if headline else 5, steady=headline).items():
            result.rows[name][column] = ms
    if suite.on_gpu and not train:
        _time_replays(suite, work, layers, bound_forward, result)
    for name, row in result.rows.items():
        row["GFLOP/s"] = shape.forward_flops * (3 if train else 1) / row["ms"] / 1e6
        row["% of bound"] = 100 * result.rows["bound"]["ms"] / row["ms"]
        if PEAK in result.rows:
            row["% of peak"] = 100 * result.rows[PEAK]["ms"] / row["ms"]
        if "forward ms" in row:
            row["backward ms"] = row["ms"] - row["forward ms"]
        if memory and name in layers:
            row["saved MiB"] = saved_mib(functools.partial(work.forward, layers[name]), (work.w_in, work.w_out))
            row["peak MiB"] = suite.peak_mib(functools.partial(work.step, layers[name]))
    if memory:  # the least that backward can keep without recomputing: the tokens and the pre-activation
        elements = shape.tokens * (shape.dim + shape.top_k * 2 * shape.hidden)
        result.rows["bound"]["saved MiB"] = elements * shape.dtype.itemsize / 2**20
    return result


def _time_replays(suite: Suite, work: Workload, layers: dict[str, Layer], bound: Run, result: Result) -> None:
    """Adds each contender's time in a CUDA graph. Without one, a small batch times the host and not the GPU."""
    replay_bound, _ = _captured(bound)
    replays = {"bound": replay_bound}
    for name, layer in layers.items():
        try:
            replay, outputs = _captured(functools.partial(work.infer, layer))
            verify(name, outputs, work.infer(layer), LIMITS[work.shape.dtype])
            replays[name] = replay
        except Exception as error:
            if name.startswith(OURS):
                raise
            result.skipped[f"{name} in a CUDA graph"] = reason(error)
    for name, ms in suite.race(replays, 2).items():
        result.rows[name]["graph ms"] = ms


def _captured(run: Callable[[], Outputs]) -> tuple[Run, Outputs]:
    """A function that replays ``run``, and the outputs of its first replay."""
    torch.cuda.set_sync_debug_mode("error")  # a host read raises here; inside a capture it would spoil the stream
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()
    graph.replay()
    return graph.replay, outputs
