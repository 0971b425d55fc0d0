"""Makes a kernel's memory mistakes visible under the interpreter: poison for what is unwritten, and bounds checks."""

import contextlib
import dataclasses
import pathlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ep_ops.lowering import select
from ep_ops.lowering.torch_private.compat import Args, Kwargs, Params

_LARGEST_POISONED = 2**28  # bytes. Poisoning commits memory, and a test of 64-bit offsets touches only a few pages
_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)


def _poisoned(tensor: Tensor) -> Tensor:
    """NaN, or an integer that is out of bounds as an index."""
    if type(tensor) is Tensor and tensor.is_cpu and tensor.numel() * tensor.element_size() <= _LARGEST_POISONED:
        if tensor.is_floating_point():
            tensor.fill_(torch.nan)
        else:
            tensor.untyped_storage().fill_(1 if tensor.dtype == torch.bool else 0x3F)  # type: ignore[attr-defined]
    return tensor


class PoisonedAllocations(TorchFunctionMode):
    """Poisons what ``torch.empty`` and its kin return. Ops get this anyway; a launcher called directly does not."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        return _poisoned(result) if func in _ALLOCATORS and isinstance(result, Tensor) else result


class _Bounds:
    """The addresses that the running launch may touch."""

    def __init__(self, arguments: Iterable[object]) -> None:
        self.ranges = [_extent(tensor) for tensor in arguments if isinstance(tensor, Tensor) and tensor.numel()]
        self._arguments = len(self.ranges)

    def allow_mappings(self, addresses: np.ndarray) -> None:
        """A raw pointer comes with no size, so the bounds are those of the memory mapping that it points into."""
        known = self.ranges[self._arguments :]
        wanted = {a for a in addresses.ravel().tolist() if not any(low <= a < high for low, high in known)}
        for line in pathlib.Path("/proc/self/maps").read_text().splitlines() if wanted else ():
            low, high = (int(bound, 16) for bound in line.partition(" ")[0].split("-"))
            if any(low <= address < high for address in wanted):
                self.ranges.append((low, high))

    def check(self, access: str, pointers: TensorHandle, mask: TensorHandle) -> None:
        addresses = pointers.data[np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)]
        if not addresses.size:
            return
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        first, last = int(addresses.min()), int(addresses.max())
        if any(low <= first and last + size <= high for low, high in self.ranges):
            return
        inside = np.zeros(addresses.shape, bool)
        for low, high in self.ranges[self._arguments :]:  # one access may span several peers, but not two arguments
            inside |= (addresses >= low) & (addresses <= high - size)
        if not inside.all():
            raise IndexError(f"a {access} is out of bounds: its elements do not all lie in one of the kernel's tensors")


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _garbage(pointers: tl.tensor) -> tl.tensor:
    """What a masked load with no ``other`` gives. The interpreter's zeros would hide a use of it."""
    scalar = pointers.dtype.element_ty
    dtype = interpreter._get_np_dtype(scalar)
    byte = 0x80 if scalar == tl.float8e4b8 else 0xFF if scalar.is_floating() else 1 if scalar == tl.int1 else 0x3F
    value = np.frombuffer(bytes([byte]) * dtype.itemsize, dtype)[0]
    return tl.tensor(TensorHandle(np.array([value]), scalar), scalar)


@contextlib.contextmanager
def guarded_memory() -> Iterator[None]:
    """Patch the interpreter, the ops and Inductor's allocator for the length of the block."""
    bounds = _Bounds(())
    plain_load, plain_store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    plain_cast = InterpreterBuilder.create_int_to_ptr
    plain_language_load = interpreter.interpreter_semantic.load
    guards = pkgutil.resolve_name("torch._C._dynamo:guards")
    plain_empty = guards._empty_strided_cpu

    def begin(executor: object, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        nonlocal bounds
        bounds = _Bounds((*args, *kwargs.values()))
        return args, kwargs  # they are on the host already

    def language_load(pointers: tl.tensor, mask: tl.tensor | None, other: tl.tensor | None, *rest: object) -> tl.tensor:
        if mask is not None and other is None:
            other = _garbage(pointers)
        return plain_language_load(pointers, mask, other, *rest)

    def load(builder: object, pointers: TensorHandle, mask: TensorHandle, *rest: object, **options: object) -> object:
        bounds.check("load", pointers, mask)
        return plain_load(builder, pointers, mask, *rest, **options)

    def store(builder: object, pointers: TensorHandle, values: object, mask: TensorHandle, *rest: object) -> object:
        bounds.check("store", pointers, mask)
        return plain_store(builder, pointers, values, mask, *rest)

    def to_pointer(builder: object, addresses: TensorHandle, to: tl.dtype) -> TensorHandle:
        bounds.allow_mappings(addresses.data)
        return plain_cast(builder, addresses, to)

    with (
        mock.patch.multiple(interpreter.GridExecutor, _init_args_hst=begin, _restore_args_dev=lambda *args: None),
        mock.patch.multiple(
            InterpreterBuilder, create_masked_load=load, create_masked_store=store, create_int_to_ptr=to_pointer
        ),
        mock.patch.object(interpreter.interpreter_semantic, "load", language_load),
        mock.patch.object(select, "select", _poisoning_kernels(select.select)),
        mock.patch.object(guards, "_empty_strided_cpu", lambda *args: _poisoned(plain_empty(*args))),
    ):
        yield


def _poisoning_kernels(plain_select: Callable[Params, select.Choice]) -> Callable[Params, select.Choice]:
    def select_poisoned(*args: Params.args, **options: Params.kwargs) -> select.Choice:
        choice = plain_select(*args, **options)

        def run(*operands: object) -> object:
            with PoisonedAllocations():
                return choice.kernel.run(*operands)

        return choice._replace(kernel=dataclasses.replace(choice.kernel, run=run))

    return select_poisoned
