"""The checks of the unquantized kernels on one rank. Their shapes reach each family of tiles."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import ep_ops
from ep_ops.cli.check import Check, with_gradients

LIMITS = {"fp32": (torch.float32, 1e-5), "bf16": (torch.bfloat16, 1.5e-2), "fp16": (torch.float16, 2e-3)}
_ACTIVATIONS = {
    "geglu": ep_ops.Activation("geglu", approximate="tanh"),
    "relu2": ep_ops.Activation("relu2"),
    "gelu": ep_ops.Activation("gelu"),
    "clamped": ep_ops.Activation("swiglu", alpha=1.702, limit=7.0, up_bias=1.0, interleaved=True),
}


class Layer:
    """Seeded inputs of one layer, with slots of -1 and an expert that gets no rows."""

    def __init__(self, device: torch.device, dtype: torch.dtype, tokens: int, dim: int, hidden: int) -> None:
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int, fan_in: int = 1) -> Tensor:
            return (torch.randn(shape, generator=generator) / fan_in**0.5).to(device, dtype)

        self.experts, self.hidden = 6, hidden
        self.ids = torch.randint(-1, self.experts - 1, (tokens, 3), generator=generator).to(device)
        self.weights = torch.rand(tokens, 3, generator=generator).to(device)
        self.x = normal(tokens, dim)
        self.w_in, self.b_in = normal(self.experts, 2 * hidden, dim, fan_in=dim), normal(self.experts, 2 * hidden)
        self.w_out, self.b_out = normal(self.experts, dim, hidden, fan_in=hidden), normal(self.experts, dim)

    def plan(self) -> ep_ops.Plan:
        return ep_ops.make_plan(self.ids, self.experts, align=8)

    def layout(self) -> list[Tensor]:
        plan = self.plan()
        return [plan.counts, plan.offsets, plan.kept, ep_ops.dispatch(self.x, plan)]

    def padding(self) -> list[Tensor]:
        offsets = torch.tensor([1, 1, len(self.x) - 1], device=self.x.device)
        padded, padded_offsets = ep_ops.pad_groups(self.x, offsets, 16)
        return [padded, padded_offsets, ep_ops.unpad_groups(padded, offsets, 16, len(self.x))]

    def round_trip(self) -> list[Tensor]:
        plan = self.plan()
        return with_gradients(lambda x, w: ep_ops.combine(ep_ops.dispatch(x, plan), plan, w), self.x, self.weights)

    def product(self) -> list[Tensor]:
        plan = self.plan()
        operands = (ep_ops.dispatch(self.x, plan), self.w_in.mT, self.b_in)
        return with_gradients(lambda rows, w, b: ep_ops.grouped_mm(rows, w, plan.offsets, bias=b), *operands)

    def fused(
        self, activation: ep_ops.Activation, *, bias: bool, recompute: bool = False, compiled: bool = False
    ) -> list[Tensor]:
        width = self.hidden * (2 if activation.gated else 1)

        def layer(x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor, *biases: Tensor) -> Tensor:
            b_in, b_out = biases or (None, None)
            return ep_ops.fused_moe(
                x, self.plan(), weights, w_in, w_out, activation=activation, b_in=b_in, b_out=b_out, recompute=recompute
            )

        biases = (self.b_in[:, :width], self.b_out) if bias else ()
        run = torch.compile(layer, fullgraph=True, dynamic=False) if compiled else layer
        return with_gradients(run, self.x, self.weights, self.w_in[:, :width], self.w_out, *biases)


def checks(device: torch.device, small: bool) -> Iterator[Check]:
    shapes = [(19, 40, 24)] if small else [(3, 256, 128), (150, 100, 52), (700, 768, 640)]
    for precision, (dtype, limit) in LIMITS.items():
        for shape in shapes:
            layer, size = Layer(device, dtype, *shape), "x".join(map(str, shape))
            swiglu = functools.partial(layer.fused, ep_ops.Activation(), bias=False)
            yield Check(f"make_plan, dispatch  {size}", precision, layer.layout, 0)
            yield Check(f"pad_groups, unpad_groups  {size}", precision, layer.padding, 0)
            yield Check(f"dispatch, combine  {size}", precision, layer.round_trip, limit)
            yield Check(f"grouped_mm  {size}", precision, layer.product, limit)
            yield Check(f"fused_moe swiglu  {size}", precision, swiglu, limit)
        if precision == "bf16":
            if not small:  # Inductor launches the kernels through code of its own
                compiled = functools.partial(swiglu, compiled=True)
                yield Check(f"fused_moe swiglu, compiled  {size}", precision, compiled, limit, swiglu)
            for name, activation in _ACTIVATIONS.items():
                variant = functools.partial(layer.fused, activation, bias=True, recompute=name == "gelu")
                yield Check(f"fused_moe {name}, bias  {size}", precision, variant, limit)
