"""Runs a stage's parts as processes under time limits. Their output goes to unnamed files, so none is left over."""

import collections
import contextlib
import ctypes
import os
import pathlib
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from bench.gpu_report.results import FAILED, PASSED, TIMED_OUT, UNFINISHED, Part

ROOT = pathlib.Path(__file__).parents[2]
_POLL_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1  # of Linux's prctl


class Stage(NamedTuple):
    name: str
    commands: Mapping[str, Sequence[str]]  # by the part's label
    seconds: float = 60  # after which a part counts as hung
    at_once: int = 1  # how many parts may run together. Any that times something runs alone
    plain: bool = False  # they print text, not Markdown
    environment: Mapping[str, str] = {}
    prepares: Sequence[str] = ()  # it fills this machine's cache for those stages, so it runs whenever they do

    @property
    def missing(self) -> str | None:
        """A program that it needs, and that this machine lacks."""
        return next((program for program, *_ in self.commands.values() if shutil.which(program) is None), None)


def run_parts(stage: Stage, labels: Sequence[str], must_stop: Callable[[], bool]) -> Iterator[dict[str, Part]]:
    """Several times a second, yields how the parts that were running then stand."""
    waiting = collections.deque(labels)
    running: dict[str, _Process] = {}
    try:
        while (waiting or running) and not must_stop():
            while waiting and len(running) < stage.at_once:
                label = waiting.popleft()
                running[label] = _Process(stage.commands[label], _environment(stage))
            time.sleep(_POLL_SECONDS)
            parts = {label: process.state(stage.seconds) for label, process in running.items()}
            for label, part in parts.items():
                if part.outcome != UNFINISHED:
                    running.pop(label).close()
            yield parts
    finally:
        for process in running.values():
            process.close()


def _environment(stage: Stage) -> dict[str, str]:
    # Without this, Inductor would move Triton's cache away from what was compiled ahead.
    cache = {"TRITON_CACHE_DIR": str(pathlib.Path.home() / ".triton" / "cache")}
    environment = {**cache, **stage.environment, **os.environ, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    if min(stage.at_once, len(stage.commands)) > 2:  # they have a core each
        environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return environment


class _Process:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._stdout, self._stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._started = time.monotonic()
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self._stdout,
            stderr=self._stderr,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
            preexec_fn=_end_with_parent,
        )

    def state(self, limit: float) -> Part:
        status, seconds = self._process.poll(), time.monotonic() - self._started
        outcome = PASSED if status == 0 else FAILED if status else TIMED_OUT if seconds > limit else UNFINISHED
        ending = f"\nEnded by signal {-status} ({signal.strsignal(-status)})." if status and status < 0 else ""
        return Part(outcome, seconds, _read(self._stdout), _read(self._stderr) + ending)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with its workers
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver never ends
            self._process.wait(0.5)
        self._stdout.close()
        self._stderr.close()


def _end_with_parent() -> None:
    """If the report is killed, a part that lived on would share the GPU with the next run's timings."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _read(file: IO[bytes]) -> str:
    """Reads without moving the file's position, at which the process writes."""
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
