"""Each check of the audit fails on a kernel that deserves it."""

import pathlib

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version
from triton.knobs import NvidiaTool

import ep_ops
from bench.audit import audit, record


@triton.jit
def product_kernel(a, b, out, depth, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n, k = tl.arange(0, BM), tl.arange(0, BN), tl.arange(0, BK)
    acc = tl.zeros([BM, BN], tl.float32)
    for first in range(0, depth, BK):
        left = tl.load(a + m[:, None] * depth + (first + k)[None, :])
        acc = tl.dot(left, tl.load(b + n[None, :] * depth + (first + k)[:, None]), acc)
    tl.store(out + m[:, None] * BN + n[None, :], acc)


@triton.jit
def copy_kernel(source, out):
    tl.store(out + tl.arange(0, 2048), tl.load(source + tl.arange(0, 2048)))


def buffer():
    return torch.empty(2**20, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize(
    ("tile", "options", "fault"),
    [
        ((64, 64, 64), {}, None),
        ((64, 64, 256), {"num_stages": 4}, "bytes of shared memory"),
        ((16, 64, 64), {}, "has no [HQ]GMMA"),
        ((64, 64, 64), {"num_stages": 1}, "does not pipeline"),
        ((32, 256, 16), {"num_warps": 1}, "spills"),
    ],
)
def test_faults_of_a_product(tile, options, fault):
    with record("sm_90") as reports:
        product_kernel[(1,)](buffer(), buffer(), buffer(), 1024, *tile, **options)
    found = reports[0].faults(matmul=True)
    assert any(fault in text for text in found) if fault else found == []


@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=pytest.mark.audit)])
def test_narrow_accesses_of_a_mover(target):
    with record(target) as reports:
        copy_kernel[(1,)](buffer(), buffer())
        copy_kernel[(1,)](buffer()[1:], buffer()[1:], num_warps=16)
    assert reports[0].faults(mover=True) == []
    assert ["has no 128-bit" in fault for fault in reports[1].faults(mover=True)] == [True, True]


def test_a_kernel_that_does_not_compile_raises():
    fp8 = buffer().to(torch.float8_e4m3fn)
    with pytest.raises(triton.CompilationError, match="fp8e4nv"), record("sm_80"):
        copy_kernel[(1,)](fp8, fp8)


@pytest.mark.versions
def test_each_mode_takes_the_assembler_that_it_takes_on_a_gpu(monkeypatch):
    """Triton writes the newest PTX that its assembler reads. Only a CUDA build of torch 2.11 gives Inductor another."""
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    tritons = inductors = get_ptxas(90)
    if torch.__version__.startswith("2.11.") and torch.version.cuda:
        inductors = NvidiaTool.from_path(str(pathlib.Path(torch.__file__).with_name("bin") / "ptxas"))
        assert inductors.version != tritons.version

    def counts(ids):
        return ep_ops.make_plan(ids, 4).counts

    for mode, assembler, left_set in (("static", inductors, tritons), ("eager", tritons, inductors)):
        monkeypatch.setenv("TRITON_PTXAS_PATH", left_set.path)
        (report,) = audit(counts, torch.empty(4, 2, dtype=torch.int64, device="meta"), target="sm_90", mode=mode)
        assert ".version {}.{}".format(*divmod(ptx_get_version(assembler.version), 10)) in report.ptx
