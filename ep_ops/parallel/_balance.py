"""Moves the experts of live modules.

The ranks check everything, and allocate all that they need, before the first write. If a write then fails, what has
moved is moved back with its exact bits, except that empty slots are zeroed and replicas take the first copy's values.
Under FSDP, replicas can come to differ by the rounding of its reduction; a move or a checkpoint takes the first copy.
"""

import collections
import contextlib
import gc
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ep_ops._arguments import Group
from ep_ops.lowering.torch_private.compat import is_under_fsdp, storages
from ep_ops.nn import Experts
from ep_ops.nn._module import Origin
from ep_ops.parallel import _optimizers, _solver, _wrappers
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._load import ExpertLoad, all_ranks, find_experts, live_layers, measure_load
from ep_ops.parallel._move import Move, check_movable, moves_of, plain_parts, reserve
from ep_ops.parallel._placement import ExpertPlacement, describe_sizes
from ep_ops.parallel._ranks import Ranks
from ep_ops.parallel._state import held_by


class Target(NamedTuple):
    """A sharded layer, and the placement that it is to have."""

    label: str  # for messages, such as "the layer 'moe'"
    experts: Experts
    layout: Sharded
    placement: ExpertPlacement

    @property
    def moves(self) -> bool:
        return self.placement != self.layout.placement


Optimizers = Optimizer | Iterable[Optimizer]
Placements = ExpertPlacement | Mapping[str, ExpertPlacement]
Layers = dict[str, Target]  # by name


def rebalance(
    model: nn.Module, optimizers: Optimizers = (), *, group: Group | None = None, min_gain: float = 0.02
) -> dict[str, ExpertLoad]:
    """Even out ``model``'s load: :func:`measure_load` over ``group``, then :func:`place_experts` with ``optimizers``.

    A layer moves only if its busiest rank sheds over ``min_gain`` of its load. Returns the measured loads.
    """
    layers = _sharded_layers(model)
    ranks = _ranks_of(layers, all_ranks(group))
    with ranks.all_or_none():
        if not 0 <= min_gain < 1:
            raise ValueError(f"min_gain is {min_gain}; it must be at least 0 and less than 1.")
    loads, placements = measure_load(model, group=group), dict[str, ExpertPlacement]()
    alike = collections.defaultdict(list)  # a sharded layer and its deep copies keep one placement
    for name, layer in layers.items():
        alike[layer.experts._origin].append(name)
    for names in alike.values():
        load, old = torch.stack([loads[name].by_expert for name in names]).sum(0), loads[names[0]].placement
        new = ExpertPlacement.balanced(load, len(old.slots), len(old.slots[0]))
        worthwhile = new.imbalance(load) < (1 - min_gain) * old.imbalance(load)
        chosen = ExpertPlacement(_solver.closest(new.slots, old.slots)) if worthwhile else old
        placements |= dict.fromkeys(names, chosen)
    _place(model, layers, placements, optimizers, ranks)
    return loads


def place_experts(model: nn.Module, placements: Placements, optimizers: Optimizers = ()) -> None:
    """Move ``model``'s experts in place, with gradients and optimizer state, and reset their counts.

    Deep copies of the layers move too, and a ``state_dict`` that was taken before keeps its values. The model does not
    recompile. All ranks call it alike, between steps. If one fails, all raise and undo the move.

    Args:
        placements: an :class:`ExpertPlacement` for all layers, or a dict by name.
        optimizers: torch optimizers, wrappers or containers. Others move too if they have stepped, or else when
            they are next used.

    Raises:
        ValueError: for shared weights, quantized ones other than ``PackedTensor``, or optimizer state or weight copies
            that cannot follow their experts.
    """
    layers = _sharded_layers(model)
    _place(model, layers, placements, optimizers, _ranks_of(layers))


def _place(model: nn.Module, layers: Layers, placements: Placements, optimizers: Optimizers, ranks: Ranks) -> None:
    with ranks.all_or_none():
        named = _targets(layers, placements)
    _check_same_copies(layers, named, ranks)

    # Check the layers and the optimizers.
    with ranks.all_or_none():
        targets = _with_deep_copies(named.values(), layers.values())
        for module in [*model.modules(), *(target.experts for target in targets)]:
            if isinstance(module, FSDPModule):
                module.reshard()
        for target in targets:
            _check(target)
        orders = {target.layout: target.placement.slots for target in targets}
        moving = _optimizers.optimizers_to_move(_wrappers.unwrap(optimizers, orders, model), orders)
        _optimizers.release_state(moving, orders, {target.layout: held_by(target.experts) for target in targets})
        state = _optimizers.StateMoves(moving, orders)
    _check_same_placements(layers, named, ranks)
    clones = ranks.gather(state.clones)

    # Allocate all that the move needs.
    with ranks.all_or_none():
        moves = [*_weight_moves(targets), *state.plan(clones)]
        switches = [_Switch(target) for target in targets]
        written = [target for target in targets if target.moves or not target.layout.is_logical]
        hand_overs = [held_by(target.experts).prepare_own_memory() for target in written]
        for target in written:
            _wrappers.remember_weights(target.layout)
        reserve(moves)
    if len(ranks.gather((len(state.entries), *(move.describe() for move in moves)))) > 1:
        raise ValueError(
            "The ranks have different tensors to move. All must pass the same optimizers, and have gradients and "
            "optimizer state for the same experts' parameters."
        )

    # Write, and only then update the records.
    try:
        ranks.apply([*moves, *switches])
    except Exception:
        for target in targets:
            with contextlib.suppress(Exception):  # an FP8 cache that cannot be refreshed stays out of use
                target.experts._weights_changed()
        raise
    state.finish()
    _optimizers.check_again()
    for hand_over in hand_overs:
        hand_over()
    for layer in layers.values():
        layer.experts._origin.is_placed = True


def _with_deep_copies(targets: Collection[Target], model_layers: Iterable[Target]) -> list[Target]:
    """``targets``, which are among ``model_layers``, and then their deep copies, such as a moving average."""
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


def _check_same_copies(layers: Layers, named: Layers, ranks: Ranks) -> None:
    """All ranks must have the same deep copies and optimizers, since those move without having been passed."""

    def count() -> set[tuple[int, int]]:
        with ranks.all_or_none():
            targets = _with_deep_copies(named.values(), layers.values())
            optimizers = _optimizers.optimizers_to_move([], [target.layout for target in targets])
        return ranks.gather((len(targets) - len(named), len(optimizers)))

    # Python frees a discarded model that is part of a reference cycle at a different moment on each rank. Nothing but
    # a collection tells it from one that is in use, so one runs here in the place of an error, and never otherwise.
    if len(count()) > 1:
        gc.collect()
        if len({copies for copies, _ in count()}) > 1:
            raise ValueError(
                "The ranks hold different numbers of deep copies of these layers, and copies move with their "
                "original. Make each copy on every rank, or delete it before the move."
            )


def _check_same_placements(layers: Layers, named: Layers, ranks: Ranks) -> None:
    given = ranks.gather(tuple(hash(named[name].placement.slots) if name in named else None for name in layers))
    for layer, hashes in zip(layers.values(), zip(*given, strict=True), strict=True):
        if len(set(hashes)) > 1:
            raise ValueError(
                f"The ranks gave {len(set(hashes))} different placements for {layer.label}; all must give the same."
            )


def _check(target: Target) -> None:
    label, layout, old, w_in = target.label, target.layout, target.layout.placement, target.experts.w_in
    if is_under_fsdp(target.experts) and isinstance(w_in, DTensor) and w_in.device_mesh.ndim == layout.mesh_dims:
        raise ValueError(f"FSDP has gathered {label}. Pass the model that holds its FSDP unit, or reshard() that.")
    if describe_sizes(target.placement) != describe_sizes(old):
        raise ValueError(
            f"The placement has {describe_sizes(target.placement)}, but {label} has {describe_sizes(old)}. "
            "ExpertParallel(slots_per_rank=...) sets the slots."
        )
    for key, parameter in layout.parameters().items():
        check_movable(f"{key} of {label}", parameter, old.slots, layout.mesh)
        for name, grad in _gradients(parameter).items():
            check_movable(f"{key}.{name} of {label}", grad, old.slots, layout.mesh)


def _gradients(parameter: DTensor) -> dict[str, DTensor]:
    """Its ``grad`` and ``main_grad``. If they are one tensor, it must move only once."""
    found = {name: grad for name in ("grad", "main_grad") if (grad := getattr(parameter, name, None)) is not None}
    if len(found) == 2 and storages(found["grad"]) == storages(found["main_grad"]):
        del found["main_grad"]
    return found


def _weight_moves(targets: list[Target]) -> Iterator[Move]:
    uses = collections.Counter(_memory(p) for layout in live_layers() for p in layout.parameters().values())
    for label, _, layout, placement in (target for target in targets if target.moves):
        for key, parameter in layout.parameters().items():
            if uses[_memory(parameter)] > 1:
                raise ValueError(f"{key} of {label} is also another layer's, so it cannot move.")
            for tensor in (parameter, *_gradients(parameter).values()):
                yield from moves_of(tensor, layout.placement.slots, placement.slots, layout.mesh)


@torch.no_grad()
def _memory(parameter: DTensor) -> int:
    """Equal for tied parameters, and for two that ``load_state_dict(assign=True)`` has given the same memory."""
    part = plain_parts(parameter)[0]
    return (part.data_ptr() if type(part) is Tensor else 0) or id(parameter)


class _Switch:
    """Updates what depends on a layer's placement once its weights have moved: its routing, FP8 cache and counts."""

    def __init__(self, target: Target) -> None:
        self.experts, self.layout = target.experts, target.layout
        self.old, self.new = target.layout.placement, target.placement
        self.recv_counts, self.dropped = self.experts.recv_counts.clone(), self.experts.dropped.clone()

    def apply(self) -> None:
        if self.new != self.old:
            self.layout.adopt(self.new)
            self.experts._weights_changed()
        self.experts.reset_counts()

    def undo(self, *, finished: bool) -> None:
        if self.new != self.old:
            self.layout.adopt(self.old)
        self.experts.recv_counts.copy_(self.recv_counts)
        self.experts.dropped.copy_(self.dropped)


def _ranks_of(layers: Layers, group: dist.ProcessGroup | None = None) -> Ranks:
    return Ranks((layer.layout.parameters()["w_in"].device_mesh for layer in layers.values()), group)


def _sharded_layers(model: nn.Module) -> Layers:
    layers = {
        name: Target(f"the layer {name!r}" if name else "the layer", experts, layout, layout.placement)
        for name, experts in find_experts(model).items()
        if isinstance(layout := experts._layout, Sharded)
    }
    if not layers:
        raise ValueError("model's experts are all on this rank. Apply ExpertParallel first.")
    return layers


def _targets(layers: Layers, placements: Placements) -> Layers:
    """The layers that ``placements`` names, in the model's order, which all ranks share."""
    given = placements if isinstance(placements, Mapping) else dict.fromkeys(layers, placements)
    for name, placement in given.items():
        if name not in layers:
            raise ValueError(f"placements names {name!r}, but model's expert-parallel layers are {list(layers)}.")
        if not isinstance(placement, ExpertPlacement):
            raise TypeError(f"placements must be ExpertPlacement objects, but one is a {type(placement).__name__}.")
    return {name: layer._replace(placement=given[name]) for name, layer in layers.items() if name in given}
