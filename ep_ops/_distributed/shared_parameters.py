"""The gradients of an activation's own parameters, when each rank runs it on a part of the rows.

A module's parameters can be found, so they are replaced for the call by views whose gradients are summed over the
ranks. What a function closes over cannot be replaced, so that is refused where it would need a sum.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ep_ops._arguments import is_dtensor
from ep_ops._distributed import collectives
from ep_ops._distributed.deferred import AnyPlan
from ep_ops._plan import Plan
from ep_ops.lowering.programs.state import saved_state
from ep_ops.lowering.torch_private.compat import reparametrized


def summed_over(
    module: object, groups: collectives.Groups, factor: float = 1.0, layer: Tensor | None = None
) -> contextlib.AbstractContextManager[None]:
    """In this context, ``module``'s plain parameters get ``factor`` times their gradient's sum over ``groups``."""
    if not groups or not isinstance(module, nn.Module) or not (trained := _trained(module)):
        return contextlib.nullcontext()
    scaled = {name: collectives.scale_gradient(parameter, factor) for name, parameter in trained.items()}
    summed = {name: collectives.copy_to_groups(parameter, groups, layer) for name, parameter in scaled.items()}
    return reparametrized(module, summed, tie_weights=True)


def refuse_closures(activation: Callable[[Tensor], Tensor], plan: AnyPlan, x: Tensor, width: int) -> None:
    """For a plan of DTensor ids, raise if ``activation`` reads a trained tensor that :func:`summed_over` misses."""
    sharded = any(size > 1 for size in plan._token_groups().values())
    if not torch.is_grad_enabled() or not (sharded or (not plan._exchanges and plan._ranks > 1)):
        return
    if isinstance(activation, nn.Module):
        # Copies, so that this call leaves running statistics as they are.
        restore = None if torch.compiler.is_compiling() else saved_state(activation)
        state = {**_trained(activation), **dict(activation.named_buffers())}
        with reparametrized(activation, {name: t.detach().clone() for name, t in state.items()}, tie_weights=True):
            hidden = activation(x.new_ones(2, width))
        if restore is not None:
            restore()
    else:  # it may close over a tensor with a value for each of the plan's rows
        hidden = activation(x.new_ones(plan.num_rows if isinstance(plan, Plan) else 2, width))
    if hidden.requires_grad:
        raise ValueError(
            "activation reads a trained tensor that is not its own plain parameter. The ranks divide the rows of one "
            "loss, so each would get only a part of that gradient. Pass an nn.Module that holds the tensor as a plain "
            "nn.Parameter, or detach it."
        )


def _trained(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters() if torch.is_grad_enabled() else ()
    return {name: each for name, each in named if each.requires_grad and not is_dtensor(each)}
