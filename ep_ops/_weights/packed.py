"""``PackedTensor``: the experts' weights in four or eight bits, with their scales."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ep_ops._weights import aten, base
from ep_ops._weights.base import INDIVISIBLE, Layout, Op, PartedTensor, handles, map_parts, parts_of
from ep_ops._weights.flat import FlatView
from ep_ops.lowering.reference.casts import multiplied
from ep_ops.lowering.reference.packing import CACHED_VALUES
from ep_ops.lowering.torch_private import functorch
from ep_ops.lowering.torch_private.compat import without_storage
from ep_ops.meta import checks, formats, operands, packing
from ep_ops.meta.formats import WHOLE, Format
from ep_ops.meta.operands import Operand

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class PackedTensor(PartedTensor):
    """Frozen weights ``[e, out, in]``, each ``(level[code] - zero_point) * scale * expert_scale``. Nothing is copied.

    In uint4 and uint5, each is ``level[code] * scale + offset`` instead.

    It supports slicing, joining and sharding by expert, and ``mT``, which sets ``transposed``. It supports no
    arithmetic. ``format`` and ``block`` are as in :func:`quantize`. ``dtype`` is only a label: the dtype of the tensor
    that this one stands in for.

    Args:
        data: bytes ``[e, out, in/2]`` (above four bits, ``[e, out, in]``) or ``[e, out, blocks, bytes]``, kept as
            ``qdata``. The low four bits come first, except in nf4. int4 and int8 are two's complement.
        scale: ``[e, out, blocks]``; e8m0 for mxfp4 and mxfp8 and e4m3 for nvfp4, or their bytes; otherwise fp32, bf16
            or fp16. In fp8, it may have fewer rows: ``[e, out/128, in/128]`` gives blocks of 128 x 128.
        zero_point: like ``scale``, int8 or floating; int4 and int8 only.
        expert_scale: ``[e]`` or ``[e, out]`` fp32; nvfp4 only. The second lets gate and up have their own.
        offset: like ``scale``, floating; uint4 and uint5 only.
    """

    qdata: Tensor
    scale: Tensor
    zero_point: Tensor | None
    expert_scale: Tensor | None
    offset: Tensor | None
    format: str
    block: int
    transposed: bool
    _format: Format  # of the parts, which are always stored as [out, in]
    _PARTS = ("qdata", "scale", "zero_point", "expert_scale", "offset")
    _TAKEN_BY = "grouped_mm or fused_moe"
    _HOW_TO_MAKE = "Pack it with quant.quantize, or load the weights before quant.quantize_experts."
    _ALIKE_IN = "format"

    def __new__(
        cls,
        data: Tensor,
        scale: Tensor,
        format: str,
        *,
        zero_point: Tensor | None = None,
        expert_scale: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
        offset: Tensor | None = None,
    ) -> "PackedTensor":
        row = packing.named(format)
        checks.float_dtype("A PackedTensor", dtype)
        optional = {"zero_point": zero_point, "expert_scale": expert_scale, "offset": offset}
        given = {"data": data, "scale": scale} | {name: part for name, part in optional.items() if part is not None}
        parts, block = _checked_parts(row, base.plain_parts("PackedTensor", given))
        return cls._assemble(format, block, dtype, transposed=False, layout=None, blocks=(), **parts)

    @staticmethod
    def _assemble(
        format: str,
        block: int,
        dtype: torch.dtype,
        transposed: bool,
        layout: Layout | None = None,
        blocks: Sequence[int] = (),  # ops pass the new value of _blocks, but here it follows from the parts
        **parts: Tensor,
    ) -> "PackedTensor":
        qdata, row = parts["qdata"], packing.FORMATS[format]
        fmt = row.op_format(block, _block_rows(row, qdata.shape[-2], parts["scale"].shape[-2]))
        *experts, out, width = packing.values_shape(qdata.shape, fmt)
        size, _ = layout or ((*experts, width, out) if transposed else (*experts, out, width), ())
        # It is contiguous, since no copy could reorder it.
        self = without_storage(PackedTensor, size, dtype=dtype, device=qdata.device)
        self.qdata, self.scale = qdata, parts["scale"]
        self.zero_point, self.expert_scale = parts.get("zero_point"), parts.get("expert_scale")
        self.offset = parts.get("offset")
        self.format, self._format, self.transposed = format, fmt, transposed
        self.block = operator.index(width) if block == WHOLE else block
        return self

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, as a plain ``dtype`` tensor."""
        checks.float_dtype("The result of dequantize", dtype)
        if self.dim() == 2 or torch.compiler.is_compiling():
            return multiplied(operand_of(self)).to(dtype)
        # The temporaries are several times the size of the result. So it takes one expert at a time, or on a CPU as
        # many rows as stay in the cache.
        values, weight = self.qdata.new_empty(self.shape, dtype=dtype), operand_of(self)
        stored, weight = (values.mT, weight.transposed()) if self.transposed else (values, weight)
        (experts, out, width), is_by_row = stored.shape, self.is_cpu and self._format.rows == 1
        step = max(CACHED_VALUES // max(width, 1) if is_by_row else out, 1)
        for expert, first in itertools.product(range(0 if self.is_meta else experts), range(0, out, step)):
            rows = slice(first, first + step)
            parts = [p if p is None or p.shape[1] != out else p[:, rows] for p in weight.parts()]
            stored[expert, rows] = multiplied(Operand(weight.tensor, weight.format, *parts), expert)  # type: ignore[arg-type]
        return values

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"PackedTensor(shape={tuple(self.shape)}, format={self.format!r}, block={self.block}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def _options(self) -> dict[str, object]:
        block = self._format.columns  # unlike self.block, it may be WHOLE
        return {"format": self.format, "block": block, "dtype": self.dtype, "transposed": self.transposed}

    def _blocks(self) -> list[int]:
        return [*[1] * (self.dim() - 2), INDIVISIBLE, INDIVISIBLE]

    def _cut_error(self, action: str) -> ValueError:
        return ValueError(
            f"{action} would cut or reshape the experts of {self}. A PackedTensor is divided only along its first "
            "dimension, which is by expert. Call dequantize() first."
        )

    def _kind(self) -> str:
        names, _ = self.__tensor_flatten__()
        parts = ", ".join(f"{name} in {getattr(self, name).dtype}" for name in names if name != "qdata")
        if self.expert_scale is not None and self.expert_scale.shape[-2] > 1:
            parts += " for each row"
        block = self.block if self._format.rows == 1 else f"{self._format.rows} x {self.block}"
        return f"{self.format} with block {block}{', transposed' * self.transposed} ({parts})"

    def _state(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in (*self._PARTS, "format", "transposed", "dtype")}


def _block_rows(row: packing.PackedFormat, out: int, scale_rows: int) -> int:
    """How many rows share a scale, if there are ``scale_rows`` for ``out``."""
    if row.scale_rule == "fp8" and row.any_block and 0 < scale_rows < out and out % scale_rows == 0:
        return operator.index(out // scale_rows)
    return 1


def _checked_parts(row: packing.PackedFormat, given: dict[str, Tensor]) -> tuple[dict[str, Tensor], int]:
    """The constructor's arguments as the tensor keeps them, by attribute; and the block that the scales imply."""
    data = given.pop("data")
    is_fp4_pairs = data.dtype == torch.float4_e2m1fn_x2 and row.element.bits == 4
    if data.dtype not in (torch.uint8, torch.int8, row.element.dtype) and not is_fp4_pairs:
        raise ValueError(f"data has dtype {data.dtype}, but {row.name} is stored as bytes: uint8 or int8.")
    if data.dim() not in (3, 4):
        raise ValueError(f"data must have shape [e, out, bytes] or [e, out, blocks, bytes], not {tuple(data.shape)}.")
    data = data.view(torch.uint8).flatten(2)
    experts, out, width = shape = packing.values_shape(data.shape, row.op_format())

    # With one block a row, the dimension of the blocks may be left out. Any shape will do for one value an expert.
    parts = {name: part[..., None] if part.dim() == 2 else part for name, part in given.items()}
    if "expert_scale" in given and given["expert_scale"].numel() == experts:
        parts["expert_scale"] = given["expert_scale"].reshape(experts, 1, 1)

    _, scale_rows, blocks = parts["scale"].shape if parts["scale"].dim() == 3 else (0, 0, 0)
    block, blocks = row.block, operator.index(blocks)
    if row.any_block and blocks and width and width % blocks == 0 and (block, blocks) != (WHOLE, 1):
        block = operator.index(width // blocks)
    row.check_block("data", width, block)

    per_block = (experts, out // _block_rows(row, out, scale_rows), formats.count(width, block))
    by_row = "expert_scale" in given and parts["expert_scale"].shape[1:] == (out, 1)
    expected = {
        "scale": ((torch.uint8, row.scale_dtype) if row.has_byte_scales else _FLOATS, per_block),
        "zero_point": ((torch.int8, *_FLOATS), per_block),
        "expert_scale": ((torch.float32,), (experts, out if by_row else 1, 1)),
        "offset": (_FLOATS, per_block),
    }
    for name, part in parts.items():
        row.check_has(name)
        dtypes, size = expected[name]
        if part.dtype not in dtypes:
            raise ValueError(f"{name} has dtype {part.dtype}, but {row.name} needs {' or '.join(map(str, dtypes))}.")
        if tuple(part.shape) != size:
            raise ValueError(f"{name} has shape {tuple(given[name].shape)}, but {shape} in {row.name} needs {size}.")
    if row.has_byte_scales:
        parts["scale"] = parts["scale"].view(torch.uint8)
    return {"qdata": data, **parts}, block


def _from_state(format: str, transposed: bool, dtype: torch.dtype, **parts: Tensor | None) -> PackedTensor:
    """It goes through the constructor, which checks the file's parts, but which takes no single expert."""
    given = {name: part for name, part in parts.items() if part is not None}
    is_single = given["qdata"].dim() == 2
    given = {name: part[None] if is_single else part for name, part in given.items()}
    q = PackedTensor(given.pop("qdata"), format=format, dtype=dtype, **given)
    return q._with_parts([part[0] if is_single else part for part in parts_of(q)], transposed=transposed)


PackedTensor._load = base.make_loader(PackedTensor, _from_state, "ep_ops.quant")


# The ops that differ from those of aten.py. The result always has the shape [e, out, in] or [out, in], or a transpose.


@handles("view", "_unsafe_view", "unsqueeze", kind=PackedTensor)
def _view(op: Op, q: PackedTensor, *args: object) -> Tensor:
    if args == ([-1],):
        return FlatView(q)
    shape = op(aten.hollow(q), *args).shape
    if len(shape) > 3 or shape[-2:] != q.shape[-2:]:
        raise q._cut_error(f"Viewing shape {tuple(q.shape)} as {tuple(shape)}")
    return map_parts(lambda part: part.view(*shape[:-2], *part.shape[-2:]), q)


@handles("t", "transpose.int", "permute", kind=PackedTensor)
def _permute(op: Op, q: PackedTensor, *dims: int) -> Tensor:
    order = aten.dimension_order(q, *dims)
    *experts, rows, columns = range(q.dim())
    swaps = order == [*experts, columns, rows]
    if not swaps and order != [*experts, rows, columns]:
        raise q._cut_error(f"Ordering the dimensions as {tuple(order)}")
    # The very same parts: Dynamo guards on `weight.mT.qdata`, and could mistake two fresh views for one tensor.
    return q._with_parts(parts_of(q), transposed=q.transposed != swaps)


@handles("as_strided", kind=PackedTensor)
def _as_strided(op: Op, q: PackedTensor, size: Sequence[int], *layout: object) -> Tensor:
    """A compiled function may return ``weight.mT`` in this way. Strides tell nothing here, so the size must."""
    if q.shape[-1] != q.shape[-2] and tuple(size) == (*q.shape[:-2], q.shape[-1], q.shape[-2]):
        return q._with_parts(parts_of(q), transposed=not q.transposed)
    return aten.as_strided(op, q, size, *layout)


# By the shape and device of the bytes. Nothing reads or writes these, and making two costs a one-token call 2%.
_stand_ins: dict[tuple[torch.Size, torch.device], Tensor] = {}


def operand_of(q: PackedTensor) -> Operand:
    data, fmt = q.qdata, q._format
    if torch.compiler.is_compiling() or functorch.is_active() or type(data) is not Tensor or packing.per_byte(fmt) == 1:
        like = operands.stand_in(data, fmt, data.dtype)
    elif (like := _stand_ins.get(key := (data.shape, data.device))) is None:  # type: ignore[assignment]
        like = operands.stand_in(data, fmt, data.dtype)
        if type(like) is Tensor:  # and not a fake
            _stand_ins[key] = like
    shift = q.zero_point if q.offset is None else q.offset
    weight = Operand(like, fmt, data, q.scale, None, None, shift, q.expert_scale)
    return weight.transposed() if q.transposed else weight
