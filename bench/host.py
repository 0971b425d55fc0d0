"""``python -m bench.host``: the host's time for an eager layer on one token. It needs no GPU, and launches nothing."""

import contextlib
import time
import timeit
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from triton.compiler.compiler import CompiledKernel

import ep_ops
from bench.workloads import ours
from ep_ops.lowering.target import KNOWN
from ep_ops.lowering.triton import repeat
from ep_ops.testing._fake_gpu import pretend, stub_driver


def one_token() -> Callable[[], object]:
    """Top 8 of 128 experts, on CPU tensors that stand in for a GPU's."""
    x, w_in, w_out = (
        torch.empty(shape, dtype=torch.bfloat16) for shape in ((1, 256), (128, 256, 256), (128, 256, 128))
    )
    ids, weights = torch.randint(128, (1, 8)), torch.rand(1, 8)
    return lambda: ours(ids, x, weights, w_in, w_out)


@contextlib.contextmanager
def stand_in_driver(note: Callable[..., object] = lambda name, *args: name) -> Iterator[list[object]]:
    """Triton works as on an H100, but launches nothing. The list gets ``note(name, *args)`` of each launch."""
    launches: list[object] = []

    def start(kernel: CompiledKernel) -> Callable[..., None]:
        return lambda *args: launches.append(note(kernel.name, *args))

    with (
        pretend(KNOWN["sm_90"]),
        stub_driver(KNOWN["sm_90"]),
        mock.patch.multiple(CompiledKernel, _init_handles=lambda kernel: None, run=property(start)),
        mock.patch.object(torch, "_assert_async", lambda *args: launches.append("_assert_async")),
        ep_ops.backend("triton"),
        torch.no_grad(),
    ):
        try:
            yield launches
        finally:
            repeat.forget()


def main() -> None:
    torch.set_num_threads(1)
    run = one_token()
    with stand_in_driver() as launches:
        run()
        count = len(launches)
        seconds = min(timeit.repeat(run, timer=time.process_time, number=500, repeat=15)) / 500
    print(f"{count} launches, {1e6 * seconds:.0f} us of host time without the driver's")


if __name__ == "__main__":
    main()
