"""How time and memory are measured."""

import dataclasses
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ep_ops.cli.check import relative_error

Run = Callable[[], object]
MIB = 2**20


def has_bf16_instructions() -> bool:
    return any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))


@dataclasses.dataclass(frozen=True)
class Suite:
    device: torch.device
    quick: bool
    seed: int = 0  # of the shapes that are drawn

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def torch_can_time(self, dtype: torch.dtype) -> bool:
        """Without bf16 instructions, the gradients of torch's bf16 GEMM take minutes, and so say nothing."""
        return dtype != torch.bfloat16 or self.quick or self.on_gpu or has_bf16_instructions()

    def pick(self, *, quick: Any, cpu: Any, gpu: Any) -> Any:
        """The shapes that suit this run."""
        return quick if self.quick else gpu if self.on_gpu else cpu

    def seconds(self, run: Run, repeats: int = 1) -> float:
        """The mean time of ``repeats`` calls, with the device idle before and after."""
        self._wait()
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        self._wait()
        return (time.perf_counter() - started) / repeats

    def race(self, runs: Mapping[str, Run], budget: float = 10.0, *, steady: bool = False) -> dict[str, float]:
        """Each contender's median time in ms, over 3 to 15 rounds as ``budget`` seconds allow.

        They take turns, in a shuffled order, so that a slow spell of the machine falls on all of them. One that takes
        over 5 s is timed only twice. With ``steady``, a turn is one call to settle and two that count, as in a training
        loop: a virtual machine hands memory that lay free during the others' turns back to its host.
        """
        warm = {name: self.seconds(run) for name, run in runs.items()}
        repeats = {name: 1 if self.quick else max(min(int(0.03 / took), 200), 1) for name, took in warm.items()}
        slow = {name for name, took in warm.items() if took > 5}
        samples = {name: [warm[name], self.seconds(runs[name])] if name in slow else [] for name in runs}
        others, calls = [name for name in runs if name not in slow], 3 if steady else 1
        one_round = calls * sum(warm[name] * repeats[name] for name in others) or budget
        shuffler = random.Random(0)
        for _ in range(1 if self.quick else max(min(int(budget / one_round), 15), 3)):
            for name in shuffler.sample(others, len(others)):
                samples[name] += [self.seconds(runs[name], repeats[name]) for _ in range(calls)][-2:]
        return {name: 1e3 * statistics.median(times) for name, times in samples.items()}

    def peak_mib(self, run: Run) -> float:
        """The most tensor memory that ``run`` holds at once, above what was there before it."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run()
            return (torch.cuda.max_memory_allocated() - before) / MIB
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            run()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        live = peak = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            live += event.nbytes()
            peak = max(peak, live)
        return peak / MIB

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


@dataclasses.dataclass(frozen=True)
class Headline:
    """The speed of the row ``ours``, over that of the fastest of the rows ``peers``, which may be limits too."""

    label: str
    ours: str
    peers: Sequence[str]
    target: float = 1.0


@dataclasses.dataclass
class Result:
    """One table: each contender's figures by column, or why it was skipped.

    The ``headline`` is a bar in the chart of speed-ups. It and the ``goals`` are ranked at the end of a run.
    """

    section: str
    case: str
    rows: dict[str, dict[str, float]]
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    headline: Headline | None = None
    goals: list[Headline] = dataclasses.field(default_factory=list)

    def speedup(self, goal: Headline) -> tuple[str, float] | None:
        """The fastest of the goal's peers that ran, and its time over ours."""
        ran = {name: self.rows[name]["ms"] for name in goal.peers if name in self.rows}
        peer = min(ran, key=ran.__getitem__, default=None)
        return None if peer is None else (peer, ran[peer] / self.rows[goal.ours]["ms"])

    def relative_times(self) -> dict[str, float]:
        first = next(iter(self.rows.values()))["ms"]
        return {name: row["ms"] / first for name, row in self.rows.items()}


def saved_mib(forward: Run, parameters: Iterable[Tensor]) -> float:
    """What autograd keeps for backward, the tokens included and the parameters not."""
    sizes = {}

    def keep(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    for parameter in parameters:
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) / MIB


class WrongResult(Exception):
    pass


def verify(name: str, got: Sequence[Tensor], want: Sequence[Tensor], limit: float) -> None:
    """Nothing is timed before its result is known to be right."""
    error = relative_error(got, want)
    if error > limit:
        raise WrongResult(f"{name} is off by {error:.2g}, and the limit is {limit:.2g}")


def checked(
    result: Result, makers: Mapping[str, Callable[[], Run]], check: Callable[[str, Any], None]
) -> dict[str, Run]:
    """The contenders that can be made, and whose first result passes ``check``. A peer that fails is skipped."""
    runs = {}
    for name, make in makers.items():
        try:
            run, started = make(), time.perf_counter()
            first = run()
            seconds = time.perf_counter() - started
            check(name, first)
        except Exception as error:
            if name.startswith("ep_ops"):
                raise
            result.skipped[name] = reason(error)
        else:
            runs[name], result.rows[name] = run, {"first call s": seconds}
    return runs


def reason(error: Exception) -> str:
    """Why a peer is skipped, in a line."""
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    lines = str(error).strip().splitlines()
    return (
        f"{type(error).__name__}: {next((line for line in lines if 'Error' in line), lines[0])[-120:] if lines else ''}"
    )
