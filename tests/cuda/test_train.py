"""``python -m ep_ops train --device cuda``. Its losses mean nothing here."""

import pytest

from ep_ops.__main__ import main
from tests.cuda import mock
from tests.cuda.steps import gemms


@pytest.mark.parametrize("flags", [[], ["--fp8", "blockwise"]], ids=["bf16", "fp8"])
def test_the_job_goes_through_inductor_and_tritons_launcher(flags, capsys):
    with mock.log() as calls:
        assert main(["train", "--device", "cuda", "--layers", "1", "--steps", "3", *flags]) == 0
    output = capsys.readouterr().out
    assert "1 on Mock H100" in output and "kernels  triton" in output and "step 3/3" in output
    assert len(gemms(calls)) == 3 * 6 and any(name.startswith("triton_poi") for name in mock.names(calls, "kernel"))
    # The products of both precisions are one kernel. Their operands' casts and their weight gradients are not.
    assert any(name.startswith("fp8_quantize") for name in mock.names(calls, "kernel")) == bool(flags)
    assert [call.name.startswith("fp8_") for call in gemms(calls) if "_wgrad_" in call.name] == [bool(flags)] * 6
