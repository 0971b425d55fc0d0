"""``python -m bench.gpu_report``: the stages in order of value. This process imports no torch, so nothing hangs it."""

import argparse
import os
import pathlib
import re
import shutil
import signal
import sys
from collections.abc import Sequence

from bench.gpu_report.runner import ROOT, Page, Stage, run_stages

# The most seconds that each may take. Together they pass ten minutes, so the last get what the others leave.
SECONDS = {
    "compile": 120,
    "check": 100,
    "train": 70,
    "kernels": 50,
    "layer": 120,
    "candidates": 120,
    "tests": 120,
    "sanitizer": 90,
}


def _gpu_tests() -> list[str]:
    return [
        f"{path.relative_to(ROOT)}::{name}"
        for path in sorted(ROOT.glob("tests/gpu/test_*.py"))
        for name in re.findall(r"^def (test_\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    ]


def stages(out: pathlib.Path, cores: int, rehearse: bool) -> dict[str, Stage]:
    def worker(*words: str) -> list[str]:
        settings = ["--out", str(out), "--cores", str(cores), *["--rehearse"] * rehearse]
        return [sys.executable, "-m", "bench.gpu_report.stages", *words, *settings]

    train = [sys.executable, "-m", "ep_ops", "train", "--layers", "1", "--device", "cpu" if rehearse else "cuda"]
    train += ["--steps", "2", "--eager"] if rehearse else ["--steps", "50"]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-rfEp"]
    # A process for each test, so that a fault on the device fails no other.
    tests = [
        [*pytest, "-m", "not gpu" if rehearse else "gpu", test] for test in _gpu_tests()[: 1 if rehearse else None]
    ]
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", *worker("sanitizer")]
    plan = [
        Stage("machine", [worker("machine")], essential=True),
        Stage("compile", [worker("compile")]),
        Stage("check", [worker("check", str(part)) for part in range(cores)], together=True, plain=True),
        Stage("train", [train, [*train, "--fp8", "blockwise"]], together=True, plain=True),
        Stage("kernels", [worker("kernels")]),
        Stage("layer", [worker("layer")], environment={"LIGER_FUSED_MOE_AUTOTUNE": "0"}),
        Stage("candidates", [worker("candidates", family) for family in ("training", "decoding", "fp8")]),
        Stage("tests", tests, together=True, plain=True),
        # The caching allocator would hide an overrun.
        Stage("sanitizer", [sanitizer], plain=True, environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
    ]
    return {stage.name: stage._replace(seconds=SECONDS.get(stage.name, stage.seconds)) for stage in plan}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report", description="Test, time and tune on this GPU.")
    parser.add_argument("--only", nargs="+", choices=SECONDS, default=list(SECONDS), help="stages to run")
    parser.add_argument("--minutes", type=float, default=10, help="for all stages; their limits scale with it")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("gpu-report"), help="folder for the results")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes on the CPU: a smoke test, not figures")
    options = parser.parse_args(argv)
    if not 0 < options.minutes < float("inf"):
        parser.error(f"--minutes is {options.minutes}; it must be positive.")
    out = options.out.resolve()
    plan = stages(out, min(len(os.sched_getaffinity(0)), 16), options.rehearse)
    wanted = [name for name in SECONDS if name in options.only]
    # The stages that run share the time of those that do not.
    factor = options.minutes / 10 * sum(SECONDS.values()) / sum(SECONDS[name] for name in wanted)
    chosen = [plan["machine"], *(plan[name]._replace(seconds=SECONDS[name] * factor) for name in wanted)]

    shutil.rmtree(out / "logs", ignore_errors=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Ended by SIGTERM."))  # so that the running stage ends too
    page = Page(out)
    passed = run_stages(chosen, page, options.minutes * 60 * 0.97)
    print(f"Wrote {page.path}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
