"""``QuantizedTensor``: FP8 values with their scales."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ep_ops._backend import current_backend
from ep_ops._ops import gemm
from ep_ops._weights.base import COMMON_HANDLERS, PartedTensor, check_part, unguarded, wrapper
from ep_ops.meta import checks, formats, fp8_recipe
from ep_ops.meta.formats import Format
from ep_ops.meta.fp8_recipe import Recipe
from ep_ops.meta.operands import Operand, packed

FORMAT_VERSION = 1


class QuantizedTensor(PartedTensor):
    """FP8 ``qdata [..., M, N]``, not copied, times one fp32 ``scale`` for each ``block``, as in :func:`quantize`.

    ``dtype`` is only a label. ``pow2_scale``, which e8m0 scales imply, promises powers of two. Viewing, joining and
    sharding must keep blocks whole. Arithmetic raises ``NotImplementedError``.
    """

    qdata: Tensor
    scale: Tensor
    block: tuple[int, int]
    pow2_scale: bool
    _HANDLERS: ClassVar = dict(COMMON_HANDLERS)  # _tensor_ops.py adds to it
    _TAKEN_BY = "fp8.mm, grouped_mm or fused_moe"

    @staticmethod
    def __new__(
        cls: Any,
        qdata: Tensor,
        scale: Tensor,
        block: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        pow2_scale: bool = False,
    ) -> "QuantizedTensor":
        block = formats.checked(block)
        _check_parts(qdata, scale, block)
        checks.float_dtype("A QuantizedTensor", dtype)
        pow2_scale = bool(pow2_scale) or scale.dtype == torch.float8_e8m0fnu
        qdata, scale = (part.detach() if part.requires_grad else part for part in (qdata, scale))
        return assemble(qdata, scale if scale.dtype == torch.float32 else scale.float(), block, dtype, pow2_scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, as a plain ``dtype`` tensor."""
        checks.float_dtype("The result of dequantize", dtype)
        data, scale = self.qdata.view(torch.uint8), self.scale
        if self.dim() == 1:
            data, scale = data[None], scale[None]
        values: Tensor = gemm.dequantize(data, scale, formats.encode(format_of(self)), dtype, current_backend())
        return values[0] if self.dim() == 1 else values

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedTensor(shape={tuple(self.shape)}, block={self.block}, qdata={self.qdata.dtype}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Bytes and plain values only, so that the stored form depends on nothing private, here or in torch.
        state = {
            "qdata": self.qdata.view(torch.uint8),
            "format": formats.ELEMENTS[self.qdata.dtype],
            "scale": self.scale,
            "block": self.block,
            "dtype": self.dtype,
            "pow2_scale": self.pow2_scale,
            "parameter": isinstance(self, torch.nn.Parameter),
        }
        return _load, (FORMAT_VERSION, state)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["qdata", "scale"], (self.block, self.dtype, self.pow2_scale)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, size: Any, stride: Any) -> "QuantizedTensor":
        block, dtype, pow2_scale = context
        return assemble(parts["qdata"], parts["scale"], block, dtype, pow2_scale, (size, stride))

    def _with_parts(self, parts: Sequence[Tensor], dtype: torch.dtype | None = None) -> "QuantizedTensor":
        return assemble(parts[0], parts[1], self.block, dtype or self.dtype, self.pow2_scale)


def assemble(
    qdata: Tensor, scale: Tensor, block: tuple[int, int], dtype: torch.dtype, pow2_scale: bool, layout: Any = None
) -> QuantizedTensor:
    """A QuantizedTensor from parts that are known to fit."""
    size, stride = layout or (qdata.shape, qdata.stride())
    self = wrapper(QuantizedTensor, size, stride, qdata.storage_offset(), dtype, qdata)
    self.qdata, self.scale, self.block, self.pow2_scale = qdata, scale, block, pow2_scale
    return self


def format_of(q: QuantizedTensor) -> Format:
    return Format(formats.ELEMENTS[unguarded(q).qdata.dtype], q.block[0], q.block[1], q.pow2_scale)


def frozen(q: QuantizedTensor) -> Operand:
    parts = unguarded(q)
    return packed(format_of(q), parts.qdata.view(torch.uint8), parts.scale)


class Copies(NamedTuple):
    """A weight's cached bytes and scales, as in :class:`Operand`."""

    data: Tensor
    scale: Tensor
    backward_data: Tensor
    backward_scale: Tensor


def as_operand(weight: Tensor, fmt: Format, cached: Copies | None = None) -> Operand:
    """A weight in the recipe's ``fmt``, unless it comes quantized."""
    return (
        frozen(weight)
        if isinstance(weight, QuantizedTensor)
        else Operand(weight, fmt, *(() if cached is None else cached))
    )


def recipe_for(fp8: str | Recipe | None, *weights: Tensor, transposed: bool = False) -> Recipe | None:
    """The recipe that was asked for, or else the one that a quantized weight ``[e, out, in]`` implies."""
    recipe = fp8_recipe.resolve(fp8)
    for weight in weights:
        if recipe is None and isinstance(weight, QuantizedTensor):
            recipe = fp8_recipe.implied(format_of(weight).transposed() if transposed else format_of(weight))
    return recipe


def _check_parts(qdata: Tensor, scale: Tensor, block: tuple[int, int]) -> None:
    for name, part in (("qdata", qdata), ("scale", scale)):
        check_part("QuantizedTensor", name, part)
    formats.check_dtype("The dtype of qdata", qdata.dtype)
    if not scale.is_floating_point():
        raise ValueError(f"scale has dtype {scale.dtype}; use float32. View exponent bytes as torch.float8_e8m0fnu.")
    checks.same_device("scale", scale, "qdata", qdata)
    if qdata.dim() == 0:
        raise ValueError("qdata must have shape [..., M, N], but it has no dimensions.")
    expected = formats.scale_shape(qdata.shape, block)
    if tuple(scale.shape) != expected:
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}, but qdata {tuple(qdata.shape)} with block {block} needs {expected}."
        )


def _load(version: int, state: dict[str, Any]) -> Tensor:
    """Stored files name this function as ``ep_ops.fp8._load``."""
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This QuantizedTensor is stored in format {version}, but this ep_ops reads format {FORMAT_VERSION}. "
            "Upgrade ep_ops."
        )
    qdata = state["qdata"].view(formats.DTYPES[state["format"]])
    q = QuantizedTensor(qdata, state["scale"], state["block"], dtype=state["dtype"], pow2_scale=state["pow2_scale"])
    return torch.nn.Parameter(q, requires_grad=False) if state["parameter"] else q


_load.__module__ = "ep_ops.fp8"
torch.serialization.add_safe_globals([_load])
