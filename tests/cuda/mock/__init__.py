"""A mock of CUDA's driver and runtime, cuBLAS and NCCL, under which torch's CUDA build runs with no GPU.

torch, Inductor, Triton's launcher, the caching allocator, CUDA graphs and ``ProcessGroupNCCL`` are then the real ones.
The mock is an H100 that refuses what NVIDIA's documentation says a real one refuses. **It runs no kernel, so it proves
nothing about values or speed.** Only copies and NCCL's all-to-all move bytes. cuDNN is not mocked.

``python -m tests.cuda.mock COMMAND...`` runs a command and its children under it, by ``LD_PRELOAD``, so the environment
is left as it is. ``CUDA_VISIBLE_DEVICES`` sets the number of GPUs, which is one by default. With
``MOCK_CUDA_ZEROS=1`` the host reads zeros from the device, instead of what an earlier tensor left there.
"""

import contextlib
import ctypes
import dataclasses
import functools
import json
import os

FOLDER = "MOCK_CUDA_FOLDER"  # the variable that names where ranks leave NCCL's messages


def is_loaded():
    return FOLDER in os.environ


@functools.cache
def library():
    mock = ctypes.CDLL("libcuda.so.1")
    mock.mockEndLog.restype, mock.mockHostAddress.restype = ctypes.c_char_p, ctypes.c_void_p
    mock.mockHostAddress.argtypes = [ctypes.c_void_p]
    return mock


@dataclasses.dataclass(frozen=True)
class Call:
    kind: str  # "kernel" (of a loaded module, as Triton's are), "aten", "nccl", "copy", "graph" or "wait" (of the host)
    name: str
    device: int
    stream: int
    captured: bool
    clock: dict[str, int]  # for each stream, how many of its calls have ended when this one has
    grid: list[int] = ()
    room: list[int] = ()  # for each parameter, the bytes from it to the end of its allocation, or -1
    group: str = ""
    sent: list[int] = ()  # bytes, by peer
    received: list[int] = ()

    def follows(self, other):
        """Whether streams and events keep this call from starting before ``other`` has ended."""
        key = str(other.stream)
        return self is not other and self.clock.get(key, 0) >= other.clock[key]


@contextlib.contextmanager
def log():
    """A list that, after the block, holds the calls of all threads in it."""
    calls = []
    library().mockStartLog()
    try:
        yield calls
    finally:
        calls += [Call(**json.loads(line)) for line in library().mockEndLog().splitlines()]


def names(calls, kind):
    return [call.name for call in calls if call.kind == kind]
