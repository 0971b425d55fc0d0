"""``python -m ep_ops check``."""

import pytest

import ep_ops
from ep_ops.__main__ import main
from ep_ops.cli import check, check_kernels
from ep_ops.lowering import cpu, select
from ep_ops.lowering.registry import Kernel


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--device", "cpu"], ["--interpret"]], ids=" ".join)
def test_every_kernel_passes(capsys, flags):
    assert main(["check", *flags]) == 0
    table = capsys.readouterr().out
    assert table.endswith(" passed, 0 failed\n") and ("triton" in table) == ("--interpret" in flags)
    assert ("compiled" in table) == ("--interpret" not in flags)


@pytest.mark.parametrize(
    "fault", [lambda out: out * 1.05, lambda out: out / 0 * 0, lambda out: out[1]], ids=["wrong", "NaN", "crash"]
)
def test_a_broken_kernel_fails_its_rows(capsys, monkeypatch, fault):
    plain, _ = select.kernels("cpu", "grouped_wgrad")
    broken = Kernel("grouped_wgrad", lambda *args: fault(plain.run(*args)))
    monkeypatch.setattr(cpu, "KERNELS", [broken, *cpu.KERNELS])
    monkeypatch.setattr(select, "_choose", select._choose.__wrapped__)
    monkeypatch.setattr(check, "_SUITES", [lambda device, small: check_kernels.plain_checks(device, True)])
    assert main(["check", "--device", "cpu"]) == 1
    failed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert failed == ["grouped_mm"] * 3


def test_a_row_that_compares_the_reference_with_itself_is_not_counted(capsys, monkeypatch):
    monkeypatch.setattr(check, "_SUITES", [lambda device, small: check_kernels.fp8_checks(device, True)])
    assert main(["check", "--device", "cpu"]) == 0
    table = capsys.readouterr().out
    assert "not counted" not in table and table.endswith("\n15 passed, 0 failed\n")
    with ep_ops.backend("reference"):
        main(["check", "--device", "cpu"])
    table = capsys.readouterr().out
    assert table.count("not counted") == 15 and table.endswith("\n0 passed, 0 failed\n")
