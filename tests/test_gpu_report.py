"""``make gpu-report`` with stand-ins for its stages. ``cuda/test_report.py`` rehearses the real ones."""

import json
import os
import pathlib
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from bench.gpu_report import plan
from bench.gpu_report.runner import ROOT
from bench.gpu_report.stages import Stages
from ep_ops.lowering.target import KNOWN

_WITH_STAND_INS = """
import json, sys
from bench.gpu_report import __main__, plan, runner

machine, stages = json.loads(sys.argv[1])
plan.machine = lambda rehearse: runner.Stage("machine", {"": ["echo", json.dumps(machine)]})
plan.stages = lambda *settings: [runner.Stage(**stage) for stage in stages]
runner._POLL_SECONDS = 0.01
sys.exit(__main__.main(sys.argv[2:]))
"""
SETUP = {"device": "Some GPU", "torch": "2.11", "code": "abc"}


def stage(name, *scripts, **options):
    return {"name": name, "commands": {str(n): ["sh", "-c", script] for n, script in enumerate(scripts)}, **options}


def start(out, stages, *flags, setup=SETUP, card="A"):
    described = json.dumps([{"setup": setup, "card": card}, stages])
    command = [sys.executable, "-c", _WITH_STAND_INS, described, "--out", out, *flags]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8")


def finish(report, out):
    """The exit status, and the page, which must be the last thing printed."""
    printed, page = report.communicate(timeout=120)[0], (out / "report.md").read_text(encoding="utf-8")
    assert printed.endswith(page)
    return report.returncode, page


def run(out, *args, **options):
    return finish(start(out, *args, **options), out)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_page(out, words):
    page = out / "report.md"
    wait_until(lambda: page.exists() and words in page.read_text())
    return page.read_text()


def assert_worker_ends(page):
    """The page holds ``worker PID``."""

    def has_ended():
        try:
            return "zombie" in pathlib.Path("/proc", page.partition("worker ")[2].split()[0], "status").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return True

    wait_until(has_ended)


def test_a_part_that_fails_or_hangs_costs_only_itself(tmp_path):
    stages = [
        stage("check", "echo before; echo row FAILED; echo the cause >&2; exit 1", "echo next part", "kill -SEGV $$"),
        stage("train", "sleep 600 & echo worker $!; wait", seconds=1),
        {"name": "sanitizer", "commands": {"": ["no-such-program"]}},
        stage("layer", "echo the speed-up"),
        stage("candidates", "seq 5000", r"printf '\377'", at_once=2),
    ]
    status, page = run(tmp_path, stages)
    assert status == 1 and "before" in page and "next part" in page
    end = page[-1500:]
    for words in ("row FAILED", "the cause", "Segmentation fault", "train 0: TIMED OUT", "no-such-program is not on"):
        assert words in end
    assert "| check | 2 FAILED, 1 passed |" in end and "| candidates | 2 passed |" in end and "the speed-up" in end
    assert_worker_ends(page)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, "deadline"])
def test_a_report_that_is_cut_off_prints_its_page(tmp_path, ending):
    stages = [stage("check", "sleep 600 & echo worker $!; wait"), stage("layer", "true")]
    report = start(tmp_path, stages, "--minutes", "0.05" if ending == "deadline" else "10")
    if ending != "deadline":
        wait_for_page(tmp_path, "worker")
        report.send_signal(ending)
    status, page = finish(report, tmp_path)
    assert status == 1 and "| check | 1 unfinished |" in page and "| layer | 1 not run |" in page
    assert "not complete" in page
    assert_worker_ends(page)


def test_a_killed_report_leaves_few_files_and_the_next_goes_on(tmp_path):
    out, ran, resumed = tmp_path / "out", tmp_path / "ran", tmp_path / "resumed"
    stages = [
        stage("compile", f"echo compile >> {ran}", prepares=["layer"]),
        stage("check", *(f"echo check >> {ran}; echo row {n}; echo log {n} >&2" for n in range(12)), at_once=4),
        stage("tests", f"echo tests >> {ran}; exit 1"),
        stage("layer", f"echo layer >> {ran}", f"[ -e {resumed} ] || (echo worker $$; exit 1) || exec sleep 600"),
    ]
    with start(out, stages) as report:
        page = wait_for_page(out, "worker")
        report.kill()
    assert_worker_ends(page)
    assert {"report.md", "logs.json"} <= set(os.listdir(out)) <= {"report.md", "logs.json", "partial"}

    resumed.touch()
    ran.unlink()
    status, page = run(out, stages, card="B")
    assert ran.read_text().split() == ["compile"] and status == 1  # an earlier failure still counts
    assert all(f"row {n}" in page and f"log {n}" in (out / "logs.json").read_text() for n in range(12))
    assert "on the card A" in page and "on the card B" in page and "| 1, 2 |" in page and "not complete" not in page
    run(out, stages)
    assert ran.read_text().split() == ["compile"]
    run(out, stages, "--retry")
    assert ran.read_text().split() == ["compile", "tests"]


def test_only_some_stages_run_and_the_others_stay_on_the_page(tmp_path):
    stages = [
        stage("compile", "echo compiled", prepares=["layer"]),
        stage("check", "echo ok"),
        stage("layer", "echo ms"),
    ]
    status, page = run(tmp_path, stages, "--only", "check")
    assert status == 0 and "## check" in page and "## compile" not in page and "## layer" not in page
    status, page = run(tmp_path, stages, "--only", "layer")
    assert status == 0 and all(f"## {name}" in page for name in ("compile", "check", "layer"))


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        ({"code": "def"}, [], "have changed: code"),
        ({"device": "Another GPU", "liger-kernel": "0.8"}, [], "have changed: device, liger-kernel"),
        ({}, ["--rehearse"], "have changed: shapes"),
        ({}, ["--fresh"], "--fresh was given"),
        (None, [], "cannot be read"),
    ],
)
def test_results_of_another_setup_are_archived_and_never_mixed_in(tmp_path, change, flags, reason):
    run(tmp_path, [stage("check", "echo old result")])
    (tmp_path / "some-gpu-triton-3.6.json").write_text("{}")
    (tmp_path / "notes.txt").touch()
    if change is None:
        (tmp_path / "logs.json").write_text("{")
    _, page = run(tmp_path, [stage("check", "echo new result")], *flags, setup=SETUP | (change or {}))
    assert "new result" in page and "old result" not in page and reason in page
    assert sorted(os.listdir(tmp_path)) == ["earlier.zip", "logs.json", "notes.txt", "report.md"]
    run(tmp_path, [], "--fresh")
    with zipfile.ZipFile(tmp_path / "earlier.zip") as archive:
        assert b"old result" in archive.read("1/report.md") and b"new result" in archive.read("2/report.md")
        assert "1/some-gpu-triton-3.6.json" in archive.namelist()


def test_correctness_comes_before_any_timing(tmp_path):
    stages = [each for each in plan.stages(tmp_path, 16, rehearse=False) if not each.prepares]
    assert [each.name for each in stages] == ["check", "train", "tests", "sanitizer", "kernels", "layer", "candidates"]
    assert [each.at_once for each in stages[-3:]] == [1, 1, 1]


def test_without_a_gpu_it_says_so_and_keeps_an_earlier_report(tmp_path):
    (tmp_path / "report.md").write_text("earlier")
    command = ["make", "gpu-report", f"PYTHON={sys.executable}", f"ARGS=--out {tmp_path}", "CUDA_VISIBLE_DEVICES="]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0 and "torch finds no GPU" in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.slow
def test_the_kernels_compile_within_their_stages(tmp_path):
    """On 16 cores, at 2 s a kernel."""
    work = Stages(tmp_path, 16, rehearse=False)
    limits = [each.seconds for each in plan.stages(tmp_path, 16, rehearse=False) if each.prepares]
    for find_jobs, seconds in zip((work.jobs_of_checks, work.jobs_of_cases), limits, strict=True):
        assert 100 < len(find_jobs(KNOWN["sm_90"])) < seconds * 16 / 2


_FILL_THE_CACHE = """
import torch, triton, ep_ops
from bench import host
from bench.gpu_report import precompile
from ep_ops.lowering.target import KNOWN

with precompile.collect(KNOWN["sm_90"]) as jobs:
    host.one_token()()
assert precompile.compile_all(KNOWN["sm_90"], list(jobs.values()), 2)[1] == []
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
with host.stand_in_driver():
    host.one_token()()
assert hits == [True] * 4, hits
"""


@pytest.mark.versions
def test_launches_find_what_was_compiled_ahead(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", _FILL_THE_CACHE], cwd=ROOT, env=environment, check=True)
