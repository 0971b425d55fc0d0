"""Runs stages as processes under time limits, and keeps the page up to date with what they print."""

import contextlib
import dataclasses
import os
import pathlib
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

ROOT = pathlib.Path(__file__).parents[2]
_LEAST_SECONDS = 5  # less would not see torch imported


class Stage(NamedTuple):
    name: str
    commands: Sequence[Sequence[str]]
    seconds: float = 60
    together: bool = False  # its commands run at once. None that times anything does
    plain: bool = False  # they print text, not Markdown
    essential: bool = False  # if it fails, no other runs
    environment: Mapping[str, str] = {}


@dataclasses.dataclass
class Section:
    stage: Stage
    outcome: str = "not started"
    seconds: float = 0
    problems: list[str] = dataclasses.field(default_factory=list)


class Page:
    def __init__(self, folder: pathlib.Path) -> None:
        self.path, self.logs = folder / "report.md", folder / "logs"
        self.sections: list[Section] = []
        self.logs.mkdir(parents=True, exist_ok=True)

    def log(self, stage: Stage, index: int, stream: str) -> pathlib.Path:
        return self.logs / f"{stage.name}-{index}.{stream}"

    def write(self) -> None:
        lines = ["# ep_ops on a GPU\n", "| stage | outcome | seconds |", "|---|---|---|"]
        lines += [f"| {each.stage.name} | {each.outcome} | {each.seconds:.0f} |" for each in self.sections]
        for section in self.sections:
            stage = section.stage
            text = "".join(_read(self.log(stage, index, "out")) for index in range(len(stage.commands))).strip()
            if text or section.problems:
                lines += [f"\n## {stage.name}\n", _fenced(text) if stage.plain and text else text, *section.problems]
        draft = self.path.with_suffix(".draft")  # the page is whole whenever the run is cut off
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
        draft.replace(self.path)


def _read(path: pathlib.Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _fenced(text: str) -> str:
    return f"````text\n{text}\n````"


def run_stages(stages: Sequence[Stage], page: Page, seconds: float) -> bool:
    """Whether every stage passed. One that fails or hangs costs only its own time."""
    deadline, stopped = time.monotonic() + seconds, False
    page.sections = [Section(stage) for stage in stages]
    for section in page.sections:
        stage, started = section.stage, time.monotonic()
        missing = [command[0] for command in stage.commands if shutil.which(command[0]) is None]
        if stopped or missing or deadline - started < _LEAST_SECONDS:
            why = f"{missing[0]} is not on the PATH" if missing else "see above" if stopped else "no time was left"
            section.outcome = f"skipped: {why}"
        else:
            section.outcome, end = "running", min(started + stage.seconds, deadline)
            indices = range(len(stage.commands))
            batches = [list(indices)] if stage.together else [[index] for index in indices]
            for done, batch in enumerate(batches):  # one that hangs leaves the rest a share each
                _run(section, batch, page, (end - time.monotonic()) * min(1.5 / (len(batches) - done), 1))
            section.outcome, section.seconds = "FAILED" if section.problems else "passed", time.monotonic() - started
            stopped = stage.essential and bool(section.problems)
        page.write()
        print(f"{stage.name}: {section.outcome}, {section.seconds:.0f} s", *section.problems, sep="\n", flush=True)
    return not any(section.problems for section in page.sections)


def _run(section: Section, indices: Sequence[int], page: Page, seconds: float) -> None:
    stage, end = section.stage, time.monotonic() + seconds
    processes: dict[int, subprocess.Popen[bytes]] = {}
    # Without this, Inductor would move Triton's cache away from what the first stage has compiled.
    environment = {
        "TRITON_CACHE_DIR": str(pathlib.Path.home() / ".triton" / "cache"),
        **stage.environment,
        **os.environ,
    }
    environment["PYTHONUNBUFFERED"] = "1"
    if len(indices) > 2:  # they have a core each
        environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    try:
        for index in indices:
            with page.log(stage, index, "out").open("wb") as out, page.log(stage, index, "err").open("wb") as err:
                processes[index] = subprocess.Popen(
                    stage.commands[index],
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    cwd=ROOT,
                    env=environment,
                    start_new_session=True,
                )
        while any([process.poll() is None for process in processes.values()]) and time.monotonic() < end:  # noqa: C419
            time.sleep(0.25)
            page.write()
    finally:
        for process in processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
    for index, process in processes.items():
        if process.returncode != 0:
            what = f"was ended after {seconds:.0f} s" if process.returncode is None else f"gave {process.returncode}"
            tail = "\n".join(_read(page.log(stage, index, "err")).splitlines()[-20:])
            words = " ".join(map(str, stage.commands[index][1:])).partition(" --out ")[0]
            section.problems.append(f"\n**`{words}` {what}.**" + f"\n\n{_fenced(tail)}" * bool(tail))
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver never ends
                process.wait(2)
