"""Inference of small batches on a CPU, beside the read bandwidth. Layers take turns, so no weight is in cache."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import ep_ops
from bench import limits, llama, peers
from bench.measure import Headline, Result, Run, Suite, reason, verify
from bench.workloads import LIMITS, Layer, Shape, Workload, ours

Inputs = Sequence[tuple[Tensor, ...]]  # each layer's
Calls = list[Callable[[], Tensor]]

_READ_BYTES = 2**29


def run(suite: Suite) -> Iterator[Result]:
    if suite.on_gpu:
        return
    shape = Shape(4, 32, 32, dtype=torch.bfloat16) if suite.quick else Shape(128, 1024, 512, dtype=torch.bfloat16)
    work = Workload(shape, suite.device)
    ids, x, weights, w_in, w_out = (t.detach() for t in (work.ids, work.x, work.weights, work.w_in, work.w_out))
    stack = [(w_in.clone(), w_out.clone()) for _ in range(2 if suite.quick else 16)]
    size = 2**20 if suite.quick else _READ_BYTES
    reads = limits.reads(size)
    # A larger batch reads more of each layer, so fewer layers outgrow any cache.
    for tokens, layers in [(1, 2)] if suite.quick else [(1, 16), (16, 5), (128, 4)]:
        inputs = [(ids[:tokens], x[:tokens], weights[:tokens], *pair) for pair in stack[:layers]]
        yield _contest(suite, dataclasses.replace(shape, tokens=tokens), inputs, reads, size)


def _in_torch(make: Callable[[Shape], Layer], shape: Shape, inputs: Inputs) -> Calls:
    layer = make(shape)
    return [functools.partial(layer, *arguments) for arguments in inputs]


def graph_bytes(shape: Shape) -> int:
    """The memory that ggml needs for one layer's graph and activations."""
    return 2**20 + 4 * shape.tokens * shape.top_k * 8 * (shape.dim + shape.hidden)


def _llama(shape: Shape, inputs: Inputs) -> Calls:
    ggml = llama.Ggml(sum(graph_bytes(shape) + sum(tensor.nbytes for tensor in each) for each in inputs))
    return [
        ggml.layer(ids, x, weights, ggml.tensor(w_in), ggml.tensor(w_out)) for ids, x, weights, w_in, w_out in inputs
    ]


def in_turn(calls: Calls) -> None:
    for call in calls:
        call()


@torch.no_grad()
def _contest(suite: Suite, shape: Shape, inputs: Inputs, reads: list[Run], read_bytes: int) -> Result:
    layers = {"ep_ops": lambda _: ours, **peers.peers(on_gpu=False, dtype=shape.dtype, compiled=False)}
    makers: dict[str, Callable[[Shape, Inputs], Calls]] = {
        name: functools.partial(_in_torch, make) for name, make in layers.items()
    }
    with ep_ops.backend("reference"):
        want = ours(*inputs[0])
    result = Result("decode", f"inference, a layer of {len(inputs)}, {shape}", {})
    runs: dict[str, Run] = {}
    for name, make in (makers | {"llama.cpp": _llama}).items():
        try:
            calls = make(shape, inputs)
            verify(name, [calls[0]()], [want], LIMITS[shape.dtype])
            runs[name] = functools.partial(in_turn, calls)
        except Exception as error:
            if name == "ep_ops":
                raise
            result.skipped[name] = reason(error)
    others = [name for name in runs if name != "ep_ops"]
    result.headline = Headline(f"inference, bf16 weights, T={shape.tokens}", "ep_ops", others)
    ways = {f"read {index}": read for index, read in enumerate(reads)}
    times = suite.race(runs | ways, 20)
    bandwidth = read_bytes / min(times[name] for name in ways)
    ids, _, _, w_in, w_out = inputs[0]
    needed = len(ids.unique()) * (w_in[0].nbytes + w_out[0].nbytes)
    for name, ms in ({name: times[name] / len(inputs) for name in runs} | {"bound": needed / bandwidth}).items():
        result.rows[name] = {"ms": ms, "GB/s": needed / ms / 1e6, "% of bandwidth": 100 * needed / ms / bandwidth}
    return result
