"""torchtitan 0.3. It stores gate and up apart, so fusing them would copy both; only the GEMMs are replaced."""

import dataclasses
import functools
from typing import Any

from torch import Tensor
from torchtitan.config.override import derive
from torchtitan.models.common.moe import GroupedExperts

from ep_ops._grouped import grouped_mm
from ep_ops.integrations.torchtitan._dispatcher import TokenDispatcher

__all__ = ["Experts", "TokenDispatcher", "replace_experts"]


class Experts(GroupedExperts):
    """torchtitan's experts on :func:`ep_ops.grouped_mm`."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(GroupedExperts.Config):
        pass

    def _grouped_mm(self, *, A: Tensor, B_t: Tensor, offs: Tensor) -> Tensor:
        return grouped_mm(A, B_t, offs)


def replace_experts(config: Any) -> Any:
    """A ``RoutedExperts.Config`` whose experts multiply with ep_ops."""
    inner = derive(config.inner_experts, _on_ep_ops(config.inner_experts._owner).Config)
    return dataclasses.replace(config, inner_experts=inner)


@functools.cache
def _on_ep_ops(kind: Any) -> Any:
    """A model's own subclass, such as GPT-OSS's, keeps its parameters and its forward."""
    if kind is GroupedExperts:
        return Experts
    if kind._grouped_mm not in (GroupedExperts._grouped_mm, Experts._grouped_mm):
        raise ValueError(
            f"The experts are {kind.__name__}, which has GEMMs of its own that this override would discard. "
            "Use ep_ops.integrations.torchtitan.token_dispatcher, which keeps them."
        )

    class ModelExperts(kind):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(kind.Config):
            pass

        _grouped_mm = Experts._grouped_mm

    return ModelExperts
