"""Compiles launches for a GPU that is not there, and reports what the machine code uses."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.nvidia.compiler import get_ptxas_version
from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from bench import sass
from ep_ops.lowering.target import Target
from ep_ops.testing import _replay
from ep_ops.testing._codegen import generated_source, kernel_sources
from ep_ops.testing._fake_gpu import fake_gpu, known_target, pretend, stub_driver
from ep_ops.testing._tracing import Call

MODES = ("eager", "static", "dynamic")
# By an architecture's heuristics, where the plain MMA of its vendor would be too slow.
_MATRIX_INSTRUCTIONS = {"sm90": "[HQ]GMMA", "sm100": r"UTC\w*MMA"}


@dataclasses.dataclass(frozen=True)
class Report:
    """One compiled kernel."""

    name: str
    target: Target
    constants: dict[str, Any]  # constexpr arguments, and others that are None or 1
    warps: int
    stages: int
    registers: int  # a thread's
    spilled: int  # bytes a thread
    shared_memory: int
    asm: dict[str, Any] = dataclasses.field(repr=False)  # the result of each stage of the compiler
    ir: str = dataclasses.field(repr=False)  # Triton's, after pipelining
    options: Any = dataclasses.field(repr=False)  # those that it was compiled with
    ptx: str = dataclasses.field(repr=False)  # NVIDIA
    buffers: tuple[int, ...]  # the depth of each pipelined matrix operand
    grid: tuple[int, ...] = ()  # this and the operands are those of its first launch, and known only in eager mode
    operands: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def code(self) -> tuple[str, ...]:
        """Each instruction's mnemonic, with modifiers: ``"LDG.E.128"``. Disassembling takes longer than compiling."""
        if self.target.is_amd:
            return tuple(re.findall(r"^\t([a-z]\w+)", self.asm["amdgcn"], re.MULTILINE))
        return tuple(each.mnemonic for each in _disassemble(self.asm["cubin"]))

    @functools.cached_property
    def main_loop(self) -> tuple[str, ...]:
        """NVIDIA: the instructions of one step, with their operands."""
        return () if self.target.is_amd else sass.main_loop(_disassemble(self.asm["cubin"]))

    def count(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, name)) for name in self.code)

    @property
    def matmul_loops(self) -> list[str]:
        """The loops around the first MMA in :attr:`ir`, from the inside out."""
        lines = re.split(r"ttng\.warp_group_dot |tt\.dot ", self.ir)[0].splitlines()
        loops, depth = [], len(lines[-1]) - len(lines[-1].lstrip())
        for line in reversed(lines):
            if (indent := len(line) - len(line.lstrip())) < depth:
                depth = indent
                loops += [line.strip()] * ("scf.for" in line)
        return loops

    @property
    def resident(self) -> int:
        """How many programs fit on one multiprocessor together."""
        return self.target.resident(self.warps, self.registers, self.shared_memory)

    def faults(self, *, matmul: bool = False, mover: bool = False) -> list[str]:
        """What is wrong with the kernel. A ``matmul``, or a ``mover`` of rows, must use the fast instructions too."""
        found = []
        if self.shared_memory > self.target.shared_memory:
            found.append(f"needs {self.shared_memory} bytes of shared memory, of {self.target.shared_memory}")
        if self.spilled:
            found.append(f"spills {self.spilled} bytes")
        if matmul:
            instruction = _MATRIX_INSTRUCTIONS.get(self.target.architecture.heuristics, "[HQ]MMA|v_mfma")
            if not self.count(instruction):
                found.append(f"has no {instruction} instruction")
            if not self.target.is_amd and len(self.buffers) < 2:
                found.append("does not pipeline the loads of both operands")
        if mover:
            wide = "(global|buffer)_{}_dwordx4" if self.target.is_amd else r"{}G\.E\S*\.128"
            for access in ("load", "store") if self.target.is_amd else ("LD", "ST"):
                if not self.count(wide.format(access)):
                    found.append(f"has no 128-bit {access}")
        return [f"{self} {fault}" for fault in found]

    def __str__(self) -> str:
        shown = ", ".join(f"{name}={value}" for name, value in self.constants.items() if name.isupper())
        return f"{self.name}({shown}) on {self.target.name}"


def audit(fn: Callable[..., object], *args: object, target: str, mode: str = "eager") -> list[Report]:
    """The distinct hand-written kernels that ``fn(*args)`` launches, forward and backward. Meta tensors will do.

    ``mode`` is ``"eager"``, or ``"static"`` or ``"dynamic"`` for Inductor's launches.
    """
    assert mode in MODES, mode
    call, gpu = Call(fn, args), known_target(target)
    if mode == "eager":
        graphs, _ = _replay.trace(call)
        with record(target) as reports:
            _replay.replay(graphs, gpu)
        return reports
    sources = generated_source(call, target, dynamic=mode == "dynamic")
    with fake_gpu(gpu), _assembler(inductors=True):
        kernels = [_compile_as_inductor(text) for source in sources for text in kernel_sources(source).values()]
    return [_report(kernel, gpu) for kernel in kernels]


@contextlib.contextmanager
def record(target: str) -> Iterator[list[Report]]:
    """Compile each launch in the block instead of running it. Call launchers directly, on meta tensors."""
    gpu, run = known_target(target), JITFunction.run
    reports: list[Report] = []
    seen = set()

    def compile_only(
        function: JITFunction, *args: object, grid: tuple[int, ...], warmup: bool, **options: object
    ) -> None:
        kernel = run(function, *map(without_memory, args), grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            operands = operands_of(function, args)
            reports.append(dataclasses.replace(_report(kernel, gpu), grid=grid, operands=operands))

    with (
        pretend(gpu),
        stub_driver(gpu),
        _assembler(inductors=False),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield reports


def operands_of(kernel: JITFunction, args: tuple[object, ...]) -> dict[str, torch.Tensor]:
    """The tensors of a launch, by the names of the kernel's parameters."""
    return {name: arg for name, arg in zip(kernel.arg_names, args, strict=False) if isinstance(arg, torch.Tensor)}


@contextlib.contextmanager
def _assembler(*, inductors: bool) -> Iterator[None]:
    """Assemble with Triton's ptxas, or with Inductor's. They allocate registers differently.

    Inductor prefers the one that comes with some CUDA builds of torch, and leaves it set for the whole process.
    """
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    get_ptxas_version.cache_clear()  # it is a part of the key of Triton's cache
    try:
        with mock.patch.dict(os.environ):
            os.environ.pop("TRITON_PTXAS_PATH", None)
            if inductors:
                _set_triton_ptxas_path.__wrapped__()
            yield
    finally:
        get_ptxas_version.cache_clear()


@dataclasses.dataclass(frozen=True)
class _Pointer:
    """All that Triton asks of a tensor, for one that has no memory."""

    dtype: torch.dtype
    offset: int
    size: int

    def data_ptr(self) -> int:
        return self.offset

    def ptr_range(self) -> int:
        return self.size


def without_memory(arg: object) -> object:
    """A launch's argument, for compiling alone."""
    if not isinstance(arg, torch.Tensor):
        return arg
    return _Pointer(arg.dtype, int(arg.storage_offset()) * arg.element_size(), arg.untyped_storage().nbytes())


def _compile_as_inductor(source: str) -> CompiledKernel:
    """Inductor compiles the kernel and writes its launcher. Only the loading onto the device is left out."""
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    (autotuner,) = (value for value in vars(PyCodeCache.load(source)).values() if isinstance(value, CachingAutotuner))
    with (
        mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        mock.patch.multiple(CompiledKernel, _init_handles=lambda kernel: None, run=None),
    ):
        result = autotuner._precompile_config(autotuner.configs[0])
        result.make_launcher()
    return result.kernel


def _report(kernel: CompiledKernel, gpu: Target) -> Report:
    if gpu.is_amd:
        code = kernel.asm["amdgcn"]
        registers, spilled = _number(r"\.vgpr_count:", code), _number(r"\.private_segment_fixed_size:", code)
    else:
        usage = _inspect(kernel.asm["cubin"], triton.knobs.nvidia.cuobjdump.path, "-res-usage")
        registers, spilled = _number("REG:", usage), _number("STACK:", usage)
    names = kernel.src.fn.arg_names
    # One buffer deep is a result on its way out, or an operand that is not pipelined.
    depths = re.findall(r"local_alloc\s+: \(\) -> !ttg\.memdesc<([2-9])x\d+x\d+x", kernel.asm["ttgir"])
    return Report(
        name=re.sub(r"_\d+$", "", kernel.name),
        target=gpu,
        constants={names[path[0]]: value for path, value in sorted(kernel.src.constants.items())},
        warps=kernel.metadata.num_warps,
        stages=kernel.metadata.num_stages,
        registers=registers,
        spilled=spilled,
        shared_memory=kernel.metadata.shared,
        asm=kernel.asm,
        ir=kernel.asm["ttgir"],
        options=kernel.metadata,
        ptx=kernel.asm.get("ptx", ""),
        buffers=tuple(map(int, depths)),
    )


def _number(label: str, text: str) -> int:
    match = re.search(rf"{label}\s*(\d+)", text)
    assert match is not None, f"no {label} in the compiler's output"
    return int(match[1])


def _disassemble(cubin: bytes) -> list[sass.Instruction]:
    return sass.parse(_inspect(cubin, triton.knobs.nvidia.nvdisasm.path, "-c", "--no-dataflow"))


@functools.cache
def _inspect(cubin: bytes, *command: str) -> str:
    """The output of a tool that comes with Triton."""
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.run([*command, path], capture_output=True, text=True, check=True).stdout
