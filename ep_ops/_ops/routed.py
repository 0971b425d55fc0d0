"""GEMMs that gather their rows or combine their results, so that backward keeps nothing of size ``[R, D]``.

They run before and after an activation that is not fused. Each one's gradient is made of the others.
"""

import torch
from torch import Tensor

from ep_ops._ops import gemm
from ep_ops._ops.library import Gradients, Saved, define, differentiate
from ep_ops._ops.rows import gather, gather_sum
from ep_ops.lowering.reference.rows import widen
from ep_ops.lowering.registry import Call
from ep_ops.lowering.torch_private.compat import Op
from ep_ops.meta import fakes, operands
from ep_ops.meta.operands import ROUTES_SCHEMA, Arguments, Routes, read_fields


def _bind_mm(args: Arguments, *more: object) -> Call:
    return gemm.bind_mm(args, args.bias, read_fields(Routes, args), args.out_dtype, *more)


def _bind_wgrad(args: Arguments) -> Call:
    tokens, rows = operands.read(args, "tokens"), operands.read(args, "rows")
    bound = (tokens, rows, read_fields(Routes, args), args.out_dtype, args.transposed)
    return Call(bound, args.backend, gemm.sides_of(tokens, rows))


_MM = f"Tensor rows, Tensor weight, Tensor? bias, {ROUTES_SCHEMA}, ScalarType out_dtype"

# grouped_mm(gather(rows)), where rows holds tokens.
gather_mm = define(f"gather_mm({_MM}, {gemm.OPTIONS}) -> Tensor", fakes.gather_mm, _bind_mm)
# gather_sum(grouped_mm(rows), topk_weights)
combine_mm = define(
    f"combine_mm({_MM}, Tensor? topk_weights, {gemm.OPTIONS}) -> Tensor",
    fakes.combine_mm,
    lambda args: _bind_mm(args, args.topk_weights),
)
# grouped_wgrad(gather(tokens), rows), stored transposed on request.
gather_wgrad = define(
    f"gather_wgrad(Tensor tokens, Tensor rows, {ROUTES_SCHEMA}, ScalarType out_dtype, bool transposed, str backend, "
    'str tokens_format="", str rows_format="") -> Tensor',
    fakes.gather_wgrad,
    _bind_wgrad,
)


def _save(args: Arguments, result: Tensor) -> dict[str, object]:
    saved = gemm.save_grouped_mm(args, result) | read_fields(Routes, args)._asdict()
    weights = getattr(args, "topk_weights", None)
    if weights is not None and weights.requires_grad:  # their gradient takes both operands
        saved |= {"rows": args.rows, "bias": args.bias}
        saved |= gemm.save_operand("weight", operands.read(args, "weight").for_backward())
    return saved | {"topk_weights": weights}


def _through_weight(op: Op, saved: Saved, grad: Tensor, *more: object) -> Tensor:
    gemm.restore_operand(saved, "weight")
    weight = operands.read(saved, "weight").transposed()
    options = operands.flatten("weight", weight) | ({"rows_format": saved.grad_format} if saved.rows_format else {})
    return op(grad, weight.tensor, None, *read_fields(Routes, saved), *more, saved.backend, **options)


def _gather_mm_backward(saved: Saved, d_out: Tensor) -> Gradients:
    (rows_dtype, weight_dtype, bias_dtype), grad = saved.dtypes, gemm.gradient_of(saved, d_out)
    found: Gradients = {}
    if "rows" in saved.needs:
        found["rows"] = _through_weight(combine_mm, saved, grad, rows_dtype, None)
    if "weight" in saved.needs:
        options = (weight_dtype, saved.transposed, saved.backend, saved.rows_format, saved.grad_format)
        found["weight"] = gather_wgrad(saved.rows, grad, *read_fields(Routes, saved), *options)
    if "bias" in saved.needs:
        found["bias"] = gemm.group_sum(d_out, saved.offsets, bias_dtype, saved.backend)
    return found


def _combine_mm_backward(saved: Saved, dy: Tensor) -> Gradients:
    """As in the fused layer, the routing weights scale the rows ``[R, F]``, so that none of width D are kept."""
    (rows_dtype, weight_dtype, bias_dtype), routes, backend = saved.dtypes, read_fields(Routes, saved), saved.backend
    grad, weights, real = gemm.gradient_of(saved, dy), saved.topk_weights, (routes.route_of_row >= 0)[..., None]
    by_route = (routes.row_of_route.reshape(-1, 1), routes.route_of_row, backend)
    scale = real if weights is None else gather(weights.reshape(-1, 1), *by_route)
    found: Gradients = {}
    if not saved.needs.isdisjoint(("rows", "topk_weights")):
        d_rows = widen(_through_weight(gather_mm, saved, grad, operands.term_dtype(rows_dtype)))
        found["rows"] = (d_rows * scale).to(rows_dtype)
    if "topk_weights" in saved.needs:
        dots = (d_rows * saved.rows).sum(1, keepdim=True)
        if saved.bias is not None:
            dots = dots + gather_mm(dy, saved.bias.to(dy.dtype)[..., None], None, *routes, dots.dtype, backend)
        found["topk_weights"] = gather_sum(dots, None, *by_route).view(weights.shape).to(weights.dtype)
    if "weight" in saved.needs:
        scaled = torch.where(real, widen(saved.rows) * scale, 0).to(rows_dtype)
        options = (weight_dtype, not saved.transposed, backend, saved.grad_format, saved.rows_format)
        found["weight"] = gather_wgrad(grad, scaled, *routes, *options).mT
    if "bias" in saved.needs:
        found["bias"] = gather_wgrad(dy, scale.to(dy.dtype), *routes, dy.dtype, False, backend)[..., 0].to(bias_dtype)
    return found


def _gather_wgrad_backward(saved: Saved, grad: Tensor) -> Gradients:
    if saved.rows_format:
        raise RuntimeError(gemm.FIRST_ORDER_ONLY)
    routes = read_fields(Routes, saved)
    return {
        "tokens": combine_mm(saved.rows, grad.mT, None, *routes, saved.tokens.dtype, None, saved.backend),
        "rows": gather_mm(saved.tokens, grad, None, *routes, saved.rows.dtype, saved.backend),
    }


differentiate(gather_mm, _save, _gather_mm_backward, in_forward=gemm.bytes_only, linear_in=gemm.MM_LINEAR_IN)
differentiate(combine_mm, _save, _combine_mm_backward, linear_in=[*gemm.MM_LINEAR_IN, {"topk_weights"}])
differentiate(gather_wgrad, lambda args, _: args._asdict(), _gather_wgrad_backward, linear_in=[{"tokens"}, {"rows"}])

for _op in (gather_mm, combine_mm):
    gemm.count_flops(_op, lambda args: 2 * gemm.real_rows(args) * args.weight.shape[1] * args.weight.shape[2])
gemm.count_flops(gather_wgrad, lambda args: 2 * gemm.real_rows(args) * args.tokens.shape[1] * args.rows.shape[1])
