"""What deterministic mode does to the tiles. Only a GPU shows the bits: see ``tests/gpu``."""

import pytest
import torch

import ep_ops
from ep_ops.lowering.triton.launch import logged
from tests.support.oracle import assert_near, composed, fused, make_case


def gemms(launches):
    """The constants of each GEMM."""
    return [each.options for each in launches if "EPILOGUE" in each.options]


@pytest.mark.parametrize(
    ("dtype", "fp8"),
    [(torch.bfloat16, None), (torch.float32, None), (torch.bfloat16, "rowwise"), (torch.bfloat16, "blockwise")],
)
def test_deterministic_tiles_do_not_depend_on_the_batch(poisoned_memory, dtype, fp8):
    with ep_ops.testing.interpret(), logged() as launches:
        for tokens in (1, 20, 70):
            case = make_case(T=tokens, E=1, K=1, dtype=dtype)
            fused(case.ids, **case.tensors, fp8=fp8)
    first, second, *_ = gemms(launches)
    assert gemms(launches) == [first, second] * 3


@pytest.mark.parametrize("layer", [fused, composed])
@pytest.mark.parametrize(("tokens", "height"), [(9, 16), (40, 64)])
def test_small_batches_otherwise_take_small_tiles(layer, tokens, height):
    case = make_case(T=tokens, E=3, dtype=torch.float16, bias=True)
    with ep_ops.testing.interpret(), logged() as launches:  # the interpreter poisons fresh memory itself
        assert_near(case.run(layer), case.expected(), torch.float16)
    assert {options["BM"] for options in gemms(launches)} == {height}
