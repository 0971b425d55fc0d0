"""The grouped GEMMs and the casts. On plain operands each gradient is made of the others, to any order."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ep_ops._ops.library import Gradients, Saved, arguments_of, define, define_call, detach_results, differentiate
from ep_ops.lowering import select
from ep_ops.lowering.reference.packing import pack_experts
from ep_ops.lowering.registry import Call, Formats
from ep_ops.lowering.torch_private.compat import Op
from ep_ops.meta import fakes, formats, operands, packing
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Arguments, Operand

FIRST_ORDER_ONLY = "An FP8 GEMM has no second derivative. Use create_graph=False, or fp8=None."


def _bind_quantize(args: Arguments) -> Call:
    fmt = formats.decode(args.format)
    return Call((args.x, fmt), args.backend, ((fmt,),))


def _bind_dequantize(args: Arguments) -> Call:
    fmt = formats.decode(args.format)
    return Call((args.data, args.scale, fmt, args.dtype), args.backend, ((fmt,),))


def sides_of(a: Operand, b: Operand) -> Formats:
    """The formats of a GEMM, if both of its operands are quantized."""
    return () if a.format is None or b.format is None else ((a.format, b.format),)


def packed_of(rows: Operand, *weights: Operand) -> tuple[Format, ...]:
    """The formats of the quantized weights, if they multiply plain rows."""
    return () if rows.format else tuple([weight.format for weight in weights if weight.format])


def bind_mm(args: Arguments, *others: object) -> Call:
    """The call of an op that multiplies ``rows`` by ``weight``. Its kernel takes those two, and then ``others``."""
    rows, weight = operands.read(args, "rows"), operands.read(args, "weight")
    sides = () if rows.format is None else sides_of(rows, weight.transposed())
    return Call((rows, weight, *others), args.backend, sides, None, packed_of(rows, weight))


def _bind_grouped_wgrad(args: Arguments) -> Call:
    a, b = operands.read(args, "a"), operands.read(args, "b")
    return Call((a, b, args.offsets, args.out_dtype or args.a.dtype), args.backend, sides_of(a, b))


quantize = define("quantize(Tensor x, str format, str backend) -> (Tensor, Tensor)", fakes.quantize, _bind_quantize)
dequantize = define(
    "dequantize(Tensor data, Tensor scale, str format, ScalarType dtype, str backend) -> Tensor",
    fakes.dequantize,
    _bind_dequantize,
)


def _quantize_both_ways(args: Arguments) -> None:
    call, results = _bind_quantize(args), (args.data, args.scale, args.transposed_data, args.transposed_scale)
    select.select("quantize_both_ways", [args.x], call).kernel.run(*call.operands, *results)


# quantize(x) and quantize(x.mT), into contiguous tensors. Their version counters do not move.
quantize_both_ways = define_call(
    "quantize_both_ways(Tensor x, str format, Tensor(a!) data, Tensor(b!) scale, Tensor(c!) transposed_data, "
    "Tensor(d!) transposed_scale, str backend) -> ()",
    lambda args: None,
    _quantize_both_ways,
)
# An op, so that compiled code gives eager's codes: Inductor would round the steps between differently.
pack = define_call(
    "pack(Tensor weight, str format, bool zero_point) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda args: packing.empty_parts(args.weight, formats.decode(args.format), args.zero_point),
    lambda args: pack_experts(args.weight, formats.decode(args.format), args.zero_point),
)
# The last arguments of each op that multiplies rows by weight.
OPTIONS = (
    f'str backend, {operands.schema("rows")}, {operands.schema("weight", weight=True)}, str grad_format="", '
    f"{operands.packing_schema('weight')}, {operands.buffer_schema('weight')}"
)
grouped_mm = define(
    f"grouped_mm(Tensor rows, Tensor weight, Tensor offsets, Tensor? bias, ScalarType out_dtype, {OPTIONS}) -> Tensor",
    fakes.grouped_mm,
    lambda args: bind_mm(args, args.offsets, args.bias, args.out_dtype),
)
grouped_wgrad = define(
    'grouped_wgrad(Tensor a, Tensor b, Tensor offsets, str backend, str a_format="", str b_format="", '
    "ScalarType? out_dtype=None) -> Tensor",
    fakes.grouped_wgrad,
    _bind_grouped_wgrad,
)
group_sum = define(
    "group_sum(Tensor rows, Tensor offsets, ScalarType out_dtype, str backend) -> Tensor", fakes.group_sum
)


def quantized(x: Tensor, fmt: Format, backend: str) -> Operand:
    """``x``, quantized now."""
    return Operand(x, fmt, *quantize(x, formats.encode(fmt), backend))


def multiply(
    rows: Operand,
    weight: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    backend: str,
    grad_format: Format | None = None,
) -> Tensor:
    """``grouped_mm`` of two operands. Quantized ones have a gradient only with a ``grad_format``."""
    optional = options_of(rows, weight, grad_format)
    return grouped_mm(rows.tensor, weight.tensor, offsets, bias, out_dtype, backend, **optional)


def options_of(rows: Operand, weight: Operand, grad_format: Format | None) -> dict[str, object]:
    """The optional arguments of a GEMM op."""
    optional = {**operands.flatten("rows", rows), **operands.flatten("weight", weight)}
    return optional | ({} if grad_format is None else {"grad_format": formats.encode(grad_format)})


def is_transposed(weight: Tensor) -> bool:
    """Whether ``weight [e, a, b]`` lies in memory as ``[e, b, a]``. Its gradient should then too."""
    return bool(weight.stride(1) == 1 and weight.stride(2) != 1)


def check_quantized_backward(grad_format: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(FIRST_ORDER_ONLY)
    if not grad_format:
        raise RuntimeError("This program was exported when FP8 layers had no gradients. Export it again to train it.")


def save_operand(name: str, operand: Operand) -> dict[str, object]:
    """Of one that comes as bytes, only those: a hook that offloads saved tensors would copy the tensor too."""
    as_bytes = operand.data is not None or operand.backward_data is not None
    return {name: operand.tensor.dtype if as_bytes else operand.tensor, **operands.flatten(name, operand)}


def restore_operand(saved: Saved, name: str) -> None:
    """Give an operand that was saved as bytes a tensor of its shape and dtype again, which takes no memory."""
    if isinstance(dtype := getattr(saved, name), torch.dtype):
        operand = operands.read(saved, name)
        like = operand.backward_data if operand.data is None else operand.data
        assert like is not None and operand.format is not None
        setattr(saved, name, operands.stand_in(like, operand.format, dtype))


def save_grouped_mm(args: Arguments, result: Tensor) -> dict[str, object]:
    saved = {name: getattr(args, name) for name in ("offsets", "backend", "rows_format", "grad_format")}
    like_grad = args.weight if args.weight_grad_into is None else args.weight_grad_into
    saved["dtypes"] = (args.rows.dtype, like_grad.dtype, None if args.bias is None else args.bias.dtype)
    if args.weight.requires_grad:
        saved |= {"rows": args.rows, "transposed": is_transposed(args.weight)}
    if args.rows.requires_grad:
        saved |= save_operand("weight", operands.read(args, "weight").for_backward())
    return saved


def gradient_of(saved: Saved, d_out: Tensor) -> Tensor:
    """``d_out`` as backward's GEMMs take it. They quantize it themselves if the rows were quantized."""
    if saved.rows_format:
        check_quantized_backward(saved.grad_format)
    return d_out if saved.rows_format else d_out.to(saved.dtypes[0])


def _grouped_mm_backward(saved: Saved, d_out: Tensor) -> Gradients:
    (rows_dtype, weight_dtype, bias_dtype), offsets, backend = saved.dtypes, saved.offsets, saved.backend
    grad = Operand(gradient_of(saved, d_out), formats.decode(saved.grad_format) if saved.rows_format else None)
    found: Gradients = {}
    if "rows" in saved.needs:
        restore_operand(saved, "weight")
        found["rows"] = multiply(grad, operands.read(saved, "weight").transposed(), offsets, None, rows_dtype, backend)
    if "weight" in saved.needs:
        sides = [(saved.rows, saved.rows_format), (grad.tensor, saved.grad_format)]
        (a, a_format), (b, b_format) = reversed(sides) if saved.transposed else sides
        options = (a_format, b_format, weight_dtype) if a_format or weight_dtype != rows_dtype else ()
        d_weight = grouped_wgrad(a, b, offsets, backend, *options)
        found["weight"] = d_weight.mT if saved.transposed else d_weight
    if "bias" in saved.needs:
        found["bias"] = group_sum(d_out, offsets, bias_dtype, backend)
    return found


def _grouped_wgrad_backward(saved: Saved, grad: Tensor) -> Gradients:
    if saved.a_format:
        raise RuntimeError(FIRST_ORDER_ONLY)
    return {
        "a": grouped_mm(saved.b, grad.mT, saved.offsets, None, saved.a.dtype, saved.backend),
        "b": grouped_mm(saved.a, grad, saved.offsets, None, saved.b.dtype, saved.backend),
    }


def _save_group_sum(args: Arguments, result: Tensor) -> dict[str, object]:
    return {"offsets": args.offsets, "height": args.rows.shape[0], "dtype": args.rows.dtype, "backend": args.backend}


def _group_sum_backward(saved: Saved, grad: Tensor) -> Gradients:
    ones = torch.ones(saved.height, 1, dtype=grad.dtype, device=grad.device)
    return {"rows": grouped_mm(ones, grad[:, None], saved.offsets, None, saved.dtype, saved.backend)}


def bytes_only(args: Arguments) -> Arguments:
    """Forward reads only the bytes of quantized rows, so a compiler can leave computing their values to backward."""
    return args if args.rows_data is None else args._replace(rows=args.rows_data)


MM_LINEAR_IN = [{"rows", "bias"}, {"weight", "bias"}]
differentiate(grouped_mm, save_grouped_mm, _grouped_mm_backward, in_forward=bytes_only, linear_in=MM_LINEAR_IN)
differentiate(grouped_wgrad, lambda args, _: args._asdict(), _grouped_wgrad_backward, linear_in=[{"a"}, {"b"}])
differentiate(group_sum, _save_group_sum, _group_sum_backward, linear_in=[{"rows"}])
detach_results(pack)
detach_results(quantize)
detach_results(dequantize)


def count_flops(op: Op, formula: Callable[[Arguments], int]) -> None:
    """For ``FlopCounterMode``, and for the partitioner under ``activation_memory_budget``.

    A formula counts the rows that are really multiplied, which means reading a tensor. A traced tensor has no values,
    and there it counts the most rows that the shapes allow.
    """
    register = register_flop_formula(op.overloadpacket, get_raw=True)
    register(lambda *args, out_val=None, **named: formula(arguments_of(op)(*args, **named)))


def has_values(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def real_rows(args: Arguments) -> int:
    """Of an op that takes a plan's tensors."""
    rows = args.route_of_row
    return int((rows >= 0).sum()) if has_values(rows) else torch.sym_min(args.row_of_route.numel(), rows.shape[0])


def _flops(rows: Tensor, offsets: Tensor, other_width: int) -> int:
    grouped = int(offsets[-1]) if has_values(offsets) and offsets.numel() else rows.shape[0]
    return 2 * grouped * rows.shape[1] * other_width


count_flops(grouped_mm, lambda args: _flops(args.rows, args.offsets, args.weight.shape[2]))
count_flops(grouped_wgrad, lambda args: _flops(args.a, args.offsets, args.b.shape[1]))
