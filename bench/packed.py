"""Inference on packed weights, beside bf16 and llama.cpp. Layers take turns, so no weight is in cache."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import ep_ops
from bench import llama
from bench.decode import graph_bytes, in_turn, stored_bytes
from bench.layer import FP8_LIMIT
from bench.measure import Headline, Result, Run, Suite, reason, verify
from bench.workloads import LIMITS, Shape, Workload, drawn, ours
from ep_ops._weights.base import PartedTensor
from ep_ops.meta import packing

FORMATS: dict[str, Callable[[Tensor], Tensor]] = {
    "bf16": lambda weight: weight,
    **{name: functools.partial(ep_ops.quant.quantize, format=name) for name in packing.FORMATS},
    "frozen FP8": lambda weight: ep_ops.fp8.quantize(weight, (128, 128)),
}
# Each of llama.cpp's formats is given the values of this format of ours.
_LLAMA = {"q8_0": "int8", "mxfp4": "mxfp4"}
_LLAMA_LIMIT = 3e-2  # it rounds activations to 8 bits


@dataclasses.dataclass
class _Contender:
    layers: Sequence[tuple[object, ...]]  # copies of w_in and w_out
    values: tuple[Tensor, ...]
    limit: float
    bind: Callable[..., Callable[[], Tensor]]  # makes a call of one layer from its arguments
    nbytes: int = 0


def run(suite: Suite) -> Iterator[Result]:
    shape = Shape(4, 64, 64, dtype=torch.bfloat16) if suite.quick else Shape(128, 1024, 512, dtype=torch.bfloat16)
    work, copies = Workload(shape, suite.device), 1 if suite.quick else 8
    contenders, skipped = {}, {}
    for name, pack in FORMATS.items():
        pair = tuple(pack(weight.detach()) for weight in (work.w_in, work.w_out))
        values = tuple(w.dequantize(shape.dtype) if isinstance(w, PartedTensor) else w for w in pair)  # type: ignore[call-arg]
        limit = FP8_LIMIT if name == "frozen FP8" else LIMITS[shape.dtype]
        layers = [tuple(weight.clone() for weight in pair) for _ in range(copies)]
        contenders[f"ep_ops, {name}"] = _Contender(layers, values, limit, _bind, sum(map(stored_bytes, pair)))
    for format, repack in () if suite.on_gpu else ((f, r) for f in _LLAMA for r in (False, True)):
        name, values = _llama_name(format, repack), contenders[f"ep_ops, {_LLAMA[format]}"].values
        try:
            ggml = llama.Ggml(2 * copies * (graph_bytes(shape) + 2**22))
            layers = list(zip(*(ggml.quantized(each, format, copies, repack) for each in values), strict=True))
            contenders[name] = _Contender(layers, values, _LLAMA_LIMIT, ggml.layer)
        except Exception as error:
            skipped[name] = reason(error)
    for tokens in [1] if suite.quick else [1, 16, 128]:
        yield _contest(suite, work, tokens, contenders, skipped)


def _llama_name(format: str, repack: bool) -> str:
    return f"llama.cpp, {format}{', repacked' * repack}"


def _bind(*arguments: Tensor) -> Callable[[], Tensor]:
    return functools.partial(ours, *arguments)


def packing_times(suite: Suite) -> Iterator[Result]:
    """``quantize`` in each format, beside int4."""
    shape = drawn(suite, 1, torch.bfloat16, "quantize")
    size = shape.experts if suite.on_gpu else 8, 2 * shape.hidden, shape.dim
    for dtype in (torch.bfloat16, torch.float32):
        weight = torch.randn(size, device=suite.device).to(dtype)
        runs: dict[str, Run] = {}
        result = Result("quantize", f"{list(size)}, {dtype}", {})
        for name, pack in FORMATS.items():
            if name != "bf16":
                verify(name, [pack(weight[:1]).dequantize()], [weight[:1]], 0.15)
                runs[row := f"ep_ops, {name}"] = functools.partial(pack, weight)
                if name != "int4":
                    result.goals.append(Headline(f"quantize {dtype} to {name}", row, ["ep_ops, int4"], 1 / 3))
        result.rows = {name: {"ms": ms} for name, ms in suite.race(runs, 6).items()}
        yield result


def qat(suite: Suite) -> Iterator[Result]:
    """A training step with ``prepare_qat``, beside the same step on plain weights."""
    for tokens in suite.pick(quick=[8], cpu=[256, 4096], gpu=[32768]):
        shape = drawn(suite, tokens, torch.bfloat16, "qat")
        plain = ep_ops.nn.MoE(
            shape.dim, shape.hidden, shape.experts, shape.top_k, device=suite.device, dtype=shape.dtype
        )
        x = torch.randn(shape.tokens, shape.dim, device=suite.device, dtype=shape.dtype)
        layers = {"bf16": plain} | {name: copy.deepcopy(plain) for name in ("int4", "mxfp4", "fp8")}
        for name, layer in list(layers.items())[1:]:
            ep_ops.quant.prepare_qat(layer, name)
            verify(name, [layer(x)], [plain(x)], 0.3)
        runs: dict[str, Run] = {f"ep_ops, {name}": functools.partial(_step, layer, x) for name, layer in layers.items()}
        yield Result("qat", f"a step, {shape}", {name: {"ms": ms} for name, ms in suite.race(runs).items()})


def _step(layer: torch.nn.Module, x: Tensor) -> None:
    layer.zero_grad()
    layer(x).backward(x)


@torch.no_grad()
def _contest(
    suite: Suite, work: Workload, tokens: int, contenders: dict[str, _Contender], skipped: dict[str, str]
) -> Result:
    shape, x, weights = work.shape, work.x.detach()[:tokens], work.weights.detach()[:tokens]
    # One token visits a layer several times, for other experts each time.
    routings = torch.arange(shape.experts, device=x.device).view(shape.top_k, -1).T.contiguous()[:, None]
    routings = routings if tokens == 1 else work.ids[None, :tokens]
    result = Result("packed", f"inference, a layer, {dataclasses.replace(shape, tokens=tokens)}", {}, dict(skipped))
    others = [_llama_name("mxfp4", repack) for repack in (False, True)]
    result.headline = Headline(f"inference, mxfp4 weights, T={tokens}", "ep_ops, mxfp4", others)
    others = [_llama_name("q8_0", repack) for repack in (False, True)]
    result.goals = [Headline(f"inference, int8 weights, T={tokens}", "ep_ops, int8", others)]
    runs: dict[str, Run] = {}
    for name, contender in contenders.items():
        calls = [contender.bind(ids, x, weights, *pair) for ids in routings for pair in contender.layers]
        with ep_ops.backend("reference"):
            want = ours(routings[0], x, weights, *contender.values)
        verify(name, [calls[0]()], [want], contender.limit)
        runs[name] = functools.partial(in_turn, calls)
    busy = len(routings[0].unique()) / shape.experts
    for name, ms in suite.race(runs, 25).items():
        contender = contenders[name]
        row = result.rows[name] = {"ms": ms / len(routings) / len(contender.layers)}
        if contender.nbytes:
            row |= {"MiB": contender.nbytes / 2**20, "GB/s": busy * contender.nbytes / row["ms"] / 1e6}
    return result
