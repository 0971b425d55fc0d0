"""``python -m ep_ops check``."""

import pytest

from ep_ops.cli import check, main
from ep_ops.lowering import cpu, select


@pytest.mark.parametrize(
    "flags", [["--device", "cpu"], pytest.param(["--interpret"], marks=pytest.mark.slow)], ids=" ".join
)
def test_every_kernel_passes(capsys, flags):
    assert main(["check", *flags]) == 0
    table = capsys.readouterr().out
    assert table.endswith(" passed, 0 failed\n") and ("triton" in table) == ("--interpret" in flags)
    assert ("compiled" in table) == ("--interpret" not in flags)


@pytest.mark.parametrize(
    "fault", [lambda out: out * 1.05, lambda out: out / 0 * 0, lambda out: out[1]], ids=["wrong", "NaN", "crash"]
)
def test_a_broken_kernel_fails_its_rows(capsys, monkeypatch, fault):
    original, checks = cpu.grouped_wgrad, check._all_checks
    monkeypatch.setattr(cpu, "grouped_wgrad", lambda *args: fault(original(*args)))
    monkeypatch.setattr(select, "_choose", select._choose.__wrapped__)
    monkeypatch.setattr(check, "_SUITES", ["check_core"])
    monkeypatch.setattr(check, "_all_checks", lambda device, small: checks(device, True))
    assert main(["check", "--device", "cpu"]) == 1
    failed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert failed == ["grouped_mm"] * 3
