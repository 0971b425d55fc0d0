"""What a launch does on a machine with several GPUs, against stand-ins."""

import contextlib
import types
from unittest import mock

import torch

from ep_ops.lowering.triton.launch import launch


def test_a_kernel_starts_on_the_device_of_its_first_argument():
    current, launched_on = ["cuda:0"], []

    @contextlib.contextmanager
    def switch(device):
        current.append(device)
        yield
        current.pop()

    kernel = mock.MagicMock(params=[])
    kernel[(1,)].side_effect = lambda tensor: launched_on.append(current[-1])
    with mock.patch.object(torch.cuda, "device", switch):
        launch(kernel, (1,), types.SimpleNamespace(is_cuda=True, device="cuda:1"))
    assert (launched_on, current) == (["cuda:1"], ["cuda:0"])
