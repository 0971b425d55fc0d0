"""``QuantizedTensor``: FP8 values with their scales."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops._backend import current_backend
from ep_ops._ops import gemm
from ep_ops._weights import aten
from ep_ops._weights.base import Layout, Op, PartedTensor, handles, make_loader, plain_parts, unguarded
from ep_ops._weights.flat import FlatView
from ep_ops.lowering.torch_private.compat import without_storage
from ep_ops.meta import checks, formats, fp8_recipe
from ep_ops.meta.formats import Block, Format
from ep_ops.meta.fp8_recipe import Recipe
from ep_ops.meta.operands import Operand, packed


class QuantizedTensor(PartedTensor):
    """FP8 values ``qdata [..., M, N]``, times one fp32 ``scale`` for each ``block``, as in :func:`quantize`.

    ``qdata`` is not copied. ``dtype`` is only a label: the dtype of the tensor that this one stands in for.
    ``pow2_scale`` promises that the scales are powers of two, and e8m0 scales imply it. Viewing, joining and sharding
    must keep blocks whole. Arithmetic raises ``NotImplementedError``.
    """

    qdata: Tensor
    scale: Tensor
    block: tuple[int, int]
    pow2_scale: bool
    _PARTS = ("qdata", "scale")
    _TAKEN_BY = "fp8.mm, grouped_mm or fused_moe"
    _HOW_TO_MAKE = "Quantize it with fp8.quantize first."
    _ALIKE_IN = "block and FP8 dtype"

    def __new__(
        cls,
        qdata: Tensor,
        scale: Tensor,
        block: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        pow2_scale: bool = False,
    ) -> "QuantizedTensor":
        block = formats.checked(block)
        qdata, scale = plain_parts("QuantizedTensor", {"qdata": qdata, "scale": scale}).values()
        formats.check_dtype("The dtype of qdata", qdata.dtype)
        if not scale.is_floating_point():
            raise ValueError(
                f"scale has dtype {scale.dtype}; use float32. View exponent bytes as torch.float8_e8m0fnu."
            )
        if qdata.dim() == 0:
            raise ValueError("qdata must have shape [..., M, N], but it has no dimensions.")
        expected = formats.scale_shape(qdata.shape, block)
        if tuple(scale.shape) != expected:
            raise ValueError(
                f"scale has shape {tuple(scale.shape)}, but qdata {tuple(qdata.shape)} with block {block} needs "
                f"{expected}."
            )
        checks.float_dtype("A QuantizedTensor", dtype)
        pow2_scale = bool(pow2_scale) or scale.dtype == torch.float8_e8m0fnu
        return cls._assemble(qdata, scale if scale.dtype == torch.float32 else scale.float(), block, dtype, pow2_scale)

    @staticmethod
    def _assemble(
        qdata: Tensor,
        scale: Tensor,
        blocks: Sequence[int],
        dtype: torch.dtype,
        pow2: bool,
        layout: Layout | None = None,
    ) -> "QuantizedTensor":
        size, stride = layout or (qdata.shape, qdata.stride())
        self = without_storage(QuantizedTensor, size, stride, qdata.storage_offset(), dtype=dtype, device=qdata.device)
        *_, rows, columns = (1, *blocks)  # a vector is one row
        self.qdata, self.scale, self.block, self.pow2_scale = qdata, scale, (int(rows), int(columns)), pow2
        return self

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

    def _options(self) -> dict[str, object]:
        return {"blocks": self.block, "dtype": self.dtype, "pow2": self.pow2_scale}

    def _blocks(self) -> list[int]:
        return list(formats.per_dim(self.block, self.dim()))

    def _cut_error(self, action: str) -> ValueError:
        return ValueError(
            f"{action} would cut the blocks of a QuantizedTensor with block {self.block}. Keep to multiples of the "
            "block in the last two dimensions, or call dequantize() first."
        )

    def _kind(self) -> str:
        return f"block {self.block} in {self.qdata.dtype}"

    def _state(self) -> dict[str, object]:
        return {
            "qdata": self.qdata.view(torch.uint8),
            "format": formats.ELEMENTS[self.qdata.dtype],
            "scale": self.scale,
            "block": self.block,
            "dtype": self.dtype,
            "pow2_scale": self.pow2_scale,
        }


def _from_state(
    qdata: Tensor, format: str, scale: Tensor, block: Block, dtype: torch.dtype, pow2_scale: bool
) -> QuantizedTensor:
    return QuantizedTensor(qdata.view(formats.DTYPES[format]), scale, block, dtype=dtype, pow2_scale=pow2_scale)


QuantizedTensor._load = make_loader(QuantizedTensor, _from_state, "ep_ops.fp8")


# The ops that differ from those of aten.py


@handles("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims", kind=QuantizedTensor)
def _view(op: Op, q: QuantizedTensor, *args: object) -> Tensor:
    qdata = op(q.qdata, *args)
    block = formats.after_view(q.shape, qdata.shape, q.block)
    if block is not None:
        return q._with_parts([qdata, q.scale.reshape(formats.scale_shape(qdata.shape, block))], blocks=block)
    if op is torch.ops.aten.view.default and args == ([-1],):
        return FlatView(q)
    raise q._cut_error(f"Viewing shape {tuple(q.shape)} as {tuple(qdata.shape)}")


@handles("t", "transpose.int", "permute", kind=QuantizedTensor)
def _permute(op: Op, q: QuantizedTensor, *dims: int) -> Tensor:
    parts, order = [op(q.qdata, *dims), op(q.scale, *dims)], aten.dimension_order(q, *dims)
    blocks = [q._blocks()[dim] for dim in order]
    if any(block != 1 for block in blocks[:-2]):
        raise q._cut_error(f"Ordering the dimensions as {tuple(order)}")
    return q._with_parts(parts, blocks=blocks)


@handles("copy_", kind=QuantizedTensor)
def _copy(op: Op, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if isinstance(source, QuantizedTensor) and isinstance(target, QuantizedTensor):
        # A round trip through a flat view, as in DDP, turns a block of WHOLE into the length of a row.
        if (source.block, target.block) == ((1, source.shape[-1]), (1, formats.WHOLE)):
            source = source._with_parts([source.qdata, source.scale], blocks=target.block)
        aten.check_alike("Copying", [target, source])
        if target.pow2_scale and not source.pow2_scale:
            raise ValueError(f"Copying {source} into {target} needs one shape, and pow2_scale if the target has it.")
    return aten.copy(op, target, source, non_blocking)


@handles("cat", kind=QuantizedTensor)
def _cat(op: Op, tensors: list[QuantizedTensor], dim: int = 0) -> Tensor:
    joined = aten.cat(op, tensors, dim)
    if isinstance(joined, QuantizedTensor):
        joined.pow2_scale = all(q.pow2_scale for q in tensors)
    return joined


# As an operand of a GEMM


def format_of(q: QuantizedTensor) -> Format:
    rows, columns = q.block
    return Format(formats.ELEMENTS[unguarded(q).qdata.dtype], rows, columns, q.pow2_scale)


def frozen(q: QuantizedTensor) -> Operand:
    """``q`` as an operand that gets no gradient."""
    parts = unguarded(q)
    return packed(format_of(q), parts.qdata.view(torch.uint8), parts.scale)


class Copies(NamedTuple):
    """A weight's cached bytes and scales, named as in :class:`Operand`."""

    data: Tensor
    scale: Tensor
    backward_data: Tensor
    backward_scale: Tensor


def as_operand(weight: Tensor, fmt: Format, cached: Copies | None = None) -> Operand:
    """``weight`` as it is if it comes quantized. Otherwise the op quantizes it to ``fmt``, unless it is ``cached``."""
    if isinstance(weight, QuantizedTensor):
        return frozen(weight)
    if cached is None:
        return Operand(weight, fmt)
    return Operand(weight, fmt, cached.data, cached.scale, cached.backward_data, cached.backward_scale)


def recipe_for(fp8: str | Recipe | None, *weights: Tensor, transposed: bool = False) -> Recipe | None:
    """The recipe that was asked for, or else the one that a quantized weight ``[e, out, in]`` implies."""
    recipe = fp8_recipe.resolve(fp8)
    for weight in weights:
        if recipe is None and isinstance(weight, QuantizedTensor):
            recipe = fp8_recipe.implied(format_of(weight).transposed() if transposed else format_of(weight))
    return recipe
