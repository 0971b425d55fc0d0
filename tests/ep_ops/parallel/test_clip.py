"""Clipping in one process, against torch's own. test_compositions.py clips across meshes."""

import pytest
import torch

from ep_ops.parallel import clip_grad_norm_


def with_gradients(*grads):
    parameters = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad.clone()
    return parameters


@pytest.mark.parametrize("norm_type", [1, 2.0, torch.inf])
@pytest.mark.parametrize("max_norm", [0.1, 1000.0], ids=["clipped", "left alone"])
def test_it_equals_torch(max_norm, norm_type):
    grads = torch.randn(3, 4), torch.randn(5)
    ours, torchs = with_gradients(*grads), with_gradients(*grads)
    got, want = clip_grad_norm_(ours, max_norm, norm_type), torch.nn.utils.clip_grad_norm_(torchs, max_norm, norm_type)
    torch.testing.assert_close([got, *(p.grad for p in ours)], [want, *(p.grad for p in torchs)])


def test_a_refused_norm_leaves_the_gradients():
    parameters = with_gradients(torch.ones(2), torch.tensor([torch.inf]))
    with pytest.raises(RuntimeError, match="norm is inf"):
        clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
    assert parameters[0].grad.tolist() == [1, 1]
