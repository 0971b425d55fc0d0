"""The grouped GEMM, and the gradients of its weight and bias."""

import functools

import torch
from torch import Tensor

from ep_ops.lowering.cpu.library import call, dense_rows
from ep_ops.lowering.values import group_ranges
from ep_ops.meta import fakes


@functools.cache
def has_amx() -> bool:
    """Whether torch's bf16 GEMM runs on AMX, which has several times the peak of the vector units."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16")) and torch.backends.mkldnn.is_available()


def policy(out_dtype: torch.dtype) -> tuple[bool, bool]:
    """The fields of ``Policy`` in ``csrc/multiply.h``."""
    torch_gemm = out_dtype == torch.bfloat16 and has_amx() and bool(torch.backends.mkldnn.enabled)
    return torch.are_deterministic_algorithms_enabled(), torch_gemm


def grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    out = fakes.grouped_mm(rows, weight, offsets, bias, out_dtype)
    explain = functools.partial(group_ranges, offsets, rows.shape[0])
    call("grouped_mm", *policy(out_dtype), dense_rows(rows), weight, offsets, bias, out, explain=explain)
    return out


def grouped_wgrad(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    out = fakes.grouped_wgrad(a, b, offsets)
    explain = functools.partial(group_ranges, offsets, a.shape[0])
    call("grouped_wgrad", *policy(out.dtype), dense_rows(a), dense_rows(b), offsets, out, explain=explain)
    return out


def group_sum(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    out = fakes.group_sum(rows, offsets, out_dtype)
    call("group_sum", dense_rows(rows), offsets, out, explain=functools.partial(group_ranges, offsets, rows.shape[0]))
    return out
