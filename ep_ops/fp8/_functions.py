"""``quantize`` and ``mm``."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ep_ops._arguments import is_dtensor
from ep_ops._backend import current_backend
from ep_ops._ops import gemm
from ep_ops._weights.base import UNDER_TRANSFORMS
from ep_ops._weights.fp8 import QuantizedTensor, format_of, frozen
from ep_ops.lowering.transport import groups
from ep_ops.meta import checks, formats
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Operand

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def quantize(
    x: Tensor, block: Sequence[int], *, dtype: torch.dtype = torch.float8_e4m3fn, pow2_scale: bool = False
) -> Any:
    """Round ``x [..., M, N]`` to a detached :class:`QuantizedTensor` of ``dtype``. A DTensor keeps its placements.

    ``block`` has two sizes; -1 is a whole dimension, and edge blocks may be short. A block's scale is
    ``amax / finfo(dtype).max``, which ``pow2_scale`` rounds up to a power of two. A NaN or infinity makes its block
    NaN.
    """
    if isinstance(x, QuantizedTensor):
        raise TypeError("x is already a QuantizedTensor. To change its block or dtype, quantize x.dequantize().")
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor of shape [..., M, N], but it is a {type(x).__name__}.")
    if x.dim() < 2:
        raise ValueError(f"x must have shape [..., M, N], but it has {x.dim()} dimensions.")
    checks.float_dtype("x", x.dtype)
    formats.check_dtype("dtype", dtype)
    rows, columns = formats.checked(block)
    fmt = Format(formats.ELEMENTS[dtype], rows, columns, bool(pow2_scale))
    if is_dtensor(x):
        return _sharded_quantize(x, fmt)
    return _wrap(*_parts(x, fmt), fmt, x.dtype)


def _parts(x: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    """The bytes and scales of ``x``, in its memory order: FP8 matrix instructions care which dimension is inner."""
    x = x.detach()
    transposed = x.stride(-2) == 1 and x.stride(-1) != 1
    if transposed:
        x, fmt = x.mT, fmt.transposed()
    data, scale = gemm.quantize(x.flatten(0, -3) if x.dim() > 3 else x, formats.encode(fmt), current_backend())
    if x.dim() > 3:
        data, scale = data.unflatten(0, x.shape[:-2]), scale.unflatten(0, x.shape[:-2])
    return (data.mT, scale.mT) if transposed else (data, scale)


def _wrap(data: Tensor, scale: Tensor, fmt: Format, dtype: torch.dtype) -> QuantizedTensor:
    try:
        qdata = data.view(formats.DTYPES[fmt.element])
    except RuntimeError as error:  # torch 2.11 has no vmap rule for that view
        raise NotImplementedError(f"This torch cannot make a QuantizedTensor in vmap. {UNDER_TRANSFORMS}") from error
    return QuantizedTensor(qdata, scale, (fmt.rows, fmt.columns), dtype=dtype, pow2_scale=fmt.pow2)


def mm(a: Tensor, b: Tensor, *, out_dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """``a [M, K] @ b [K, N]`` in ``out_dtype``, for two :class:`QuantizedTensor` operands. It has no gradient.

    FP8 instructions need blocks along K in multiples of 32, and are fastest with K innermost.
    """
    for name, value in (("a", a), ("b", b)):
        if not isinstance(value, QuantizedTensor) and not is_dtensor(value):
            raise TypeError(f"{name} must be a QuantizedTensor, but it is a {type(value).__name__}. Use fp8.quantize.")
    checks.tensor("a", a, "M, K")
    checks.tensor("b", b, "K, N")
    checks.same_device("b", b, "a", a)
    checks.size("b", b.shape[0], "rows", a.shape[1], "the width of a is")
    if not isinstance(a, QuantizedTensor) or not isinstance(b, QuantizedTensor):
        return _sharded_mm(a, b, out_dtype)
    checks.row_count("a", a.shape[0])
    checks.fp8_result_dtype("out_dtype", out_dtype)
    one_group = a.scale.new_full((1,), a.shape[0], dtype=torch.int32)
    data, scale, fmt = b.qdata.view(torch.uint8)[None], b.scale[None], format_of(b)
    return gemm.multiply(frozen(a), Operand(data, fmt, data, scale), one_group, None, out_dtype, current_backend())


def _sharded_quantize(x: "DTensor", fmt: Format) -> Tensor:
    """Each rank gets its part of what one process would compute, even where a block spans ranks."""
    from ep_ops._distributed import dtensor
    from ep_ops.meta import sharding

    mesh, local = x.device_mesh, x.to_local().detach()
    shape = local.shape
    for mesh_dim, placement in enumerate(x.placements):
        pieces = math.prod([mesh.size(index) for index, other in enumerate(x.placements) if other == placement])
        dim = sharding.shared_block_dim(placement, x.shape, (fmt.rows, fmt.columns), pieces)
        if dim is not None and local.numel() > 0:
            # The largest magnitude on any rank joins the block as one more element, and so sets its scale.
            largest = local.abs().amax(dim, keepdim=True).double().nan_to_num(torch.inf, torch.inf)
            largest = groups.functional_collective("all_reduce", largest, "max", mesh.get_group(mesh_dim).group_name)
            local = torch.cat([local, largest.to(local.dtype)], dim)
    data, scale = _parts(local, fmt)
    data = data[..., : shape[-2], : shape[-1]].contiguous()
    return dtensor.wrap(_wrap(data, scale.contiguous(), fmt, x.dtype), mesh, x.placements, tuple(x.shape))


def _sharded_mm(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    from ep_ops._distributed import dtensor
    from ep_ops.meta import sharding

    if not is_dtensor(a) or not is_dtensor(b) or a.device_mesh != b.device_mesh:
        raise ValueError("a and b must both be DTensors on one mesh, or both be plain QuantizedTensors.")
    placements = [sharding.mm(left, right) for left, right in zip(a.placements, b.placements, strict=True)]
    out = mm(a.to_local(), b.to_local(), out_dtype=out_dtype)
    return dtensor.wrap(out, a.device_mesh, placements, (a.shape[0], b.shape[1]))
