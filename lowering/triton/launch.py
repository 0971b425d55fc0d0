"""One way to launch a kernel, whether the launcher runs eagerly or is being traced into Inductor's graph."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

_AMD_OPTIONS = ("matrix_instr_nonkdim", "kpack")


class Launch(NamedTuple):
    """An eager one."""

    kernel: Any
    compiled: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    def operands(self) -> dict[str, Tensor]:
        named = zip(self.kernel.arg_names, self.args, strict=False)
        return {name: arg for name, arg in named if isinstance(arg, Tensor)}

    def arguments(self) -> list[Any]:
        """The value of each of the kernel's parameters."""
        rest = self.kernel.params[len(self.args) :]
        return [*self.args, *(self.options.get(each.name, each.default) for each in rest)]


_log: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar("launches", default=None)


@contextlib.contextmanager
def logged() -> Iterator[list[Launch]]:
    """This thread's eager launches in the block."""
    launches: list[Launch] = []
    token = _log.set(launches)
    try:
        yield launches
    finally:
        _log.reset(token)


def is_logging() -> bool:
    return _log.get() is not None


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """``kernel[grid](*args, **options)`` on the device of the first argument, and that device's current stream."""
    if any(statically_known_true(size == 0) for size in grid):
        return
    if get_proxy_mode() is not None:
        # Inductor applies no parameter's default, and passes a backend's own options on only from a config.
        options = {each.name: each.default for each in kernel.params[len(args) :] if each.has_default} | options
        if own := {name: options.pop(name) for name in _AMD_OPTIONS if name in options}:
            kernel = triton.autotune([triton.Config(own)], key=[])(kernel)
        torch.library.wrap_triton(kernel)[grid](*map(_settled, args), **options)
        return
    # Triton launches on the current device, wherever the pointers lead.
    with torch.cuda.device(args[0].device) if args[0].is_cuda else contextlib.nullcontext():
        compiled = kernel[grid](*args, **options)
    if (launches := _log.get()) is not None:
        launches.append(Launch(kernel, compiled, grid, args, options))


def _settled(arg: Any) -> Any:
    # A stride that has become a constant must look like one, or Triton cannot see that it is 1 or a multiple of 16.
    return int(arg) if isinstance(arg, torch.SymInt) and is_concrete_int(arg) else arg


def strides(tensor: Tensor | None, dims: int) -> tuple[int, ...]:
    """The strides of an optional operand."""
    return (0,) * dims if tensor is None else tensor.stride()


def at_most(size: Any, limit: int) -> int:
    """1 if ``size <= limit``, and otherwise 0. Where that is not known yet, it is a symbol, and adds no guard.

    As a factor of two grids, it lets one compiled graph choose between kernels: an empty grid launches nothing.
    """
    if type(size) is int:
        return int(size <= limit)
    if statically_known_true(size <= limit) or statically_known_true(size > limit):
        return int(statically_known_true(size <= limit))
    return torch.sym_min(torch.sym_max(limit + 1 - size, 0), 1)


def above(size: Any, limit: int) -> int:
    """``1 - at_most(size, limit)``, as a shorter expression."""
    return at_most(-size, -limit - 1)


def size_hint(size: Any, unknown: int) -> int:
    """A value of ``size`` to choose tiles by: itself, or if it is symbolic its known bound, up to ``unknown``.

    Not the first call's value: one graph serves every size, and small tiles cost a large call more than the reverse.
    """
    if isinstance(size, int) or is_concrete_int(size):
        return int(size)
    powers = (2**exponent for exponent in range(unknown.bit_length()))
    return next((bound for bound in powers if statically_known_true(size <= bound)), unknown)
