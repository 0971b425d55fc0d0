"""In deterministic mode, a token's forward result has the same bits in any batch."""

import contextlib
import functools

import pytest
import torch

import ep_ops
from tests.gpu.cases import assert_same_bits, case_on
from tests.support.oracle import composed, fused

FORMS = {
    "bf16": (fused, torch.bfloat16),
    "fp16": (fused, torch.float16),
    "fp32": (fused, torch.float32),
    "composed": (composed, torch.bfloat16),
    **{name: (functools.partial(fused, fp8=name), torch.bfloat16) for name in ("rowwise", "blockwise", "mxfp8")},
}


@pytest.mark.parametrize("form", FORMS)
def test_sampling_gives_the_bits_of_training(device, poisoned_memory, form):
    """The batches would otherwise take tiles of 16, 64 and 128 rows. The fixture turns deterministic mode on."""
    layer, dtype = FORMS[form]
    case = case_on(device, dtype=dtype, T=2048, D=1024, F=768, E=8, K=2)
    x, weights, w_in, w_out = case.tensors.values()
    batches = [slice(5, 6), slice(3, 10)] + [slice(100, 300), slice(1, 1500)] * (device.type == "cuda")
    with ep_ops.testing.interpret() if device.type == "cpu" else contextlib.nullcontext():
        trained = layer(case.ids, x, weights, w_in.detach().requires_grad_(), w_out).detach()
        for batch in batches:
            assert_same_bits(layer(case.ids[batch], x[batch], weights[batch], w_in, w_out), trained[batch])
