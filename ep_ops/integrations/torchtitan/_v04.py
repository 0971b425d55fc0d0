"""torchtitan 0.4. It stores gate and up in one tensor, so the whole layer is one :func:`ep_ops.fused_moe`."""

import dataclasses
import functools

from torch import Tensor
from torchtitan.config.override import derive
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts

from ep_ops._distributed.planning import complete_plan
from ep_ops._experts import ActivationLike, Parameters
from ep_ops._moe import fused_moe
from ep_ops.integrations._fallbacks import intercepting_class, unfused_moe, warn
from ep_ops.integrations.torchtitan._dispatcher import TokenDispatcher, remat_region
from ep_ops.lowering.torch_private.compat import has_global_module_hooks
from ep_ops.meta.activation import Activation

# The linear classes that are only a GEMM and a bias, unlike their LoRA and quantized subclasses. They are named by
# module, because importing GPT-OSS's class would import its whole model.
_PLAIN_LINEARS = {GroupedLinear.__module__: "GroupedLinear", "torchtitan.models.gpt_oss.moe": "GptOssGroupedLinear"}


class Experts(RoutedExperts):
    """torchtitan's experts on :func:`ep_ops.fused_moe` in 0.4, and :func:`ep_ops.grouped_mm` in 0.3."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        def __post_init__(self) -> None:
            RoutedExperts.Config.__post_init__(self)
            _check_parts(self)

    def _parallelize(self, parallelism_context: object) -> None:
        # torchtitan wraps the forward of every module that it shards. This removes the wrappers that have nothing to
        # redistribute, so that _customization can take any forward on an instance for code that must run.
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
        if (found := self._customization()) is None:
            return remat_region(self, "fused_moe", self._layer)(x_TD, topk_scores_TK, topk_expert_ids_TK)
        warn(f"{found}, which the fused layer would bypass, so these experts run on torchtitan's own GEMMs.")
        return super().forward(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E, padding_mask_T=padding_mask_T
        )

    def _customization(self) -> str | None:
        """What a user has added to the parts that the fused layer never calls, if anything."""
        for name, linear in (("w13", self.w13), ("w2", self.w2)):
            hooks = linear._forward_hooks, linear._forward_pre_hooks, linear._backward_hooks, linear._backward_pre_hooks
            if any(len(registered) > 0 for registered in hooks) or has_global_module_hooks():
                return f"{name} has a hook"
            for weight in linear.parameters():  # reading linear.weight would run a parametrization once more
                if (kind := intercepting_class(weight)) is not None:
                    return f"{name} has a weight of class {kind}"
            for method in ("forward", "_grouped_mm"):
                if method in linear.__dict__ or getattr(type(linear), method).__module__ not in _PLAIN_LINEARS:
                    return f"{name} has its own {method}"
        dispatcher = self.token_dispatcher
        for method in ("dispatch", "combine"):
            is_overridden = getattr(type(dispatcher), method) is not getattr(TokenDispatcher, method)
            if is_overridden or method in dispatcher.__dict__:
                return f"token_dispatcher has its own {method}"
        return None

    def _layer(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        plan, activation = self.token_dispatcher._make_plan(topk_ids), self._known_activation()
        if activation is None or self.output_postprocess is not None:
            plan = complete_plan(plan, "these experts have an activation of their own, or an output_postprocess")
        (w_in, b_in), (w_out, b_out) = _operands(self.w13), _operands(self.w2)
        inputs = x.bfloat16(), plan, topk_weights

        def activate(pre: Tensor) -> Tensor:
            return self.activation_fn(pre.unflatten(1, (2, pre.shape[1] // 2)), offsets=plan.offsets)

        with maybe_set_sparse_mesh():
            if self.output_postprocess is not None:
                parameters = Parameters(w_in, w_out, b_in, b_out)
                y = unfused_moe(*inputs, parameters, activate, lambda out: self.output_postprocess(out.to(x.dtype)))
                return y.to(x.dtype)
            # torchtitan's default policy saves every region but w13's, whose result is the pre-activation.
            recompute = self.w13.remat_should_recompute("grouped_mm") and not self.remat_should_recompute("fused_moe")
            activation = activation or activate
            y = fused_moe(*inputs, w_in, w_out, activation=activation, b_in=b_in, b_out=b_out, recompute=recompute)
            return y.to(x.dtype)

    def _known_activation(self) -> ActivationLike | None:
        gate = self.activation_fn
        if "_activation_fn" in gate.__dict__:
            return None
        if type(gate) is ClampedSwiGLU:
            return Activation("swiglu", alpha=gate.alpha, limit=gate.limit, up_bias=1.0)
        return "swiglu" if type(gate) is SwiGLU else None


def _operands(linear: GroupedLinear) -> tuple[Tensor, Tensor | None]:
    bias = getattr(linear, "bias", None)
    return linear.weight.flatten(1, -2).bfloat16(), None if bias is None else bias.flatten(1).bfloat16()


def _check_parts(config: RoutedExperts.Config) -> None:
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


def replace_experts(config: RoutedExperts.Config) -> Experts.Config:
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
def _on_ep_ops(config_class: type[RoutedExperts.Config]) -> type[Experts.Config]:
    """A subclass that builds :class:`Experts`. It keeps the config's fields, and the ``build`` that LoRA overrides."""
    if config_class is RoutedExperts.Config:
        return Experts.Config

    class ModelExperts(Experts):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(config_class):
            def __post_init__(self) -> None:
                config_class.__post_init__(self)
                _check_parts(self)

    return ModelExperts.Config
