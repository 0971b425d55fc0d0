"""What a CPU can do at best: multiply-adds from registers, and a read of memory. They race beside the contenders."""

import ctypes
import functools
import pathlib
from collections.abc import Callable

import torch

from ep_ops.lowering.cpu import build, library


@functools.cache
def _library() -> ctypes.CDLL:
    return library.load(pathlib.Path(__file__).with_suffix(".cpp"), build.ISA_FLAGS[build.host_isa()])


def multiply_adds(flops: float, dtype: torch.dtype) -> Callable[[], object]:
    """A call that makes ``flops`` operations on registers: in bf16 if that is ``dtype`` and it can, or else in fp32."""
    out = torch.empty(2)

    def run(steps: int) -> None:
        assert library.run(_library().multiply_adds, (steps, dtype == torch.bfloat16, out)) == library.Status.OK

    run(1)
    return functools.partial(run, max(round(flops / out[1].item()), 1))


def reads(size: int) -> list[Callable[[], object]]:
    """Calls that each read the same ``size`` bytes in a way of their own. Which is fastest depends on the processor."""
    pieces = 8 * torch.get_num_threads()
    memory = torch.ones(pieces, max(size // (pieces * 512), 1) * 128, dtype=torch.int32)
    sums = torch.empty(pieces, dtype=torch.int32)

    def run(streams: int, ahead: int) -> None:
        library.run(_library().read_memory, (memory.view(pieces, streams, -1), ahead, sums))

    calls: list[Callable[[], object]] = []
    for streams, ahead in ((4, 0), (4, 2048), (8, 0), (8, 2048)):
        run(streams, ahead)
        assert sums.sum() == memory.numel()
        calls.append(functools.partial(run, streams, ahead))
    return calls
