"""What the kernels need to know about a GPU: its limits, and how it multiplies two quantized operands."""

import dataclasses
import enum
import functools
from typing import Any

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

    @property
    def has_tma(self) -> bool:
        """Whether it has TMA, matrix instructions that read shared memory, and 227 KiB of that."""
        return self.capability // 10 in (9, 10)

    @property
    def has_tensor_memory(self) -> bool:
        """Whether accumulators lie outside the registers. TMA can then gather rows too."""
        return self.capability // 10 == 10

    @property
    def free_processors(self) -> int:
        """Those that a persistent grid may count on: torch's carve-out leaves some to communication."""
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


KNOWN = {
    target.name: target
    for target in (
        Target("sm_80", 108, 163 * 1024),  # A100
        Target("sm_90", 132, 227 * 1024),  # H100
        Target("sm_100", 148, 227 * 1024),  # B200
        Target("gfx942", 304, 64 * 1024),  # MI300X
    )
}


@functools.cache
def query(device: torch.device) -> Target | None:
    """Ask the driver. The test tools replace this one function to pretend a GPU, so never import it by name."""
    if device.type != "cuda":
        return None
    properties: Any = torch.cuda.get_device_properties(device)  # its stub lacks the opt-in limit
    if torch.version.hip:
        name, shared_memory = properties.gcnArchName.split(":")[0], 64 * 1024
    else:
        name, shared_memory = f"sm_{properties.major}{properties.minor}", properties.shared_memory_per_block_optin
    return Target(name, properties.multi_processor_count, shared_memory, properties.name)


def gpu_of(device: torch.device) -> Target | None:
    return query(device)


def target_of(device: torch.device) -> Target:
    """The GPU that Triton kernels on ``device`` are built for."""
    gpu = query(device)
    assert gpu is not None, device
    return gpu


class Method(enum.Enum):
    SCALED = "scaled"  # the matrix instruction applies the scales itself
    NATIVE = "native"  # FP8 matrix instructions, promoted to fp32 and scaled at each block
    WIDENED = "widened"  # the same, on the values widened to fp16, which holds them exactly
    DEQUANTIZED = "dequantized"  # a scale changes inside one instruction, so scales are applied first


def native_elements(gpu: Target | None) -> tuple[str, ...]:
    """The FP8 types that ``gpu`` converts to and multiplies in hardware."""
    if gpu is None:
        return ()
    if gpu.name == "gfx942":
        return ("e4m3fnuz", "e5m2fnuz")
    return ("e4m3fn", "e5m2") if gpu.capability >= 89 or gpu.name.startswith(("gfx95", "gfx12")) else ()


def inner_step(a: Format, b: Format) -> int | None:
    """The longest stretch of the inner dimension, in whole matrix instructions, over which no scale changes."""
    blocks = [fmt.columns for fmt in (a, b) if fmt.columns != WHOLE]
    return next((step for step in (128, 64, 32) if all(block % step == 0 for block in blocks)), None)


def method(a: Format, b: Format, gpu: Target) -> Method:
    if inner_step(a, b) is None:
        return Method.DEQUANTIZED
    if not {a.element, b.element} <= set(native_elements(gpu)):
        return Method.WIDENED
    has_scaled_dot = gpu.capability >= 100 or gpu.name.startswith("gfx95")
    return Method.SCALED if has_scaled_dot and all(c.pow2 and c.columns == 32 for c in (a, b)) else Method.NATIVE


def settled(fmt: Format, gpu: Target | None) -> Format:
    """``fmt``, with the device's own e4m3 filled in."""
    return fmt._replace(element=(*native_elements(gpu), "e4m3fn")[0]) if fmt.element == DEVICE_E4M3 else fmt
