"""The CPU's experts side by side."""

import concurrent.futures
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

from ep_ops.lowering.cpu import lanes
from tests.support.oracle import assert_near, composed, fused, make_case


@pytest.fixture
def lane_counts(monkeypatch):
    """Four threads, and lanes for work of any size. Collects how many lanes each call took."""
    before, plain, counts = torch.get_num_threads(), lanes.side_by_side, []
    monkeypatch.setattr(lanes, "_WORTHWHILE", 1)
    monkeypatch.setattr(lanes, "side_by_side", lambda calls: counts.append(len(calls)) or plain(calls))
    torch.set_num_threads(4)
    yield counts
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layer", [fused, composed])
def test_lanes_match_the_loop_with_the_same_bits_on_every_run(lane_counts, poisoned_memory, layer, dtype):
    case = make_case(T=60, E=13, K=3, dtype=dtype, bias=True)
    case.ids[case.ids == 5] = 6  # an idle expert still gets its zeros
    got = case.run(layer, plan={"align": 4})
    assert_near(got, case.expected(), dtype)
    assert len(lane_counts) >= 2
    torch.testing.assert_close(case.run(layer, plan={"align": 4}), got, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(layer(case.ids, **case.tensors, plan={"align": 4}), got["y"])


@pytest.mark.parametrize(
    ("counts", "weights", "threads", "want"),
    [
        ([500, 300, 0, 200], 2**21, 2, [[0, 2], [1, 3]]),
        ([500] * 4, 2**21, 64, [[0], [1], [2], [3]]),
        ([500] * 3, 2**21, 6, [[0], [1], [2]]),
        ([900, 100], 2**21, 2, [[0, 1]]),  # uneven
        ([500, 500], 2**10, 2, [[0, 1]]),  # small
        ([500, 500], 2**21, 1, [[0, 1]]),
        ([], 2**21, 2, [[]]),
    ],
)
def test_division(counts, weights, threads, want):
    assert lanes.divide(counts, weights, threads) == want


def test_lanes_share_the_threads_and_change_no_other_count(lane_counts):
    assert lanes.side_by_side([torch.get_num_threads] * 2) == [2, 2]
    with concurrent.futures.ThreadPoolExecutor(1) as new:
        assert torch.get_num_threads() == new.submit(torch.get_num_threads).result() == 4


def test_an_error_waits_for_the_other_lanes_and_leaves_them_usable(lane_counts):
    done = threading.Event()
    with pytest.raises(ZeroDivisionError):
        lanes.side_by_side([lambda: 1 / 0, lambda: time.sleep(0.1) or done.set()])
    assert done.is_set() and lanes.side_by_side([int, float]) == [0, 0.0]


def test_an_idle_lane_holds_no_tensor(lane_counts):
    results = [weakref.ref(result) for result in lanes.side_by_side([lambda: torch.ones(1)] * 2)]
    deadline = time.monotonic() + 10
    while any(result() is not None for result in results):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_lanes_serve_a_forked_child_and_outlive_the_main_thread():
    script = """
import os, threading, torch
from ep_ops.lowering.cpu.lanes import side_by_side
torch.set_num_threads(2)
side_by_side([int, int])
if os.fork() == 0:
    print("child", side_by_side([int, int]), flush=True)
    os._exit(0)
os.wait()
threading.Thread(target=lambda: threading.main_thread().join() or print("late", side_by_side([int, int]))).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True)
    assert done.stdout == "child [0, 0]\nlate [0, 0]\n"
