"""``make gpu-report``: a rehearsal, stages that fail or hang, and the number of kernels that it must compile."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from bench.gpu_report import __main__ as report
from bench.gpu_report.runner import ROOT, Page, Stage, run_stages
from bench.gpu_report.stages import Stages
from ep_ops.lowering.target import KNOWN
from ep_ops.lowering.triton import tuning


def python(code):
    return [sys.executable, "-c", code]


def test_a_stage_that_fails_or_hangs_costs_only_itself(tmp_path):
    hang = "import subprocess, time; print('worker', subprocess.Popen(['sleep', '600']).pid); time.sleep(600)"
    sees_page = f"print('so far:', 'worker' in open({str(tmp_path / 'report.md')!r}).read())"
    stages = [
        Stage("crashes", [python("print('before'); raise SystemExit('the cause')"), python("print('next part')")]),
        Stage("hangs", [python(hang)], seconds=3),
        Stage("absent", [["no-such-program"]]),
        Stage("last", [python(sees_page), python("import os; os.write(1, b'\\xff')")], together=True),
    ]
    assert not run_stages(stages, Page(tmp_path), 60)
    page = (tmp_path / "report.md").read_text(encoding="utf-8")
    for words in ("before", "the cause", "next part", "was ended after 3 s", "not on the PATH", "so far: True"):
        assert words in page
    assert "| crashes | FAILED |" in page and "| hangs | FAILED |" in page and "| last | passed |" in page
    status = pathlib.Path("/proc", page.partition("worker ")[2].partition("## ")[0].split()[0], "status")
    assert not status.exists() or "zombie" in status.read_text()


def test_the_deadline_ends_a_stage_and_skips_the_rest(tmp_path):
    stages = [Stage("slow", [python("import time; time.sleep(600)")], seconds=600), Stage("late", [python("")])]
    assert not run_stages(stages, Page(tmp_path), 5.5)
    assert "| late | skipped: no time was left |" in (tmp_path / "report.md").read_text()


def test_without_a_gpu_it_says_so_and_stops(tmp_path):
    command = [sys.executable, "-m", "bench.gpu_report", "--only", "check", "--out", tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 1 and "torch finds no GPU" in done.stdout
    assert "| check | skipped" in (page := (tmp_path / "report.md").read_text()) and "train" not in page


@pytest.mark.slow
def test_a_rehearsal(tmp_path):
    arguments = f"ARGS=--rehearse --minutes 60 --out {tmp_path}"
    subprocess.run(["make", "gpu-report", f"PYTHON={sys.executable}", arguments], cwd=ROOT, check=True)
    page = (tmp_path / "report.md").read_text()
    assert all(f"| {name} | passed |" in page for name in report.SECONDS if name != "sanitizer")
    for words in ("a rehearsal on a CPU", "  ok", "step 2/2", "| grouped_wgrad", "| sort + F.grouped_mm", "rule"):
        assert words in page
    assert isinstance(tuning.decode(json.loads((tmp_path / tuning.table_name("rehearsal")).read_text())), dict)
    assert Stages(tmp_path, 1, rehearse=True).sanitizer() == 0


@pytest.mark.slow
def test_the_kernels_compile_within_their_stage(tmp_path):
    """On 16 cores, at 2 s a kernel."""
    jobs = Stages(tmp_path, 16, rehearse=False).jobs(KNOWN["sm_90"])
    assert 300 < len(jobs) < report.SECONDS["compile"] * 16 / 2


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
    subprocess.run(python(_FILL_THE_CACHE), cwd=ROOT, env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}, check=True)
