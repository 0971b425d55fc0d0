import pytest
import torch

import ep_ops
from tests.support import speed

# For a test that calls on_backend itself, so that what it compares with runs outside.
kernels = pytest.mark.parametrize("backend", ["cpu", "triton"])


def pytest_report_header():
    return None if speed.has_quick_compiler() else "Inductor's tests run faster with clang, lld and libomp installed."


def pytest_collection_finish():
    speed.apply()


def on_backend(name):
    return ep_ops.testing.interpret() if name == "triton" else ep_ops.backend(name)


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    """Runs the test once on each backend; Triton's kernels go through the interpreter."""
    with on_backend(request.param):
        yield request.param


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
