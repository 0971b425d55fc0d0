"""Grouped products as one BLAS call a group, written straight into the output."""

import torch
from torch import Tensor

from ep_ops.lowering.cpu.pages import in_huge_pages
from ep_ops.lowering.cpu.products import Scratch, product_dtype
from ep_ops.lowering.values import group_ranges
from ep_ops.meta import fakes


def grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    ranges = group_ranges(offsets, rows.shape[0])
    out = in_huge_pages(fakes.grouped_mm(rows, weight, offsets, bias, out_dtype))
    scratch = Scratch()
    for group, (start, end) in enumerate(ranges):
        if end > start:
            dtype = product_dtype(rows.dtype, end - start) if out_dtype == rows.dtype else torch.float32
            matrix = scratch.cast("weight", weight[group], dtype)
            scratch.linear(rows[start:end], matrix, None if bias is None else bias[group], out=out[start:end])
    out[ranges[-1][1] if ranges else 0 :].zero_()
    return out


def grouped_wgrad(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    out = in_huge_pages(fakes.grouped_wgrad(a, b, offsets))
    scratch = Scratch()
    dtype = product_dtype(a.dtype, a.shape[1])
    for group, (start, end) in enumerate(group_ranges(offsets, a.shape[0])):
        scratch.linear(a[start:end].T, scratch.cast("b", b[start:end], dtype), None, out=out[group])
    return out
