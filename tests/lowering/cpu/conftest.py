import functools
import os
import shlex

import pytest
import torch

from ep_ops.lowering.cpu import activation, build, library, plain_steps

HOST = build.host_isa()
# name: (flags, whether bf16 goes to torch's GEMM)
VARIANTS = {HOST: (build.ISA_FLAGS[HOST], False), "torch's GEMM": (build.ISA_FLAGS[HOST], True)}
if HOST.startswith("AVX-512"):
    VARIANTS["AVX2"] = (build.ISA_FLAGS["AVX2"], False)
if HOST == "AVX-512 with bf16":
    VARIANTS["AVX-512"] = (build.ISA_FLAGS["AVX-512"], False)
else:
    VARIANTS["emulated bf16 instructions"] = ((*build.ISA_FLAGS[HOST], "-DEP_OPS_EMULATE_PAIRS"), False)
# One form for each width of vector. The others differ from these only in how they multiply bf16.
WIDTHS = [name for name in VARIANTS if name in (HOST, "AVX2")]

on_the_host = pytest.mark.parametrize("variant", [HOST], indirect=True)
on_each_width = pytest.mark.parametrize("variant", WIDTHS, indirect=True)


def on_each_form(*dtypes):
    """bf16 runs on every form, and any other dtype on each width."""
    cases = [(name, dtype) for dtype in dtypes for name in (VARIANTS if dtype == torch.bfloat16 else WIDTHS)]
    return pytest.mark.parametrize(("variant", "dtype"), cases, indirect=["variant"], ids=str)


@functools.cache
def built(flags):
    """EP_OPS_TEST_FLAGS lets another test run these under a sanitizer."""
    return library.load(build.SOURCES / "kernels.cpp", (*flags, *shlex.split(os.environ.get("EP_OPS_TEST_FLAGS", ""))))


@functools.cache
def activation_address(flags, text):
    return activation.load(text, (*flags, *shlex.split(os.environ.get("EP_OPS_TEST_FLAGS", ""))))


def use_activations(monkeypatch, address):
    """``address(text)`` gives the kernels each activation's code, and no cache keeps it."""
    monkeypatch.setattr(activation, "address", address)
    monkeypatch.setattr(activation, "fields", activation.fields.__wrapped__)


@pytest.fixture(params=VARIANTS)
def variant(request, monkeypatch):
    """Runs the test on every form of the kernels that this processor can run."""
    flags, torch_gemm = VARIANTS[request.param]
    monkeypatch.setattr(library, "kernels", lambda: built(flags))
    use_activations(monkeypatch, functools.partial(activation_address, flags))
    monkeypatch.setattr(plain_steps, "has_amx", lambda: torch_gemm)
    return request.param


@pytest.fixture
def threads():
    """``threads(n)`` sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def poisoned_results(monkeypatch):
    """Results start as NaN. Deterministic mode would do that too, but it also changes the choice of kernels."""
    new_empty, strided = torch.Tensor.new_empty, torch.Tensor.new_empty_strided

    def poisoned(make):
        def allocate(*args, **kwargs):
            tensor = make(*args, **kwargs)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else -7)

        return allocate

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(new_empty))
    monkeypatch.setattr(torch.Tensor, "new_empty_strided", poisoned(strided))
