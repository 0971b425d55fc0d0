"""``PackedTensor``: the experts' weights in four or eight bits, with their scales."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ep_ops._weights.base import COMMON_HANDLERS, check_part, parts_of, wrapper
from ep_ops._weights.fsdp import Gatherable
from ep_ops.lowering.reference import packing as reference
from ep_ops.lowering.torch_private import functorch
from ep_ops.meta import checks, formats, operands, packing
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.operands import Operand
from ep_ops.meta.packing import PackedFormat

FORMAT_VERSION = 1
_PARTS = ("qdata", "scale", "zero_point", "expert_scale")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class PackedTensor(Gatherable):
    """Frozen weights ``[e, out, in]``, each ``(level[code] - zero_point) * scale * expert_scale``. Nothing is copied.

    It supports ``mT``, which sets ``transposed``, and slicing, joining and sharding by expert; no arithmetic.
    ``format`` and ``block`` are as in :func:`quantize`. ``dtype`` is only a label.

    Args:
        data: bytes ``[e, out, in/2]`` (int8: ``[e, out, in]``) or ``[e, out, blocks, bytes]``, kept as ``qdata``. The
            low four bits come first, except in nf4. Integers are two's complement.
        scale: ``[e, out, blocks]``; e8m0 for mxfp4 and e4m3 for nvfp4, or their bytes; otherwise fp32, bf16 or fp16.
        zero_point: like ``scale``, int8 or floating; integer formats only.
        expert_scale: ``[e]`` fp32; nvfp4 only.
    """

    qdata: Tensor
    scale: Tensor
    zero_point: Tensor | None
    expert_scale: Tensor | None
    format: str
    block: int
    transposed: bool
    _format: Format  # of [out, in]
    _HANDLERS: ClassVar = dict(COMMON_HANDLERS)  # tensor_ops.py adds to it
    _TAKEN_BY = "grouped_mm or fused_moe"

    @staticmethod
    def __new__(
        cls: Any,
        data: Tensor,
        scale: Tensor,
        format: str,
        *,
        zero_point: Tensor | None = None,
        expert_scale: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "PackedTensor":
        row = packing.named(format)
        checks.float_dtype("A PackedTensor", dtype)
        given = {"data": data, "scale": scale, "zero_point": zero_point, "expert_scale": expert_scale}
        for name, part in given.items():
            if part is not None or name in ("data", "scale"):
                check_part("PackedTensor", name, part)
                checks.same_device(name, part, "data", data)  # type: ignore[arg-type]
        data = _checked_data(data, row)
        scale, fmt = _checked_scale(scale, row, packing.values_shape(data.shape, row.op_format()))
        parts = (data, scale, _checked_zero(zero_point, row, scale), _checked_whole(expert_scale, row, data))
        return assemble([p.detach() if p is not None and p.requires_grad else p for p in parts], format, fmt, dtype)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, as a plain ``dtype`` tensor."""
        checks.float_dtype("The result of dequantize", dtype)
        weight = operand_of(self)
        if self.dim() == 2 or torch.compiler.is_compiling():
            return reference.values(weight).to(dtype)
        values = self.qdata.new_empty(self.shape, dtype=dtype)
        for expert in range(0 if self.is_meta else len(values)):  # the temporaries are several times the result
            values[expert] = reference.values(weight, expert)
        return values

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"PackedTensor(shape={tuple(self.shape)}, format={self.format!r}, block={self.block}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Plain tensors and values only, so that the stored form depends on nothing private, here or in torch.
        state = {name: getattr(self, name) for name in (*_PARTS, "format", "transposed", "dtype")}
        return _load, (FORMAT_VERSION, state | {"parameter": isinstance(self, torch.nn.Parameter)})

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in _PARTS if getattr(self, name) is not None]
        return names, (self.format, self._format.columns, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, size: Any, stride: Any) -> "PackedTensor":
        name, block, dtype, transposed = context
        fmt = packing.FORMATS[name].op_format(block)
        return assemble([parts.get(part) for part in _PARTS], name, fmt, dtype, transposed, size)

    def _with_parts(
        self, parts: Sequence[Tensor], dtype: torch.dtype | None = None, transposed: bool | None = None
    ) -> "PackedTensor":
        named = dict(zip(self.__tensor_flatten__()[0], parts, strict=True))
        form = (self.format, self._format, dtype or self.dtype, self.transposed if transposed is None else transposed)
        return assemble([named.get(name) for name in _PARTS], *form)


def assemble(
    parts: Sequence[Any], name: str, fmt: Format, dtype: torch.dtype, transposed: bool = False, size: Any = None
) -> PackedTensor:
    """A PackedTensor from parts that are known to fit. It counts as contiguous, since no copy could reorder it."""
    *experts, out, width = packing.values_shape(parts[0].shape, fmt)
    size = ((*experts, width, out) if transposed else (*experts, out, width)) if size is None else size
    self = wrapper(PackedTensor, size, None, None, dtype, parts[0])
    self.qdata, self.scale, self.zero_point, self.expert_scale = parts
    self.format, self._format, self.transposed = name, fmt, transposed
    self.block = operator.index(width) if fmt.columns == WHOLE else fmt.columns
    return self


_stand_ins: dict[tuple[Any, ...], Tensor] = {}  # nothing reads or writes them, and making one delays decoding


def operand_of(q: PackedTensor) -> Operand:
    data, fmt = q.qdata, q._format
    if packing.per_byte(fmt) == 1 or torch.compiler.is_compiling() or functorch.is_active() or type(data) is not Tensor:
        like = operands.stand_in(data, fmt, data.dtype)
    elif (like := _stand_ins.get(key := (data.shape, data.device))) is None:  # type: ignore[assignment]
        like = operands.stand_in(data, fmt, data.dtype)
        if type(like) is Tensor:  # and not a fake
            _stand_ins[key] = like
    weight = Operand(like, fmt, data, q.scale, None, None, q.zero_point, q.expert_scale)
    return weight.transposed() if q.transposed else weight


def check_block(name: str, width: int, row: PackedFormat, block: int) -> None:
    if block == WHOLE:
        return
    multiple = packing.GROUP_MULTIPLE if row.element.bits == 4 else 1
    if block < 1 or block % multiple:
        rule = f"a multiple of {multiple}" if multiple > 1 else "positive"
        raise ValueError(f"The block of {name} is {block}; in {row.name} it must be {rule}.")
    if width % block:
        raise ValueError(
            f"{name} has {width} input features, which {row.name}'s block of {block} does not divide. Use 'int4' with "
            "a block that does, or 'int8' with its default block."
        )


def _checked_data(data: Tensor, row: PackedFormat) -> Tensor:
    if data.dtype not in (_BYTES if row.element.bits == 4 else (torch.int8, torch.uint8)):
        raise ValueError(f"data has dtype {data.dtype}, but {row.name} is stored as bytes: uint8 or int8.")
    if data.dim() not in (3, 4):
        raise ValueError(f"data must have shape [e, out, bytes] or [e, out, blocks, bytes], not {tuple(data.shape)}.")
    return data.view(torch.uint8).flatten(2)


_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def _checked_scale(scale: Tensor, row: PackedFormat, shape: Sequence[int]) -> tuple[Tensor, Format]:
    fmt, (experts, out, width) = row.op_format(), shape
    dtypes = (torch.uint8, row.scale_dtype) if row.has_byte_scales else _FLOATS
    if scale.dtype not in dtypes:
        raise ValueError(f"scale has dtype {scale.dtype}, but {row.name} needs {' or '.join(map(str, dtypes))}.")
    scale = scale[..., None] if scale.dim() == 2 else scale
    blocks = operator.index(scale.shape[2]) if scale.dim() == 3 else 0
    if row.any_block and blocks and width and width % blocks == 0 and (row.block, blocks) != (WHOLE, 1):
        fmt = fmt._replace(columns=operator.index(width // blocks))
    check_block("data", width, row, fmt.columns)
    expected = (experts, out, formats.count(width, fmt.columns))
    if tuple(scale.shape) != expected:
        raise ValueError(f"scale has shape {tuple(scale.shape)}, but {tuple(shape)} in {row.name} needs {expected}.")
    return scale.view(torch.uint8) if row.has_byte_scales else scale, fmt


def _checked_zero(zero_point: Tensor | None, row: PackedFormat, scale: Tensor) -> Tensor | None:
    if zero_point is None:
        return None
    check_zero_point(row)
    if zero_point.dtype not in (torch.int8, *_FLOATS):
        raise ValueError(f"zero_point has dtype {zero_point.dtype}; use int8, float32, bfloat16 or float16.")
    zero_point = zero_point[..., None] if zero_point.dim() == 2 else zero_point
    if zero_point.shape != scale.shape:
        raise ValueError(f"zero_point has shape {tuple(zero_point.shape)}, but scale has {tuple(scale.shape)}.")
    return zero_point


def check_zero_point(row: PackedFormat) -> None:
    if not row.zero_point:
        others = packing.names_where(lambda other: other.zero_point)
        raise ValueError(f"zero_point is for {others}, but the format is {row.name!r}.")


def _checked_whole(expert_scale: Tensor | None, row: PackedFormat, data: Tensor) -> Tensor | None:
    if expert_scale is None:
        return None
    if not row.has_expert_scale:
        others = packing.names_where(lambda other: other.has_expert_scale)
        raise ValueError(f"expert_scale is for {others}, but the format is {row.name!r}.")
    if expert_scale.dtype != torch.float32 or expert_scale.numel() != data.shape[0]:
        raise ValueError(
            f"expert_scale is {expert_scale.dtype} of shape {tuple(expert_scale.shape)}; it must be float32, with "
            f"one value for each of the {data.shape[0]} experts."
        )
    return expert_scale.reshape(data.shape[0], 1, 1)


def _load(version: int, state: dict[str, Any]) -> Tensor:
    """Stored files name this function as ``ep_ops.quant._load``."""
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This PackedTensor is stored in format {version}, but this ep_ops reads format {FORMAT_VERSION}. "
            "Upgrade ep_ops."
        )
    single = state["qdata"].dim() == 2  # one expert
    data, scale, zero_point, whole = (p[None] if single and p is not None else p for p in map(state.get, _PARTS))
    q = PackedTensor(data, scale, state["format"], zero_point=zero_point, expert_scale=whole, dtype=state["dtype"])  # type: ignore[arg-type]
    q = q._with_parts([part[0] if single else part for part in parts_of(q)], transposed=state["transposed"])
    return torch.nn.Parameter(q, requires_grad=False) if state["parameter"] else q


_load.__module__ = "ep_ops.quant"
torch.serialization.add_safe_globals([_load])
