"""The expert layer as separate ops, for the experts of other libraries that ``fused_moe`` cannot express."""

from typing import TypeVar

from torch import Tensor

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
