"""Calls the compiled kernels. ``csrc/entry.h`` is the other side."""

import ctypes
import enum
import functools
import pathlib
import struct
import sys
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ep_ops.lowering.cpu import build
from ep_ops.lowering.registry import Signature

Argument = Tensor | int | float | torch.dtype | bytes | None  # bytes are the result of ``fields``

# The fields of `Torch` in csrc/runtime.h.
_TORCH_FUNCTIONS = (
    "torch_parallel_for",
    "torch_get_num_threads",
    "aoti_torch_create_tensor_from_blob",
    "aoti_torch_delete_tensor_object",
    "aoti_torch_cpu_mm_out",
    "aoti_torch_dtype_bfloat16",
    "aoti_torch_device_type_cpu",
)
_DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3, torch.int32: 4, torch.int64: 5}
_DTYPES |= {torch.uint8: 6, torch.int8: 7}
_OTHER_DTYPE = 8
_ONLY_COPY = ("gather", "peer_get")  # only these kernels take such a dtype
_ADDRESS, _LAYOUT, _INTEGER, _NUMBER = map(struct.Struct, ("Q", "8q", "q", "d"))
_ABSENT = bytes(_ADDRESS.size + _LAYOUT.size)


class Status(enum.IntEnum):
    OK = 0
    BAD_INDEX = 1
    NO_MEMORY = 2
    TORCH_FAILED = 3
    BAD_CALL = 4


def torch_functions() -> "ctypes.Array[ctypes.c_void_p]":
    name = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}.get(sys.platform, "libtorch_cpu.so")
    try:
        own = ctypes.CDLL(str(pathlib.Path(torch.__file__).with_name("lib") / name))
        addresses = [ctypes.cast(getattr(own, function), ctypes.c_void_p) for function in _TORCH_FUNCTIONS]
    except (OSError, AttributeError) as error:
        raise build.BuildError(f"this torch lacks the C interface that they call ({error})") from None
    return (ctypes.c_void_p * len(addresses))(*addresses)


def load(source: pathlib.Path, isa_flags: Sequence[str]) -> ctypes.CDLL:
    """The library of ``source``, bound to this process's torch."""
    functions, library = torch_functions(), build.load(source, isa_flags)
    library.bind_torch(functions)
    return library


@functools.cache
def kernels() -> ctypes.CDLL:
    return load(build.SOURCES / "kernels.cpp", build.ISA_FLAGS[build.host_isa()])


@functools.cache
def obstacle() -> str | None:
    """Why the kernels cannot run in this process, if they cannot. The first call compiles them, or warns."""
    try:
        kernels()
    except build.BuildError as error:
        warnings.warn(f"ep_ops runs its slow reference kernels in place of its CPU kernels: {error}.", stacklevel=2)
        return f"the CPU kernels are missing: {error}"
    return None


def computes_in(signature: Signature) -> str | None:
    """Refuses the floating dtypes that the C++ cannot compute in. A kernel that only copies takes any dtype."""
    others = [d for d in signature.dtypes if (d.is_floating_point or d.is_complex) and d not in _DTYPES]
    return f"only the reference computes in {str(others[0]).removeprefix('torch.')}" if others else None


def call(name: str, *arguments: Argument, explain: Callable[[], object] | None = None) -> None:
    """Run a kernel on the fields of its struct, in order. None is an absent tensor.

    If the kernel refuses an index, ``explain`` checks the same values in Python, and raises the error that names it.
    """
    status = run(getattr(kernels(), name), arguments)
    if not status:
        return
    if status == Status.BAD_INDEX:
        if explain is not None:
            explain()
        raise ValueError(f"The plan's tensors do not fit each other or the operands of {name}. Use it as it was made.")
    if status == Status.NO_MEMORY:
        raise torch.OutOfMemoryError(f"There is not enough memory for the temporary buffers of ep_ops.{name}.")
    raise RuntimeError(f"The CPU kernel of ep_ops.{name} failed with {Status(status).name}.")


def run(kernel: Callable[..., int], arguments: Sequence[Argument]) -> int:
    """The :class:`Status` of one call."""
    packed = fields(arguments, kernel.__name__)
    return kernel(packed, len(packed))


def fields(arguments: Sequence[Argument], kernel: str = "") -> bytes:
    """``arguments`` as consecutive fields of a C++ struct. It is one flat loop, because it dominates a small call."""
    parts = []
    for argument in arguments:
        if argument is None:
            parts.append(_ABSENT)
        elif type(argument) is bytes:
            parts.append(argument)
        elif type(argument) is bool or type(argument) is int:  # first, since isinstance(_, Tensor) is slow to fail
            parts.append(_INTEGER.pack(argument))
        elif type(argument) is torch.dtype:
            parts.append(_INTEGER.pack(_DTYPES[argument]))
        elif isinstance(argument, Tensor):
            parts.append(_ADDRESS.pack(argument.data_ptr()))
            parts.append(_layout(argument.dtype, argument.shape, argument.stride(), kernel))
        else:
            parts.append((_NUMBER if isinstance(argument, float) else _INTEGER).pack(argument))
    return b"".join(parts)


@functools.lru_cache(maxsize=1024)
def _layout(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], kernel: str) -> bytes:
    """The fields of ``Tensor`` in ``csrc/tensor.h`` that follow its address."""
    if dtype not in _DTYPES and kernel not in _ONLY_COPY:
        raise ValueError(f"The CPU kernel of ep_ops.{kernel} takes no {dtype}.")
    ones = (1,) * (3 - len(shape))
    return _LAYOUT.pack(_DTYPES.get(dtype, _OTHER_DTYPE), dtype.itemsize, *shape, *ones, *strides, *ones)
