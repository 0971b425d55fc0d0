"""All that exists only so that files which earlier releases stored still open.

Each piece names the releases whose files need it. The classes that are stored call this module, so it imports none of
them.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from ep_ops._arguments import is_dtensor
from ep_ops._ops import gemm, moe, plan, rows
from ep_ops._ops.library import LIBRARY, arguments_of, declare
from ep_ops.meta import formats
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Arguments, Layer, Operand, Routes

# Pickles and state dicts.


def plan_state(state: dict[str, object]) -> dict[str, object]:
    """The attributes of a pickled ``Plan`` under today's names. The first release had other names for two."""
    renamed = {"_slot_of_token": "_send_of_token", "_token_of_slot": "_token_of_send"}
    return {renamed.get(name, name): value for name, value in state.items()}


def upgrade_module(module: nn.Module, make_origin: Callable[..., object]) -> None:
    """Give an unpickled module its ``Origin``, which neither the first release nor the second had."""
    if "_origin" not in vars(module):
        vars(module)["_origin"] = make_origin(is_sharded=any(map(is_dtensor, module._parameters.values())))


def upgrade_experts(experts: nn.Module) -> None:
    """The first release's ``Experts`` had no LoRA, and the second's no buffer for its scale. Neither had main_grad."""
    vars(experts).setdefault("main_grad", False)
    scale = vars(experts).setdefault("_lora_scale", None)
    if scale is not None and "lora_scale" not in experts._buffers:
        device = experts.get_parameter("lora_a_in").device
        experts.register_buffer("lora_scale", torch.full((), scale, dtype=torch.float64, device=device))


def rebuild_optimizer(
    track: Callable[[Optimizer], Any], kind: type[Optimizer], attributes: dict[str, object], record: SimpleNamespace
) -> Optimizer:
    """An optimizer as the second release pickled it: with a ``record`` of its state's order beside that state."""
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(attributes)
    track(optimizer).by_layout.update(record.orders)
    for layout, order in record.orders.items():
        layout.note_order(order)
    return optimizer


def upgrade_state_dict(experts: nn.Module, state_dict: dict[str, Tensor], prefix: str) -> None:
    """The second release saved no ``lora_scale``, so ``Experts`` that load such a state dict keep their own."""
    if (scale := experts._buffers.get("lora_scale")) is not None:
        state_dict.setdefault(f"{prefix}lora_scale", scale)


# Exported programs of the first release. They hold these schemas, each of which decomposes into today's ops.


def _alias(schema: str, kernel: Callable[[Arguments], object]) -> None:
    op = declare(schema)
    LIBRARY.impl(op, lambda *args: kernel(arguments_of(op)(*args)), "CompositeImplicitAutograd")


def _formats(args: Arguments) -> list[Format]:
    return [formats.decode(text) for text in args.casts.split(", ")]


def _operand(values: Tensor, scale: Tensor | None, fmt: Format) -> Operand:
    return Operand(values, fmt, None if scale is None else values, scale)


def _layer(
    args: Arguments, dtype: torch.dtype, x_format: Format, w_in: Operand, w_out: Operand, grad: Format | None
) -> Layer:
    x = Operand(args.x.new_zeros((), dtype=dtype).expand(args.x.shape), x_format, args.x, args.x_scale)
    # These schemas have no counts. A group's count is that of its rows that have a route.
    real_before = F.pad((args.route_of_row >= 0).cumsum(0), (1, 0))
    counts = real_before[F.pad(args.offsets, (1, 0))].diff()
    routes = Routes(counts, args.offsets, args.row_of_route, args.route_of_row)
    return Layer(x, args.weights, w_in, w_out, args.b_in, args.b_out, routes, args.activation, grad)


def _grouped_mm(args: Arguments) -> Tensor:
    a_format, b_format = _formats(args)
    a, b = _operand(args.a, args.a_scale, a_format), _operand(args.b, args.b_scale, b_format)
    return gemm.multiply(a, b.transposed(), args.offsets, args.bias, args.dtype, args.backend)


def _moe_forward(args: Arguments) -> tuple[Tensor, Tensor]:
    x_format, in_format, out_format = _formats(args)
    w_in, w_out = _operand(args.w_in, args.w_in_scale, in_format), _operand(args.w_out, args.w_out_scale, out_format)
    return moe.fused(_layer(args, args.dtype, x_format, w_in, w_out, None), args.keep_pre, args.backend)


def _moe_backward(args: Arguments) -> tuple[Tensor, ...]:
    def weight(back: Tensor, scale: Tensor | None, fmt: Format) -> Operand:  # from its transpose
        return Operand(back.mT, fmt) if scale is None else _operand(back, scale, fmt).transposed()

    x_format, grad_format, _, in_format, out_format = _formats(args)
    w_in = weight(args.back_in, args.back_in_scale, in_format)
    w_out = weight(args.back_out, args.back_out_scale, out_format)
    layer = _layer(args, args.dy.dtype, x_format, w_in, w_out, grad_format)
    grads = moe.fused_backward(layer, args.dy, args.pre, args.needs, args.transposed, args.backend)
    flips = (False, False, *args.transposed, False, False)
    return tuple(grad.mT if need and flip else grad for grad, need, flip in zip(grads, args.needs, flips, strict=True))


_INDEX = "Tensor row_of_route, Tensor route_of_row"
_LAYOUT = f"Tensor? b_in, Tensor? b_out, Tensor offsets, {_INDEX}, str casts, str activation"

_alias("best(Tensor keys, SymInt k) -> Tensor", lambda args: plan.stable_topk(*args))
_alias(
    f"weighted_put(Tensor dy, Tensor? rows, Tensor weights, {_INDEX}, str backend) -> (Tensor, Tensor)",
    lambda args: rows.combine_backward(*args),
)
_alias("fp8_quantize(Tensor x, str casts, str backend) -> (Tensor, Tensor)", lambda args: gemm.quantize(*args))
_alias(
    "fp8_dequantize(Tensor data, Tensor scale, str casts, ScalarType dtype, str backend) -> Tensor",
    lambda args: gemm.dequantize(*args),
)
_alias(
    "fp8_grouped_mm(Tensor a, Tensor? a_scale, Tensor b, Tensor? b_scale, Tensor offsets, Tensor? bias, str casts,"
    " ScalarType dtype, str backend) -> Tensor",
    _grouped_mm,
)
_alias(
    "fp8_grouped_wgrad(Tensor a, Tensor b, Tensor offsets, str casts, ScalarType dtype, str backend) -> Tensor",
    lambda args: gemm.grouped_wgrad(args.a, args.b, args.offsets, args.backend, *args.casts.split(", "), args.dtype),
)
_alias(
    "fp8_moe_forward(Tensor x, Tensor x_scale, Tensor weights, Tensor w_in, Tensor? w_in_scale, Tensor w_out,"
    f" Tensor? w_out_scale, {_LAYOUT}, ScalarType dtype, bool keep_pre, str backend) -> (Tensor, Tensor)",
    _moe_forward,
)
_alias(
    "fp8_moe_backward(Tensor dy, Tensor? pre, Tensor x, Tensor x_scale, Tensor weights, Tensor? w_in,"
    " Tensor? w_in_scale, Tensor back_in, Tensor? back_in_scale, Tensor back_out, Tensor? back_out_scale,"
    f" {_LAYOUT}, bool[] needs, bool[] transposed, ScalarType in_dtype, ScalarType out_dtype, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _moe_backward,
)
