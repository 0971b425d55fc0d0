"""The mock refuses what NVIDIA's documentation says the driver refuses."""

import contextlib
import ctypes
import os
import signal

import pytest
import torch
import triton
import triton.language as tl

from tests.cuda import mock


@triton.jit
def clear_kernel(out):
    tl.store(out, 0)


def reason():
    """Of the last refusal on this thread."""
    text = ctypes.c_char_p()
    mock.library().cuGetErrorString(1, ctypes.byref(text))
    mock.library().cudaGetLastError()
    return text.value.decode()


def test_a_launch_is_logged_with_its_grid_and_parameters():
    out = torch.empty(1, device="cuda")
    with mock.log() as calls:
        clear_kernel[2**31 - 1, 1, 1](out)
        out.cpu()
    launch = calls[0]
    assert (launch.kind, launch.name, launch.grid) == ("kernel", "clear_kernel", [2**31 - 1, 1, 1])
    assert launch.room[0] >= 4 and launch.room[1:] == [-1, -1] and mock.names(calls, "wait")


@pytest.mark.parametrize("grid", [(1, 65536), (1, 1, 65536)])
def test_a_large_grid(grid):
    with pytest.raises(RuntimeError, match=r"the grid \[1, .*65536.* for clear_kernel"):
        clear_kernel[grid](torch.empty(1, device="cuda"))


def test_blocks_and_shared_memory():
    out, driver = torch.empty(1, device="cuda"), mock.library()
    kernel = ctypes.c_void_p(clear_kernel[(1,)](out).function)
    pointers = (ctypes.c_void_p * 3)(out.data_ptr())
    parameters = (ctypes.c_void_p * 3)(*(ctypes.addressof(pointers) + 8 * index for index in range(3)))

    def launch(threads=128, shared=0):
        return driver.cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, shared, None, parameters, None)

    def opt_in(size):
        return driver.cuFuncSetAttribute(kernel, 8, size)

    assert launch(shared=48 << 10) == 0
    assert launch(threads=256) and "the block [256, 1, 1]" in reason()
    assert launch(shared=(48 << 10) + 1) and "shared memory" in reason()
    assert opt_in((227 << 10) + 1) and "shared memory" in reason()
    assert opt_in(227 << 10) == 0 and launch(shared=227 << 10) == 0


def test_pointers_to_the_host_and_to_another_device():
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        clear_kernel[(1,)](torch.empty(1))
    with pytest.raises(RuntimeError, match="a pointer to another device"):
        clear_kernel[(1,)](torch.empty(1, device="cuda:1"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_host_cannot_follow_a_device_pointer():
    address = torch.empty(1, device="cuda").data_ptr()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        os._exit(ctypes.c_uint8.from_address(address).value)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        ({}, None),
        ({"address": 520}, "address"),
        ({"sizes": (64, 0)}, "size"),
        ({"stride": 136}, "stride"),
        ({"box": (64, 257)}, "box"),
        ({"box": (4, 8)}, "box"),
        ({"box": (128, 8)}, "swizzle"),
    ],
)
def test_tensor_maps(change, refused):
    given = {"address": 512, "sizes": (64, 64), "stride": 128, "box": (64, 8)} | change
    bfloat16, swizzle_128, memory = 9, 3, torch.empty(128, dtype=torch.uint8)
    wide, narrow = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    tensor = ctypes.c_void_p(given["address"]), wide(*given["sizes"]), wide(given["stride"])
    tiles = narrow(*given["box"]), narrow(1, 1), 0, swizzle_128, 0, 0
    status = mock.library().cuTensorMapEncodeTiled(ctypes.c_void_p(memory.data_ptr()), bfloat16, 2, *tensor, *tiles)
    assert status == 0 if refused is None else status and reason().endswith(f"a tensor map's {refused}")


@contextlib.contextmanager
def capture(statuses):
    """By the driver's own calls: after a failed capture, torch's allocator and generator would stay in it."""
    stream, driver = torch.cuda.Stream(), mock.library()
    with torch.cuda.stream(stream):
        assert driver.cudaStreamBeginCapture(ctypes.c_void_p(stream.cuda_stream), 0) == 0
        try:
            yield stream
        finally:
            graph = ctypes.byref(ctypes.c_void_p())
            statuses.append(driver.cudaStreamEndCapture(ctypes.c_void_p(stream.cuda_stream), graph))
            driver.cudaGetLastError()


@pytest.mark.parametrize(
    ("call", "refused"),
    [
        (lambda _: torch.cuda.current_stream().synchronize(), "cudaStreamSynchronize"),
        (lambda _: torch.cuda.synchronize(), "cudaDeviceSynchronize"),
        (lambda _: torch.cuda.current_stream().query(), "cudaStreamQuery"),
        (lambda _: torch.cuda.current_stream().record_event().query(), "cudaEventQuery"),
        (
            lambda _: torch.cuda.check_error(mock.library().cudaMalloc(ctypes.byref(ctypes.c_void_p()), 8)),
            "cudaMalloc",
        ),
        (lambda earlier: earlier.wait(), "a wait for an event from outside"),
    ],
)
def test_calls_during_a_capture(call, refused):
    earlier, statuses = torch.cuda.current_stream().record_event(), []
    with capture(statuses), pytest.raises(RuntimeError, match=f"{refused} during a capture"):
        call(earlier)
    assert statuses == [901]  # invalidated


def test_a_stream_that_leaves_a_capture_must_join_it_again():
    x, side, statuses = torch.empty(1, device="cuda"), torch.cuda.Stream(), []
    for joins in (True, False):
        with mock.log() as calls, capture(statuses) as stream:
            side.wait_stream(stream)
            with torch.cuda.stream(side):
                x.zero_()
            if joins:
                stream.wait_stream(side)
            x.zero_()
        assert all(call.captured for call in calls) and calls[1].follows(calls[0]) == joins
    assert statuses == [0, 904]


def test_torchs_own_rules_hold():
    with pytest.raises(NotImplementedError, match="Float8"):
        torch.empty(2, device="cuda", dtype=torch.float8_e4m3fn) * 2
    with pytest.raises(RuntimeError, match="Message length"):
        torch._assert_async(torch.empty(1, device="cuda"), "x" * 255)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(80 << 30, dtype=torch.uint8, device="cuda")
