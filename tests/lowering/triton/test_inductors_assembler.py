"""Kernels with no register to spare, as assembled by the ptxas that Inductor takes from a CUDA build of torch."""

import functools

import pytest

from bench.audit import audit
from tests.lowering.triton.shapes import layer
from tests.support.oracle import fused

pytestmark = [pytest.mark.audit, pytest.mark.versions]


@pytest.mark.parametrize(("dim", "hidden"), [(256, 128), (4096, 1024)])
def test_a_blockwise_step_on_hopper_does_not_spill(dim, hidden):
    step = functools.partial(fused, fp8="blockwise")
    reports = audit(step, *layer(D=dim, F=hidden), target="sm_90", mode="static")
    assert "activate" in [report.constants.get("EPILOGUE") for report in reports]
    assert [fault for report in reports for fault in report.faults()] == []
