"""torchtitan 0.3. It stores gate and up apart, so fusing them would copy both; only the GEMMs are replaced."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torchtitan.config.override import derive
from torchtitan.models.common.moe import GroupedExperts, RoutedExperts

from ep_ops._grouped import grouped_mm
from ep_ops.integrations._fallbacks import intercepting_class, warn


class Experts(GroupedExperts):
    """torchtitan's experts on :func:`ep_ops.fused_moe` in 0.4, and :func:`ep_ops.grouped_mm` in 0.3."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(GroupedExperts.Config):
        pass

    def _grouped_mm(self, *, A: Tensor, B_t: Tensor, offs: Tensor) -> Tensor:
        if (kind := intercepting_class(B_t)) is None:
            return grouped_mm(A, B_t, offs)
        warn(f"an expert weight is a {kind}, a tensor subclass, so these experts run on torchtitan's own GEMMs.")
        return GroupedExperts._grouped_mm(self, A=A, B_t=B_t, offs=offs)


def replace_experts(config: RoutedExperts.Config) -> RoutedExperts.Config:
    """A ``RoutedExperts.Config`` whose experts multiply with ep_ops."""
    inner = config.inner_experts
    if _has_own_gemms(inner):
        raise ValueError(
            f"The experts are {inner._owner.__name__}, which has GEMMs of its own that this override would discard. "
            "Use ep_ops.integrations.torchtitan.token_dispatcher, which keeps them."
        )
    config_class: type = type(inner)
    return dataclasses.replace(config, inner_experts=derive(inner, _on_ep_ops(config_class)))


def _has_own_gemms(config: GroupedExperts.Config) -> bool:
    if config._owner._grouped_mm not in (GroupedExperts._grouped_mm, Experts._grouped_mm):
        return True
    # Float8 experts keep the method, and their constructor wraps the weights in a class that intercepts it.
    with torch.device("meta"):
        return any(intercepting_class(weight) is not None for weight in config.build().parameters())


@functools.cache
def _on_ep_ops(config_class: Any) -> type[GroupedExperts.Config]:
    """A subclass of ``config_class`` whose experts multiply with ep_ops.

    It keeps a model's own experts, such as GPT-OSS's, and the config's ``build``, through which LoRA freezes them.
    """
    if config_class is GroupedExperts.Config:
        return Experts.Config

    class ModelExperts(config_class._owner):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(config_class):
            pass

        _grouped_mm = Experts._grouped_mm

    return ModelExperts.Config
