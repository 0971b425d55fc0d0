"""torchtitan 0.4. It stores gate and up in one tensor, so the whole layer is one :func:`ep_ops.fused_moe`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch_remat as remat
from torch import Tensor
from torchtitan.config.override import derive
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.moe import RoutedExperts

from ep_ops._grouped import grouped_mm
from ep_ops._moe import ActivationLike, fused_moe
from ep_ops._plan import Plan
from ep_ops._tokens import combine, dispatch
from ep_ops.integrations.torchtitan import _dispatcher
from ep_ops.meta.activation import Activation

__all__ = ["Experts", "TokenDispatcher", "replace_experts"]

# By name, because importing GPT-OSS's class imports its whole model. Subclasses (LoRA, quantized) compute more.
_PLAIN_LINEARS = ("GroupedLinear", "GptOssGroupedLinear")


def _saved_or_recomputed(module: Any, name: str, function: Callable[..., Tensor]) -> Any:
    return remat.region(function, module.remat_region_name(name), recompute=module.remat_should_recompute(name))


class TokenDispatcher(_dispatcher.TokenDispatcher):
    """Sends each token once to each rank that it chose. Its remat regions are ``dispatch`` and ``combine``."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(_dispatcher.TokenDispatcher.Config):
        pass

    def _make_plan(self, topk_ids: Tensor) -> Plan:
        remat.recompute_needs_tensor(topk_ids)  # a region returns only tensors, so a plan is made outside any
        return super()._make_plan(topk_ids)

    def _region(self, name: str, function: Any) -> Any:
        return _saved_or_recomputed(self, name, function)


class Experts(RoutedExperts):
    """torchtitan's routed experts as one fused layer, in bf16 as its own are. Its remat region is ``fused_moe``."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        def __post_init__(self) -> None:
            RoutedExperts.Config.__post_init__(self)
            for name, linear in (("w13", self.w13._owner), ("w2", self.w2._owner)):
                if linear.__name__ not in _PLAIN_LINEARS:
                    raise ValueError(
                        f"{name} is a {linear.__name__}, which has a GEMM of its own that these experts would "
                        "discard. Use ep_ops.integrations.torchtitan.token_dispatcher, which keeps it."
                    )
            if not isinstance(self.token_dispatcher, TokenDispatcher.Config):
                raise ValueError(
                    f"token_dispatcher is a {type(self.token_dispatcher).__qualname__}; these experts need "
                    "ep_ops.integrations.torchtitan.TokenDispatcher.Config."
                )

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """As in torchtitan's own, padding tokens are computed like any others."""
        y: Tensor = _saved_or_recomputed(self, "fused_moe", self._layer)(x_TD, topk_scores_TK, topk_expert_ids_TK)
        return y

    def _layer(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        plan = self.token_dispatcher._make_plan(topk_ids)
        (w_in, b_in), (w_out, b_out) = _operands(self.w13), _operands(self.w2)
        with maybe_set_sparse_mesh():
            if self.output_postprocess is None:
                activation = self._known_activation() or (lambda pre: self._activate(pre, plan))
                y = fused_moe(
                    x.bfloat16(), plan, topk_weights, w_in, w_out, activation=activation, b_in=b_in, b_out=b_out
                )
                return y.to(x.dtype)
            pre = grouped_mm(dispatch(x.bfloat16(), plan), w_in.mT, plan.offsets, bias=b_in)
            out = grouped_mm(self._activate(pre, plan), w_out.mT, plan.offsets, bias=b_out)
            return combine(self.output_postprocess(out.to(x.dtype)), plan, topk_weights).to(x.dtype)

    def _activate(self, pre: Tensor, plan: Plan) -> Tensor:
        hidden: Tensor = self.activation_fn(pre.unflatten(1, (2, pre.shape[1] // 2)), offsets=plan.offsets)
        return hidden

    def _known_activation(self) -> ActivationLike | None:
        gate = self.activation_fn
        if type(gate) is ClampedSwiGLU:
            return Activation("swiglu", alpha=gate.alpha, limit=gate.limit, up_bias=1.0)
        return "swiglu" if type(gate) is SwiGLU else None


def _operands(linear: Any) -> tuple[Tensor, Tensor | None]:
    bias = getattr(linear, "bias", None)
    return linear.weight.flatten(1, -2).bfloat16(), None if bias is None else bias.flatten(1).bfloat16()


def replace_experts(config: Any) -> Any:
    """The :class:`Experts` form of a ``RoutedExperts.Config``."""
    if config._owner not in (RoutedExperts, Experts):
        raise ValueError(
            f"The experts are {config._owner.__name__}, whose forward this override would discard. "
            "Use ep_ops.integrations.torchtitan.token_dispatcher, which keeps it."
        )
    return derive(config, Experts.Config)
