"""What Inductor may assume of rows that come from other ranks."""

import pytest

from ep_ops.testing import pretend_world
from ep_ops.testing._codegen import generated_source
from ep_ops.testing._tracing import Call
from tests.lowering.triton.shapes import layer
from tests.support.oracle import fused


@pytest.mark.versions
def test_a_dropless_backward_pass_takes_received_rows_for_aligned():
    """Otherwise the derivative's GEMM loses its wide loads, and spills. Inductor asserts what it assumes."""
    with pretend_world(2) as group:
        call = Call(fused, layer(300, 256, 128, 4, 2), {"experts": 8, "plan": {"group": group}})
        _, backward = generated_source(call, "sm_90")
    assert "assert_alignment(" in backward and "assumed to be not aligned" not in backward
