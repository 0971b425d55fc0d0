"""Matrix products in whichever precision this processor is fast in, and the scratch memory that they reuse."""

import functools
import math

import torch
from torch import Tensor

# Up to this many rows a product is bound by reading its weight, and widening the weight first only adds traffic.
FEW_ROWS = 4


@functools.cache
def _has_instructions(dtype: torch.dtype) -> bool:
    flags = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("amx_fp16",)}
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(flag, False) for flag in flags.get(dtype, ()))


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype to multiply in. Without 16-bit instructions, fp32 is many times faster."""
    return dtype if _has_instructions(dtype) else torch.float32


def weight_dtype(rows: int, weight: Tensor) -> torch.dtype:
    """The dtype for ``rows`` rows times ``weight``. Torch vectorizes 16-bit sums only over adjacent elements."""
    return weight.dtype if rows <= FEW_ROWS and weight.stride(0) == 1 else product_dtype(weight.dtype)


class Scratch:
    """Named buffers that last for one kernel call. Reuse keeps them in cache, and spares the page faults."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def empty(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """A contiguous tensor, valid until the next request for this name."""
        size = math.prod(shape)
        buffer = self._buffers.get((name, dtype))
        if buffer is None or buffer.shape[0] < size:
            buffer = self._buffers[name, dtype] = torch.empty(size, dtype=dtype, device="cpu")
        return buffer[:size].view(shape)

    def like(self, name: str, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        """``matrix`` itself if it has ``dtype``; else room for it in that dtype, in the same memory order."""
        if matrix.dtype == dtype:
            return matrix
        if matrix.stride(0) < matrix.stride(1):
            return self.empty(name, dtype, *matrix.T.shape).T
        return self.empty(name, dtype, *matrix.shape)

    def cast(self, name: str, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        """``matrix`` in ``dtype``."""
        return matrix if matrix.dtype == dtype else self.like(name, matrix, dtype).copy_(matrix)

    def weight(self, name: str, matrix: Tensor, rows: int) -> Tensor:
        """``matrix`` in the dtype in which ``rows`` rows are fastest to multiply by it."""
        return self.cast(name, matrix, weight_dtype(rows, matrix))

    def select(self, name: str, source: Tensor, index: Tensor, dtype: torch.dtype) -> Tensor:
        """``source[index]`` in ``dtype``."""
        out = self.empty(name, source.dtype, index.shape[0], source.shape[1])
        return self.cast(name, torch.index_select(source, 0, index, out=out), dtype)

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None, *, out: Tensor) -> Tensor:
        """``out = rows @ weight + bias``, multiplied in the dtype of ``weight``."""
        product = self.like("product", out, weight.dtype)
        torch.mm(self.cast("operand", rows, weight.dtype), weight, out=product)
        if bias is not None:
            product.add_(bias)
        return out if product is out else out.copy_(product)
