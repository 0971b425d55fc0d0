"""One way to launch a kernel, whether the launcher runs eagerly or is being traced into Inductor's graph."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """``kernel[grid](*args, **options)`` on the device of the first argument, and that device's current stream."""
    if any(statically_known_true(size == 0) for size in grid):
        return
    if get_proxy_mode() is not None:
        torch.library.wrap_triton(kernel)[grid](*map(_settled, args), **options)
    elif args[0].is_cuda:
        with torch.cuda.device(args[0].device):  # Triton launches on the current device, wherever the pointers lead
            kernel[grid](*args, **options)
    else:
        kernel[grid](*args, **options)


def _settled(arg: Any) -> Any:
    # A stride that has become a constant must look like one, or Triton cannot see that it is 1 or a multiple of 16.
    return int(arg) if isinstance(arg, torch.SymInt) and is_concrete_int(arg) else arg


def strides(tensor: Tensor | None, dims: int) -> tuple[int, ...]:
    """The strides of an optional operand."""
    return (0,) * dims if tensor is None else tensor.stride()


def size_hint(size: Any, unknown: int) -> int:
    """A value of ``size`` to choose tiles by: itself, or if it is symbolic its known bound, up to ``unknown``.

    Not the first call's value: one graph serves every size, and small tiles cost a large call more than the reverse.
    """
    if isinstance(size, int) or is_concrete_int(size):
        return int(size)
    powers = (2**exponent for exponent in range(unknown.bit_length()))
    return next((bound for bound in powers if statically_known_true(size <= bound)), unknown)
