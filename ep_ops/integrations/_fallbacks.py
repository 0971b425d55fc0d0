"""For other libraries' experts that ``fused_moe`` cannot express: how to tell them, and the layer as separate ops."""

import warnings
from typing import TypeVar

import torch
from torch import Tensor, nn

from ep_ops._arguments import is_dtensor
from ep_ops._experts import Function, Parameters
from ep_ops._grouped import grouped_mm
from ep_ops._plan import Plan
from ep_ops._tokens import combine, dispatch
from ep_ops.lowering.padding import fill_padding
from ep_ops.meta.operands import Operand

Weight = TypeVar("Weight", Tensor, Operand)


def unfused_moe(
    x: Tensor,
    plan: Plan,
    topk_weights: Tensor,
    parameters: Parameters,
    activation: Function,
    postprocess: Function | None,
    lora_scale: float = 1.0,
) -> Tensor:
    """As ``fused_moe``, but each weight may have its own format, and ``postprocess`` takes the experts' output rows."""

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None) -> Tensor:
        out = grouped_mm(rows, transposed(weight), plan.offsets, bias=bias)
        if a is None or b is None:
            return out
        return out + grouped_mm(grouped_mm(rows, a.mT, plan.offsets) * lora_scale, b.mT, plan.offsets)

    real = plan._route_of_row >= 0
    pre = linear(dispatch(x, plan), parameters.w_in, parameters.b_in, parameters.lora_a_in, parameters.lora_b_in)
    hidden = activation(fill_padding(pre, real))
    out = linear(hidden, parameters.w_out, parameters.b_out, parameters.lora_a_out, parameters.lora_b_out)
    return combine(out if postprocess is None else postprocess(fill_padding(out, real)), plan, topk_weights)


def transposed(weight: Weight) -> Weight:
    """A view with the last two dimensions swapped, of a tensor or of a packed weight's operand."""
    return weight.transposed() if isinstance(weight, Operand) else weight.mT


def intercepting_class(weight: Tensor) -> str | None:
    """The name of the weight's class, if it may replace torch's GEMMs, as torchao's do. Our ops would bypass that."""
    kind = type(weight.to_local() if is_dtensor(weight) else weight)
    return None if kind is Tensor or kind is nn.Parameter else _name_if_intercepting(kind)


@torch.compiler.assume_constant_result
def _name_if_intercepting(kind: type) -> str | None:
    foreign = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in ("torch", "ep_ops")]
    handlers = {"__torch_function__", "__torch_dispatch__"}
    return kind.__name__ if any(handlers & vars(base).keys() for base in foreign) else None


@torch.compiler.assume_constant_result
def warn(message: str) -> None:
    """Dynamo cannot trace a warning, so a compiled caller gives it once, while it is traced."""
    warnings.warn(f"ep_ops: {message}", stacklevel=2)
