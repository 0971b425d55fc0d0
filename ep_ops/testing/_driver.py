"""A Triton driver for a GPU that is not there: enough to specialize and compile a launch, not to run it."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from ep_ops.lowering.target import Target


class _StubDriver:
    def __init__(self, target: Target) -> None:
        self._target = target

    def get_current_target(self) -> GPUTarget:
        if self._target.is_amd:
            return GPUTarget("hip", self._target.name, 64)
        return GPUTarget("cuda", self._target.capability, 32)

    def get_current_device(self) -> str:
        return self._target.name  # Triton keys its compiled kernels by this, so targets stay apart

    def get_current_stream(self, device: object = None) -> int:
        return 0


@contextlib.contextmanager
def stub_driver(target: Target) -> Iterator[None]:
    """Make Triton believe that ``target`` is the current device."""
    _forget_the_device()
    try:
        with mock.patch.object(triton.runtime.driver, "_active", _StubDriver(target)):
            yield
    finally:
        _forget_the_device()


def _forget_the_device() -> None:
    """Inductor asks each of these once a process. Left alone, a pretended GPU would key and tune real compiles."""
    from torch._inductor import codecache, utils
    from torch._inductor.runtime.hints import DeviceProperties
    from torch.utils._triton import triton_backend, triton_hash_with_backend

    for question in (
        codecache.CacheBase.get_system,
        DeviceProperties.create,
        triton_backend,
        triton_hash_with_backend,
        utils.get_max_num_sms,
        utils.is_big_gpu,
    ):
        if hasattr(question, "cache_clear"):
            question.cache_clear()
