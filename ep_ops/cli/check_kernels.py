"""The checks of the kernels on one rank, plain and FP8. Their shapes reach each family of tiles."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import ep_ops
from ep_ops import Activation
from ep_ops.fp8 import Recipe
from ep_ops.lowering.target import gpu_of, settled
from ep_ops.meta import formats, fp8_recipe, packing

LIMITS = {"fp32": (torch.float32, 1e-5), "bf16": (torch.bfloat16, 1.5e-2), "fp16": (torch.float16, 2e-3)}
_ACTIVATIONS = {
    "geglu": Activation("geglu", approximate="tanh"),
    "relu2": Activation("relu2"),
    "gelu": Activation("gelu"),
    "clamped": Activation("swiglu", alpha=1.702, limit=7.0, up_bias=1.0, interleaved=True),
}


@dataclasses.dataclass(frozen=True)
class Check:
    """``run()`` returns outputs and gradients. It runs as selection has it, and ``want()`` runs on the reference."""

    name: str
    precision: str
    run: Callable[[], Sequence[Tensor]]
    limit: float  # of the relative error; 0 asks for equal values
    want: Callable[[], Sequence[Tensor]] | None = None  # by default, ``run`` again


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The output, and each input's gradient for a fixed gradient of the output."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    dy = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, dy)]


class Layer:
    """Seeded inputs of one layer, with ids of -1 and an expert that gets no rows."""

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

    def gemm(self) -> list[Tensor]:
        plan = self.plan()
        operands = (ep_ops.dispatch(self.x, plan), self.w_in.mT, self.b_in)
        return with_gradients(lambda rows, w, b: ep_ops.grouped_mm(rows, w, plan.offsets, bias=b), *operands)

    def fused(
        self,
        activation: Activation,
        *,
        bias: bool,
        fp8: Recipe | None = None,
        recompute: bool = False,
        compiled: bool = False,
    ) -> list[Tensor]:
        moe = functools.partial(ep_ops.fused_moe, activation=activation, fp8=fp8, recompute=recompute)
        width = self.hidden * (2 if activation.gated else 1)

        def layer(x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor, *biases: Tensor) -> Tensor:
            b_in, b_out = biases or (None, None)
            return moe(x, self.plan(), weights, w_in, w_out, b_in=b_in, b_out=b_out)

        biases = (self.b_in[:, :width], self.b_out) if bias else ()
        run = torch.compile(layer, fullgraph=True, dynamic=False) if compiled else layer
        return with_gradients(run, self.x, self.weights, self.w_in[:, :width], self.w_out, *biases)

    def mixed(self, fp8: Recipe | None = None) -> list[Tensor]:
        """fp32 weights under autocast. The gradient of w_in is added to a buffer."""
        w_in, buffer = self.w_in.float().mul_(1.01).requires_grad_(), self.w_in.float()
        with torch.autocast(self.x.device.type, self.x.dtype):
            y = ep_ops.fused_moe(self.x, self.plan(), self.weights, w_in, self.w_out, fp8=fp8, grad_into=(buffer, None))
        y.backward(self.x)
        return [y.detach(), buffer]

    def own_gate(self) -> list[Tensor]:
        """A callable with a trained vector. The reference runs it as written."""

        def layer(x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor, cap: Tensor) -> Tensor:
            def soft_capped(pre: Tensor) -> Tensor:
                gate, up = pre.float().chunk(2, dim=-1)
                return cap * torch.tanh(gate / cap) * torch.sigmoid(gate) * up

            return ep_ops.fused_moe(x, self.plan(), weights, w_in, w_out, activation=soft_capped)

        cap = torch.linspace(1, 4, self.hidden, device=self.x.device)
        return with_gradients(layer, self.x, self.weights, self.w_in, self.w_out, cap)

    def normed(self, *, compiled: bool = False) -> list[Tensor]:
        """The separate ops around a norm, of which the compiler makes GEMMs that gather and combine."""

        def layer(x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
            plan = self.plan()
            hidden = F.glu(ep_ops.grouped_mm(ep_ops.dispatch(x, plan), w_in.mT, plan.offsets))
            out = ep_ops.grouped_mm(F.rms_norm(hidden, (self.hidden,), eps=1e-3), w_out.mT, plan.offsets)
            return ep_ops.combine(out, plan, weights)

        run = torch.compile(layer, fullgraph=True, dynamic=False) if compiled else layer
        return with_gradients(run, self.x, self.weights, self.w_in, self.w_out)


def plain_checks(device: torch.device, small: bool) -> Iterator[Check]:
    shapes = [(19, 40, 24)] if small else [(3, 256, 128), (150, 100, 52), (700, 768, 640)]
    for precision, (dtype, limit) in LIMITS.items():
        for shape in shapes:
            layer, size = Layer(device, dtype, *shape), "x".join(map(str, shape))
            swiglu = functools.partial(layer.fused, Activation(), bias=False)
            yield Check(f"make_plan, dispatch  {size}", precision, layer.layout, 0)
            yield Check(f"pad_groups, unpad_groups  {size}", precision, layer.padding, 0)
            yield Check(f"dispatch, combine  {size}", precision, layer.round_trip, limit)
            yield Check(f"grouped_mm  {size}", precision, layer.gemm, limit)
            yield Check(f"fused_moe swiglu  {size}", precision, swiglu, limit)
        if precision == "bf16":
            if not small:  # Inductor launches the kernels through code of its own
                compiled = functools.partial(swiglu, compiled=True)
                yield Check(f"fused_moe swiglu, compiled  {size}", precision, compiled, limit, swiglu)
                rewritten = functools.partial(layer.normed, compiled=True)
                yield Check(f"separate ops, norm, compiled  {size}", precision, rewritten, limit, layer.normed)
            yield Check(f"fused_moe autocast, grad_into  {size}", precision, layer.mixed, limit)
            yield Check(f"fused_moe own gate  {size}", precision, layer.own_gate, limit)
            for name, activation in _ACTIVATIONS.items():
                variant = functools.partial(layer.fused, activation, bias=True, recompute=name == "gelu")
                yield Check(f"fused_moe {name}, bias  {size}", precision, variant, limit)


# A sum in another order tips a few values over to the next FP8 number, so a layer agrees less well than one GEMM.
# Quantization itself errs by 4e-2 in a GEMM and 7e-2 in a layer.
_GEMM_LIMIT, _LAYER_LIMIT = 5e-3, 2e-2


def _quantized(x: Tensor, recipe: Recipe) -> list[ep_ops.fp8.QuantizedTensor]:
    """``x`` as ``recipe`` quantizes activations, and as it quantizes weights."""
    both = [settled(fmt, gpu_of(x.device)) for fmt in (fp8_recipe.activations(recipe), fp8_recipe.weights(recipe))]
    return [
        ep_ops.fp8.quantize(x, (fmt.rows, fmt.columns), dtype=formats.DTYPES[fmt.element], pow2_scale=fmt.pow2)
        for fmt in both
    ]


def _bytes(layer: Layer, recipe: Recipe) -> list[Tensor]:
    return [part for q in _quantized(layer.w_in, recipe) for part in (q.qdata.view(torch.uint8), q.scale)]


def _gemm(layer: Layer, recipe: Recipe, frozen: bool) -> list[Tensor]:
    plan = layer.plan()
    rows = ep_ops.dispatch(layer.x, plan)
    gemm = functools.partial(ep_ops.grouped_mm, offsets=plan.offsets, fp8=recipe)
    if frozen:
        _, weight = _quantized(layer.w_in, recipe)
        return with_gradients(functools.partial(gemm, weight=weight.mT), rows)
    return with_gradients(gemm, rows, layer.w_in.mT)


def fp8_checks(device: torch.device, small: bool) -> Iterator[Check]:
    for shape in [(7, 40, 24)] if small else [(3, 256, 128), (150, 100, 52), (700, 768, 640)]:
        layer, size = Layer(device, torch.bfloat16, *shape), "x".join(map(str, shape))
        for name in ("rowwise", "blockwise", "mxfp8"):
            recipe = Recipe(name)
            given, swiglu = (layer, recipe), functools.partial(layer.fused, Activation(), fp8=recipe)
            yield Check(f"fp8.quantize  {size}", name, functools.partial(_bytes, *given), 0)
            yield Check(f"grouped_mm  {size}", name, functools.partial(_gemm, *given, False), _GEMM_LIMIT)
            yield Check(f"grouped_mm, frozen  {size}", name, functools.partial(_gemm, *given, True), _GEMM_LIMIT)
            yield Check(f"fused_moe swiglu, bias  {size}", name, functools.partial(swiglu, bias=True), _LAYER_LIMIT)
            yield Check(f"fused_moe grad_into  {size}", name, functools.partial(layer.mixed, recipe), _LAYER_LIMIT)
            if name != "rowwise" and layer.hidden % 128 == 0:  # without a bias, the derivative runs in its GEMM
                yield Check(f"fused_moe swiglu  {size}", name, functools.partial(swiglu, bias=False), _LAYER_LIMIT)


def _adapted(layer: Layer, pack: Callable[[Tensor], Tensor], rank: int) -> list[Tensor]:
    """Frozen weights, and LoRA unless ``rank`` is 0. The factors are slices of the weights."""
    w_in, w_out = pack(layer.w_in), pack(layer.w_out)

    def run(x: Tensor, weights: Tensor, *factors: Tensor) -> Tensor:
        lora = None
        if factors:
            a_in, b_in, a_out, b_out = factors
            lora = ep_ops.LoRA(a_in, b_in, a_out, b_out, 2.0)
        return ep_ops.fused_moe(x, layer.plan(), weights, w_in, w_out, lora=lora)

    factors = [each.contiguous() for w in (layer.w_in, layer.w_out) for each in (w[:, :rank], w[:, :, :rank])]
    return with_gradients(run, layer.x, layer.weights, *(factors if rank else ()))


def packed_checks(device: torch.device, small: bool) -> Iterator[Check]:
    dtype, limit = LIMITS["bf16"]
    for shape in [(7, 64, 64)] if small else [(3, 256, 128), (700, 768, 640)]:
        layer, size = Layer(device, dtype, *shape), "x".join(map(str, shape))
        for name, row in packing.FORMATS.items():
            zero_point = row.zero_point and row.element.bits == 4
            pack = functools.partial(ep_ops.quant.quantize, format=name, zero_point=zero_point)
            rank = 16 * (row.element.dtype is None)  # a table of levels beside LoRA takes the most registers
            run = functools.partial(_adapted, layer, pack, rank)
            yield Check(f"fused_moe packed{', LoRA' * bool(rank)}  {size}", name, run, limit)
        yield Check(f"fused_moe LoRA  {size}", "bf16", functools.partial(_adapted, layer, Tensor.detach, 16), limit)
