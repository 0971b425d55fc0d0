"""The other implementations of the layer. Making or running one may raise; it is then skipped, by name."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.workloads import Layer, Shape, Workload


def _transformers(shape: Shape) -> Layer:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    config = Qwen3MoeConfig(hidden_size=shape.dim, moe_intermediate_size=shape.hidden, num_experts=shape.experts)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)

    def layer(ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Any:
        return torch.func.functional_call(experts, {"gate_up_proj": w_in, "down_proj": w_out}, (x, ids, weights))

    return layer


def _sorted_rows(ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    experts, routes = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(w_in.shape[0], device=x.device), right=True).int()
    gate, up = F.grouped_mm(x[routes // ids.shape[1]], w_in.mT, offs=offsets).chunk(2, 1)
    out = F.grouped_mm(F.silu(gate) * up, w_out.mT, offs=offsets)
    return (out[routes.argsort()].view(*ids.shape, -1) * weights[..., None]).sum(1)


def _liger(shape: Shape) -> Layer:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return lambda ids, x, weights, w_in, w_out: LigerFusedMoEFunction.apply(x, w_in, w_out, ids.int(), weights)


def _sonic(shape: Shape) -> Layer:
    from sonicmoe.enums import ActivationType
    from sonicmoe.functional import moe_general_routing_inputs

    def layer(ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Any:
        tokens = torch.arange(len(x), dtype=torch.int32, device=x.device).repeat_interleave(shape.top_k)
        routes = (weights.flatten(), tokens, ids.flatten().int())
        return moe_general_routing_inputs(
            *(x, *routes, w_in.permute(1, 2, 0), None, w_out.permute(1, 2, 0), None),
            E=shape.experts,
            activation_type=ActivationType.SWIGLU,
            is_inference_mode_enabled=not torch.is_grad_enabled(),
            concat_layout=True,
            stream_id=None,
        )[0]

    return layer


def zentorch(shape: Shape) -> Layer:
    """Forward only. It rearranges the weights in place on its first call, so it gets copies."""
    importlib.import_module("zentorch")
    copies: dict[int, Tensor] = {}

    def layer(ids: Tensor, x: Tensor, weights: Tensor, *pair: Tensor) -> Tensor:
        w_in, w_out = (copies[id(w)] if id(w) in copies else copies.setdefault(id(w), w.clone()) for w in pair)
        y = torch.zeros_like(x)
        torch.ops.zentorch.zentorch_fused_moe(y, x, w_in, w_out, None, None, weights.float(), ids.int(), False, "silu")
        return y

    return layer


def _compiled_sorted_rows(shape: Shape) -> Layer:
    return torch.compile(_sorted_rows, dynamic=False)


COMPILED_SORT = {"sort + F.grouped_mm, compiled": _compiled_sorted_rows}


def peers(on_gpu: bool, dtype: torch.dtype, compiled: bool) -> dict[str, Callable[[Shape], Layer]]:
    makers: dict[str, Callable[[Shape], Layer]] = {"transformers": _transformers}
    if compiled:
        makers["transformers, compiled"] = lambda shape: torch.compile(_transformers(shape), dynamic=False)
    if compiled and dtype == torch.bfloat16:  # F.grouped_mm compiles in no other dtype
        makers |= COMPILED_SORT
    else:
        makers["sort + F.grouped_mm"] = lambda shape: _sorted_rows
    return makers | ({"Liger": _liger, "SonicMoE": _sonic} if on_gpu else {})


def bound(work: Workload) -> tuple[Callable[[], None], Callable[[], None]]:
    """The forward pass's two GEMMs and the step's six, as balanced ``bmm`` calls into memory that is already there.

    On CPU they run in fp32 whatever the layer's dtype, since that is the fastest GEMM on every processor but those
    with bf16 instructions.
    """
    shape, device = work.shape, work.x.device
    dtype = shape.dtype if device.type == "cuda" else torch.float32
    experts = min(shape.experts, shape.tokens * shape.top_k)
    normal = functools.partial(torch.randn, experts, shape.tokens * shape.top_k // experts, device=device, dtype=dtype)
    w_in, w_out = (w.detach()[:experts].to(dtype) for w in (work.w_in, work.w_out))
    rows, pre, hidden = normal(shape.dim), normal(2 * shape.hidden), normal(shape.hidden)
    products = [(rows, w_in.mT), (hidden, w_out.mT), (rows, w_out), (pre, w_in), (rows.mT, hidden), (pre.mT, rows)]
    outputs = [a @ b for a, b in products]

    def run(count: int) -> None:
        for (a, b), out in zip(products[:count], outputs, strict=False):
            torch.bmm(a, b, out=out)

    return functools.partial(run, 2), functools.partial(run, 6)
