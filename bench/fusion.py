"""A user's own activation, as a callable and between the separate ops, beside the named SwiGLU."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import ep_ops
from bench.measure import Result, Run, Suite, saved_mib, verify
from bench.workloads import LIMITS, Layer, Shape, Workload, ours

Function = Callable[[Tensor], Tensor]
BF16 = torch.bfloat16


def swiglu(pre: Tensor) -> Tensor:
    gate, up = pre.chunk(2, dim=-1)
    return F.silu(gate) * up


def soft_capped(pre: Tensor) -> Tensor:
    gate, up = pre.chunk(2, dim=-1)
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (25 * torch.tanh(up / 25))


def normed(pre: Tensor) -> Tensor:
    return F.rms_norm(swiglu(pre), (pre.shape[1] // 2,), eps=1e-6)


class Swiglu(torch.nn.Module):
    """The same as a module, whose state is saved in each call."""

    def forward(self, pre: Tensor) -> Tensor:
        return swiglu(pre)


def _callable(function: Function) -> Layer:
    def layer(ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
        return ep_ops.fused_moe(x, ep_ops.make_plan(ids, w_in.shape[0]), weights, w_in, w_out, activation=function)

    return layer


def _separate(function: Function) -> Layer:
    def layer(ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
        plan = ep_ops.make_plan(ids, w_in.shape[0])
        hidden = function(ep_ops.grouped_mm(ep_ops.dispatch(x, plan), w_in.mT, plan.offsets))
        return ep_ops.combine(ep_ops.grouped_mm(hidden, w_out.mT, plan.offsets), plan, weights)

    return layer


def run(suite: Suite) -> Iterator[Result]:
    def compiled(layer: Layer) -> Layer:
        return layer if suite.quick else torch.compile(layer, fullgraph=True, dynamic=False)

    gpu = [Shape(32768, 2048, 768, 128, dtype=BF16, routing="uniform")]
    cpu = [Shape(2048, 768, 256), Shape(256, 1024, 512, dtype=BF16)]
    for shape in suite.pick(quick=[Shape(32, 32, 16)], cpu=cpu, gpu=gpu):
        torch.compiler.reset()
        layers = {
            "swiglu by name": ours,
            "soft cap, callable": _callable(soft_capped),
            "soft cap, separate ops, compiled": compiled(_separate(soft_capped)),
            "soft cap, separate ops, eager": _separate(soft_capped),
            "norm, separate ops, compiled": compiled(_separate(normed)),
            "norm, separate ops, eager": _separate(normed),
        }
        yield _contest(suite, shape, layers, train=True)
    layers = {
        "swiglu by name": ours,
        "swiglu, callable": _callable(swiglu),
        "soft cap, callable": _callable(soft_capped),
        "swiglu, module": _callable(Swiglu()),
    }
    small = [Shape(1, 1024, 512, dtype=BF16), Shape(1, 768, 256, dtype=BF16)]
    for shape in suite.pick(quick=[Shape(1, 32, 16)], cpu=small, gpu=[Shape(1, 2048, 768, dtype=BF16)]):
        yield _contest(suite, shape, layers, train=False)


def _contest(suite: Suite, shape: Shape, layers: dict[str, Layer], *, train: bool) -> Result:
    work = Workload(shape, suite.device)
    method = work.step if train else work.infer
    for name, layer in layers.items():
        function = next(each for word, each in _FUNCTIONS.items() if name.startswith(word))
        with ep_ops.backend("reference"):
            want = method(_separate(function))
        verify(name, method(layer), want, LIMITS[shape.dtype])
    runs: dict[str, Run] = {name: functools.partial(method, layer) for name, layer in layers.items()}
    result = Result("fusion", f"{'training step' if train else 'inference'}, {shape}", {})
    for name, ms in suite.race(runs, 60 if train else 5, steady=True).items():
        result.rows[name] = {"ms": ms}
        if train:
            forward = functools.partial(work.forward, layers[name])
            result.rows[name]["saved MiB"] = saved_mib(forward, (work.w_in, work.w_out))
    return result


_FUNCTIONS = {"swiglu": swiglu, "soft cap": soft_capped, "norm": normed}
