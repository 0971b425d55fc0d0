"""Eager steps, through torch's CUDA kernels' own checks and Triton's launcher."""

import functools
from unittest.mock import patch

import pytest
import torch

import ep_ops
from ep_ops.lowering import values
from ep_ops.lowering.transport import one_sided, protocol
from ep_ops.lowering.transport.agreement import Agreement
from ep_ops.lowering.transport.header import Header
from ep_ops.lowering.transport.one_sided import pool, symmetric_memory
from ep_ops.testing import pretend_world
from ep_ops.testing._replay import without_launches
from tests.cuda import mock
from tests.cuda.steps import gemms, inputs, on_gpu, step
from tests.lowering.gpu_steps import STEPS, packed
from tests.support.oracle import composed, fused

# What the host reads decides how the others go on, so test_ranks.py has them.
WITHOUT_HOST = [name for name in STEPS if not name.startswith(("dropless", "shuffle", "replicas"))]


@pytest.mark.filterwarnings("ignore:ep_ops")
@pytest.mark.parametrize("name", WITHOUT_HOST)
def test_torch_has_a_kernel_for_every_op_of_a_step_and_the_host_never_waits(name):
    with pretend_world(4 if "two levels" in name else 2) as group:
        call = STEPS[name](group, **({"device": "cuda"} if "router" in name else {}))
        args, kwargs = on_gpu((call.args, call.kwargs))
        with without_launches():  # which spares Triton's compiler
            calls = step(call.fn, *args, **kwargs)
    assert not mock.names(calls, "wait") and "upload" not in mock.names(calls, "copy")


@pytest.mark.parametrize(
    "form", [fused, composed, functools.partial(fused, fp8="blockwise")], ids=["fused", "composed", "fp8"]
)
def test_a_training_step_launches_six_gemms(form):
    calls = step(form, *inputs())
    assert len(gemms(calls)) == 6 and not mock.names(calls, "wait")


def test_packed_weights_under_lora():
    call = packed(None)
    args, kwargs = on_gpu((call.args, call.kwargs))
    calls = step(call.fn, *args, **kwargs)
    assert len(gemms(calls)) == 14 and not mock.names(calls, "wait")


def test_quantizing_on_the_gpu():
    weight = inputs(grad=False)[3]
    for name in ("int8", "int4", "nf4", "mxfp4", "nvfp4"):
        made = ep_ops.quant.quantize(weight, name)
        assert made.is_cuda and made.dequantize().shape == weight.shape


def test_a_layer_on_a_device_that_is_not_the_current_one():
    arguments = inputs(device="cuda:1")
    calls = step(fused, *arguments)
    assert len(gemms(calls)) == 6 and {call.device for call in calls} == {1} and torch.cuda.current_device() == 0


def test_decoding_repeats_four_launches_also_in_a_cuda_graph():
    arguments, graph = inputs(1, grad=False), torch.cuda.CUDAGraph()
    first, *later = (step(fused, *arguments) for _ in range(3))
    with torch.cuda.graph(graph):
        captured = step(fused, *arguments)
    assert len(first) == 4 and all(call.captured for call in captured)
    for calls in (*later, captured):
        assert [(call.name, call.grid) for call in calls] == [(call.name, call.grid) for call in first]


def test_a_long_assertion_is_cut_to_what_cuda_takes():
    with mock.log() as calls:
        values.assert_on_device(torch.ones(1, device="cuda"), "é" * 128)
    assert "assert_async" in calls[-1].name


class LonePeer(symmetric_memory.SymmetricMemory):
    """The mock has no symmetric memory, so every peer's block is this rank's own."""

    def __init__(self, group, size, device):
        self.origin, self._rank, self._device, self._streams = 512, 0, device, set()
        self.storage = torch.empty(size + 512, dtype=torch.uint8, device=device).untyped_storage()
        self.addresses = self._inboxes = torch.full((2,), self.storage.data_ptr(), device=device)
        self._one_each = torch.arange(3, device=device)

    def barrier(self):
        pass


@pytest.mark.parametrize("splits", [None, [[3, 5], [4, 4], [8, 8]]], ids=["bounded", "dropless"])
def test_the_one_sided_transport_never_waits_for_the_device(splits):
    x, indices = inputs(5, grad=False)[1], torch.zeros(18, dtype=torch.int32, device="cuda")

    def there_and_back(group):
        agreement = Agreement(group, Header.of("a test", {}), x)
        sends = protocol.Sends(agreement, indices[:10].view(5, 2), indices[10:], splits, 8, "auto")
        (arrived,) = one_sided.send(protocol.Message([x]), sends)()
        return one_sided.send_back(protocol.Message([arrived], back=True), sends)()

    with pretend_world(2) as group, patch.object(pool, "connect", LonePeer), mock.log() as calls:
        assert there_and_back(group)[0].shape == x.shape
    assert {"peer_put_kernel", "peer_get_kernel"} <= set(mock.names(calls, "kernel"))
    assert not mock.names(calls, "wait") and ("upload" in mock.names(calls, "copy")) == bool(splits)
