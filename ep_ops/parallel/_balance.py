"""Moves the experts of live modules.

The ranks check everything and reserve one scratch buffer before the first write. After a later failure, what has moved
goes back through it, with its bits, except that empty slots are zeroed and replicas take the first one's values. Under
FSDP, replicas can come to differ by the rounding of its reduction; a move or a checkpoint takes the first.
"""

import collections
import contextlib
import gc
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ep_ops.lowering.torch_private import versions
from ep_ops.lowering.torch_private.compat import is_under_fsdp
from ep_ops.nn import Experts
from ep_ops.nn._module import Origin, live_modules
from ep_ops.parallel import _optimizers, _shards, _solver
from ep_ops.parallel._held import held_by
from ep_ops.parallel._layout import Sharded
from ep_ops.parallel._load import ExpertLoad, all_ranks, find_experts, measure_load
from ep_ops.parallel._move import Move, moves_of, plain_parts, reserve
from ep_ops.parallel._placement import ExpertPlacement
from ep_ops.parallel._together import Ranks
from ep_ops.parallel._wrappers import Unwrapped, unwrap

Optimizers = Optimizer | Iterable[Optimizer]
Layers = dict[str, tuple[Experts, Sharded]]


class _Target(NamedTuple):
    """A layer, and where its experts go."""

    called: str
    experts: Experts
    layout: Sharded
    placement: ExpertPlacement


def rebalance(
    model: nn.Module, optimizers: Optimizers = (), *, group: Any = None, min_gain: float = 0.02
) -> dict[str, ExpertLoad]:
    """Even out ``model``'s load: :func:`measure_load` over ``group``, then :func:`place_experts` with ``optimizers``.

    A layer moves only if its busiest rank sheds over ``min_gain`` of its load. Returns the measured loads.
    """
    layers = _sharded_layers(model)
    ranks = _ranks(layers, all_ranks(group))
    ranks.gather(lambda: _check_gain(min_gain))
    loads, placements = measure_load(model, group=group), dict[str, ExpertPlacement]()
    alike = collections.defaultdict(list)  # a sharded layer and its deep copies keep one placement
    for name, (experts, _) in layers.items():
        alike[experts._origin].append(name)
    for names in alike.values():
        load, old = torch.stack([loads[name].by_expert for name in names]).sum(0), loads[names[0]].placement
        new = ExpertPlacement.balanced(load, len(old.slots), len(old.slots[0]))
        worthwhile = new.imbalance(load) < (1 - min_gain) * old.imbalance(load)
        chosen = ExpertPlacement(_solver.closest(new.slots, old.slots)) if worthwhile else old
        placements |= dict.fromkeys(names, chosen)
    _place(model, layers, placements, optimizers, ranks)
    return loads


def place_experts(
    model: nn.Module, placements: ExpertPlacement | Mapping[str, ExpertPlacement], optimizers: Optimizers = ()
) -> None:
    """Move ``model``'s experts in place, with gradients and optimizer state, and reset their counts.

    Deep copies of the layers move too, and a ``state_dict`` that was taken before keeps its values. The model does not
    recompile. All ranks call it alike, between steps. If one fails, all raise and undo the move.

    Args:
        placements: an :class:`ExpertPlacement` for all layers, or a dict by name.
        optimizers: torch optimizers, wrappers or containers. Others move too if they have stepped, or else before
            their first step.

    Raises:
        ValueError: for shared weights, quantized ones other than ``PackedTensor``, or optimizer state or weight copies
            that cannot follow their experts.
    """
    layers = _sharded_layers(model)
    _place(model, layers, placements, optimizers, _ranks(layers))


def _place(model: nn.Module, layers: Layers, placements: Any, optimizers: Any, ranks: Ranks) -> None:
    """The ranks agree on each stage, and all that a move allocates is allocated before the first write."""
    if len(ranks.gather(lambda: _count_others(layers, placements))) > 1:
        gc.collect()  # some ranks may have freed a discarded copy or optimizer already
        if len({copies for copies, _ in ranks.gather(lambda: _count_others(layers, placements))}) > 1:
            raise ValueError(
                "The ranks hold different numbers of deep copies of these layers, and copies move with their "
                "original. Make each copy on every rank, or delete it before the move."
            )
    job = _Job(model, layers)
    given, surveys = zip(*ranks.gather(lambda: job.check(placements, optimizers)), strict=True)
    for name, its in zip(layers, zip(*given, strict=True), strict=True):
        if len(set(its)) > 1:
            raise ValueError(
                f"The ranks gave {len(set(its))} different placements for {_called(name)}; all must give the same."
            )
    if len(ranks.gather(lambda: job.prepare(surveys))) > 1:
        raise ValueError(
            "The ranks have different tensors to move. All must pass the same optimizers, and have gradients and "
            "optimizer state for the same experts' parameters."
        )
    try:
        ranks.apply([*job.moves, *job.switches])
    except Exception:
        for switch in job.switches:
            with contextlib.suppress(Exception):  # an FP8 cache that cannot be refreshed stays out of use
                switch.experts._weights_changed()
        raise
    job.finish()


def _targets(layers: Layers, placements: object) -> list[_Target]:
    """The layers that ``placements`` names, then their deep copies, such as a moving average."""
    named = [_Target(_called(name), *layers[name], each) for name, each in _by_name(placements, layers).items()]
    found, given = {target.layout: target for target in named}, {experts._origin for experts, _ in layers.values()}
    for layout, experts in _live_layers().items():
        origin, form = experts._origin, (layout.mesh, _sizes(layout.placement))
        alike = [each for each in named if (each.layout.mesh, _sizes(each.placement)) == form and layout not in found]
        leaders = [each for each in alike if each.experts._origin is origin]
        if len({each.placement.slots for each in leaders}) > 1:
            raise ValueError(
                f"{leaders[0].called} has several deep copies, of which some are to be placed differently, so the "
                "others cannot follow. Give them one placement, or copy the layers before ExpertParallel."
            )
        if not leaders and not origin.is_placed and origin not in given:
            leaders = [each for each in alike if _is_copy(origin, each.experts._origin)]
        if len({each.placement.slots for each in leaders}) == 1:
            found[layout] = _Target(f"a deep copy of {leaders[0].called}", experts, layout, leaders[0].placement)
    return [each for i, each in enumerate(found.values()) if i < len(named) or each.placement != each.layout.placement]


def _is_copy(first: Origin, second: Origin) -> bool:
    """Whether one was copied from the other, before it was sharded."""
    return first.copied_from is second.key or second.copied_from is first.key


def _live_layers() -> dict[Sharded, Experts]:
    experts = (module for module in live_modules() if isinstance(module, Experts))
    return {layout: each for each in experts if isinstance(layout := getattr(each, "_layout", None), Sharded)}


def _count_others(layers: Layers, placements: object) -> tuple[int, int]:
    """How many deep copies and optimizers move without having been passed."""
    layouts = {target.layout for target in _targets(layers, placements)}
    return len(layouts - {layout for _, layout in layers.values()}), len(_optimizers.stepped_optimizers(layouts))


class _Job:
    """One rank's part in a placement. Its methods do not communicate, and return what the ranks compare."""

    def __init__(self, model: nn.Module, layers: Layers) -> None:
        self.model, self.layers = model, layers

    def check(self, placements: Any, optimizers: Any) -> tuple[tuple[int | None, ...], frozenset[int]]:
        named, inside = _by_name(placements, self.layers), unwrap(optimizers)
        self.targets = _targets(self.layers, placements)
        for module in [*self.model.modules(), *(target.experts for target in self.targets)]:
            if isinstance(module, FSDPModule):
                module.reshard()
        for target in self.targets:
            _check(*target)
        orders = {target.layout: target.placement.slots for target in self.targets}
        _check_copies(inside, orders, self.model)
        stepped = _optimizers.stepped_optimizers(orders)
        moving = stepped + [each for each in inside.optimizers if not any(each is other for other in stepped)]
        held = {target.layout: held_by(target.experts) for target in self.targets}
        for layout, tensor in _optimizers.renew_state(moving, orders):
            held[layout].add_aliases([tensor])
        self.state = _optimizers.StateMoves(moving, orders)
        given = (named.get(name) for name in self.layers)
        return tuple(None if placement is None else hash(placement.slots) for placement in given), self.state.survey()

    def prepare(self, surveys: Iterable[frozenset[int]]) -> tuple[Any, ...]:
        self.moves = [*self._weight_moves(), *self.state.plan(surveys)]
        self.switches = [_Switch(*target[1:]) for target in self.targets]
        unmoved = (each for each in self.targets if each.layout.is_logical and each.placement == each.layout.placement)
        self.held = [held_by(target.experts) for target in set(self.targets).difference(unmoved)]
        self.clones = [(alias, _cloned(alias)) for held in self.held for alias in held.aliases()]
        reserve(self.moves)
        return tuple(move.describe() for move in self.moves)

    def finish(self) -> None:
        self.state.finish()
        for alias, clone in self.clones:
            versions.replace_local(alias, clone)
        for held in self.held:
            held.forget_aliases()
        for experts, _ in self.layers.values():
            experts._origin.is_placed = True

    def _weight_moves(self) -> Iterable[Move]:
        uses = collections.Counter(_memory(p) for layout in _live_layers() for p in layout.parameters().values())
        for called, _, layout, placement in self.targets:
            for key, parameter in layout.parameters().items() if placement != layout.placement else ():
                if uses[_memory(parameter)] > 1:
                    raise ValueError(f"{key} of {called} is also another layer's, so it cannot move.")
                for tensor in (parameter, parameter.grad):
                    if tensor is not None:
                        yield from moves_of(tensor, layout.placement.slots, placement.slots, layout.mesh)


@torch.no_grad()
def _memory(parameter: Tensor) -> int:
    """Equal for tied parameters, and for two that ``load_state_dict(assign=True)`` has given the same memory."""
    part = plain_parts(parameter)[0]
    return (part.data_ptr() if type(part) is Tensor else 0) or id(parameter)


def _cloned(dtensor: Tensor) -> Tensor:
    local = versions.unwrapped(dtensor)[-1]
    with torch.inference_mode(local.is_inference()), torch.no_grad():
        return local.clone()


class _Switch:
    """What follows a layer's weights: where its routes go, its FP8 cache and its counts."""

    def __init__(self, experts: Experts, layout: Sharded, placement: ExpertPlacement) -> None:
        self.experts, self.layout, self.old, self.new = experts, layout, layout.placement, placement
        self.counts = experts.recv_counts.clone(), experts.dropped.clone()

    def apply(self) -> None:
        if self.new != self.old:
            _optimizers.watch_optimizers()  # unpickling a layer of the first release does not
            self.layout.adopt(self.new)
            self.experts._weights_changed()
        self.experts.reset_counts()

    def undo(self, *, finished: bool) -> None:
        if self.new != self.old:
            self.layout.adopt(self.old)
        self.experts.recv_counts.copy_(self.counts[0])
        self.experts.dropped.copy_(self.counts[1])


def _check_gain(min_gain: float) -> None:
    if not 0 <= min_gain < 1:
        raise ValueError(f"min_gain is {min_gain}; it must be at least 0 and less than 1.")


def _ranks(layers: Layers, group: Any = None) -> Ranks:
    weights: list[Any] = [layout.parameters()["w_in"] for _, layout in layers.values()]
    return Ranks((weight.device_mesh for weight in weights), group)


def _sharded_layers(model: nn.Module) -> Layers:
    layers = {name: (e, e._layout) for name, e in find_experts(model).items() if isinstance(e._layout, Sharded)}
    if not layers:
        raise ValueError("model's experts are all on this rank. Apply ExpertParallel first.")
    return layers


def _by_name(placements: Any, layers: Mapping[str, object]) -> dict[str, ExpertPlacement]:
    given = placements if isinstance(placements, Mapping) else dict.fromkeys(layers, placements)
    for name, placement in given.items():
        if name not in layers:
            raise ValueError(f"placements names {name!r}, but model's expert-parallel layers are {list(layers)}.")
        if not isinstance(placement, ExpertPlacement):
            raise TypeError(f"placements must be ExpertPlacement objects, but one is a {type(placement).__name__}.")
    return {name: given[name] for name in layers if name in given}  # in the model's order, which all ranks share


def _called(name: str) -> str:
    return f"the layer {name!r}" if name else "the layer"


def _check(layer: str, experts: Any, layout: Sharded, placement: ExpertPlacement) -> None:
    old = layout.placement
    if is_under_fsdp(experts) and experts.w_in.device_mesh.ndim == layout.mesh_dims:
        raise ValueError(f"FSDP has gathered {layer}. Pass the model that holds its FSDP unit, or reshard() that.")
    if _sizes(placement) != _sizes(old):
        raise ValueError(
            f"The placement has {_sizes(placement)}, but {layer} has {_sizes(old)}. "
            "ExpertParallel(slots_per_rank=...) sets the slots."
        )
    for key, parameter in layout.parameters().items():
        _shards.check_movable(f"{key} of {layer}", parameter, old.slots, layout.mesh)
        if parameter.grad is not None:
            _shards.check_movable(f"{key}.grad of {layer}", parameter.grad, old.slots, layout.mesh)


def _check_copies(inside: Unwrapped, layouts: Iterable[Sharded], model: nn.Module) -> None:
    """Refuse optimizers that keep copies of the weights where a move cannot find them."""
    parameters = [*model.parameters(), *(p for layout in _live_layers() for p in layout.parameters().values())]
    parameters += [parameter for module in live_modules() for parameter in module.parameters(recurse=False)]
    known = {*map(id, parameters), *(id(p.grad) for p in parameters)}
    weights: list[Any] = [layout.parameters()[key] for layout in layouts for key in ("w_in", "w_out")]
    shapes = {weight.shape for weight in weights}
    plain_shapes = shapes | {weight.to_local().shape for weight in weights}
    for where, tensor in inside.tensors:
        if id(tensor) not in known and tensor.shape in (shapes if isinstance(tensor, DTensor) else plain_shapes):
            raise ValueError(
                f"{where} holds a tensor of shape {tuple(tensor.shape)}, as the experts' weights have, that is neither "
                "a parameter of theirs nor only in a torch optimizer's state[parameter]. It cannot follow its "
                "experts. Keep it in that state, or rebuild the optimizer after the move."
            )


def _sizes(placement: ExpertPlacement) -> str:
    return f"{placement.num_experts} experts on {len(placement.slots)} ranks of {len(placement.slots[0])} slots"
