"""The one-rank layer with a callable activation: as a program if it is pointwise, and between two GEMMs if not."""

from collections.abc import Callable

import torch
from torch import Tensor

from ep_ops._arguments import needs_grad
from ep_ops._ops import gemm, moe
from ep_ops._ops.notes import note_layer
from ep_ops.lowering import select
from ep_ops.lowering.padding import fill_padding
from ep_ops.lowering.programs.record import record
from ep_ops.lowering.torch_private import compat, functorch
from ep_ops.lowering.torch_private.compat import pytree
from ep_ops.meta import formats
from ep_ops.meta.operands import Layer, Operand, flatten_layer
from ep_ops.meta.program import Unfusable

Function = Callable[[Tensor], Tensor]


def run(layer: Layer, activation: Function, exchanged: bool, borrowed: bool, recompute: bool, backend: str) -> Tensor:
    """Run ``layer`` with ``activation`` in place of its own.

    ``exchanged`` says that its tokens came from other ranks, and ``borrowed`` that the caller may yet write to them.
    """
    x, training = layer.x.tensor, needs_grad(*layer.differentiable())
    recompute = recompute and training and not functorch.is_active()  # no checkpoint works under torch.func
    if not torch.compiler.is_dynamo_compiling():  # under Dynamo, the fusion is a rewrite of the graph
        if borrowed and not recompute and torch.is_grad_enabled():
            # The fused op keeps the tokens for backward. A copy lets the caller write ``x += y``, fused or not.
            layer = layer._replace(x=layer.x._replace(tensor=x.clone()))
        try:
            program, captured = _recorded(layer, activation, backend)
        except Unfusable as obstacle:
            select.announce_fusion("activation", "unfused", str(obstacle))
        else:
            select.announce_fusion("activation", "fused", program)
            keep_pre = not recompute and (training or needs_grad(captured))
            y, _ = moe.fused(layer._replace(activation=program, captured=captured), keep_pre, backend)
            return y
    if recompute:
        return _checkpointed(layer, activation, exchanged, backend)
    return _as_written(layer, activation, exchanged, False, backend)


def _checkpointed(layer: Layer, activation: Function, exchanged: bool, backend: str) -> Tensor:
    from torch.utils.checkpoint import checkpoint

    # A checkpoint raises if one of its arguments is written to before backward, and offloading hooks copy them all.
    # Quantized weights should get the check but not the copy, so an empty view of their bytes is passed instead. So
    # too for a weight with a buffer, which must get neither.
    both = {"w_in": layer.w_in, "w_out": layer.w_out}
    held = {name: weight for name, weight in both.items() if weight.data is not None or weight.grad_into is not None}
    leaves, tree = pytree.tree_flatten(layer._replace(**dict.fromkeys(held)))  # type: ignore[arg-type]
    watched = [(weight.tensor if weight.data is None else weight.data)[:0, :0] for weight in held.values()]

    def again(*parts: object) -> Tensor:
        same = pytree.tree_unflatten(parts[: len(leaves)], tree)._replace(**held)
        return _as_written(same, activation, exchanged, True, backend)

    return checkpoint(again, *leaves, *watched, use_reentrant=False)


def _has_kernel(layer: Layer) -> bool:
    """Whether the fused op can run this layer with a program. It cannot with both FP8 and LoRA."""
    return layer.x.format is None or not layer.has_lora()


@compat.hidden_from_dynamo
def _recorded(layer: Layer, activation: Function, backend: str) -> tuple[str, Tensor | None]:
    width, features = layer.w_in.tensor.shape[1], layer.w_out.tensor.shape[2]
    if backend == "reference":
        raise Unfusable("the reference runs it as written")
    if not _has_kernel(layer):
        raise Unfusable("with LoRA, FP8 GEMMs run one by one")
    if type(width) is not int or type(features) is not int:
        raise Unfusable("its width is symbolic")
    return record(activation, layer.x.tensor, layer.routes.route_of_row.shape[0], width, features)


def _pre(layer: Layer, exchanged: bool, backend: str, routed: bool) -> Tensor:
    """The activation's input. With ``routed``, the GEMM gathers the tokens itself."""
    x = layer.x
    if exchanged and x.format is not None:  # only the bytes have arrived, and the weight gradient needs values
        values = x.tensor + gemm.dequantize(x.data, x.scale, formats.encode(x.format), x.tensor.dtype, backend)
        # The Dynamo of torch 2.11 cannot trace _replace.
        layer = Layer(**{**layer._asdict(), "x": Operand(values, x.format, x.data, x.scale)})
    return fill_padding(moe.project_in(layer, backend, routed), layer.routes.route_of_row >= 0)


def _as_written(layer: Layer, activation: Function, exchanged: bool, recompute: bool, backend: str) -> Tensor:
    """Call ``activation`` between two GEMMs, which gather and combine by themselves.

    Dynamo gets the separate ops instead, and a marker. The rewrite turns those into the fused op, or into such GEMMs.
    """
    compiling, fusing = torch.compiler.is_dynamo_compiling(), backend != "reference"
    marked = fusing and compiling and _has_kernel(layer)
    pre = _pre(layer, exchanged, backend, fusing and not marked)
    hidden = activation(pre)
    y = moe.project_out(layer, hidden, backend, fusing and not marked)
    if marked:
        required, optional = flatten_layer(layer)
        note_layer(pre, hidden, y, *required, recompute, backend, **optional)
    return y
