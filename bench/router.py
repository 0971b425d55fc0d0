"""``nn.Router`` with its losses, beside the same choice in plain PyTorch with none."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import ep_ops
from bench.measure import Headline, Result, Run, Suite, verify
from bench.workloads import drawn

Route = Callable[[Tensor], tuple[Tensor, Tensor]]  # gives the routing weights, and the loss


def run(suite: Suite) -> Iterator[Result]:
    shape = drawn(suite, 1024, torch.bfloat16, "router")
    sizes = [(8192, 2048, 256, 8, torch.float32), (1024, shape.dim, 64, shape.top_k, shape.dtype)]
    for size in [(16, 32, 8, 2, torch.float32)] if suite.quick else sizes:
        yield _contest(suite, *size)


def _contest(suite: Suite, tokens: int, dim: int, experts: int, top_k: int, dtype: torch.dtype) -> Result:
    torch.compiler.reset()
    torch.manual_seed(0)
    router = ep_ops.nn.Router(dim, experts, top_k, renormalize=True, z_loss=1e-3, device=suite.device, dtype=dtype)
    x, d_weights = (
        torch.randn(tokens, dim).to(router.weight).requires_grad_(),
        torch.randn(tokens, top_k, device=suite.device),
    )

    def ours(x: Tensor) -> tuple[Tensor, Tensor]:
        routing = router(x)
        return routing.topk_weights, routing.aux_loss

    def plain(x: Tensor) -> tuple[Tensor, Tensor]:
        weights, _ = F.linear(x.float(), router.weight.float()).softmax(-1).topk(top_k)
        return weights / weights.sum(-1, keepdim=True), x.new_zeros(())

    def step(route: Route) -> Tensor:
        weights, loss = route(x)
        torch.autograd.grad((weights * d_weights).sum() + loss, (x, router.weight))
        return weights.detach()

    routes: dict[str, Route] = {"ep_ops": ours} | ({} if suite.quick else {"ep_ops, compiled": torch.compile(ours)})
    runs: dict[str, Run] = {name: functools.partial(step, route) for name, route in (routes | {"torch": plain}).items()}
    for name, route in routes.items():
        verify(name, [step(route)], [step(plain)], 1e-5)
    case = f"forward and backward, T={tokens} D={dim}, top {top_k} of {experts}, {dtype}"
    result = Result("router", case, {name: {"ms": ms} for name, ms in suite.race(runs, 6, steady=True).items()})
    result.goals = [Headline(f"Router, T={tokens} E={experts}, {name}", name, ["torch"]) for name in routes]
    return result
