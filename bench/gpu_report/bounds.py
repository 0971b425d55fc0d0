"""Each kernel of a training step, timed alone beside its bound."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bench.audit import operands_of
from bench.kernels import least_bytes, title
from ep_ops.lowering.triton.launch import Launch, logged
from ep_ops.lowering.triton.tuning import Timer

HEADER = "| kernel | ms | TFLOP/s | GB/s | bound | its ms | % of bound |\n|---|---|---|---|---|---|---|"


def rows(step: Callable[[], object], routes: int, timer: Timer) -> Iterator[str]:
    """A row of a Markdown table for each launch of ``step``, which has this many ``routes``."""
    with logged() as launches, torch.autograd.set_multithreading_enabled(False):
        step()
    for launch in launches:
        yield _row(launch, routes, timer)


def _row(launch: Launch, routes: int, timer: Timer) -> str:
    kernel, operands = launch.kernel, operands_of(launch.kernel, launch.args)
    (ms,) = timer([functools.partial(kernel[launch.grid], *launch.args, **launch.options)])
    moved, device, flops = least_bytes(operands), next(iter(operands.values())).device, 0
    c = {name: value for name, value in launch.options.items() if isinstance(value, int)}
    bounds = {"copy": _copy_ms(moved, device, timer)}
    if "BK" in c and "BN" in c:
        each = max(routes // c["E"], 1)
        m, k = (c["M"], each) if "M" in c else (each, c["K"])
        flops = 2 * c["E"] * m * k * c["N"]
        name, share = ("half of bmm in bf16", 0.5) if "METHOD" in launch.options else ("bmm", 1)
        bounds[name] = share * _bmm_ms(c["E"], m, k, c["N"], device, timer)
    name = max(bounds, key=bounds.__getitem__)
    rates = f"{flops / ms / 1e9:.0f}" if flops else "", f"{moved / ms / 1e6:.0f}"
    cells = (
        title(kernel.__name__, launch.options),
        f"{ms:.3f}",
        *rates,
        name,
        f"{bounds[name]:.3f}",
        f"{100 * bounds[name] / ms:.0f}",
    )
    return f"| {' | '.join(cells)} |"


@functools.cache
def _copy_ms(moved: int, device: torch.device, timer: Timer) -> float:
    source, target = (torch.ones(moved // 2, dtype=torch.uint8, device=device) for _ in range(2))
    return timer([functools.partial(target.copy_, source)])[0]


@functools.cache
def _bmm_ms(groups: int, m: int, k: int, n: int, device: torch.device, timer: Timer) -> float:
    def normal(*shape: int) -> Tensor:
        return torch.randn(groups, *shape, dtype=torch.bfloat16, device=device)

    return timer([functools.partial(torch.bmm, normal(m, k), normal(n, k).mT, out=normal(m, n))])[0]
