"""The layer's two halves as separate ops, between which any activation can run."""

from torch import Tensor

from ep_ops._ops import gemm
from ep_ops._ops.routed import combine_mm, gather_mm
from ep_ops._ops.rows import gather, gather_sum
from ep_ops.lowering.reference.rows import widen
from ep_ops.meta import checks, operands
from ep_ops.meta.operands import Layer, Operand


def _lora_rows(rows: Tensor, a: Tensor, layer: Layer, backend: str, gathers: bool = False) -> Tensor:
    """``[R, r]``: the scale of LoRA, times the first of its two GEMMs."""
    if gathers:
        low_rank: Tensor = gather_mm(rows, a.mT, None, *layer.routes, rows.dtype, backend)
    else:
        low_rank = gemm.grouped_mm(rows, a.mT, layer.routes.offsets, None, rows.dtype, backend)
    return (widen(low_rank) * layer.lora_scale()).to(low_rank.dtype)


def project_in(layer: Layer, backend: str, routed: bool = False) -> Tensor:
    """The pre-activation, by the separate ops or by a ``routed`` GEMM. ``layer.x.tensor`` must hold the values."""
    x, index = layer.x, (layer.routes.row_of_route, layer.routes.route_of_row, backend)
    w_in, offsets, dtype = layer.w_in.transposed(), layer.routes.offsets, x.tensor.dtype
    if routed:
        values, options = x.tensor, gemm.options_of(x, w_in, layer.grad_format)
        pre: Tensor = gather_mm(values, w_in.tensor, layer.b_in, *layer.routes, dtype, backend, **options)
    else:
        values, data, scale = [None if part is None else gather(part, *index) for part in (x.tensor, x.data, x.scale)]  # type: ignore[assignment]
        rows = Operand(values, x.format, data, scale)
        pre = gemm.multiply(rows, w_in, offsets, layer.b_in, dtype, backend, layer.grad_format)
    if layer.lora.a_in is not None and layer.lora.b_in is not None:
        low_rank = _lora_rows(values, layer.lora.a_in, layer, backend, routed)
        pre = pre + gemm.grouped_mm(low_rank, layer.lora.b_in.mT, offsets, None, dtype, backend)
    return pre


def project_out(layer: Layer, hidden: Tensor, backend: str, routed: bool = False) -> Tensor:
    """The layer's result from its activation, by the separate ops or by a ``routed`` GEMM."""
    x, offsets, dtype = layer.x, layer.routes.offsets, layer.x.tensor.dtype
    index = (layer.routes.row_of_route, layer.routes.route_of_row, backend)
    checks.floating("the result of activation", hidden, "R, F")
    checks.size("The result of activation", hidden.shape[0], "rows", index[1].shape[0], "its input has")
    checks.size("The result of activation", hidden.shape[1], "columns", layer.w_out.tensor.shape[2], "w_out's F is")
    hidden = hidden.to(dtype)
    if x.format is not None:  # padding would take part in the weight gradient's scales, so results would follow align
        hidden = hidden.masked_fill((layer.routes.route_of_row < 0)[:, None], 0)
    terms = [(Operand(hidden, x.format), layer.w_out.transposed(), layer.b_out, layer.grad_format)]
    if layer.lora.a_out is not None and layer.lora.b_out is not None:
        low_rank = _lora_rows(hidden, layer.lora.a_out, layer, backend)
        terms.append((Operand(low_rank), Operand(layer.lora.b_out.mT), None, None))
    term, results = operands.term_dtype(dtype), []
    for rows, weight, bias, grad_format in terms:
        if routed:
            tensors, options = (rows.tensor, weight.tensor, bias), gemm.options_of(rows, weight, grad_format)
            results.append(combine_mm(*tensors, *layer.routes, term, layer.topk_weights, backend, **options))
        else:
            results.append(gemm.multiply(rows, weight, offsets, bias, term, backend, grad_format))
    total = results[0] if len(results) == 1 else results[0] + results[1]
    y: Tensor = total if routed else gather_sum(total, layer.topk_weights, *index)
    return y.to(dtype)
