"""A layer's inputs on a device, and the forms of the layer."""

import dataclasses
import functools

import torch

from tests.support.oracle import composed, fused, make_case

LAYERS = {"fused": fused, "composed": composed, "fp8": functools.partial(fused, fp8="blockwise")}


def case_on(device, seed=0, dtype=torch.bfloat16, **sizes):
    """``sizes`` hold on a GPU; a rehearsal takes small ones."""
    case = make_case(**(sizes if device.type == "cuda" else {}), dtype=dtype, seed=seed)
    tensors = {name: tensor.to(device) for name, tensor in case.tensors.items()}
    return dataclasses.replace(case, ids=case.ids.to(device), tensors=tensors, dy=case.dy.to(device))


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
