"""Layers on the mock's GPU. The tests share these sizes, so that Triton compiles each kernel once."""

import torch
from torch.utils import _pytree as pytree

from tests.cuda import mock
from tests.lowering.gpu_steps import D, E, F, K, T
from tests.lowering.triton.shapes import layer


def on_gpu(values, device="cuda"):
    def move(tensor):
        if tensor.is_meta:
            return torch.zeros_like(tensor, device=device, requires_grad=tensor.requires_grad)
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

    return pytree.tree_map_only(torch.Tensor, move, values)


def inputs(tokens=T, device="cuda", **options):
    """The arguments of the oracle's ``fused``."""
    return on_gpu(layer(tokens, D, F, E, K, **options), device)


def step(fn, *args, **kwargs):
    """What CUDA gets from a call and its backward pass."""
    with mock.log() as calls:
        results = [each for each in pytree.tree_leaves(fn(*args, **kwargs)) if each.requires_grad]
        torch.autograd.backward(results, [torch.empty_like(each) for each in results])
    for each in pytree.tree_leaves(args):
        each.grad = None
    return calls


def gemms(calls):
    """The launches of ep_ops' GEMMs. Inductor adds a number to their names."""
    return [call for call in calls if call.kind == "kernel" and ("_gemm_" in call.name or "_wgrad_" in call.name)]
