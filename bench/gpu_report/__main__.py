"""``python -m bench.gpu_report``. This process imports no torch, so nothing that a GPU does can hang it."""

import argparse
import dataclasses
import json
import os
import pathlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence

from bench.gpu_report import page, plan
from bench.gpu_report.results import FAILED, PASSED, Results, resume, save
from bench.gpu_report.runner import Stage, run_parts


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    names = [*plan.CORRECTNESS, *plan.TIMING]
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report", description="Test, time and tune on this GPU.")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="stages to run")
    parser.add_argument("--minutes", type=float, default=10, help="when to stop; above 10, a part may take longer too")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("gpu-report"), help="folder for the results")
    parser.add_argument("--retry", action="store_true", help="also repeat the parts that have failed")
    parser.add_argument("--fresh", action="store_true", help="archive the folder's report, and start again")
    parser.add_argument("--rehearse", action="store_true", help="small shapes on a mock of CUDA; it needs no GPU")
    options = parser.parse_args(argv)
    if not 0 < options.minutes < float("inf"):
        parser.error(f"--minutes is {options.minutes}; it must be positive.")
    return options


def _stop_condition(seconds: float) -> Callable[[], bool]:
    """True once the time is up, or a signal has asked the report to end."""
    deadline, signalled = time.monotonic() + seconds, threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: signalled.set())
    return lambda: signalled.is_set() or time.monotonic() > deadline


def _open_results(options: argparse.Namespace, must_stop: Callable[[], bool]) -> Results:
    states = [parts[""] for parts in run_parts(plan.machine(options.rehearse), [""], must_stop)]
    if not states or states[-1].outcome != PASSED:
        sys.exit(f"{states[-1].stderr if states else ''}No GPU has answered, so {options.out} is left as it was.")
    machine = json.loads(states[-1].stdout.splitlines()[-1])
    setup = machine["setup"] | {"shapes": "small" if options.rehearse else "full"}
    results = resume(options.out, setup, fresh=options.fresh)
    results.runs.append(f"{time.strftime('%Y-%m-%d %H:%M', time.gmtime())} UTC, on the card {machine['card']}")
    return results


def _left_to_run(stages: Sequence[Stage], options: argparse.Namespace, results: Results) -> dict[str, list[str]]:
    """The labels of the parts, by stage."""
    done = (PASSED,) if options.retry else (PASSED, FAILED)
    left = {
        stage.name: [label for label in stage.commands if results.outcome(stage.name, label) not in done]
        for stage in stages
        if stage.name in options.only and not stage.missing
    }
    return left | {stage.name: list(stage.commands) for stage in stages if any(map(left.get, stage.prepares))}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if every part of the chosen stages has passed, in this run or an earlier one."""
    options = _parse(argv)
    must_stop = _stop_condition(60 * options.minutes)
    results = _open_results(options, must_stop)
    stages = plan.stages(options.out.resolve(), min(len(os.sched_getaffinity(0)), 16), options.rehearse)
    left = _left_to_run(stages, options, results)
    for stage in stages:
        if left.get(stage.name) and not must_stop():
            print(f"{stage.name}: {len(left[stage.name])} of {len(stage.commands)} parts to run", flush=True)
            patient = stage._replace(seconds=stage.seconds * max(options.minutes / 10, 1))
            for parts in run_parts(patient, left[stage.name], must_stop):
                numbered = {label: dataclasses.replace(part, run=len(results.runs)) for label, part in parts.items()}
                results.parts.setdefault(stage.name, {}).update(numbered)
                save(options.out, results, page.render(stages, results))
    text = page.render(stages, results)
    save(options.out, results, text)
    sys.stdout.buffer.write(f"\n{text}".encode())  # the terminal's encoding may lack a letter that a part printed
    chosen = [stage for stage in stages if stage.name in options.only]
    return int(any(results.outcome(stage.name, label) != PASSED for stage in chosen for label in stage.commands))


if __name__ == "__main__":
    sys.exit(main())
