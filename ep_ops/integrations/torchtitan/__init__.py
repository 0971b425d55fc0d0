"""ep_ops in torchtitan, as two overrides. Name one of them:

- ``ep_ops.integrations.torchtitan.experts`` replaces the routed experts' GEMMs and their token dispatcher.
- ``ep_ops.integrations.torchtitan.token_dispatcher`` replaces the dispatcher, and keeps any experts.

Both take ``capacity_factor``, ``max_tokens``, ``transport`` and ``ranks_per_node``; on torchtitan 0.4 the first takes
``chunks`` too. Parameters and checkpoints stay torchtitan's.
"""

from typing import TYPE_CHECKING

from ep_ops.integrations._require import require

if require("torchtitan", (0, 3)) >= (0, 4) or TYPE_CHECKING:
    from ep_ops.integrations.torchtitan._v04 import Experts, replace_experts
else:
    from ep_ops.integrations.torchtitan._v03 import Experts, replace_experts

from torchtitan.config.override import derive, override
from torchtitan.models.common.moe import RoutedExperts

from ep_ops.integrations.torchtitan._dispatcher import TokenDispatcher, replace_dispatcher

__all__ = ["Experts", "TokenDispatcher", "experts", "token_dispatcher"]


@override(target=RoutedExperts.Config, description="ep_ops' token dispatcher")
def token_dispatcher(config: RoutedExperts.Config, **options: object) -> RoutedExperts.Config:
    """Override that returns ``config`` with a :class:`TokenDispatcher` that has these ``options``."""
    return derive(config, type(config), token_dispatcher=replace_dispatcher(config.token_dispatcher, options))


@override(target=RoutedExperts.Config, description="ep_ops' experts and token dispatcher")
def experts(config: RoutedExperts.Config, **options: object) -> RoutedExperts.Config:
    """As :func:`token_dispatcher`, with its ``config`` and ``options``, and :class:`Experts` too."""
    return replace_experts(token_dispatcher(config, **options))
