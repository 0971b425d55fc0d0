"""Functions on rows that are already grouped: the grouped GEMM, and padding."""

import torch
from torch import Tensor

from ep_ops._arguments import autocast, autocast_dtype, is_dtensor
from ep_ops._backend import current_backend
from ep_ops._ops import gemm
from ep_ops._ops.library import call
from ep_ops._ops.plan import index_padding
from ep_ops._ops.rows import gather
from ep_ops._weights.fp8 import as_operand, recipe_for
from ep_ops._weights.operand import weight_operand
from ep_ops.meta import checks, fp8_recipe, sizes
from ep_ops.meta.fp8_recipe import Recipe
from ep_ops.meta.operands import Operand


def grouped_mm(
    rows: Tensor,
    weight: Tensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fp8: str | Recipe | None = None,
) -> Tensor:
    """Multiply each group of ``rows [R, in]`` by its ``weight [e, in, out]``, and add ``bias [e, out]``.

    Returns ``[R, out]`` in ``out_dtype``, by default that of ``rows``. ``offsets [e]``, int32 or int64, are the groups'
    ends, and must not decrease or pass R. Rows past the last give zeros. ``fp8`` and quantized weights are as in
    :func:`fused_moe`.
    """
    if is_dtensor(rows) or is_dtensor(weight) or is_dtensor(offsets) or is_dtensor(bias):
        from ep_ops._distributed import dtensor

        rows, weight, offsets, bias, finish = dtensor.local_grouped_mm(rows, weight, offsets, bias)
        return finish(grouped_mm(rows, weight, offsets, bias=bias, out_dtype=out_dtype, fp8=fp8))
    recipe = recipe_for(fp8, weight, transposed=True)
    weight, right, converted = weight_operand("weight", weight, "e, in, out", recipe, autocast_dtype(rows))
    rows, bias = autocast(rows), autocast(bias)
    checks.grouped_mm(rows, weight, offsets, bias, converted)
    out_dtype = rows.dtype if out_dtype is None else out_dtype
    if recipe is None:
        checks.float_dtype("out_dtype", out_dtype)
        return gemm.multiply(Operand(rows), right, offsets, bias, out_dtype, current_backend())
    checks.fp8_result_dtype("The dtype of rows", rows.dtype)
    checks.fp8_result_dtype("out_dtype", out_dtype)
    left = Operand(rows, fp8_recipe.activations(recipe))
    right = as_operand(weight, fp8_recipe.weights(recipe).transposed())
    return gemm.multiply(left, right, offsets, bias, out_dtype, current_backend(), fp8_recipe.gradients(recipe))


def pad_groups(rows: Tensor, offsets: Tensor, align: int, *, pad_empty: bool = False) -> tuple[Tensor, Tensor]:
    """Zero-pad the groups of ``rows [n, D]``, which end at ``offsets [e]``. Returns the new rows and offsets.

    The row count depends on shapes alone. ``align`` and ``pad_empty`` are as in :func:`make_plan`.
    """
    _check_padding("rows", rows, offsets, align)
    padded_rows = checks.padded_rows("rows", rows.shape[0], offsets.shape[0], align, pad_empty)
    backend = current_backend()
    padded_offsets, padded_of_row, row_of_padded = call(
        index_padding, offsets, rows.shape[0], padded_rows, align, pad_empty, backend
    )
    return call(gather, rows, padded_of_row.unsqueeze(1), row_of_padded, backend), padded_offsets


def unpad_groups(padded: Tensor, offsets: Tensor, align: int, num_rows: int, *, pad_empty: bool = False) -> Tensor:
    """Undo :func:`pad_groups`: ``padded`` becomes ``[num_rows, D]``.

    Pass the original ``offsets``, ``align`` and ``pad_empty``.
    """
    _check_padding("padded", padded, offsets, align)
    checks.integer("num_rows", num_rows, 0, sizes.MAX_ROWS)
    backend = current_backend()
    _, padded_of_row, row_of_padded = call(index_padding, offsets, num_rows, padded.shape[0], align, pad_empty, backend)
    return call(gather, padded, row_of_padded.unsqueeze(1), padded_of_row, backend)


def _check_padding(name: str, rows: Tensor, offsets: Tensor, align: int) -> None:
    checks.tensor(name, rows, "n, D")
    if is_dtensor(rows) or is_dtensor(offsets):
        raise ValueError(f"{name} or offsets is a DTensor, but groups belong to one rank. Pass plain tensors.")
    checks.groups(name, rows, offsets)
    checks.integer("align", align, 1, sizes.MAX_ALIGN)
