"""Experts side by side, in lanes that share out torch's threads.

BLAS divides one expert's small products badly, and every thread waits for Python between two ops. Lanes avoid both.
"""

import concurrent.futures
import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ep_ops.lowering.cpu.products import Scratch

Result = TypeVar("Result")

_MOST = 4  # in the fused layer, each lane sums into an fp32 [T, D] of its own
_WORTHWHILE = 2**30  # multiply-adds. Below this, torch's threads, which spin for a while after each op, cost the gain
_OVERHEAD = 16  # reading an expert's weights takes about as long as multiplying this many rows
_EVEN = 1.1  # the most that the busiest lane may carry, over the mean


def over_experts(work: Callable[[list[int], Scratch], Result], counts: list[int], weights: int) -> list[Result]:
    """``work(experts, scratch)`` of each lane, for experts of ``counts`` rows whose matrices have ``weights`` elements.

    The lanes depend on nothing but these sizes and the number of threads, so the bits are the same on every run.
    """
    lanes = divide(counts, weights, torch.get_num_threads())
    calls = [functools.partial(work, experts, Scratch()) for experts in lanes]
    return [calls[0]()] if len(calls) == 1 else side_by_side(calls)


def divide(counts: list[int], weights: int, threads: int) -> list[list[int]]:
    """The experts of each lane, heaviest first. Work that is small, or does not divide evenly, gets one lane."""
    costs = [count and count + _OVERHEAD for count in counts]
    # Only OpenMP lets each thread have a thread count of its own.
    if sum(costs) * weights >= _WORTHWHILE and torch.backends.openmp.is_available():
        for number in (number for number in range(_MOST, 1, -1) if threads % number == 0):
            lanes: list[list[int]] = [[] for _ in range(number)]
            loads = [0] * number
            for expert in sorted(range(len(counts)), key=costs.__getitem__, reverse=True):
                lane = loads.index(min(loads))
                lanes[lane].append(expert)
                loads[lane] += costs[expert]
            if max(loads) * number <= _EVEN * sum(loads):
                return lanes
    return [list(range(len(counts)))]


def side_by_side(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    futures: list[concurrent.futures.Future[Result]] = [concurrent.futures.Future() for _ in calls]
    inboxes = _inboxes(os.getpid(), len(calls), torch.get_num_threads())
    for inbox, call, future in zip(inboxes, calls, futures, strict=True):
        inbox.put((call, torch.is_inference_mode_enabled(), future))
    concurrent.futures.wait(futures)  # for all, so that no lane still writes when another's error is raised
    return [future.result() for future in futures]


@functools.cache
def _inboxes(process: int, lanes: int, threads: int) -> list["queue.SimpleQueue[Any]"]:
    """Start the lanes' threads. ``process`` is in the key because a forked child has none of its parent's.

    Not an executor: that refuses work once the main thread has returned, while a server's other threads run on.
    """
    inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(lanes)]
    ready = threading.Barrier(lanes + 1)
    for inbox in inboxes:
        threading.Thread(target=_serve, args=(inbox, threads // lanes, ready), name="ep_ops lane", daemon=True).start()
    ready.wait()
    torch.set_num_threads(threads)  # a new thread gets the last count that any thread set
    return inboxes


def _serve(inbox: "queue.SimpleQueue[Any]", threads: int, ready: threading.Barrier) -> None:
    torch.get_num_threads()  # a thread's first use of torch resets its count, so get that over with
    torch.set_num_threads(threads)
    ready.wait()
    while True:
        _answer(*inbox.get())


def _answer(call: Callable[[], Result], inference: bool, future: "concurrent.futures.Future[Result]") -> None:
    try:
        with torch.inference_mode(inference), torch.no_grad():
            result = call()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
