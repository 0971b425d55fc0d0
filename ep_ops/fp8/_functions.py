"""``quantize`` and ``mm``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_ops._backend import current_backend
from ep_ops._exchange import is_dtensor
from ep_ops._ops import fp8 as ops
from ep_ops.fp8._tensor import QuantizedTensor, cast_of
from ep_ops.meta import checks, fp8_blocks, fp8_recipe
from ep_ops.meta.fp8_recipe import Cast


def quantize(
    x: Tensor, block: Sequence[int], *, dtype: torch.dtype = torch.float8_e4m3fn, pow2_scale: bool = False
) -> Any:
    """``x [..., M, N]`` as a :class:`QuantizedTensor`, with one scale for each ``block`` of its last two dimensions.

    In ``block``, -1 is the whole dimension; edge blocks may be short. Each block's largest magnitude becomes the
    largest value of ``dtype`` or, with ``pow2_scale``, the scale is the least power of two that fits it. A NaN or an
    infinity makes its own block NaN. The result is off the autograd graph. A DTensor gives a DTensor, placed alike.
    """
    if isinstance(x, QuantizedTensor):
        raise TypeError("x is already a QuantizedTensor. To change its block or dtype, quantize x.dequantize().")
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor of shape [..., M, N], but it is a {type(x).__name__}.")
    if x.dim() < 2:
        raise ValueError(f"x must have shape [..., M, N], but it has {x.dim()} dimensions.")
    checks.float_dtype("x", x.dtype)
    fp8_recipe.check_dtype("dtype", dtype)
    block = fp8_blocks.checked(block)
    cast = Cast(fp8_recipe.FORMATS[dtype], block[0], block[1], bool(pow2_scale))
    if is_dtensor(x):
        from ep_ops.fp8 import _sharded

        return _sharded.quantize(x, cast)
    return wrap(*quantize_parts(x, cast), cast, x.dtype)


def quantize_parts(x: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
    """The bytes and scales of ``x``, in its memory order: FP8 matrix instructions care which dimension is inner."""
    x = x.detach()
    flip = x.stride(-2) == 1 and x.stride(-1) != 1
    if flip:
        x, cast = x.mT, cast.transposed()
    data, scale = ops.quantize(x.flatten(0, -3) if x.dim() > 3 else x, fp8_recipe.encode(cast), current_backend())
    if x.dim() > 3:
        data, scale = data.unflatten(0, x.shape[:-2]), scale.unflatten(0, x.shape[:-2])
    return (data.mT, scale.mT) if flip else (data, scale)


def wrap(data: Tensor, scale: Tensor, cast: Cast, dtype: torch.dtype) -> QuantizedTensor:
    qdata = data.view(fp8_recipe.DTYPES[cast.format])
    return QuantizedTensor(qdata, scale, (cast.rows, cast.columns), dtype=dtype, pow2_scale=cast.pow2)


def mm(a: Tensor, b: Tensor, *, out_dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """``a [M, K] @ b [K, N]`` for two quantized operands, summed in fp32. It has no gradient.

    Any blocks work. FP8 matrix instructions need blocks that run along K in multiples of 32, and are fastest when K
    is innermost in memory, as in ``quantize(weight, block).mT``.
    """
    if is_dtensor(a) or is_dtensor(b):
        from ep_ops.fp8 import _sharded

        return _sharded.mm(a, b, out_dtype)
    if not isinstance(a, QuantizedTensor) or not isinstance(b, QuantizedTensor):
        name, value = ("b", b) if isinstance(a, QuantizedTensor) else ("a", a)
        raise TypeError(f"{name} must be a QuantizedTensor, but it is a {type(value).__name__}. Use fp8.quantize.")
    checks.tensor("a", a, "M, K")
    checks.tensor("b", b, "K, N")
    checks.same_device("b", b, "a", a)
    checks.size("b", b.shape[0], "rows", a.shape[1], "the width of a is")
    checks.row_count("a", a.shape[0])
    check_result_dtype("out_dtype", out_dtype)
    one_group = a.scale.new_full((1,), a.shape[0], dtype=torch.int32)
    operands = (a.qdata.view(torch.uint8), a.scale, b.qdata.view(torch.uint8).mT[None], b.scale.mT[None])
    casts = fp8_recipe.encode(cast_of(a), cast_of(b).transposed())
    out: Tensor = ops.grouped_mm(*operands, one_group, None, casts, out_dtype, current_backend())
    return out


def check_result_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"{name} is {dtype}, but FP8 products sum in fp32. Use bfloat16, float16 or float32.")
