"""Kernel selection, and its override."""

import types
from unittest import mock

import pytest
import torch

import ep_ops
from ep_ops.lowering import select, target
from tests.support.oracle import composed, fused, make_case


def backends_of(run):
    used = {}
    with select.observe(lambda choice: used.update({choice.op: choice.backend})):
        run()
    return used


def test_the_default_on_cpu():
    assert backends_of(lambda: make_case().run(fused)) == {
        "sort_routes": "cpu",
        "moe_forward": "cpu",
        "moe_backward": "cpu",
    }
    wide = backends_of(lambda: make_case(dtype=torch.float64).run(composed))
    assert {backend for op, backend in wide.items() if op != "sort_routes"} == {"reference"}  # a plan has no floats


def test_the_context_overrides_the_environment(monkeypatch):
    case = make_case()
    monkeypatch.setenv("EP_OPS_BACKEND", "reference")
    assert backends_of(lambda: case.run(fused))["moe_forward"] == "reference"
    with ep_ops.backend("cpu"):
        assert backends_of(lambda: case.run(fused))["moe_forward"] == "cpu"
    monkeypatch.setenv("EP_OPS_BACKEND", "fast")
    with pytest.raises(ValueError, match="EP_OPS_BACKEND is 'fast'"):
        case.run(fused)


def test_backward_uses_the_forwards_backend():
    case = make_case()
    with ep_ops.backend("reference"):
        y = fused(case.ids, **{name: tensor.requires_grad_() for name, tensor in case.tensors.items()})
    assert backends_of(y.sum().backward) == {"moe_backward": "reference"}


def test_triton_on_cpu_points_to_the_interpreter():
    with ep_ops.backend("triton"), pytest.raises(ValueError, match=r"ep_ops\.testing\.interpret"):
        make_case().run(fused)


def on_device(name, dtype=torch.bfloat16):
    tensor = mock.Mock(spec=torch.Tensor)
    tensor.device, tensor.dtype = torch.device(name), dtype
    return [tensor]


def test_a_gpu_gets_triton_and_any_fallback_warns():
    def gpu(major, minor):
        return types.SimpleNamespace(major=major, minor=minor, multi_processor_count=1, shared_memory_per_block_optin=1)

    with mock.patch("torch.cuda.get_device_properties", lambda device: gpu(9, 0) if device.index == 90 else gpu(7, 5)):
        assert select.select("gather", on_device("cuda:90"), "auto").backend == "triton"
        assert target.target_of(torch.device("cuda:90")).name == "sm_90"
        for args, reason in (
            (on_device("cuda:75"), "this GPU is sm_75"),
            (on_device("cuda:90", torch.float64), "float64"),
            (on_device("mps"), "need a CUDA or ROCm device"),
        ):
            with pytest.warns(UserWarning, match=reason):
                assert select.select("gather", args, "auto").backend == "reference"
        with pytest.raises(ValueError, match="tensors are on cuda:90"):
            select.select("gather", on_device("cuda:90"), "cpu")
