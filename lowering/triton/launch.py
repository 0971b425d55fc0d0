"""One way to launch a kernel, whether the launcher runs eagerly or is being traced into Inductor's graph."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple, TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true
from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from ep_ops.lowering.target import target_of
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.values import assert_on_device

Arguments = dict[str, object]  # by the names of a kernel's parameters, and of Triton's options
_Value = TypeVar("_Value")

_AMD_OPTIONS = ("matrix_instr_nonkdim", "kpack")


class Launch(NamedTuple):
    """An eager launch, as :func:`logged` records it."""

    kernel: JITFunction
    compiled: CompiledKernel | None  # None in Triton's interpreter
    grid: tuple[int, ...]
    args: tuple[object, ...]
    options: Arguments

    def arguments(self) -> list[object]:
        """The value of each of the kernel's parameters."""
        rest = self.kernel.params[len(self.args) :]
        return [*self.args, *(self.options.get(each.name, each.default) for each in rest)]


_log: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar("launches", default=None)


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[_Value | None], value: _Value) -> Iterator[_Value]:
    """Set ``variable`` for the block, on this thread."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def logged() -> contextlib.AbstractContextManager[list[Launch]]:
    """This thread's eager launches in the block."""
    return holding(_log, [])


def is_logging() -> bool:
    return _log.get() is not None


def launch(kernel: JITFunction, grid: tuple[int, ...], *args: object, **options: object) -> None:
    """``kernel[grid](*args, **options)`` on the device of the first argument, and that device's current stream.

    A run-time argument that is left out is None.
    """
    if any(statically_known_true(size == 0) for size in grid):
        return
    args += tuple([options.pop(each.name, None) for each in kernel.params[len(args) :] if not each.is_constexpr])
    if get_proxy_mode() is not None:
        # Inductor applies no parameter's default, and passes a backend's own options on only from a config.
        options = {each.name: each.default for each in kernel.params[len(args) :] if each.has_default} | options
        if own := {name: options.pop(name) for name in _AMD_OPTIONS if name in options}:
            kernel = triton.autotune([triton.Config(own)], key=[])(kernel)
        torch.library.wrap_triton(kernel)[grid](*map(_as_constant, args), **options)
        return
    # Triton launches on the current device, wherever the pointers lead.
    first = cast(Tensor, args[0])
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        compiled = kernel[grid](*args, **options)
    if (launches := _log.get()) is not None:
        launches.append(Launch(kernel, compiled, grid, args, options))


def _as_constant(arg: object) -> object:
    # A stride that has become a constant must look like one, or Triton cannot see that it is 1 or a multiple of 16.
    return int(arg) if isinstance(arg, torch.SymInt) and is_concrete_int(arg) else arg


@triton.jit
def require(holds, ok, MESSAGE: tl.constexpr):
    """Check values as a kernel reads them. :func:`asserting` gives ``ok`` and ``MESSAGE``."""
    if ok is None:
        tl.device_assert(holds, MESSAGE)
    else:
        tl.store(ok, holds.to(tl.int32))


@contextlib.contextmanager
def asserting(like: Tensor, message: str | None) -> Iterator[Arguments]:
    """Yields the arguments for a kernel that calls :func:`require`, which the block then launches.

    Where Triton would compile the assertion away, the kernel writes to ``ok``, and torch asserts that.
    Without a ``message``, nothing is checked.
    """
    eager = get_proxy_mode() is None
    if message is None:
        yield {}
    elif eager and not torch.version.hip:
        yield {"MESSAGE": message, "debug": True, "sanitize_overflow": False}
    elif not eager and compat.inductor_compiles_assertions():
        yield {"MESSAGE": message}
    else:
        ok = like.new_empty(1, dtype=torch.int32)
        yield {"MESSAGE": message, "ok": ok}
        assert_on_device(ok, message)


def dot_precision(like: Tensor) -> str:
    """fp32 GEMMs follow torch's own TF32 setting."""
    tf32 = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 and not target_of(like.device).is_amd else "ieee"


def named_strides(tensor: Tensor | None, *names: str) -> Arguments:
    """The strides of ``tensor`` under these names, or zeros if there is no tensor."""
    return dict.fromkeys(names, 0) if tensor is None else dict(zip(names, tensor.stride(), strict=True))


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def at_most(size: int, limit: int) -> int:
    """1 if ``size <= limit``, and otherwise 0. Where that is not known yet, it is a symbol, and adds no guard.

    As a factor of two grids, it lets one compiled graph choose between kernels: an empty grid launches nothing.
    """
    if type(size) is int:
        return int(size <= limit)
    if statically_known_true(size <= limit) or statically_known_true(size > limit):
        return int(statically_known_true(size <= limit))
    return torch.sym_min(torch.sym_max(limit + 1 - size, 0), 1)


def above(size: int, limit: int) -> int:
    """``1 - at_most(size, limit)``, as a shorter expression."""
    return at_most(-size, -limit - 1)


def size_hint(size: int, unknown: int) -> int:
    """A value of ``size`` to choose tiles by: itself, or if it is symbolic its known bound, up to ``unknown``.

    It ignores the first call's value, because one graph serves every size, and small tiles cost a large call more than
    large tiles cost a small one.
    """
    if isinstance(size, int) or is_concrete_int(size):
        return int(size)
    powers = (2**exponent for exponent in range(unknown.bit_length()))
    return next((bound for bound in powers if statically_known_true(size <= bound)), unknown)
