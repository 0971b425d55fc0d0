"""Times launches against each other on a GPU."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from triton.errors import TritonError

Run = Callable[[], object]
Timer = Callable[[Sequence[Run]], Sequence[float]]  # milliseconds for each; infinity is one that does not build

_LEAST_SAMPLES = 10
_SECONDS_EACH = 0.025  # short kernels get as many more samples as fit in this
_FLUSHED_BYTES = 256 << 20  # several times any L2 cache


def gpu_timer(runs: Sequence[Run]) -> list[float]:
    """Median milliseconds on the current GPU, with a cold L2 cache.

    The runs take turns. A GPU's clock falls as it warms up, which would otherwise favour those that come first.
    """
    built = [run for run in runs if _builds(run)]
    torch.cuda.synchronize()
    started = time.perf_counter()
    _samples(built, rounds=1)
    rounds = int(_SECONDS_EACH * len(built) / (time.perf_counter() - started))
    samples = _samples(built, max(rounds, _LEAST_SAMPLES))
    return [statistics.median(samples[run]) if run in samples else math.inf for run in runs]


def _builds(run: Run) -> bool:
    try:
        run()
    except (TritonError, RuntimeError):  # only the compiler knows whether a tile fits, and its passes can fail
        return False
    return True


def _samples(runs: Sequence[Run], rounds: int) -> dict[Run, list[float]]:
    """The host waits only at the end, so that it stays ahead of the GPU and its own time does not count."""
    flushed = torch.empty(_FLUSHED_BYTES, dtype=torch.uint8, device="cuda")
    events: dict[Run, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {run: [] for run in runs}
    for _ in range(rounds):
        for run in runs:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flushed.zero_()
            start.record()
            run()
            end.record()
            events[run].append((start, end))
    torch.cuda.synchronize()
    return {run: [start.elapsed_time(end) for start, end in pairs] for run, pairs in events.items()}
