"""The one-rank layer with a callable activation: as a program if it is pointwise, and between two GEMMs if not."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops._arguments import needs_grad
from ep_ops._ops import gemm, moe
from ep_ops._ops.notes import note_layer
from ep_ops.lowering import select
from ep_ops.lowering.padding import fill_padding
from ep_ops.lowering.programs.record import Outcome, record
from ep_ops.lowering.torch_private import compat, functorch
from ep_ops.lowering.torch_private.compat import pytree
from ep_ops.meta import formats
from ep_ops.meta.operands import Layer, Operand, flatten_layer

Function = Callable[[Tensor], Tensor]


def run(layer: Layer, activation: Function, exchanged: bool, borrowed: bool, recompute: bool, backend: str) -> Tensor:
    """``layer`` with ``activation`` in place of its own.

    ``exchanged`` says that its tokens came from other ranks, and ``borrowed`` that the caller may yet write to them.
    """
    x, training = layer.x.tensor, needs_grad(*layer.differentiable())
    recompute = recompute and training and not functorch.is_active()  # no checkpoint works under torch.func
    if not torch.compiler.is_dynamo_compiling():  # there, the graph is rewritten
        if borrowed and not recompute and torch.is_grad_enabled():
            # Backward keeps the tokens, and the separate ops would not: ``x += y`` must not depend on the fusion.
            layer = layer._replace(x=layer.x._replace(tensor=x.clone()))
        outcome = _recorded(layer, activation, exchanged, recompute, backend)
        select.announce_fusion(
            "activation", "fused" if outcome.program else "unfused", outcome.program or outcome.obstacle
        )
        if outcome.program is not None:
            keep_pre = not recompute and (training or needs_grad(outcome.captured))
            layer = layer._replace(activation=outcome.program, captured=outcome.captured)
            return moe.fused(layer, keep_pre, backend)[0]
        if outcome.hidden is not None:
            return moe.project_out(layer, outcome.hidden, backend, routed=True)
    if not recompute:
        return _as_written(layer, activation, exchanged, False, backend)

    from torch.utils.checkpoint import checkpoint

    # A checkpoint watches its arguments for writes, and offloading hooks copy them. Bytes go as empty views.
    held = {name: weight for name, weight in (("w_in", layer.w_in), ("w_out", layer.w_out)) if weight.data is not None}
    leaves, tree = pytree.tree_flatten(layer._replace(**dict.fromkeys(held)))  # type: ignore[arg-type]
    watched = [weight.data[:0, :0] for weight in held.values() if weight.data is not None]

    def again(*parts: Any) -> Tensor:
        same = pytree.tree_unflatten(parts[: len(leaves)], tree)._replace(**held)
        return _as_written(same, activation, exchanged, True, backend)

    y: Tensor = checkpoint(again, *leaves, *watched, use_reentrant=False)
    return y


def _has_kernel(layer: Layer) -> bool:
    return layer.x.format is None or not layer.has_lora()


def _recorded(layer: Layer, activation: Function, exchanged: bool, recompute: bool, backend: str) -> Outcome:
    x = layer.x.tensor
    shape = (layer.routes.route_of_row.shape[0], layer.w_in.tensor.shape[1], layer.w_out.tensor.shape[2])
    if backend == "reference":
        return Outcome(obstacle="the reference runs it as written")
    if not _has_kernel(layer):
        return Outcome(obstacle="with LoRA, FP8 GEMMs run one by one")
    if type(shape[1]) is not int or type(shape[2]) is not int:
        return Outcome(obstacle="its width is symbolic")
    resume = not recompute and type(x) is Tensor and compat.get_proxy_mode() is None
    return record(activation, x, shape, functools.partial(_pre, layer, exchanged, backend, True), resume=resume)


def _pre(layer: Layer, exchanged: bool, backend: str, routed: bool) -> Tensor:
    x = layer.x
    if exchanged and x.format is not None:  # only the bytes have arrived, and the weight gradient needs values
        values = x.tensor + gemm.dequantize(x.data, x.scale, formats.encode(x.format), x.tensor.dtype, backend)
        layer = Layer(**{**layer._asdict(), "x": Operand(values, x.format, x.data, x.scale)})
    return fill_padding(moe.project_in(layer, backend, routed), layer.routes.route_of_row >= 0)


def _as_written(layer: Layer, activation: Function, exchanged: bool, recompute: bool, backend: str) -> Tensor:
    """Dynamo gets the separate ops, which the rewrite turns into the fused op or into the GEMMs of an eager call."""
    compiling, fusing = torch.compiler.is_dynamo_compiling(), backend != "reference"
    noted = fusing and compiling and _has_kernel(layer)
    pre = _pre(layer, exchanged, backend, fusing and not noted)
    hidden = activation(pre)
    y = moe.project_out(layer, hidden, backend, fusing and not noted)
    if noted:
        required, optional = flatten_layer(layer)
        note_layer(pre, hidden, y, *required, recompute, backend, **optional)
    return y
