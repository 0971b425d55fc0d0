"""The measured load of a layer, and a picture of it."""

import dataclasses

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep_ops._arguments import Group, process_group
from ep_ops.lowering.placement import holders
from ep_ops.nn import Experts
from ep_ops.nn._module import live_modules
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._placement import ExpertPlacement, peak_over_mean

_BAR = 30  # the width of a chart's longest bar


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertLoad:
    """The routes that a layer served under ``placement``. It prints as a chart.

    They are counted ``by_slot [W, slots]``, ``by_rank [W]`` and ``by_expert [E]``. ``imbalance`` is the busiest rank
    over the mean.
    """

    by_slot: Tensor
    placement: ExpertPlacement

    @property
    def by_rank(self) -> Tensor:
        """``[W]``."""
        return self.by_slot.sum(1)

    @property
    def by_expert(self) -> Tensor:
        """``[E]``, in logical order, replicas together."""
        ids = torch.tensor(self.placement.slots, device="cpu").flatten() + 1
        return self.by_slot.new_zeros(self.placement.num_experts + 1).index_add(0, ids, self.by_slot.flatten())[1:]

    @property
    def imbalance(self) -> float:
        """The busiest rank's load over the mean. A step takes as long as that rank does."""
        return peak_over_mean(self.by_rank.tolist())

    def __str__(self) -> str:
        copies = holders(self.placement.slots)
        on_rank = [" ".join(str(expert) for expert in experts if expert >= 0) for experts in self.placement.slots]
        ranks = [" ".join(str(rank) for rank, _ in copies[expert]) for expert in range(len(copies))]
        lines = [
            f"{int(self.by_slot.sum())} routes; the busiest rank has {self.imbalance:.2f} times the mean",
            *_chart("rank", self.by_rank.tolist(), "experts", on_rank),
            *_chart("expert", self.by_expert.tolist(), "ranks", ranks),
        ]
        return "\n".join(line.rstrip() for line in lines)


def measure_load(model: nn.Module, *, group: Group | None = None) -> dict[str, ExpertLoad]:
    """Returns an :class:`ExpertLoad` for each ``Experts`` in ``model``, by name, from its ``recv_counts``.

    Counts are summed over ``group``, whose ranks all call it: by default the world; with pipelining, pass the stage's.
    """
    layers, tables, placements = find_experts(model), [], []
    for experts in layers.values():
        layout = experts._layout if isinstance(experts._layout, Sharded) else None
        placements.append(layout.placement if layout else ExpertPlacement.in_order(experts.num_experts, 1))
        tables.append(torch.zeros_like(experts.recv_counts.T))
        tables[-1][layout.rank if layout else 0] = experts.recv_counts.sum(1)
    counts = torch.cat([table.flatten().to(tables[0].device) for table in tables])
    if (ranks := all_ranks(group)) is not None:
        dist.all_reduce(counts, group=ranks)
    parts = counts.cpu().split([table.numel() for table in tables])
    return {
        name: ExpertLoad(part.view(len(placement.slots), -1), placement)
        for name, part, placement in zip(layers, parts, placements, strict=True)
    }


def all_ranks(group: Group | None) -> dist.ProcessGroup | None:
    """``group`` as a process group: by default that of all ranks, or None in a process that has no ranks."""
    if group is not None:
        return process_group(group)
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def find_experts(model: nn.Module) -> dict[str, Experts]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, but it is a {type(model).__name__}.")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Experts)}
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, holds no ep_ops.nn.Experts.")
    return layers


def live_layers() -> dict[Sharded, Experts]:
    """All sharded layers in this process, oldest first."""
    experts = (module for module in live_modules() if isinstance(module, Experts))
    return {layout: each for each in experts if isinstance(layout := getattr(each, "_layout", None), Sharded)}


def _chart(what: str, loads: list[int], other: str, notes: list[str]) -> list[str]:
    mean, peak = max(sum(loads), 1) / len(loads), max(*loads, 1)
    lines = [f"{what:>6} {'routes':>10} {'/ mean':>6}  {'':{_BAR}}  {other}"]
    for index, (load, note) in enumerate(zip(loads, notes, strict=True)):
        lines.append(f"{index:6} {load:10} {load / mean:6.2f}  {'#' * round(_BAR * load / peak):{_BAR}}  {note}")
    return lines
