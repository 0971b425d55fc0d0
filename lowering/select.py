"""The one place that picks a kernel: for eager calls, for the Inductor lowering and for the transports."""

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering import target
from ep_ops.lowering.cpu import build
from ep_ops.lowering.registry import Call, Kernel, Signature, Test
from ep_ops.lowering.target import Method
from ep_ops.meta.rules import Rule


class Backend(NamedTuple):
    """The package ``ep_ops.lowering.<name>``, which lists its ``KERNELS``. It is imported only once it can run."""

    obstacle: Test  # why it cannot run on this device
    detail: Callable[[Signature], str] = lambda _: ""  # for ``explain``


def _triton_obstacle(call: Signature) -> str | None:
    if call.gpu is None:
        hint = "; on CPU, ep_ops.testing.interpret() runs them" * (call.device.type == "cpu")
        return f"the Triton kernels need a CUDA or ROCm device, and the tensors are on {call.device.type}{hint}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not call.gpu.is_amd and call.gpu.capability < 80:
        return f"the Triton kernels need sm_80 or newer, and this GPU is {call.gpu.name}"
    return None


# "auto" takes the first that can run.
BACKENDS = {
    "cpu": Backend(
        lambda call: None if call.device.type == "cpu" else f"the tensors are on {call.device}",
        lambda call: f"; C++ compiled for {build.host_isa()}",
    ),
    "triton": Backend(_triton_obstacle),
    "reference": Backend(lambda call: None),
}


class Choice(NamedTuple):
    """One row of ``explain``. For the outcome of a fusion, ``backend`` is "fused" or "unfused", with no kernel."""

    op: str
    backend: str
    reason: str
    kernel: Any  # a Kernel, or for an exchange its transport


_HAVE_DTYPE = (Tensor, torch.dtype)
_observers: list[tuple[Callable[[Choice], None], bool]] = []


@contextlib.contextmanager
def observe(observer: Callable[[Choice], None], *, fusions: bool = False) -> Iterator[None]:
    """Call ``observer`` with every choice made inside the block, on any thread.

    With ``fusions``, also with each outcome of fusing a user's code, which has no kernel.
    """
    _observers.append((observer, fusions))
    try:
        yield
    finally:
        _observers.remove((observer, fusions))


def announce(choice: Choice) -> Choice:
    for observer, fusions in _observers:
        if fusions or choice.kernel is not None:
            observer(choice)
    return choice


def select(op: str, args: Sequence[Any], call: Call) -> Choice:
    """Pick the kernel of ``op`` for ``args``, which start with a tensor. ``call`` has the backend and the formats."""
    dtypes = [getattr(arg, "dtype", arg) for arg in args if arg is not None and isinstance(arg, _HAVE_DTYPE)]
    device = args[0].device
    kinds = frozenset(dtypes), call.formats, call.activation, call.packed
    choice = _choose(op, call.backend, device, target.query(device), *kinds)
    return announce(choice) if _observers else choice


def announce_fusion(what: str, outcome: str, reason: str) -> None:
    if _observers:
        announce(Choice(what, outcome, reason, None))


def run(op: str, *operands: object, backend: str) -> Any:
    """Run ``op``'s kernel now, without the dispatcher."""
    return _checked(op, select(op, operands, Call(operands, backend)).kernel, *operands)


def _checked(op: str, kernel: Kernel, *operands: object, **options: int) -> object:
    _rule(op).check([operand for operand in operands if isinstance(operand, Tensor)])
    return kernel.run(*operands, **options)


@functools.cache
def _rule(op: str) -> Rule:
    """A rule that checks only the operands' device and memory. Their shapes are right: a transport makes them."""
    return Rule(op, [f"operand {index}" for index in range(4)])


def only(backend: str, op: str, reason: str) -> Callable[..., object]:
    """A kernel that no other backend has, whatever the override says."""
    (kernel,) = kernels(backend, op)
    return functools.partial(_checked, op, announce(Choice(op, backend, reason, kernel)).kernel)


def kernels(backend: str, op: str) -> list[Kernel]:
    return [kernel for kernel in importlib.import_module(f"ep_ops.lowering.{backend}").KERNELS if kernel.op == op]


@functools.cache
def _choose(op: str, override: str, *signature: Any) -> Choice:
    call = Signature(*signature)
    backend, reason = _backend_for(call, override)
    refusals = []
    for kernel in kernels(backend, op):
        if (refusal := kernel.refusal(call)) is None:
            return Choice(op, backend, reason + BACKENDS[backend].detail(call) + _method(op, backend, call), kernel)
        refusals.append(refusal)
    # The kernel that came nearest knows the real obstacle.
    _, reason = max(refusals, default=(0, f"plain PyTorch serves this op on the {backend} backend too"))
    if refusals and call.device.type != "cpu":
        warnings.warn(f"ep_ops: {op} runs its slow reference kernel: {reason}.", stacklevel=2)
    (kernel,) = kernels("reference", op)
    return Choice(op, "reference", reason + _method(op, "reference", call), kernel)


def _backend_for(call: Signature, override: str) -> tuple[str, str]:
    if override != "auto":
        if obstacle := BACKENDS[override].obstacle(call):
            raise ValueError(f"The backend is set to {override!r}, but {obstacle}. Use 'auto' or 'reference'.")
        return override, f"the backend is set to {override!r}"
    backend = next(name for name, each in BACKENDS.items() if each.obstacle(call) is None)
    if backend == "reference":
        obstacle = _triton_obstacle(call)
        warnings.warn(f"ep_ops runs its slow reference kernels on {call.device}: {obstacle}.", stacklevel=2)
        return backend, str(obstacle)
    where = "the CPU" if backend == "cpu" else call.device.type if call.gpu is None else f"a GPU, {call.gpu.name}"
    return backend, f"the tensors are on {where}"


def _method(op: str, backend: str, call: Signature) -> str:
    """How the quantized values are multiplied. It warns if a GPU misses its FP8 matrix instructions."""
    if call.packed:
        return f"; the weights are packed, as {' and '.join(dict.fromkeys(fmt.element for fmt in call.packed))}"
    gpu, settled = call.gpu, [[target.settled(fmt, call.gpu) for fmt in formats] for formats in call.formats]
    names = " and ".join(dict.fromkeys(fmt.element for formats in settled for fmt in formats))
    gemms = [formats for formats in settled if len(formats) == 2]
    if not gemms:
        return f"; the values are {names}" if names else ""
    if backend != "triton" or gpu is None:
        return f"; the quantized {names} values are multiplied in higher precision, fp32"
    slow = "so the quantized values are multiplied in higher precision"
    words = {
        Method.SCALED: f"{names} on the FP8 scaled dot",
        Method.NATIVE: f"{names} on FP8 matrix instructions, promoted to fp32 at each block",
        Method.WIDENED: f"{gpu.name} cannot multiply {names}, {slow}, fp16",
        Method.DEQUANTIZED: f"an operand's blocks do not run along the inner dimension in multiples of 32, {slow}",
    }
    used = dict.fromkeys(target.method(a, b, gpu) for a, b in gemms)
    how = "; ".join(words[method] for method in used)
    narrow = any(target.method(a, b, gpu) is Method.NATIVE and target.inner_step(a, b) == 32 for a, b in gemms)
    if narrow:
        how += f"; {gpu.name} cannot apply scales of 32 elements itself, so each instruction waits. Use 'blockwise'"
    if narrow or Method.WIDENED in used or Method.DEQUANTIZED in used:
        warnings.warn(f"ep_ops: {op} gains no speed from FP8: {how}.", stacklevel=2)
    return f"; {how}"
