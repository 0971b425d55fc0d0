"""ep_ops as an experts implementation and an expert-parallel implementation of Hugging Face transformers."""

from typing import TYPE_CHECKING

from ep_ops.integrations._require import require
from ep_ops.meta import checks

if TYPE_CHECKING:
    from ep_ops.integrations.transformers._config import EpOpsConfig

__all__ = ["EpOpsConfig", "register"]


def __getattr__(name: str) -> type:
    if name != "EpOpsConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    install()  # so that it works without register()
    from ep_ops.integrations.transformers._config import EpOpsConfig

    return EpOpsConfig


def register(*, chunks: int = 1, ranks_per_node: int | None = None) -> None:
    """Enable ``experts_implementation="ep_ops"`` and ``DistributedConfig(ep_implementation="ep_ops")``.

    Call it in every process, before loading. ``chunks`` and ``ranks_per_node`` are as in
    :class:`ep_ops.parallel.ExpertParallel`.
    """
    checks.levels(chunks, ranks_per_node)
    install()
    from ep_ops.integrations.transformers._parallel import ExpertParallel

    ExpertParallel.registered = chunks, ranks_per_node


def install() -> None:
    """As :func:`register`, but the options of an earlier call stay."""
    require("transformers", (5, 27))
    from transformers.distributed.expert_parallel import EPImplementationInterface
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    from ep_ops.integrations.transformers._experts import experts_forward
    from ep_ops.integrations.transformers._parallel import ExpertParallel
    from ep_ops.integrations.transformers._patches import apply_patches
    from ep_ops.integrations.transformers._selection import NAME

    ExpertsInterface.register(NAME, experts_forward)
    FP8ExpertsInterface.register(NAME, experts_forward)
    EPImplementationInterface.register(NAME, ExpertParallel)
    apply_patches()
