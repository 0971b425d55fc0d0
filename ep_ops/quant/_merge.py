"""Adds a low-rank update to packed weights, and packs the sum again.

An adapter moves most weights by a small part of the step between two levels, so rounding to the nearest level would
undo it. Each weight is rounded up or down at random instead, with the odds that make it right on average.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ep_ops._weights.operand import pack
from ep_ops.lowering.reference.casts import block_scales, multiplied
from ep_ops.lowering.reference.packing import levels, to_bytes, to_codes
from ep_ops.meta import formats, packing
from ep_ops.meta.operands import Operand

_MOST_CLIPPED = 0.1  # of an update's sum of squares; if more lies beyond the levels, new scales are tried


def merged_parts(
    name: str, weight: Operand, update: Callable[[int], Tensor], can_rescale: bool
) -> list[tuple[Tensor, Tensor]]:
    """Each part of ``weight [e, out, in]`` with its new value, once each expert has its fp32 ``update``.

    Nothing is written. Without ``can_rescale``, only the codes may change.
    """
    assert weight.data is not None and weight.format is not None
    if flips := packing.is_transposed(weight.data.stride(), weight.format):
        weight = weight.transposed()
    assert weight.data is not None and weight.format is not None
    old = [part for part in (weight.parts() if can_rescale else [weight.data]) if part is not None]
    new, generator = [part.clone() for part in old], torch.Generator(weight.data.device).manual_seed(0)
    for expert in range(len(weight.data)):
        delta = update(expert).T if flips else update(expert)
        new[0][expert], clipped = _rounded_at_random(weight, expert, delta, generator)
        if clipped <= _MOST_CLIPPED * delta.square().sum():
            continue
        row = packing.row_of(weight.format) if can_rescale else None
        if row is None or row.has("expert_scale") != (weight.expert_scale is not None):
            raise ValueError(
                f"The update of {name} is too large for its scales, which ep_ops cannot change. Merge the adapter into "
                "a model with dequantized weights."
            )
        # A float scale takes the dtype of what is packed, and the codes must be chosen for the scale as it is stored.
        dtype = new[1].dtype if new[1].is_floating_point() else torch.float32
        values = multiplied(weight, expert) + delta
        fresh = pack(values.to(dtype)[None], row, weight.format, row.zero_point and weight.zero_point is not None)
        if (multiplied(fresh, 0) - values).square().sum() < clipped:
            for target, part in zip(new, (part for part in fresh.parts() if part is not None), strict=True):
                target[expert] = part[0]
    return list(zip(old, new, strict=True))


def _rounded_at_random(
    weight: Operand, expert: int, delta: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """One expert's new bytes under its old scales, and the sum of squares of what the levels could not reach."""
    assert weight.data is not None and weight.format is not None
    element, scale = packing.ELEMENTS[weight.format.element], block_scales(weight, expert)
    for dim, block in enumerate((weight.format.rows, weight.format.columns)):
        scale = scale.repeat_interleave(formats.extent(delta.shape[dim], block), dim).narrow(dim, 0, delta.shape[dim])
    table, codes = levels(element, delta.device)[: len(element.levels) or None], to_codes(weight.data[expert], element)
    level = table.index_select(0, codes.flatten().int()).view_as(delta)
    ordered, code_of_rank = table.nan_to_num(torch.inf).sort(stable=True)
    ordered = ordered[: int(table.isfinite().sum())]
    wanted = (level + (delta / scale).nan_to_num_(0, 0, 0)).clamp_(ordered[0], ordered[-1])
    below = torch.bucketize(wanted, ordered[1:-1], out_int32=True, right=True).flatten()
    low, high = (ordered.index_select(0, rank).view_as(delta) for rank in (below, below + 1))
    goes_up = torch.rand(delta.shape, generator=generator, device=delta.device) * (high - low) < wanted - low
    chosen = code_of_rank.to(torch.uint8).index_select(0, below + goes_up.flatten()).view_as(codes)
    return to_bytes(chosen.where(wanted != level, codes), element), (delta - (wanted - level) * scale).square().nansum()
