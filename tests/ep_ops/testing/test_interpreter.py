"""The interpreter's guards catch what a GPU would let pass, and its narrow floats round as torch's do."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

import ep_ops
from ep_ops.lowering.triton import steps


@pytest.fixture(autouse=True)
def _interpreted():
    with ep_ops.testing.interpret():
        yield


@triton.jit
def copy_kernel(source, out, loaded, stored, shift):
    lane = tl.arange(0, 256)
    tl.store(out + lane, tl.load(source + lane + shift, mask=lane < loaded), mask=lane < stored)


@triton.jit
def put_kernel(source, table, shift):
    peer = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(peer + shift + tl.arange(0, 4), tl.load(source + tl.arange(0, 4)))


@triton.jit
def dot_kernel(a, b, out, ROWS: tl.constexpr, TRANSPOSED: tl.constexpr):
    rows, lane = tl.arange(0, ROWS)[:, None] * 64, tl.arange(0, 64)
    right = tl.trans(tl.load(b + lane[:, None] + lane * 64)) if TRANSPOSED else tl.load(b + lane[:, None] * 64 + lane)
    tl.store(out + rows + lane, tl.dot(tl.load(a + rows + lane), right, input_precision="ieee"))


@pytest.mark.parametrize(
    ("loaded", "stored", "shift", "access"), [(9, 8, 0, "load"), (8, 8, -1, "load"), (8, 9, 0, "store")]
)
def test_one_element_out_of_bounds_raises(loaded, stored, shift, access):
    memory = torch.zeros(64)
    with pytest.raises(InterpreterError, match=f"a {access} is out of bounds"):
        copy_kernel[(1,)](memory[8:16], memory[32:40], loaded, stored, shift)
    assert not memory.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_a_masked_load_without_other_gives_nan(dtype):
    out = torch.zeros(8)
    copy_kernel[(1,)](torch.ones(8).to(dtype), out, 6, 8, 0)
    assert out[:6].eq(1).all() and out[6:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2])
def test_narrow_floats_round_as_in_torch(dtype):
    values, out = torch.randn(256) * 20, torch.zeros(256, dtype=dtype)
    copy_kernel[(1,)](values, out, 256, 256, 0)
    assert torch.equal(out.float(), values.to(dtype).float())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [16, 128])
def test_a_dot_sums_every_element_in_order(rows, transposed):
    """Powers of two make each product exact, so the bits depend on the order of the sum alone."""
    a, b, out = torch.randn(rows, 64), 2.0 ** torch.randint(-3, 4, (64, 64)), torch.empty(rows, 64)
    dot_kernel[(1,)](a, b, out, rows, transposed)
    assert torch.equal(out, sum(a[:, k, None] * b[k] for k in range(64)))


def test_a_raw_pointer_is_held_to_its_mapping(tmp_path):
    peer = torch.from_file(str(tmp_path / "peer"), shared=True, size=2**14)
    table = torch.tensor([peer.data_ptr()])
    put_kernel[(1,)](torch.ones(4), table, 2**14 - 4)
    assert peer.sum() == 4
    with pytest.raises(InterpreterError, match="out of bounds"):
        put_kernel[(1,)](torch.ones(4), table, 2**14 - 3)


def test_an_unwritten_output_is_nan(monkeypatch):
    whole = steps.grouped_gemm

    def leaving_the_tail(gemm, *rest):
        whole(gemm._replace(epilogue=gemm.epilogue._replace(zero_tail=False)), *rest)

    monkeypatch.setattr(steps, "grouped_gemm", leaving_the_tail)
    out = ep_ops.grouped_mm(torch.ones(8, 4), torch.ones(2, 4, 4), torch.tensor([3, 5], dtype=torch.int32))
    assert out[:5].eq(4).all() and out[5:].isnan().all()


def test_buffers_of_compiled_code_are_poisoned():
    allocate = torch._C._dynamo.guards._empty_strided_cpu
    assert allocate((3,), (1,), torch.float32).isnan().all()
    assert (allocate((3,), (1,), torch.int32) > 2**29).all()
