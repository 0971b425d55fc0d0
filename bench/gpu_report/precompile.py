"""Finds the kernels that some calls would compile, and compiles them into Triton's cache on all cores."""

import concurrent.futures
import contextlib
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import triton
from triton.runtime.jit import JITFunction

import ep_ops
from bench.audit import without_memory
from ep_ops.lowering.target import Target
from ep_ops.testing._fake_gpu import pretend, stub_driver


class Job(NamedTuple):
    kernel: JITFunction
    args: tuple[object, ...]
    options: dict[str, object]


@contextlib.contextmanager
def collect(gpu: Target) -> Iterator[dict[str, Job]]:
    """The distinct launches of the calls in the block, which take CPU tensors. Nothing is launched."""
    jobs: dict[str, Job] = {}
    run = JITFunction.run

    def note(kernel: JITFunction, *args: object, grid: tuple[int, ...], warmup: bool, **options: object) -> None:
        job = Job(kernel, tuple(map(without_memory, args)), options)

        def instead_of_compiling(key: str, **_: object) -> bool:
            jobs.setdefault(kernel.__name__ + key, job)
            return True

        with (
            mock.patch.object(triton.knobs.runtime, "jit_cache_hook", instead_of_compiling),
            mock.patch.dict(kernel.device_caches, clear=True),  # what this process has compiled counts too
        ):
            run(kernel, *job.args, grid=grid, warmup=True, **options)

    with ep_ops.backend("triton"), pretend(gpu), stub_driver(gpu), mock.patch.object(JITFunction, "run", note):
        yield jobs


_jobs: Sequence[Job] = ()  # the workers inherit these: a kernel cannot be pickled


def _compile(index: int) -> tuple[float, str]:
    kernel, args, options = _jobs[index]
    started, problem = time.perf_counter(), ""
    try:
        kernel.run(*args, grid=(1,), warmup=True, **options)
    except Exception as error:
        problem = f"{kernel.__name__} {options}: {type(error).__name__}: {str(error).strip()[-200:]}"
    return time.perf_counter() - started, problem


def compile_all(gpu: Target, jobs: Sequence[Job], cores: int) -> tuple[float, list[str]]:
    """The seconds that the jobs took in all, and why any failed. They start in order."""
    global _jobs
    _jobs = jobs
    with stub_driver(gpu), concurrent.futures.ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        results = list(pool.map(_compile, range(len(jobs))))
    return sum(seconds for seconds, _ in results), [problem for _, problem in results if problem]
