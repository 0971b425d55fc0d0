"""Work that runs while tokens are in flight: the shared expert, and in backward the weights' gradients.

Autograd runs nodes in the reverse order of their creation. So what the forward pass does between an exchange's start
and its finish, backward does between the start and the finish of the gradient's exchange. A compiler is free to
reorder, so under one, scheduling barriers hold that work in place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_ops._ops.collectives import in_order
from ep_ops._ops.library import Gradients, Saved, define_call, differentiate
from ep_ops.lowering.torch_private import compat

# Its result is the `delay` argument of the fused layer, whose backward pass then leaves the two weights' gradients
# to this op's. It computes nothing, and a compiled forward graph does not hold it.
delay_weight_gradients = define_call(
    "delay_weight_gradients(Tensor w_in, Tensor w_out) -> Tensor",
    lambda args: args.w_in.new_empty(0, dtype=torch.float32),
    lambda args: args.w_in.new_empty(0, dtype=torch.float32),
)


def _weight_gradients(saved: Saved, grad: Tensor) -> Gradients:
    delayed = [saved.delayed.pop(0) for _ in range(len(saved.delayed))]
    if not delayed:  # the layer has computed them itself, as after a graph break
        return {}
    offsets = delayed[0].routes.offsets
    if not compat.in_joint_graph(grad):
        return {each.name: each.compute(offsets) for each in delayed}
    # The GEMMs read the first barrier's copy of the offsets, and the second barrier reads what they write.
    ordered = in_order(offsets, [])
    found = {each.name: each.compute(ordered) for each in delayed}
    in_order(offsets, [found[each.name] if each.buffer is None else each.buffer[0] for each in delayed])
    return found


differentiate(delay_weight_gradients, lambda *_: {"delayed": []}, _weight_gradients)


def between_exchanges(work: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``work(x)``, which a compiler must leave between the exchange ops on either side, forward and backward."""
    if not torch.compiler.is_compiling():
        return work(x)
    one = x.new_ones((), dtype=torch.float32)
    return _Barrier.apply(work(_Barrier.apply(x, one, True)), one, False)


def _barrier(value: Tensor, one: Tensor, after: bool) -> Tensor:
    """``value``, used only ``after`` the exchange ops so far; or else computed before all later ones."""
    if after:
        return value * in_order(one, [])  # the compiler cannot know that this is 1, so it has to wait for it
    in_order(one, [value])
    return value.view_as(value)


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, one: Tensor, after: bool) -> Tensor:
        ctx.one, ctx.after = one, after
        return _barrier(value, one, after)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _barrier(grad, ctx.one, not ctx.after), None, None
