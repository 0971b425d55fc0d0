"""What the kernels need to know about a device, which may be a pretended one."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Target:
    name: str  # "sm_90", "gfx942"
    processors: int
    shared_memory: int  # bytes that one program may use

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 on AMD."""
        return 0 if self.is_amd else int(self.name.removeprefix("sm_"))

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

_pretended: Target | None = None


@contextlib.contextmanager
def pretend(target: Target) -> Iterator[None]:
    """Let Triton kernels be chosen and tiled for ``target``, whatever device the tensors are on."""
    global _pretended
    previous, _pretended = _pretended, target
    try:
        yield
    finally:
        _pretended = previous


def pretended() -> Target | None:
    return _pretended


def target_of(device: torch.device) -> Target:
    """The GPU that Triton kernels on ``device`` are built for."""
    return _pretended or _real_target(device)


@functools.cache
def _real_target(device: torch.device) -> Target:
    properties: Any = torch.cuda.get_device_properties(device)  # its stub lacks the opt-in limit
    if torch.version.hip:
        return Target(properties.gcnArchName.split(":")[0], properties.multi_processor_count, 64 * 1024)
    name = f"sm_{properties.major}{properties.minor}"
    return Target(name, properties.multi_processor_count, properties.shared_memory_per_block_optin)
