"""The stages and their commands, in order: correctness first, since the speed of a wrong kernel is worth nothing."""

import pathlib
import re
import sys
from typing import Any

from bench.gpu_report.runner import ROOT, Stage

_LARGE, _QWEN, _SMALL = (32768, 4096, 1024, 128, 8), (2048, 768, 128, 8), (4, 64, 64, 2, 2)
# The arguments of ``bench.tune.Case``, the most wanted first.
CASES: dict[str, dict[str, Any]] = {
    "large": {"shape": _LARGE},
    "fp8": {"shape": _LARGE, "fp8": "blockwise"},
    **{f"decode-{tokens}": {"shape": (tokens, *_QWEN), "train": False} for tokens in (1, 16, 1024)},
    "narrow": {"shape": (24576, 1536, 256, 128, 8)},
    "medium": {"shape": (32768, 4096, 512, 128, 8)},
}
REHEARSED_CASES: dict[str, dict[str, Any]] = {
    "training": {"shape": _SMALL},
    "fp8": {"shape": _SMALL, "fp8": "blockwise", "train": False},
}
CHECK_PARTS = 16

CORRECTNESS = ("check", "train", "tests", "sanitizer")
TIMING = ("kernels", "layer", "candidates")


def _python(rehearse: bool) -> list[str]:
    """The reference reads offsets on the host, and refuses the leftovers that the mock would give for them."""
    under_mock = [sys.executable, "-m", "tests.cuda.mock", "env", "MOCK_CUDA_ZEROS=1"]
    return [*under_mock, sys.executable] if rehearse else [sys.executable]


def _gpu_tests() -> list[str]:
    return [
        f"{path.relative_to(ROOT)}::{name}"
        for path in sorted(ROOT.glob("tests/gpu/test_*.py"))
        for name in re.findall(r"^def (test_\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    ]


def machine(rehearse: bool) -> Stage:
    """It prints JSON, and no part of the page."""
    return Stage("machine", {"": [*_python(rehearse), "-m", "bench.gpu_report.machine"]}, seconds=120)


def stages(out: pathlib.Path, cores: int, rehearse: bool) -> list[Stage]:
    python = _python(rehearse)

    def worker(*words: str) -> list[str]:
        settings = ["--out", str(out), "--cores", str(cores), *["--rehearse"] * rehearse]
        return [*python, "-m", "bench.gpu_report.stages", *words, *settings]

    def each_case(stage: str) -> dict[str, list[str]]:
        return {name: worker(stage, name) for name in (REHEARSED_CASES if rehearse else CASES)}

    checks = {str(part): worker("check", str(part)) for part in range(1 if rehearse else CHECK_PARTS)}
    train = [*python, "-m", "ep_ops", "train", "--layers", "1", "--device", "cuda"]
    train += ["--steps", "2", "--eager"] if rehearse else ["--steps", "50"]
    trainings = {"bf16": train, "fp8": [*train, "--fp8", "blockwise"]}
    pytest = [*python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-rfEp", "-m", "gpu"]
    # A process for each test, so that a fault on the device fails no other. Those of test_bench need no values.
    tests = {test: [*pytest, test] for test in _gpu_tests() if not rehearse or "test_bench" in test}
    sanitizer = ([] if rehearse else ["compute-sanitizer", "--error-exitcode", "1"]) + worker("sanitizer")
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # the caching allocator would hide an overrun
    patience = CHECK_PARTS / min(cores, CHECK_PARTS)  # the compile stages use every core
    return [
        Stage("compile for check", {"": worker("compile_checks")}, 120 * patience, prepares=("check", "sanitizer")),
        Stage("check", checks, 120, at_once=cores, plain=True),
        Stage("train", trainings, 180, at_once=cores, plain=True),
        Stage("tests", tests, 240, at_once=cores, plain=True),
        Stage("sanitizer", {"": sanitizer}, 120, plain=True, environment=uncached),
        Stage("compile for timing", {"": worker("compile_cases")}, 120 * patience, prepares=TIMING),
        Stage("kernels", {"": worker("kernels")}, 120),
        Stage("layer", each_case("layer"), 120, environment={"LIGER_FUSED_MOE_AUTOTUNE": "0"}),
        Stage("candidates", each_case("candidates"), 120),
    ]
