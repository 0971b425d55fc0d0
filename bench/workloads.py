"""One layer's inputs."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ep_ops
from bench import record_routing
from bench.measure import Suite

# ids, x, topk_weights, w_in, w_out -> y
Layer = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


@dataclasses.dataclass(frozen=True)
class Shape:
    tokens: int
    dim: int
    hidden: int
    experts: int = 32
    top_k: int = 8
    dtype: torch.dtype = torch.float32
    routing: str = "real"  # "uniform", "skewed", or "real", which needs top 8 of 32

    def __str__(self) -> str:
        return f"{self.brief}, top {self.top_k} of {self.experts}, {self.routing} routing"

    @property
    def brief(self) -> str:
        dtype = {torch.float32: "fp32", torch.bfloat16: "bf16"}[self.dtype]
        return f"T={self.tokens} D={self.dim} F={self.hidden}, {dtype}"

    @property
    def forward_flops(self) -> int:
        return 6 * self.tokens * self.top_k * self.dim * self.hidden


# D, F, E and K of released models.
MODELS = {
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "Qwen3-Next-80B-A3B": (2048, 512, 512, 10),
    "Qwen1.5-MoE-A2.7B": (2048, 1408, 60, 4),
    "OLMoE-1B-7B": (2048, 1024, 64, 8),
    "DeepSeek-V2-Lite": (2048, 1408, 64, 6),
    "granite-3.1-3b-a800m": (1536, 512, 40, 8),
    "LFM2-8B-A1B": (2048, 1792, 32, 4),
    "ERNIE-4.5-21B-A3B": (2560, 1536, 64, 6),
}


def drawn(suite: Suite, tokens: int, dtype: torch.dtype, purpose: str) -> Shape:
    """A released model's layer, chosen by the suite's seed. A CPU gets fewer experts and routes, to bound the time."""
    if suite.quick:
        return Shape(min(tokens, 16), 64, 64, 8, 2, dtype, "uniform")
    dim, hidden, experts, top_k = random.Random(f"{suite.seed} {purpose} {tokens}").choice(list(MODELS.values()))
    if not suite.on_gpu:
        top_k = max(min(top_k, 2**33 // (tokens * dim * hidden)), 1)
        experts = min(experts, max(2**25 // (dim * hidden), 2 * top_k))
    return Shape(tokens, dim, hidden, experts, top_k, dtype, "uniform")


def routing(shape: Shape) -> Tensor:
    """``topk_ids [T, K]``. Skewed: an expert's odds fall as 1 / rank. Real: granite's middle layer, repeated."""
    if shape.routing == "real":
        recorded = record_routing.load()
        ids = recorded[:, recorded.shape[1] // 2].flatten(0, 1).long()
        assert (shape.experts, shape.top_k) == (record_routing.NUM_EXPERTS, ids.shape[1])
        return ids[torch.arange(shape.tokens) % len(ids)]
    odds = torch.ones(shape.experts) if shape.routing == "uniform" else 1 / torch.arange(1.0, shape.experts + 1)
    return odds.expand(shape.tokens, -1).multinomial(shape.top_k, generator=torch.Generator().manual_seed(0))


def ours(ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor, **options: Any) -> Tensor:
    return ep_ops.fused_moe(x, ep_ops.make_plan(ids, w_in.shape[0]), weights, w_in, w_out, **options)


class Workload:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        torch.manual_seed(0)

        def values(*size: int, fan_in: int = 1) -> Tensor:
            bound = (3 / fan_in) ** 0.5
            return torch.empty(size, device=device).uniform_(-bound, bound).to(shape.dtype)

        self.shape, self.ids = shape, routing(shape).to(device)
        self.x, self.dy = values(shape.tokens, shape.dim).requires_grad_(), values(shape.tokens, shape.dim)
        self.weights = values(shape.tokens, shape.top_k).softmax(1).requires_grad_()
        self.w_in = values(shape.experts, 2 * shape.hidden, shape.dim, fan_in=shape.dim).requires_grad_()
        self.w_out = values(shape.experts, shape.dim, shape.hidden, fan_in=shape.hidden).requires_grad_()

    def forward(self, layer: Layer) -> Tensor:
        return layer(self.ids, self.x, self.weights, self.w_in, self.w_out)

    def infer(self, layer: Layer) -> list[Tensor]:
        with torch.no_grad():
            return [self.forward(layer)]

    def step(self, layer: Layer) -> list[Tensor]:
        """The output and the four gradients."""
        y = self.forward(layer)
        return [y.detach(), *torch.autograd.grad(y, (self.x, self.weights, self.w_in, self.w_out), self.dy)]
