"""Finds the deep copies of the layers that move, such as a moving average, so that they keep the same placement."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ep_ops.nn import Experts
from ep_ops.nn._module import Origin, live_modules
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._placement import ExpertPlacement, describe_sizes


class Target(NamedTuple):
    """A sharded layer, and the placement that it is to have."""

    label: str  # for messages, such as "the layer 'moe'"
    experts: Experts
    layout: Sharded
    placement: ExpertPlacement

    @property
    def moves(self) -> bool:
        return self.placement != self.layout.placement


def live_layers() -> dict[Sharded, Experts]:
    """All sharded layers in this process, oldest first."""
    experts = (module for module in live_modules() if isinstance(module, Experts))
    return {layout: each for each in experts if isinstance(layout := getattr(each, "_layout", None), Sharded)}


def with_deep_copies(targets: Collection[Target], model_layers: Iterable[Target]) -> list[Target]:
    """``targets``, which are among ``model_layers``, and then the deep copies that must move with them."""
    copies, moving = [], {target.layout for target in targets}
    in_model = {layer.experts._origin for layer in model_layers}
    for layout, experts in live_layers().items():
        if layout in moving:
            continue
        origin, sizes = experts._origin, describe_sizes(layout.placement)
        alike = [
            each for each in targets if each.layout.mesh == layout.mesh and describe_sizes(each.placement) == sizes
        ]
        originals = [each for each in alike if each.experts._origin is origin]
        if len({each.placement for each in originals}) > 1:
            raise ValueError(
                f"{originals[0].label} has several deep copies, of which some are to be placed differently, so the "
                "others cannot follow. Give them one placement, or copy the layers before ExpertParallel."
            )
        # A copy from before sharding may be just another layer, as it is if the user has ever placed it.
        if not originals and not origin.is_placed and origin not in in_model:
            originals = [each for each in alike if _is_copy(origin, each.experts._origin)]
        if len({each.placement for each in originals}) == 1:
            copies.append(Target(f"a deep copy of {originals[0].label}", experts, layout, originals[0].placement))
    return [*targets, *(each for each in copies if each.moves)]


def _is_copy(first: Origin, second: Origin) -> bool:
    """Whether one was copied from the other, before it was sharded."""
    return first.copied_from is second.key or second.copied_from is first.key
