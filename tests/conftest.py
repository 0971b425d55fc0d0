import pytest
import torch

import ep_ops
from ep_ops.lowering.cpu import products


def on_backend(name):
    return ep_ops.testing.interpret() if name == "triton" else ep_ops.backend(name)


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    """Runs the test once on each backend; Triton's kernels go through the interpreter."""
    with on_backend(request.param):
        yield request.param


@pytest.fixture(params=[False, True], ids=["widened", "native bf16"])
def native(request, monkeypatch):
    """Runs the test as on a processor without 16-bit instructions, and as on one with them."""
    monkeypatch.setattr(products, "_has_instructions", lambda dtype: request.param)
    return request.param


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def poisoned_memory():
    """In deterministic mode ``torch.empty`` gives NaN, so an element that no kernel writes fails the test."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
