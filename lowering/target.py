"""What the kernels need to know about a GPU: its architecture, its limits, and how it multiplies FP8 operands."""

import dataclasses
import enum
import fnmatch
import functools
from typing import NamedTuple

import torch

from ep_ops.lowering.torch_private import compat
from ep_ops.meta.formats import DEVICE_E4M3, WHOLE, Format


@dataclasses.dataclass(frozen=True)
class Target:
    name: str  # "sm_90", "gfx942"
    processors: int
    shared_memory: int  # bytes that one program may use
    model: str = ""  # "NVIDIA H100 80GB HBM3"

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 on AMD."""
        return 0 if self.is_amd else int(self.name.removeprefix("sm_"))

    @functools.cached_property
    def architecture(self) -> "Architecture":
        return next(row for row in ARCHITECTURES if fnmatch.fnmatchcase(self.name, row.pattern))

    @property
    def free_processors(self) -> int:
        """The multiprocessors that a persistent grid may count on. torch's carve-out leaves some to communication."""
        return max(self.processors - compat.sm_carveout(), 1)

    @property
    def warp_size(self) -> int:
        return 64 if self.name.startswith("gfx9") else 32

    @property
    def registers(self) -> int:
        """32-bit registers on one multiprocessor."""
        return 2**17 if self.is_amd else 2**16

    def resident(self, warps: int, registers: int, shared_memory: int) -> int:
        """How many programs fit on one multiprocessor together, given a thread's registers and a program's bytes."""
        threads = warps * self.warp_size
        reserved = 0 if self.is_amd else 1024  # CUDA keeps this much of the multiprocessor's memory for each program
        by_registers = self.registers // (threads * -(-registers // 8) * 8)
        by_memory = (self.shared_memory + reserved) // max(shared_memory + reserved, 1)
        return min(by_registers, by_memory, 2048 // threads, 32)


class Architecture(NamedTuple):
    pattern: str  # of the names of its GPUs, with shell wildcards
    heuristics: str  # the file in ``lowering/triton/heuristics`` that chooses its tiles
    fp8: tuple[str, ...] = ()  # the types that it converts to and multiplies in hardware, e4m3 first
    scaled_dot: bool = False  # its FP8 matrix instructions can apply a power of two to each 32 values
    example: Target | None = None  # a real GPU, which the audit and ``ep_ops.testing`` can then compile for


_OCP, _FNUZ = ("e4m3fn", "e5m2"), ("e4m3fnuz", "e5m2fnuz")

# A GPU takes the first row that matches its name.
ARCHITECTURES = (
    Architecture("sm_89", "sm80", _OCP),
    Architecture("sm_[1-8]?", "sm80", example=Target("sm_80", 108, 163 * 1024)),  # A100
    Architecture("sm_90", "sm90", _OCP, example=Target("sm_90", 132, 227 * 1024)),  # H100
    Architecture("sm_10?", "sm100", _OCP, scaled_dot=True, example=Target("sm_100", 148, 227 * 1024)),  # B200
    Architecture("sm_*", "sm80", _OCP, scaled_dot=True),
    Architecture("gfx942", "gfx942", _FNUZ, example=Target("gfx942", 304, 64 * 1024)),  # MI300X
    Architecture("gfx95*", "amd", _OCP, scaled_dot=True),
    Architecture("gfx12*", "amd", _OCP),
    Architecture("gfx*", "amd"),
)
KNOWN = {row.example.name: row.example for row in ARCHITECTURES if row.example}


@functools.cache
def query(device: torch.device) -> Target | None:
    """Ask the driver. The test tools replace this one function to pretend a GPU, so never import it by name."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = properties.gcnArchName.split(":")[0]
        shared_memory = KNOWN[name].shared_memory if name in KNOWN else 64 * 1024
    else:
        name = f"sm_{properties.major}{properties.minor}"
        shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Target(name, properties.multi_processor_count, shared_memory, properties.name)


def gpu_of(device: torch.device) -> Target | None:
    return query(device)


def target_of(device: torch.device) -> Target:
    """The GPU that Triton kernels on ``device`` are built for."""
    gpu = query(device)
    assert gpu is not None, device
    return gpu


class Method(enum.Enum):
    """How a GEMM multiplies two FP8 operands."""

    SCALED = "scaled"  # the matrix instruction applies the scales itself
    NATIVE = "native"  # FP8 matrix instructions, promoted to fp32 and scaled at each block
    WIDENED = "widened"  # the same, on the values widened to fp16, which holds them exactly
    DEQUANTIZED = "dequantized"  # a scale changes inside one instruction, so scales are applied first


def native_elements(gpu: Target | None) -> tuple[str, ...]:
    """The FP8 types that ``gpu`` converts to and multiplies in hardware."""
    return () if gpu is None else gpu.architecture.fp8


def inner_step(a: Format, b: Format) -> int | None:
    """The longest stretch of the inner dimension, in whole matrix instructions, over which no scale changes."""
    blocks = [fmt.columns for fmt in (a, b) if fmt.columns != WHOLE]
    return next((step for step in (128, 64, 32) if all(block % step == 0 for block in blocks)), None)


def method(a: Format, b: Format, gpu: Target) -> Method:
    if inner_step(a, b) is None:
        return Method.DEQUANTIZED
    if not {a.element, b.element} <= set(native_elements(gpu)):
        return Method.WIDENED
    has_mx_scales = all(fmt.pow2 and fmt.columns == 32 for fmt in (a, b))
    return Method.SCALED if gpu.architecture.scaled_dot and has_mx_scales else Method.NATIVE


def settled(fmt: Format, gpu: Target | None) -> Format:
    """``fmt``, with the device's own e4m3 filled in."""
    return fmt._replace(element=(*native_elements(gpu), "e4m3fn")[0]) if fmt.element == DEVICE_E4M3 else fmt
