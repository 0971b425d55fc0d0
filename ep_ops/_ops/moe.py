"""The fused expert layer on one rank: one op forward, one op backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops._ops.gemm import grouped_mm, is_transposed
from ep_ops._ops.library import define, differentiate
from ep_ops._ops.rows import gather, gather_sum
from ep_ops.lowering.reference.activation import activate
from ep_ops.meta import checks, fakes
from ep_ops.meta.activation import decode

_LAYER = (
    "Tensor x, Tensor weights, Tensor w_in, Tensor w_out, Tensor? b_in, Tensor? b_out, "
    "Tensor counts, Tensor offsets, Tensor row_of_route, Tensor route_of_row, str activation"
)

moe_forward = define(f"moe_forward({_LAYER}, bool keep_pre, str backend) -> (Tensor, Tensor)", fakes.moe_forward)
moe_backward = define(
    f"moe_backward(Tensor dy, Tensor? pre, {_LAYER}, bool[] needs, bool[] transposed, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    fakes.moe_backward,
)


def unfused(
    x: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    offsets: Tensor,
    row_of_route: Tensor,
    route_of_row: Tensor,
    activation: Callable[[Tensor], Tensor],
    backend: str,
) -> Tensor:
    """The same layer from the separate ops, for any activation."""
    pre = grouped_mm(gather(x, row_of_route, route_of_row, backend), w_in.mT, offsets, b_in, x.dtype, backend)
    hidden = activation(pre)
    checks.floating("the result of activation", hidden, "R, F")
    checks.size("The result of activation", hidden.shape[0], "rows", pre.shape[0], "its input has")
    checks.size("The result of activation", hidden.shape[1], "columns", w_out.shape[2], "w_out's F is")
    out = grouped_mm(hidden.to(x.dtype), w_out.mT, offsets, b_out, x.dtype, backend)
    y: Tensor = gather_sum(out, weights, row_of_route, route_of_row, backend)
    return y


def _save(ctx: Any, output: tuple[Tensor, Tensor], *inputs: Any) -> None:
    *tensors, ctx.activation, keep_pre, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would allocate zeros as large as the pre-activation
    ctx.save_for_backward(output[1] if keep_pre else None, *tensors)


def _backward(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return ()
    pre, *tensors = ctx.saved_tensors
    needs = list(ctx.needs_input_grad[:6])
    if torch.is_grad_enabled():
        return _differentiable_backward(ctx, dy, tensors, needs)
    transposed = [is_transposed(weight) for weight in tensors[2:4]]
    grads = moe_backward(dy, pre, *tensors, ctx.activation, needs, transposed, ctx.backend)
    return tuple(grad if need else None for grad, need in zip(grads, needs, strict=True))


def _differentiable_backward(ctx: Any, dy: Tensor, tensors: list[Any], needs: list[bool]) -> tuple[Tensor | None, ...]:
    """Under ``create_graph=True``, go through the separate ops, whose gradients have gradients."""
    # Fresh views, so that an input computed from another (routing weights from x) gets only its own gradient.
    inputs = [tensor.view_as(tensor) if need else tensor for tensor, need in zip(tensors, needs, strict=False)]
    activation = functools.partial(activate, activation=decode(ctx.activation))
    arguments: list[Any] = [*inputs, *tensors[7:], activation, ctx.backend]
    y = unfused(*arguments)
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    grads = iter(torch.autograd.grad(y, wanted, dy, create_graph=True))
    return tuple(next(grads) if need else None for need in needs)


differentiate(moe_forward, _backward, _save)
