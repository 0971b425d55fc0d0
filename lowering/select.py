"""The one place that picks an op's kernel, for eager calls and for the Inductor lowering alike.

A backend is a package (``triton``, ``cpu``, ``reference``) that exports its kernels under their ops' names.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ep_ops.lowering import fp8_hardware, target
from ep_ops.lowering.cpu import build, library
from ep_ops.lowering.inlining import Kernel

BACKENDS = ("triton", "cpu", "reference")


@dataclasses.dataclass(frozen=True)
class Choice:
    op: str
    backend: str
    reason: str
    kernel: Kernel


_observers: list[Callable[[Choice], None]] = []


@contextlib.contextmanager
def observe(observer: Callable[[Choice], None]) -> Iterator[None]:
    """Call ``observer`` with every choice made inside the block, on any thread."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def select(op: str, args: Sequence[Any], override: str) -> Choice:
    """Pick the kernel of ``op`` for ``args``. ``override`` is a backend's name, or ``"auto"``."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    dtypes = frozenset([tensor.dtype for tensor in tensors])
    results = frozenset([arg for arg in args if type(arg) is torch.dtype])
    choice = _choose(op, tensors[0].device, dtypes, results, override, target.pretended())
    if op.startswith("fp8_"):
        casts = next(arg for arg in args if isinstance(arg, str))
        choice = _with_fp8_method(choice, casts, fp8_hardware.gpu_of(tensors[0].device), target.pretended() is None)
    for observer in _observers:
        observer(choice)
    return choice


def run(op: str, *args: Any) -> Any:
    """Run ``op`` now. Its last argument is the backend override."""
    *operands, override = args
    return select(op, operands, override).kernel(*operands)


@functools.cache
def _choose(
    op: str,
    device: torch.device,
    dtypes: frozenset[torch.dtype],
    results: frozenset[torch.dtype],
    override: str,
    pretended: target.Target | None,
) -> Choice:
    if override == "auto":
        backend, reason = _default_backend(device)
    else:
        _check_override(override, device, pretended)
        backend, reason = override, f"the backend is set to {override!r}"
    if torch.float64 in dtypes and backend != "reference":
        if device.type == "cuda":
            warnings.warn(f"ep_ops: {op} runs its slow reference kernel, because an input is float64.", stacklevel=2)
        backend, reason = "reference", "only the reference computes in float64"
    if backend == "cpu" and (dtype := library.unsupported_dtype(op, dtypes | results)):
        backend, reason = "reference", f"only the reference computes in {str(dtype).removeprefix('torch.')}"
    elif backend == "cpu" and (obstacle := library.obstacle()):
        backend, reason = "reference", obstacle
    elif backend == "cpu":
        reason += f"; C++ compiled for {build.host_isa()}"
    kernel = getattr(importlib.import_module(f"ep_ops.lowering.{backend}"), op, None)
    if kernel is None:
        kernel = getattr(importlib.import_module("ep_ops.lowering.reference"), op)
        backend, reason = "reference", f"plain PyTorch serves this op on the {backend} backend too"
    return Choice(op, backend, reason, kernel)


@functools.cache
def _with_fp8_method(choice: Choice, casts: str, gpu: target.Target | None, real: bool) -> Choice:
    """``choice``, with a reason that also says how its quantized values are multiplied."""
    method, emulated = fp8_hardware.describe(choice.op, casts, choice.backend, gpu)
    if emulated and real and choice.backend == "triton":
        warnings.warn(f"ep_ops: {choice.op} gains no speed from FP8: {method}.", stacklevel=2)
    return dataclasses.replace(choice, reason=f"{choice.reason}; {method}")


def _default_backend(device: torch.device) -> tuple[str, str]:
    if device.type == "cpu":
        return "cpu", "the tensors are on the CPU"
    obstacle = _triton_obstacle(device)
    if obstacle is None:
        return "triton", f"the tensors are on a GPU, {target.target_of(device).name}"
    warnings.warn(f"ep_ops runs its slow reference kernels on {device}: {obstacle}.", stacklevel=2)
    return "reference", obstacle


def _triton_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the Triton kernels need a CUDA or ROCm device, and the tensors are on {device.type}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    gpu = target.target_of(device)
    if not gpu.is_amd and gpu.capability < 80:
        return f"the Triton kernels need sm_80 or newer, and this GPU is {gpu.name}"
    return None


def _check_override(backend: str, device: torch.device, pretended: target.Target | None) -> None:
    if backend == "cpu" and device.type != "cpu":
        raise ValueError(f"The backend is set to 'cpu', but the tensors are on {device}. Use 'triton' or 'reference'.")
    if backend == "triton" and pretended is None and (obstacle := _triton_obstacle(device)):
        raise ValueError(
            f"The backend is set to 'triton', but {obstacle}. On CPU, ep_ops.testing.interpret() runs these kernels."
        )
