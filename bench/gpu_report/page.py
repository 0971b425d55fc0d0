"""The results as Markdown. What matters most comes last, where a terminal or a cut log still shows it."""

import collections
from collections.abc import Iterator, Sequence

from bench.gpu_report.results import FAILED, LOGS, PASSED, TIMED_OUT, Part, Results, is_mock
from bench.gpu_report.runner import Stage

_MOCK = "**This ran on a mock of CUDA, which executes no kernel. Its values and times mean nothing.**"


def render(stages: Sequence[Stage], results: Results) -> str:
    warning = [_MOCK] if is_mock(results.setup["device"]) else []
    blocks = [f"# ep_ops on {results.setup['device']}", *warning]
    for stage in sorted(stages, key=lambda stage: stage.name == "layer"):  # after the long tables of candidates
        if text := "".join(part.stdout for _, part in _parts(stage, results)).strip():
            blocks += [f"## {stage.name}", _fenced(text) if stage.plain else text]
    if failures := [block for stage in stages for block in _failures(stage, results)]:
        blocks += ["## Failures", *failures, f"{LOGS} has all that each part printed."]
    blocks += ["## Summary", *warning, *_summary(stages, results)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _parts(stage: Stage, results: Results) -> list[tuple[str, Part]]:
    started = results.parts.get(stage.name, {})
    return [(label, started[label]) for label in stage.commands if label in started]


def _fenced(text: str) -> str:
    return f"````text\n{text}\n````" if text else ""


def _failures(stage: Stage, results: Results) -> Iterator[str]:
    for label, part in _parts(stage, results):
        if part.outcome in (FAILED, TIMED_OUT):
            lines = [line for line in part.stdout.splitlines() if "FAILED" in line] + part.stderr.splitlines()
            yield f"**{f'{stage.name} {label}'.strip()}: {part.outcome} after {part.seconds:.0f} s.**"
            yield _fenced("\n".join(line[:300] for line in lines[-20:]))


def _summary(stages: Sequence[Stage], results: Results) -> Iterator[str]:
    yield ", ".join(f"{name} {value}" for name, value in results.setup.items())
    yield results.notice
    yield "\n".join(f"- Run {number}: {run}" for number, run in enumerate(results.runs, 1))
    rows = ["| stage | parts | their seconds | runs |", "|---|---|---|---|"]
    for stage in stages:
        parts = [part for _, part in _parts(stage, results)]
        waiting = f"not run ({stage.missing} is not on the PATH)" if stage.missing else "not run"
        counts = collections.Counter([part.outcome for part in parts] + [waiting] * (len(stage.commands) - len(parts)))
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        runs = ", ".join(map(str, sorted({part.run for part in parts})))
        rows.append(f"| {stage.name} | {outcomes} | {sum(part.seconds for part in parts):.0f} | {runs} |")
    yield "\n".join(rows)
    wanted = [stage for stage in stages if not stage.prepares and not stage.missing]
    if {results.outcome(stage.name, label) for stage in wanted for label in stage.commands} - {PASSED, FAILED}:
        yield "The report is not complete. Run it again with the same folder, and it goes on from here."
