"""torchtitan 0.4. It stores gate and up in one tensor, so the whole layer is one :func:`ep_ops.fused_moe`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch_remat as remat
from torch import Tensor
from torchtitan.config.override import derive
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts

from ep_ops._distributed.planning import complete_plan
from ep_ops._experts import ActivationLike
from ep_ops._grouped import grouped_mm
from ep_ops._moe import fused_moe
from ep_ops._plan import Plan, PlanBase
from ep_ops._tokens import combine, dispatch
from ep_ops.integrations._customized import has_hooks, intercepting_class, warn
from ep_ops.integrations.torchtitan import _dispatcher
from ep_ops.lowering.padding import fill_padding
from ep_ops.meta.activation import Activation

__all__ = ["Experts", "TokenDispatcher", "replace_experts"]

# By module, because importing GPT-OSS's class imports its whole model. Subclasses (LoRA, quantized) compute more.
_PLAIN_LINEARS = {GroupedLinear.__module__: "GroupedLinear", "torchtitan.models.gpt_oss.moe": "GptOssGroupedLinear"}


def _saved_or_recomputed(module: Any, name: str, function: Callable[..., Tensor]) -> Any:
    return remat.region(function, module.remat_region_name(name), recompute=module.remat_should_recompute(name))


class TokenDispatcher(_dispatcher.TokenDispatcher):
    """Sends a token once to each rank that it chose. In 0.4 its remat regions are ``dispatch`` and ``combine``.

    ``Config`` has ``pad_multiple``, which is ``align``, and ``ExpertParallel``'s ``capacity_factor``, ``max_tokens``,
    ``transport``, ``ranks_per_node`` and, for 0.4's :func:`experts`, ``chunks``.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(_dispatcher.TokenDispatcher.Config):
        pass

    def _make_plan(self, topk_ids: Tensor) -> PlanBase:
        remat.recompute_needs_tensor(topk_ids)  # a region returns only tensors, so a plan is made outside any
        return super()._make_plan(topk_ids)

    def _region(self, name: str, function: Any) -> Any:
        return _saved_or_recomputed(self, name, function)


class Experts(RoutedExperts):
    """torchtitan's experts on :func:`ep_ops.fused_moe` in 0.4, and :func:`ep_ops.grouped_mm` in 0.3."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        def __post_init__(self) -> None:
            RoutedExperts.Config.__post_init__(self)
            _check_parts(self)

    def _parallelize(self, parallelism_context: Any) -> None:
        # torchtitan wraps the forward of every module that it shards. Where the wrapper has nothing to redistribute it
        # is removed, so that a forward on the instance always means more than the GEMM.
        plain = [linear for linear in (self.w13, self.w2) if "forward" not in vars(linear)]
        super()._parallelize(parallelism_context)
        for linear in plain:
            sharding = linear._sharding_config
            if sharding is not None and sharding.in_dst_shardings is None and sharding.out_dst_shardings is None:
                del linear.forward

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
        y: Tensor
        if (addition := self._addition()) is None:
            y = _saved_or_recomputed(self, "fused_moe", self._layer)(x_TD, topk_scores_TK, topk_expert_ids_TK)
        else:
            warn(f"{addition}, which the fused layer would bypass, so these experts run on torchtitan's own GEMMs.")
            y = super().forward(
                x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E, padding_mask_T=padding_mask_T
            )
        return y

    def _addition(self) -> str | None:
        """What a user has added to the parts that the fused layer never calls, if anything."""
        for name, linear in (("w13", self.w13), ("w2", self.w2)):
            if has_hooks(linear):
                return f"{name} has a hook"
            for weight in linear.parameters():  # reading linear.weight would run a parametrization once more
                if (kind := intercepting_class(weight)) is not None:
                    return f"{name} has a weight of class {kind}"
            for method in ("forward", "_grouped_mm"):
                if method in linear.__dict__ or getattr(type(linear), method).__module__ not in _PLAIN_LINEARS:
                    return f"{name} has its own {method}"
        dispatcher = self.token_dispatcher
        for method in ("dispatch", "combine"):
            if method in dispatcher.__dict__ or getattr(type(dispatcher), method) is not getattr(
                TokenDispatcher, method
            ):
                return f"token_dispatcher has its own {method}"
        return None

    def _layer(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        plan = self.token_dispatcher._make_plan(topk_ids)
        if self.output_postprocess is not None or self._known_activation() is None:
            plan = complete_plan(plan, "these experts have an activation of their own, or an output_postprocess")
        (w_in, b_in), (w_out, b_out) = _operands(self.w13), _operands(self.w2)
        with maybe_set_sparse_mesh():
            if self.output_postprocess is None:
                activation = self._known_activation() or (lambda pre: self._activate(pre, plan))
                # torchtitan's default policy saves every region but w13's, whose result is the pre-activation.
                again = self.w13.remat_should_recompute("grouped_mm") and not self.remat_should_recompute("fused_moe")
                y = fused_moe(
                    x.bfloat16(),
                    plan,
                    topk_weights,
                    w_in,
                    w_out,
                    activation=activation,
                    b_in=b_in,
                    b_out=b_out,
                    recompute=again,
                )
                return y.to(x.dtype)
            pre = grouped_mm(dispatch(x.bfloat16(), plan), w_in.mT, plan.offsets, bias=b_in)
            real = plan._route_of_row >= 0
            out = grouped_mm(self._activate(fill_padding(pre, real), plan), w_out.mT, plan.offsets, bias=b_out)
            return combine(self.output_postprocess(fill_padding(out, real).to(x.dtype)), plan, topk_weights).to(x.dtype)

    def _activate(self, pre: Tensor, plan: Plan) -> Tensor:
        hidden: Tensor = self.activation_fn(pre.unflatten(1, (2, pre.shape[1] // 2)), offsets=plan.offsets)
        return hidden

    def _known_activation(self) -> ActivationLike | None:
        gate = self.activation_fn
        if "_activation_fn" in gate.__dict__:
            return None
        if type(gate) is ClampedSwiGLU:
            return Activation("swiglu", alpha=gate.alpha, limit=gate.limit, up_bias=1.0)
        return "swiglu" if type(gate) is SwiGLU else None


def _operands(linear: Any) -> tuple[Tensor, Tensor | None]:
    bias = getattr(linear, "bias", None)
    return linear.weight.flatten(1, -2).bfloat16(), None if bias is None else bias.flatten(1).bfloat16()


def _check_parts(config: Any) -> None:
    for name, linear in (("w13", config.w13._owner), ("w2", config.w2._owner)):
        if _PLAIN_LINEARS.get(linear.__module__) != linear.__name__:
            raise ValueError(
                f"{name} is a {linear.__name__}, which has a GEMM of its own that these experts would "
                "discard. Use ep_ops.integrations.torchtitan.token_dispatcher, which keeps it."
            )
    if not isinstance(config.token_dispatcher, TokenDispatcher.Config):
        raise ValueError(
            f"token_dispatcher is a {type(config.token_dispatcher).__qualname__}; these experts need "
            "ep_ops.integrations.torchtitan.TokenDispatcher.Config."
        )


def replace_experts(config: Any) -> Any:
    """The :class:`Experts` form of a ``RoutedExperts.Config``."""
    if issubclass(config._owner, Experts):
        return config
    if config._owner is not RoutedExperts:
        raise ValueError(
            f"The experts are {config._owner.__name__}, whose forward this override would discard. "
            "Use ep_ops.integrations.torchtitan.token_dispatcher, which keeps it."
        )
    config_class: type = type(config)
    return derive(config, _on_ep_ops(config_class))


@functools.cache
def _on_ep_ops(config_class: Any) -> Any:
    """Keeps the fields and the ``build`` of a config subclass, such as the one with which LoRA freezes a module."""
    if config_class is RoutedExperts.Config:
        return Experts.Config

    class ModelExperts(Experts):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(config_class):
            def __post_init__(self) -> None:
                config_class.__post_init__(self)
                _check_parts(self)

    return ModelExperts.Config
