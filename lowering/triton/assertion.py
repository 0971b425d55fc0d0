"""A check of values that a kernel makes as it reads them, with no launch of its own where that is possible."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.triton.launch import Arguments
from ep_ops.lowering.values import assert_on_device


@triton.jit
def require(holds, ok, MESSAGE: tl.constexpr):
    if ok is None:
        tl.device_assert(holds, MESSAGE)
    else:
        tl.store(ok, holds.to(tl.int32))


class Assertion:
    """Launch the kernel that calls :func:`require` with ``ok`` and ``options``, then call :meth:`finish`.

    Where Triton would compile the assertion away, the kernel writes to ``ok``, and torch asserts that.
    """

    def __init__(self, like: Tensor, message: str) -> None:
        eager = compat.get_proxy_mode() is None
        inside = not torch.version.hip if eager else compat.inductor_compiles_assertions()
        self.ok = None if inside else like.new_empty(1, dtype=torch.int32)
        self.message = message
        self.options: Arguments = {"MESSAGE": message}
        if inside and eager:
            self.options |= {"debug": True, "sanitize_overflow": False}

    def finish(self) -> None:
        if self.ok is not None:
            assert_on_device(self.ok, self.message)
