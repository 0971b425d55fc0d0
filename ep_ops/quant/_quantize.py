"""``quantize``: packs the weights of one projection."""

from torch import Tensor

from ep_ops._arguments import is_dtensor
from ep_ops._weights.operand import pack
from ep_ops._weights.packed import PackedTensor
from ep_ops.meta import checks, packing, sizes
from ep_ops.meta.formats import WHOLE, Format


def quantize(weight: Tensor, format: str, *, block: int | None = None, zero_point: bool = False) -> Tensor:
    """Round ``weight [e, out, in]`` to a :class:`PackedTensor`. A DTensor may be sharded by expert only.

    Args:
        format: ``"mxfp4"`` (block 32), ``"nvfp4"`` (16), ``"nf4"`` (64), ``"int4"`` (32), ``"int8"`` (a row),
            ``"fp8"`` (a row), ``"mxfp8"`` (32), or one of GGUF's: ``"uint4"``, ``"uint5"`` and ``"iq4"`` (32).
        block: how many input features share a scale. It must divide ``in``. Only int4, int8 and fp8 take another
            block than their own, and that of int4 must be a multiple of 8.
        zero_point: give each block a zero point, for weights that are not centred on zero. int4 and int8 only.
    """
    fmt, row = checked_format("weight", weight, format, block, zero_point), packing.named(format)
    made = pack(weight.to_local() if is_dtensor(weight) else weight, row, fmt, zero_point)
    assert made.data is not None and made.scale is not None
    shift = {"offset" if row.has("offset") else "zero_point": made.zero_point}
    packed = PackedTensor(made.data, made.scale, format, **shift, expert_scale=made.expert_scale, dtype=weight.dtype)
    if not is_dtensor(weight):
        return packed
    from ep_ops._distributed import dtensor

    return dtensor.wrap(packed, weight.device_mesh, weight.placements, tuple(weight.shape))


def checked_format(name: str, weight: Tensor, format: str, block: int | None, zero_point: bool) -> Format:
    """The format to pack ``weight`` in. It raises any error that packing would, and packs nothing."""
    row = packing.named(format)
    checks.floating(name, weight, "e, out, in")
    local = weight.to_local() if is_dtensor(weight) else weight
    if hasattr(local, "dequantize") and type(local).dequantize is not Tensor.dequantize:
        raise ValueError(f"{name} is already quantized, as a {type(local).__name__}. Call its dequantize() first.")
    if is_dtensor(weight) and not all(p.is_replicate() or getattr(p, "dim", None) == 0 for p in weight.placements):
        raise ValueError(f"{name} is placed as {weight.placements}, but packed weights are sharded by expert only.")
    if 0 in weight.shape[1:]:
        raise ValueError(f"{name} has shape {tuple(weight.shape)}; an expert with no weights cannot be packed.")
    if zero_point:
        row.check_has("zero_point")
    if block is not None:
        checks.integer("block", block, 1, sizes.MAX_ROWS)
        if not row.any_block and block != row.block:
            raise ValueError(f"block is {block}, but that of {format} is always {row.block}.")
    fmt = row.op_format(WHOLE if (row.block, block) == (WHOLE, weight.shape[2]) else block)
    row.check_block(name, weight.shape[2], fmt.columns)
    return fmt
