"""Inference of small batches on a CPU, beside the read bandwidth. Layers take turns, so no weight is in cache."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import ep_ops
from bench import kt, limits, llama, peers
from bench.layer import PEAK
from bench.measure import Headline, Result, Run, Suite, checked, reason, verify
from bench.workloads import LIMITS, Layer, Shape, Workload, ours
from ep_ops._weights.base import PartedTensor, parts_of

Inputs = Sequence[tuple[Tensor, ...]]  # each layer's
Calls = list[Callable[[], Tensor]]

_READ_BYTES = 2**29


def run(suite: Suite) -> Iterator[Result]:
    if suite.on_gpu:
        return
    shape = Shape(4, 32, 32, dtype=torch.bfloat16) if suite.quick else Shape(1024, 1024, 512, dtype=torch.bfloat16)
    work = Workload(shape, suite.device)
    ids, x, weights, w_in, w_out = (t.detach() for t in (work.ids, work.x, work.weights, work.w_in, work.w_out))
    stack = [(w_in.clone(), w_out.clone()) for _ in range(2 if suite.quick else 16)]
    size = 2**20 if suite.quick else _READ_BYTES
    reads = limits.reads(size)
    # A larger batch reads more of each layer, so fewer layers outgrow any cache.
    for tokens, layers in [(1, 2)] if suite.quick else [(1, 16), (16, 5), (128, 4), (1024, 2)]:
        inputs = [(ids[:tokens], x[:tokens], weights[:tokens], *pair) for pair in stack[:layers]]
        result = _contest(suite, dataclasses.replace(shape, tokens=tokens), inputs, reads, size)
        try:
            result.rows["kt-kernel"] = {"ms": kt.milliseconds(suite, shape, tokens, layers)}
        except Exception as error:
            result.skipped["kt-kernel"] = reason(error)
        yield result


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


def in_turn(calls: Calls) -> Tensor:
    """Makes all the calls, and returns the first one's result."""
    first, *_ = [call() for call in calls]
    return first


def stored_bytes(weight: Tensor) -> int:
    return sum(part.nbytes for part in parts_of(weight)) if isinstance(weight, PartedTensor) else weight.nbytes


@torch.no_grad()
def _contest(suite: Suite, shape: Shape, inputs: Inputs, reads: list[Run], read_bytes: int) -> Result:
    layers = {
        "ep_ops": lambda _: ours,
        "zentorch": peers.zentorch,
        **peers.peers(on_gpu=False, dtype=shape.dtype, compiled=False),
    }
    makers: dict[str, Callable[[Shape, Inputs], Calls]] = {
        name: functools.partial(_in_torch, make) for name, make in layers.items()
    }
    with ep_ops.backend("reference"):
        want = ours(*inputs[0])
    result = Result("decode", f"inference, a layer of {len(inputs)}, {shape}", {})
    makers["llama.cpp"] = _llama
    runs = checked(
        result,
        {name: functools.partial(_stack, make, shape, inputs) for name, make in makers.items()},
        lambda name, y: verify(name, [y], [want], LIMITS[shape.dtype]),
    )
    label = f"inference, bf16 weights, T={shape.tokens}"
    others = [*(name for name in runs if name != "ep_ops"), "kt-kernel"]
    result.headline = Headline(label, "ep_ops", others, 1.0 if shape.tokens < 128 else 1.1)
    ids, _, _, w_in, w_out = inputs[0]
    needed = len(ids.unique()) * (w_in[0].nbytes + w_out[0].nbytes)
    limit = {PEAK: limits.multiply_adds(shape.forward_flops * len(inputs), shape.dtype)}
    _race(suite, result, runs | limit, len(inputs), needed, reads, read_bytes)
    return result


def _stack(make: Callable[[Shape, Inputs], Calls], shape: Shape, inputs: Inputs) -> Run:
    return functools.partial(in_turn, make(shape, inputs))


def _race(
    suite: Suite, result: Result, runs: dict[str, Run], calls: int, needed: float, reads: list[Run], read_bytes: int
) -> None:
    """Each of ``runs`` makes that many ``calls``, of which each must read ``needed`` bytes."""
    ways = {f"read {index}": read for index, read in enumerate(reads)}
    times = suite.race(runs | ways, 20)
    least = needed / read_bytes * min(times[name] for name in ways)
    for name, ms in ({name: times[name] / calls for name in runs} | {"bandwidth": least}).items():
        result.rows[name] = {"ms": ms, "GB/s": needed / ms / 1e6, "% of bandwidth": 100 * least / ms}


@torch.no_grad()
def through_the_module(suite: Suite) -> Iterator[Result]:
    """One token through ``nn.MoE``, router included. Each token chooses other experts, so none is in cache."""
    if suite.on_gpu:
        return
    dim, hidden, experts, size = (64, 64, 16, 2**20) if suite.quick else (2048, 768, 128, _READ_BYTES)
    torch.manual_seed(0)
    moe, reads = ep_ops.nn.MoE(dim, hidden, experts, 8, dtype=torch.bfloat16), limits.reads(size)
    tokens = list(torch.randn(32, 1, 1, dim, dtype=torch.bfloat16))
    for name, target in (("bf16", 0.8), ("mxfp4", 0.7)):
        if name != "bf16":
            ep_ops.quant.quantize_experts(moe, name)
        with ep_ops.backend("reference"):
            want = moe(tokens[0])
        modules = {"ep_ops, nn.MoE": moe} | ({} if suite.quick else {"ep_ops, compiled": torch.compile(moe)})
        result = Result("token", f"one token, D={dim} F={hidden}, top 8 of {experts}, {name} weights", {})
        runs = {
            key: functools.partial(in_turn, [functools.partial(m, x) for x in tokens]) for key, m in modules.items()
        }
        for key, run in runs.items():
            verify(key, [run()], [want], LIMITS[torch.bfloat16])
        needed = sum(map(stored_bytes, (moe.experts.w_in, moe.experts.w_out))) * 8 / experts + moe.router.weight.nbytes
        _race(suite, result, dict(runs), len(tokens), needed, reads, size)
        result.goals = [Headline(f"one token, {name}, {key}", key, ["bandwidth"], target) for key in runs]
        yield result
