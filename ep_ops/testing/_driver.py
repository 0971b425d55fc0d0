"""A Triton driver for a GPU that is not there: enough to specialize and compile a launch, not to run it."""

from contextlib import AbstractContextManager
from typing import Any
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


def stub_driver(target: Target) -> AbstractContextManager[Any]:
    """Make Triton believe that ``target`` is the current device."""
    return mock.patch.object(triton.runtime.driver, "_active", _StubDriver(target))
