"""A microbatch of fp32 weights under autocast, whose gradients accumulate, beside a step in bf16."""

import copy
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import ep_ops
from bench.layer import BF16
from bench.measure import Headline, Result, Run, Suite, verify
from bench.workloads import LIMITS, Shape, drawn

PLAIN = "ep_ops, bf16 step"


def run(suite: Suite) -> Iterator[Result]:
    shapes = [] if suite.quick or suite.on_gpu else [Shape(512, 2048, 768, 32, 4, BF16, "uniform")]
    for shape in (*shapes, drawn(suite, 8192 if suite.on_gpu else 128, BF16, "mixed")):
        yield _contest(suite, shape)


def _contest(suite: Suite, shape: Shape) -> Result:
    torch.compiler.reset()
    torch.manual_seed(0)
    make = functools.partial(ep_ops.nn.MoE, shape.dim, shape.hidden, shape.experts, shape.top_k, device=suite.device)
    masters, with_buffers = make(), make(main_grad=True)
    with_buffers.load_state_dict(masters.state_dict())
    plain = copy.deepcopy(masters)
    plain.experts.bfloat16()
    x, dy = torch.randn(2, shape.tokens, shape.dim, device=suite.device, dtype=BF16)
    x.requires_grad_()

    def step(module: nn.Module) -> None:
        module.zero_grad()
        module(x).backward(dy)

    def microbatch(module: Callable[[Tensor], Tensor]) -> None:
        with torch.autocast(suite.device.type, BF16):
            y = module(x)
        y.backward(dy)

    modules = {"ep_ops, autocast": (masters, 1 / 2.3), "ep_ops, main_grad": (with_buffers, 1 / 1.5)}
    runs: dict[str, Run] = {PLAIN: functools.partial(step, plain)}
    result = Result("mixed", f"microbatch, {shape}", {})
    step(plain)
    for label, (module, target) in modules.items():
        calls: dict[str, Callable[[Tensor], Tensor]] = {label: module}
        if not suite.quick:
            calls[f"{label}, compiled"] = torch.compile(module)
        for name, call in calls.items():
            runs[name], weight = functools.partial(microbatch, call), module.experts.w_in
            microbatch(call)
            total = getattr(weight, "main_grad", weight.grad)
            assert total is not None and plain.experts.w_in.grad is not None
            before = total.clone()
            microbatch(call)
            verify(name, [total - before], [plain.experts.w_in.grad], LIMITS[BF16])
            result.goals.append(Headline(f"microbatch, {shape.brief}, {name}", name, [PLAIN], target))
    result.rows = {
        name: {"ms": ms, "peak MiB": suite.peak_mib(runs[name])} for name, ms in suite.race(runs, 20).items()
    }
    return result
