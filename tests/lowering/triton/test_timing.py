"""How candidates are timed, on a clock that the test moves."""

import math
import types

import pytest
import torch
from triton.runtime.errors import OutOfResources

from ep_ops.lowering.target import KNOWN
from ep_ops.lowering.triton import tuning
from ep_ops.lowering.triton.heuristics.config import GemmDesc


class Clock:
    """Its launches take the time that they ask for, times ``slowdown`` for each launch before."""

    def __init__(self):
        self.ms, self.slowdown, self.launches = 1.0, 1.0, []

    def launch(self, name, ms):
        self.ms += ms * self.slowdown ** len(self.launches)
        self.launches.append(name)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.ms = clock.ms

        def elapsed_time(self, end):
            return end.ms - self.ms

    cuda = types.SimpleNamespace(Event=Event, synchronize=lambda: None)
    on_host = types.SimpleNamespace(cuda=cuda, uint8=torch.uint8, empty=lambda *_, **__: torch.empty(1))
    monkeypatch.setattr(tuning, "torch", on_host)
    monkeypatch.setattr(tuning, "time", types.SimpleNamespace(perf_counter=lambda: clock.ms / 1000))
    return clock


def test_long_gemms_get_ten_samples_in_turns_so_a_falling_clock_favours_none(clock):
    clock.slowdown = 1.001
    gpu, gemm = KNOWN["sm_90"], GemmDesc("store", torch.bfloat16, 128, 4096, 1024)
    timings = tuning.sweep(lambda: tuning.with_config(gpu, gemm, lambda tile: clock.launch(tile, 8)), tuning.gpu_timer)
    times = timings[str(gemm)]
    assert len(times) > 3 and max(times.values()) < 1.02 * min(times.values())
    assert clock.launches[:-1] == list(times) * 12  # one builds it, and one sets the number of samples


def test_short_kernels_get_more_samples(clock):
    assert tuning.gpu_timer([lambda: clock.launch("short", 0.25)]) == [0.25]
    assert 100 <= len(clock.launches) <= 102


def test_one_slow_sample_does_not_count(clock):
    assert tuning.gpu_timer([lambda: clock.launch("disturbed", 80 if len(clock.launches) == 5 else 8)]) == [8]


def test_a_candidate_that_does_not_build_takes_forever(clock):
    def too_large():
        raise OutOfResources(2, 1, "shared memory")

    assert tuning.gpu_timer([too_large, lambda: clock.launch("fits", 8)]) == [math.inf, 8]
