"""Grouped products as a loop over groups. It reads the offsets on the host."""

import torch
from torch import Tensor

from ep_ops.lowering.reference.rows import batch_invariant, widen
from ep_ops.lowering.values import group_ranges
from ep_ops.meta import fakes


def matmul(rows: Tensor, matrix: Tensor) -> Tensor:
    return batch_invariant(lambda some: some @ matrix, rows)


def grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    out = fakes.grouped_mm(rows, weight, offsets, bias, out_dtype).zero_()
    for group, (start, end) in enumerate(group_ranges(offsets, rows.shape[0])):
        if end > start:
            product = matmul(widen(rows[start:end]), widen(weight[group]))
            out[start:end] = product if bias is None else product + bias[group]
    return out


def grouped_wgrad(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    out = fakes.grouped_wgrad(a, b, offsets)
    for group, (start, end) in enumerate(group_ranges(offsets, a.shape[0])):
        out[group] = widen(a[start:end]).T @ widen(b[start:end])
    return out


def group_sum(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    out = fakes.group_sum(rows, offsets, out_dtype)
    for group, (start, end) in enumerate(group_ranges(offsets, rows.shape[0])):
        out[group] = widen(rows[start:end]).sum(0)
    return out
