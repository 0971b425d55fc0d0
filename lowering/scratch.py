"""Device memory for the descriptors that a Triton kernel builds as it starts.

Triton asks an allocator that is set for each thread, and raises if there is none. Inductor sets one only on a kernel's
first launch, so a compiled model would fail on any other thread. This module puts torch's allocator in that error's
place. An allocator that the user has set stays in place, and is used.
"""

import functools

import torch


@functools.cache
def provide() -> bool:
    """Install the fallback. False if this Triton has no place for it, and kernels must do without descriptors."""
    try:
        from triton.runtime._allocation import NullAllocator
    except ImportError:
        return False
    NullAllocator.__call__ = _allocate
    return True


def _allocate(self: object, size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")  # aligned to 512 bytes, on the launch's own stream
