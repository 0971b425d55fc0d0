"""What deterministic mode does to the tiles. Only a GPU shows the bits: see ``tests/gpu``."""

import pytest
import torch

import ep_ops
from ep_ops.lowering.triton import fp8_gemm, gemm
from tests.support.oracle import assert_near, composed, fused, make_case


@pytest.fixture
def launches(monkeypatch):
    """The constants of each GEMM that is launched."""
    seen, launch = [], gemm.launch
    for module in (gemm, fp8_gemm):
        monkeypatch.setattr(module, "launch", lambda *args, **options: (seen.append(options), launch(*args, **options)))
    return seen


@pytest.mark.parametrize(
    ("dtype", "fp8"),
    [(torch.bfloat16, None), (torch.float32, None), (torch.bfloat16, "rowwise"), (torch.bfloat16, "blockwise")],
)
def test_deterministic_tiles_do_not_depend_on_the_batch(poisoned_memory, launches, dtype, fp8):
    for tokens in (1, 20, 70):
        case = make_case(T=tokens, E=1, K=1, dtype=dtype)
        with ep_ops.testing.interpret():
            fused(case.ids, **case.tensors, fp8=fp8)
    assert launches == launches[:2] * 3


@pytest.mark.parametrize("layer", [fused, composed])
@pytest.mark.parametrize(("tokens", "height"), [(9, 16), (40, 64)])
def test_small_batches_otherwise_take_small_tiles(launches, layer, tokens, height):
    case = make_case(T=tokens, E=3, dtype=torch.float16, bias=True)
    with ep_ops.testing.interpret():  # which poisons fresh memory itself
        assert_near(case.run(layer), case.expected(), torch.float16)
    assert {options["BM"] for options in launches} == {height}
