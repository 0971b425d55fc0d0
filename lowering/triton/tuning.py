"""Times a GEMM's candidates, and lets the winners, or the table shipped for a GPU, overrule the heuristics."""

import contextlib
import contextvars
import dataclasses
import functools
import json
import math
import pathlib
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor
from triton.errors import TritonError

from ep_ops.lowering.target import Target
from ep_ops.lowering.triton.heuristics import candidates, default_config
from ep_ops.lowering.triton.heuristics.config import GemmConfig, GemmDesc
from ep_ops.lowering.triton.launch import holding

Result = TypeVar("Result")
Run = Callable[[], object]
Timer = Callable[[Sequence[Run]], Sequence[float]]  # milliseconds for each; infinity is one that does not build
# Both are keyed by the text of a GemmDesc.
Table = dict[str, GemmConfig]
Timings = dict[str, dict[GemmConfig, float]]  # the default comes first, and infinity marks one that did not build

TABLES = pathlib.Path(__file__).with_name("tables")

_LEAST_SAMPLES = 10
_SECONDS_EACH = 0.025  # short kernels get as many more samples as fit in this
_FLUSHED_BYTES = 256 << 20  # several times any L2 cache

_winners: contextvars.ContextVar[Table | None] = contextvars.ContextVar("winners", default=None)
_sweep: contextvars.ContextVar[tuple[Timer, Timings] | None] = contextvars.ContextVar("sweep", default=None)


class WrongValues(UserWarning):
    """A configuration's results differ from the reference's."""


def can_time(device: torch.device) -> bool:
    """Whether ``device`` is a GPU, and results may depend on timings."""
    return device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()


def is_overruled() -> bool:
    """Whether this thread is in a sweep, or uses one's winners."""
    return _winners.get() is not None


def with_config(gpu: Target, gemm: GemmDesc, run: Callable[[GemmConfig], Result]) -> Result:
    """Call ``run`` with the configuration of ``gemm``. A sweep first times it with each candidate."""
    sweeping, winners = _sweep.get(), _winners.get()
    if sweeping is not None:
        timer, timings = sweeping
        if str(gemm) not in timings:
            times = timings[str(gemm)] = {}  # entered now, ahead of any GEMM that runs inside a candidate
            configs = candidates(gpu, gemm)
            times.update(zip(configs, timer([functools.partial(run, config) for config in configs]), strict=True))
    if winners is None and gpu.model and not torch.are_deterministic_algorithms_enabled():
        winners = _shipped(gpu.model)
    return run((winners and winners.get(str(gemm))) or default_config(gpu, gemm))


@contextlib.contextmanager
def using(winners: Table) -> Iterator[None]:
    """On this thread, launch each GEMM in ``winners`` with its entry there, and any other with its default."""
    with holding(_winners, winners):
        yield


def sweep(run: Callable[[], object], timer: Timer) -> Timings:
    """Call ``run`` once, and time the candidates of each GEMM that it launches on this thread."""
    timings: Timings = {}
    with holding(_sweep, (timer, timings)), using({}):
        run()
    return timings


def fastest(timings: Timings, is_right: Callable[[], bool]) -> Table:
    """Each GEMM's fastest configuration among those that give the right values. It warns of any faster one.

    ``is_right`` runs the op, and compares it with the reference. It must take new inputs each time, or a kernel that
    writes nothing would pass on what its last run left in memory.
    """

    def passes(table: Table) -> bool:
        with using(table):
            return is_right()

    ranked = {gemm: sorted(times, key=times.__getitem__) for gemm, times in timings.items()}
    winners = {gemm: configs[0] for gemm, configs in ranked.items()}
    if passes(winners):
        return winners
    if not passes({}):
        warnings.warn(
            f"ep_ops: these GEMMs are not tuned, because on random inputs even their default tiles give other values "
            f"than the reference: {'; '.join(timings)}. Run `python -m ep_ops check`.",
            WrongValues,
            stacklevel=2,
        )
        return {}
    winners = {}
    for gemm, configs in reversed(ranked.items()):  # a GEMM that runs inside another's candidate comes after it
        default = next(iter(timings[gemm]))
        for config in configs:
            if config == default or passes(winners | {gemm: config}):
                winners[gemm] = config
                break
            warnings.warn(
                f"ep_ops: the tile ({config}) gives wrong values for ({gemm}), so it is not used.",
                WrongValues,
                stacklevel=2,
            )
    return winners


def agree(got: Sequence[Tensor], want: Sequence[Tensor]) -> bool:
    """Whether every row of ``got`` is near that of ``want``. One wrong tile among thousands would hide in a norm."""
    for a, b in zip(got, want, strict=True):
        if b.numel():
            sizes, errors = (torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32) for each in (b, a - b))
            if not (errors <= 0.05 * sizes.clamp(min=sizes.square().mean().sqrt())).all():
                return False
    return True


def table_name(model: str) -> str:
    """A table holds for one GPU and one Triton: another may compile a tile to other resources, or wrongly."""
    version = ".".join(triton.__version__.split(".")[:2])
    return re.sub(r"[^a-z0-9.]+", "-", f"{model} triton {version}".lower()) + ".json"


def encode(table: Table) -> dict[str, dict[str, int]]:
    return {gemm: dataclasses.asdict(config) for gemm, config in table.items()}


def decode(stored: dict[str, dict[str, Any]]) -> Table:
    return {gemm: GemmConfig(**config) for gemm, config in stored.items()}


@functools.cache
def _shipped(model: str) -> Table:
    path = TABLES / table_name(model)
    return decode(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}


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
