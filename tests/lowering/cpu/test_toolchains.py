"""Every instruction set compiles with no warning, NEON runs in an emulator, and AddressSanitizer finds nothing.

These need an x86-64 host with the packages that ``.ci/run`` installs.
"""

import functools
import os
import pathlib
import struct
import subprocess
import sys

import pytest
import torch

import ep_ops
from ep_ops.lowering.cpu import activation as programs
from ep_ops.lowering.cpu import build, library, plain_steps
from ep_ops.lowering.programs.translate import ROWS, Spec, translate
from tests.lowering.cpu.conftest import use_activations
from tests.lowering.cpu.test_kernels import SHAPES, in_fp64, stored
from tests.support.oracle import GPT_OSS, assert_near, composed, fused, make_case
from tests.support.speed import QUICK

pytestmark = pytest.mark.slow

HERE = pathlib.Path(__file__).parent
KERNELS = build.SOURCES / "kernels.cpp"
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")
ARM = "aarch64-linux-gnu"


def every_primitive(pre):
    gate, up = pre.chunk(2, 1)
    mask = ~(gate > 1) & (up <= 1) | (gate == up) | (up != up)
    return torch.where(mask, gate.sin() * up.tanh(), (1 + up.abs()).log().sqrt() + (gate.exp2() / up).floor())


def compile_strictly(compiler, source, out, *flags):
    command = [*compiler, *build.FLAGS, *STRICT, *flags, f"-I{build.SOURCES}", source, "-o", out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return out


@pytest.mark.parametrize(
    ("isa", "instruction"), [("AVX2", "vfmadd231ps"), ("AVX-512", "%zmm31"), ("AVX-512 with bf16", "vdpbf16ps")]
)
def test_gcc_compiles_each_x86_form(tmp_path, isa, instruction):
    code = compile_strictly(["g++"], KERNELS, tmp_path / "code.s", "-S", *build.ISA_FLAGS[isa]).read_text()
    assert instruction in code and ("%zmm" in code) == (isa != "AVX2")


@pytest.mark.parametrize("isa", build.ISA_FLAGS)
def test_clang_accepts_each_form(tmp_path, isa):
    target = [f"--target={ARM}", f"-I/usr/{ARM}/include"] if isa == "NEON" else []
    compile_strictly(["clang++", *target], KERNELS, tmp_path / "none", "-fsyntax-only", *build.ISA_FLAGS[isa])


@pytest.mark.parametrize("isa", build.ISA_FLAGS)
def test_an_activations_code_compiles_with_no_warning(tmp_path, isa):
    text = translate(every_primitive, Spec((ROWS, 8), torch.float32), 4, ()).text
    (source := tmp_path / "activation.cpp").write_text(programs.source(text))
    clang = ["clang++", *([f"--target={ARM}", f"-I/usr/{ARM}/include"] if isa == "NEON" else [])]
    for compiler in ([f"{ARM}-g++" if isa == "NEON" else "g++"], clang):
        compile_strictly(compiler, source, tmp_path / "code.s", "-S", *build.ISA_FLAGS[isa])


def test_the_suites_precompiled_headers_outlast_a_reinstall(tmp_path):
    (header := tmp_path / "header.h").write_text("int value;\n")
    subprocess.run([QUICK, "-xc++-header", header, "-o", f"{header}.pch"], check=True)
    os.utime(header, (1, 1))
    subprocess.run([QUICK, "-xc++", "-include-pch", f"{header}.pch", "-fsyntax-only", os.devnull], check=True)


def test_clangs_build_gives_the_same_bits(monkeypatch):
    case = make_case(T=70, D=90, F=70, E=5, dtype=torch.bfloat16, bias=True)
    want = case.run(fused)
    monkeypatch.setenv("CXX", "clang++")
    other = library.load(KERNELS, build.ISA_FLAGS[build.host_isa()])
    monkeypatch.setattr(library, "kernels", lambda: other)
    torch.testing.assert_close(case.run(fused), want, rtol=0, atol=0)


@pytest.fixture
def neon(tmp_path, monkeypatch):
    """Each kernel call goes to the NEON build under qemu, with its tensors' storages in a file."""
    kernels = compile_strictly([f"{ARM}-g++"], KERNELS, tmp_path / "kernels.so", "-shared")
    runner = compile_strictly([f"{ARM}-g++"], HERE / "emulated.cpp", tmp_path / "emulated")
    path, base, pack = tmp_path / "memory", 2**37, library.run

    activations, marker, packed_earlier = [], 0x0123456789ABCDEF, {}

    @functools.cache
    def compiled(text):
        (tmp_path / "activation.cpp").write_text(programs.source(text))
        return compile_strictly([f"{ARM}-g++"], tmp_path / "activation.cpp", tmp_path / f"{hash(text)}.so", "-shared")

    def address(text):
        activations.append(compiled(text))
        return marker

    def fields(arguments):
        packed = library.fields(arguments)
        packed_earlier[packed] = arguments
        return packed

    def run(kernel, arguments):
        inner = [part for each in arguments if isinstance(each, bytes) for part in packed_earlier.get(each, ())]
        tensors = [each for each in (*inner, *arguments) if isinstance(each, torch.Tensor) and each.numel()]
        storages = [torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) for tensor in tensors]
        header, memory, places = (
            pack(functools.wraps(kernel)(lambda packed, size: packed), arguments),
            bytearray(4096),
            [],
        )
        for tensor, storage in zip(tensors, storages, strict=True):
            places.append(len(memory))
            moved = base + len(memory) + tensor.data_ptr() - storage.data_ptr()
            header = header.replace(struct.pack("Q", tensor.data_ptr()), struct.pack("Q", moved), 1)
            memory += storage.numpy().tobytes() + bytes(-len(storage) % 64)
        path.write_bytes(header + memory[len(header) :])
        command = ["qemu-aarch64", "-L", f"/usr/{ARM}", runner, kernels, kernel.__name__, path, base, len(header)]
        if struct.pack("Q", marker) in header:
            command += [activations[-1], header.index(struct.pack("Q", marker))]
        status = subprocess.run(list(map(str, command))).returncode
        memory = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
        for storage, place in zip(storages, places, strict=True):
            storage.copy_(memory[place : place + len(storage)])
        return status

    monkeypatch.setattr(library, "run", run)
    monkeypatch.setattr(plain_steps, "fields", fields)
    monkeypatch.setattr(plain_steps, "has_amx", lambda: False)
    use_activations(monkeypatch, address)


def test_neon_in_an_emulator(neon):
    for shape, dtype, activation, layout in (
        (SHAPES["one token"], torch.bfloat16, "swiglu", "dense"),
        (SHAPES["every height of few rows"], torch.float16, "relu2", "transposed"),
        (SHAPES["several pieces in a span"], torch.bfloat16, "geglu", "dense"),
        ({"T": 230, "D": 270, "F": 21, "E": 1, "K": 1, "holes": False}, torch.float32, GPT_OSS, "dense"),
        (SHAPES["one token"], torch.float32, every_primitive, "dense"),
    ):
        case = make_case(**shape, dtype=dtype, activation=activation, bias=True)
        with ep_ops.backend("reference"):
            want = in_fp64(case)
        for layer in (fused, composed) if activation == "swiglu" else (fused,):
            assert_near(stored(case, layout).run(layer, plan={"align": 4}), want, dtype)


def test_address_sanitizer_finds_nothing():
    """The kernel tests again, bad ids and offsets included, on builds that check each access."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the first intercepts the second's exceptions
    ]
    environment = {
        "CXX": "env -u LD_PRELOAD g++",  # or the compiler runs under the sanitizer too
        # Each check is a call, since g++ takes minutes to optimize them inline.
        "EP_OPS_TEST_FLAGS": "-O1 -fsanitize=address --param=asan-instrumentation-with-call-threshold=0",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",  # or each allocation takes a stack trace
    }
    tests = [HERE / "test_kernels.py", f"{HERE / 'test_threads.py'}::test_the_bits_do_not_depend_on_the_threads"]
    # The large shapes are slow here, so they run on one form, and in one dtype where they have several.
    selection = "not (blocks or waves or do_not_depend) or (AVX2 and not float16 and not expert-150)"
    if build.host_isa() == "AVX-512 with bf16":  # without bf16 it has this one's vectors, and multiplies as AVX2 does
        selection = f"({selection}) and (not AVX-512 or with)"
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-s", "-k", selection, *tests]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:6000]
