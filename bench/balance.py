"""What a placement gains on a real model's recorded routing: ``python -m bench.balance``."""

import statistics

from torch import Tensor

from bench import record_routing
from ep_ops.parallel import ExpertLoad, ExpertPlacement

RANKS = 8


def imbalances(ids: Tensor, slots_per_rank: int | None) -> list[float]:
    """Each layer's busiest rank over the mean, on the second halves of the texts ``ids [texts, layers, tokens, K]``.

    The placement is fitted on their first halves. With no ``slots_per_rank`` the experts stay in order.
    """
    experts, results = record_routing.NUM_EXPERTS, []
    for layer in ids.long().unbind(1):
        first, second = layer.chunk(2, dim=1)
        placement = ExpertPlacement.in_order(experts, RANKS)
        if slots_per_rank is not None:
            placement = ExpertPlacement.balanced(first.flatten().bincount(minlength=experts), RANKS, slots_per_rank)
        served = placement.assign(second.flatten(0, 1)).flatten().bincount(minlength=placement.num_slots)
        results.append(ExpertLoad(served.view(RANKS, -1), placement).imbalance)
    return results


def main() -> None:
    ids = record_routing.load()
    print("| Placement | Median layer | Worst layer | Median layer, each text alone |\n|---|---|---|---|")
    for slots in (None, 4, 5, 6):
        together = imbalances(ids, slots)
        alone = ", ".join(f"{statistics.median(imbalances(text, slots)):.2f}" for text in ids.split(1))
        name = "in order" if slots is None else f"balanced, {slots} slots a rank"
        print(f"| {name} | {statistics.median(together):.2f} | {max(together):.2f} | {alone} |")


if __name__ == "__main__":
    main()
