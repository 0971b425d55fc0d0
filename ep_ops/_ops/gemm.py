"""Grouped products. Each one's gradient is made of the others, so they differentiate to any order."""

from typing import Any

import torch
from torch import Tensor

from ep_ops._ops.library import define, differentiate
from ep_ops.meta import fakes

grouped_mm = define(
    "grouped_mm(Tensor rows, Tensor weight, Tensor offsets, Tensor? bias, ScalarType out_dtype, str backend) -> Tensor",
    fakes.grouped_mm,
)
grouped_wgrad = define("grouped_wgrad(Tensor a, Tensor b, Tensor offsets, str backend) -> Tensor", fakes.grouped_wgrad)
group_sum = define(
    "group_sum(Tensor rows, Tensor offsets, ScalarType out_dtype, str backend) -> Tensor", fakes.group_sum
)


def is_transposed(weight: Tensor) -> bool:
    """Whether ``weight [e, a, b]`` lies in memory as ``[e, b, a]``. Its gradient should then too."""
    return bool(weight.stride(1) == 1 and weight.stride(2) != 1)


def _save_grouped_mm(
    ctx: Any, output: Tensor, rows: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, *rest: Any
) -> None:
    ctx.save_for_backward(rows if weight.requires_grad else None, weight if rows.requires_grad else None, offsets)
    ctx.dtype, ctx.transposed = rows.dtype, is_transposed(weight)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _grouped_mm_backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, offsets = ctx.saved_tensors
    grad = d_out.to(ctx.dtype)
    d_rows = d_weight = d_bias = None
    if ctx.needs_input_grad[0]:
        d_rows = grouped_mm(grad, weight.mT, offsets, None, ctx.dtype, ctx.backend)
    if ctx.needs_input_grad[1] and ctx.transposed:
        d_weight = grouped_wgrad(grad, rows, offsets, ctx.backend).mT
    elif ctx.needs_input_grad[1]:
        d_weight = grouped_wgrad(rows, grad, offsets, ctx.backend)
    if ctx.needs_input_grad[3]:
        d_bias = group_sum(d_out, offsets, ctx.bias_dtype, ctx.backend)
    return d_rows, d_weight, None, d_bias


def _save_grouped_wgrad(ctx: Any, output: Tensor, *inputs: Any) -> None:
    ctx.save_for_backward(*inputs[:3])


def _grouped_wgrad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    a, b, offsets = ctx.saved_tensors
    return (
        grouped_mm(b, grad.mT, offsets, None, a.dtype, ctx.backend),
        grouped_mm(a, grad, offsets, None, b.dtype, ctx.backend),
    )


def _save_group_sum(ctx: Any, output: Tensor, rows: Tensor, offsets: Tensor, *rest: Any) -> None:
    ctx.save_for_backward(offsets)
    ctx.rows, ctx.dtype = rows.shape[0], rows.dtype


def _group_sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    ones = torch.ones(ctx.rows, 1, dtype=grad.dtype, device=grad.device)
    return (grouped_mm(ones, grad[:, None], *ctx.saved_tensors, None, ctx.dtype, ctx.backend),)


differentiate(grouped_mm, _grouped_mm_backward, _save_grouped_mm)
differentiate(grouped_wgrad, _grouped_wgrad_backward, _save_grouped_wgrad)
differentiate(group_sum, _group_sum_backward, _save_group_sum)
