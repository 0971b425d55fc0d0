"""Lets timings overrule the tile rules. Nothing here acts outside :func:`sweep` and :func:`using`.

A *site* names one GEMM of an op, such as ``"gemm activate 128x2048x4096"``.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ep_ops.lowering.triton.tiles import Tile, alternatives

Timer = Callable[[Callable[[], object]], float]
Timings = dict[str, dict[Tile, float]]  # by site; the rule's tile comes first

_winners: contextvars.ContextVar[dict[str, Tile] | None] = contextvars.ContextVar("winners", default=None)
_sweep: contextvars.ContextVar[tuple[Timer, Timings] | None] = contextvars.ContextVar("sweep", default=None)


def can_time(device: torch.device) -> bool:
    """Whether ``device`` is a GPU, and results may depend on timings."""
    return device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()


def gpu_timer(run: Callable[[], object]) -> float:
    """Median milliseconds on the current GPU, with a cold L2 cache."""
    from triton.testing import do_bench

    return float(do_bench(run, warmup=5, rep=25, return_mode="median"))


@contextlib.contextmanager
def _holding(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def using(winners: dict[str, Tile]) -> contextlib.AbstractContextManager[None]:
    """Launch each site of ``winners`` with its tile."""
    return _holding(_winners, winners)


def winner(site: str) -> Tile | None:
    return (_winners.get() or {}).get(site)


def sweep(run: Callable[[], object], timer: Timer) -> Timings:
    """Call ``run`` once, and time the alternatives of each GEMM that it launches on this thread."""
    timings: Timings = {}
    with _holding(_sweep, (timer, timings)):
        run()
    return timings


def offer(site: str, like: Tensor, tile: Tile, run: Callable[[Tile], None]) -> None:
    """A launcher offers its GEMM for timing. ``run`` must be safe to repeat."""
    state = _sweep.get()
    if state is None or site in state[1]:
        return
    timer, timings = state
    timings[site] = {}
    for candidate in alternatives(like, tile):
        with contextlib.suppress(OutOfResources):  # only the compiler knows a tile's exact shared memory
            timings[site][candidate] = timer(functools.partial(run, candidate))


def fastest(timings: Timings) -> dict[str, Tile]:
    """Each site's best tile."""
    return {site: min(times, key=times.__getitem__) for site, times in timings.items() if times}
