"""The private names of ``torch.func`` and of forward-mode AD that ep_ops needs."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from ep_ops.lowering.torch_private.compat import Args, FakeTensor, Result

is_active = torch._C._are_functorch_transforms_active
forward_mode = forward_ad._set_fwd_grad_enabled
OneLevelFunction = torch.autograd.function._SingleLevelFunction


def autograd_modes() -> tuple[bool, bool]:
    """Whether reverse mode and forward mode are on. Both are off inside an ``autograd.Function``."""
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()


def is_transformed(tensor: Tensor) -> bool:
    """Whether ``vmap``, ``grad`` or ``jvp`` has wrapped ``tensor``."""
    return torch._C._functorch.is_batchedtensor(tensor) or torch._C._functorch.is_gradtrackingtensor(tensor)


def unpack_dual(value: Result) -> tuple[Result | Tensor, Tensor | None]:
    """The primal and the tangent of any argument."""
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return value, None
    primal, tangent = forward_ad.unpack_dual(value, level=0)  # the only level there is
    return value if tangent is None else primal, tangent


# A compiled graph enters a dual level without telling forward_ad. So once Dynamo has traced such a graph, every call
# must look for tangents.
_graphs_have_duals = False


def has_tangent(args: Args) -> bool:
    global _graphs_have_duals
    if not is_active():
        if forward_ad._current_level >= 0:
            _graphs_have_duals |= isinstance(args[0], FakeTensor)
        elif not _graphs_have_duals:
            return False
    return any(unpack_dual(arg)[1] is not None for arg in args)


def apply_at_this_level(function: type[torch.autograd.Function], run: Callable[..., object], *args: object) -> object:
    """Applies a ``OneLevelFunction`` from an op's autograd kernel, which a transform calls once for each level.

    Autograd turns both of its modes off inside ``function``. The levels below need them, so ``run`` gets them back.
    """
    with enable_single_level_autograd_function():
        return function.apply(functools.partial(_in_modes, *autograd_modes(), run), *args)


def _in_modes(reverse: bool, forward: bool, run: Callable[..., Result], *args: object) -> Result:
    with torch.set_grad_enabled(reverse), forward_mode(forward):
        return run(*args)
