"""Grouped products as one BLAS call a group, written straight into the output."""

import torch
from torch import Tensor

from ep_ops.lowering.cpu.lanes import over_experts
from ep_ops.lowering.cpu.pages import in_huge_pages
from ep_ops.lowering.cpu.products import Scratch, product_dtype, weight_dtype
from ep_ops.lowering.values import group_ranges
from ep_ops.meta import fakes


def grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    ranges = group_ranges(offsets, rows.shape[0])
    out = in_huge_pages(fakes.grouped_mm(rows, weight, offsets, bias, out_dtype))

    def lane(groups: list[int], scratch: Scratch) -> None:
        for group in groups:
            start, end = ranges[group]
            if end > start:
                dtype = weight_dtype(end - start, weight[group]) if out_dtype == rows.dtype else torch.float32
                matrix = scratch.cast("weight", weight[group], dtype)
                scratch.linear(rows[start:end], matrix, None if bias is None else bias[group], out=out[start:end])

    over_experts(lane, [end - start for start, end in ranges], weight.shape[1] * weight.shape[2])
    out[ranges[-1][1] if ranges else 0 :].zero_()
    return out


def grouped_wgrad(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    ranges = group_ranges(offsets, a.shape[0])
    out = in_huge_pages(fakes.grouped_wgrad(a, b, offsets))
    dtype = product_dtype(a.dtype)

    def lane(groups: list[int], scratch: Scratch) -> None:
        for group in groups:
            start, end = ranges[group]
            scratch.linear(a[start:end].T, scratch.cast("b", b[start:end], dtype), None, out=out[group])

    over_experts(lane, [end - start for start, end in ranges], a.shape[1] * b.shape[1])
    return out
