"""Every stage of ``make gpu-report`` gets through its host code. This proves nothing about values or times."""

import json
import os
import subprocess
import sys

from bench.gpu_report import plan
from bench.gpu_report.runner import ROOT
from ep_ops.lowering.triton import tuning


def test_a_rehearsal_on_a_machine_without_chardet_or_expecttest(tmp_path):
    out = tmp_path / "out"
    for name in ("chardet", "expecttest"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    command = [sys.executable, "-m", "bench.gpu_report", "--rehearse", "--minutes", "30", "--out", out]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    page = (out / "report.md").read_text()
    assert done.stdout.endswith(page) and "Its values and times mean nothing" in page[-2000:]
    for stage in plan.stages(out, 1, rehearse=True):
        assert f"| {stage.name} | {len(stage.commands)} passed |" in page
    for words in ("  ok", "step 2/2", "1 passed", ": ran", "| grouped_wgrad", "| ep_ops, blockwise", "rule, chosen"):
        assert words in page
    assert "| sort + F.grouped_mm, compiled |" in page and "pip download --no-deps" in page

    table = tuning.table_name("Mock H100")
    assert sorted(os.listdir(out)) == sorted(["logs.json", "report.md", table])
    assert tuning.decode(json.loads((out / table).read_text())) == {}  # the mock's times are all equal
