"""Keeps an optimizer's live state in the order of its parameters' slots, and its ``state_dict`` in expert order.

A move takes along the optimizers that it is given and those that have stepped. Any other catches up when it is next
used. That works because each ``optimizer.state`` carries a :class:`StateOrder`, which says what order it is in, and a
state without one is in expert order, as it was loaded.

Once experts have left expert order, every optimizer passes through here before its step, its ``state_dict`` and its
``load_state_dict``. That includes one that is a copy of another, or that only shares its state.
"""

import collections
import functools
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, StateDict
from torch.utils.weak import WeakIdKeyDictionary

from ep_ops import _migrations
from ep_ops._weights import writes
from ep_ops.lowering.placement import Order
from ep_ops.lowering.torch_private import compat, patches
from ep_ops.parallel import _wrappers
from ep_ops.parallel._layout import Sharded, reordered_layouts
from ep_ops.parallel._move import Move, check_movable, moves_of, reordered, reserve
from ep_ops.parallel._ranks import Ranks
from ep_ops.parallel._state import Held


class StateOrder:
    """The order that one ``optimizer.state`` is in, for each layer. Pickles store this class's name.

    The state is a ``defaultdict``, and this is its ``default_factory``. No loop over the entries meets it there,
    yet it goes wherever they go: to optimizers that share the state, and into pickles and deep copies.
    ``load_state_dict`` makes a new ``defaultdict``, so loaded state has none.
    """

    def __init__(self, make_entry: Callable[[], object] | None) -> None:
        self.make_entry = make_entry or dict
        self.by_layout: dict[Sharded, Order] = {}

    def __call__(self) -> object:
        return self.make_entry()

    def __setstate__(self, attributes: dict[str, object]) -> None:
        vars(self).update(attributes)
        for layout, order in self.by_layout.items():
            layout.note_order(order)  # the state may lag behind experts that are back in expert order


class _LastSeen(NamedTuple):
    """What an optimizer had when it was last here. It tells a state that was assigned from one that was loaded."""

    orders: Mapping[Sharded, Order]
    param_groups: object


class _Entry(NamedTuple):
    """``optimizer.state[parameter][key]``, which has a part for each expert."""

    optimizer: Optimizer
    parameter: DTensor
    key: str
    value: object
    layout: Sharded
    position: int  # the parameter's index in the state_dict
    recorded: Order | None

    def replace(self, value: Tensor) -> None:
        """Give the parameter a new dict with ``value`` in it, because a ``state_dict`` may hold the old one."""
        self.optimizer.state[self.parameter] = self.optimizer.state[self.parameter] | {self.key: value}


_hooked: "weakref.WeakKeyDictionary[Optimizer, _LastSeen]" = weakref.WeakKeyDictionary()
# The optimizers of DTensors that have stepped, with their state's order and their parameters' ids at the last step that
# checked them. While those stay the same, a step has nothing to do here.
_stepped = WeakIdKeyDictionary()


def optimizers_to_move(passed: Iterable[Optimizer], layouts: Collection[Sharded]) -> list[Optimizer]:
    """Of the optimizers that have stepped or were ``passed``, those with parameters of ``layouts``."""
    stepped = [each() for each in _stepped.keyrefs()]  # a snapshot, because another thread may add one
    distinct = {id(each): each for each in (*stepped, *passed) if each is not None}
    return [each for each in distinct.values() if _holds(each, layouts)]


def release_state(optimizers: list[Optimizer], orders: Mapping[Sharded, Order], held: Mapping[Sharded, Held]) -> None:
    """Replace the state tensors that are about to leave expert order by aliases, and give ``held`` the originals.

    torch's ``state_dict`` holds the very dicts and tensors of the state. After this, an original stays alive only if
    the user holds such a ``state_dict``.
    """
    aliases: dict[int, Tensor] = {}
    for entry in [entry for optimizer in optimizers for entry in _entries(optimizer, orders)]:
        value, layout = entry.value, entry.layout
        stays = layout.is_logical and orders[layout] == layout.logical_order
        if isinstance(value, DTensor) and not stays and entry.recorded in (None, layout.logical_order):
            with torch.inference_mode(value.is_inference()):
                entry.replace(aliases.setdefault(id(value), value.detach()))
            held[layout].add_aliases([value])


class StateMoves:
    """Brings the state of ``optimizers`` into the order that ``orders`` gives for each layout.

    Gather ``clones`` over the ranks, ``plan``, make the planned moves, and ``finish``. No method communicates.
    """

    def __init__(self, optimizers: list[Optimizer], orders: Mapping[Sharded, Order]) -> None:
        self._optimizers, self._orders = optimizers, orders
        self.entries = [entry for optimizer in optimizers for entry in _entries(optimizer, orders)]
        self._planned: list[tuple[_Entry, Move]] = []
        # State that was cloned from the weights, as Lookahead's is, has their present order.
        self.clones = frozenset(i for i, entry in enumerate(self.entries) if _is_new_clone(entry))

    def plan(self, clones: Iterable[frozenset[int]], *, copy: bool = False) -> list[Move]:
        """Check the state, and say how it moves: in place, or with ``copy`` into new tensors."""
        cloned = frozenset.intersection(*clones)
        moves: dict[int, Move] = {}  # by tensor, so that state that optimizers share moves once
        for i, entry in enumerate(self.entries):
            before = entry.layout.placement.slots if i in cloned else _order(entry)
            value, after = _checked(entry, before), self._orders[entry.layout]
            if before != after:
                if id(value) not in moves:
                    (moves[id(value)],) = moves_of(value, before, after, entry.layout.mesh, copy=copy)
                self._planned.append((entry, moves[id(value)]))
        return list(moves.values())

    def finish(self) -> None:
        for entry, move in self._planned:
            if not move.in_place:
                entry.replace(move.result)
        for optimizer in self._optimizers:
            recorded = _track(optimizer).by_layout
            for _, _, layout in _expert_parameters(optimizer, self._orders):
                recorded[layout] = self._orders[layout]


def check_again() -> None:
    """Have the next step of every optimizer check it afresh."""
    for each in _stepped.keyrefs():
        if (optimizer := each()) is not None:
            _stepped[optimizer] = None


def _before_step(optimizer: Optimizer) -> None:
    parameters = list(map(id, writes.parameters_of(optimizer)))
    if _stepped.get(optimizer) != (_record_of(optimizer), parameters):
        _wrappers.check_master_weights(optimizer)
        if _holds(optimizer, reordered_layouts()):
            _catch_up(optimizer, copy=False)
        _stepped[optimizer] = _record_of(optimizer), parameters


@compat.never_traced
def _before_state_dict(optimizer: Optimizer) -> None:
    is_sharded = any(isinstance(parameter, DTensor) for parameter in writes.parameters_of(optimizer))
    if is_sharded and _holds(optimizer, reordered_layouts()) and optimizer not in _hooked:
        _add_hooks(optimizer)


def _after_copy(optimizer: Optimizer) -> None:
    if hasattr(optimizer, "state") and _record_of(optimizer) is not None:
        _add_hooks(optimizer)


# An import installs none of the global hooks that call these. The first comes with the first ep_ops module, and the
# others when experts first leave expert order.
writes.before_sharded_step = _before_step
patches.before_state_dict = _before_state_dict
patches.after_copy = _after_copy


def _catch_up(optimizer: Optimizer, *, copy: bool = True) -> None:
    """Move ``optimizer``'s state to where its experts are now.

    ``copy`` leaves the old tensors as they are, for they may also be those of a ``state_dict`` that was loaded.
    """
    layouts, recorded = reordered_layouts(), _track(optimizer).by_layout
    stale = [each for each in layouts if recorded.get(each, each.logical_order) != each.placement.slots]
    parameters = [parameter for _, parameter, _ in _expert_parameters(optimizer, stale)]
    ranks = Ranks(parameter.device_mesh for parameter in parameters if optimizer.state.get(parameter))
    with ranks.all_or_none():
        state = StateMoves([optimizer], {layout: layout.placement.slots for layout in stale})
    clones = ranks.gather(state.clones)
    with ranks.all_or_none(), torch.inference_mode(False):  # later steps write to the copies
        moves = state.plan(clones, copy=copy)
        reserve(moves)
    ranks.apply(moves)
    state.finish()


def _save(optimizer: Optimizer, state_dict: StateDict) -> None:
    """Put ``state_dict`` in expert order. The state has just caught up, so it is in the order of the slots."""
    saved, by_layout = state_dict["state"], collections.defaultdict[Sharded, dict[tuple[int, str], DTensor]](dict)
    for entry in _entries(optimizer, [layout for layout in reordered_layouts() if not layout.is_logical]):
        # A wrapper that forwards its attributes adds this hook a second time, which then finds copies here.
        if saved[entry.position][entry.key] is entry.value:
            by_layout[entry.layout][entry.position, entry.key] = _checked(entry, entry.layout.placement.slots)
    for layout, live in by_layout.items():
        for (position, key), copy in reordered(live, layout.placement.slots, layout.logical_order, layout.mesh).items():
            saved[position] = saved[position] | {key: copy}  # the old dict is the live one


def _record_of(optimizer: Optimizer) -> StateOrder | None:
    record = getattr(optimizer.state, "default_factory", None)
    return record if isinstance(record, StateOrder) else None


def _track(optimizer: Optimizer) -> StateOrder:
    """The record of ``optimizer``'s state, which gets one if it has none."""
    state, record = optimizer.state, _record_of(optimizer)
    if record is None:
        _check_origin(optimizer)
        if not isinstance(state, collections.defaultdict):
            raise TypeError(
                f"The state of {type(optimizer).__name__} is a {type(state).__name__}; to follow its experts it must "
                "be a defaultdict, as torch makes it."
            )
        record = state.default_factory = StateOrder(state.default_factory)
    _add_hooks(optimizer)
    return record


def _add_hooks(optimizer: Optimizer) -> None:
    if optimizer not in _hooked:
        Optimizer.register_state_dict_pre_hook(optimizer, _catch_up, prepend=True)
        Optimizer.register_state_dict_post_hook(optimizer, _save, prepend=True)
        Optimizer.register_load_state_dict_post_hook(optimizer, _catch_up, prepend=True)
    record = _record_of(optimizer)
    _hooked[optimizer] = _LastSeen(record.by_layout if record else {}, optimizer.param_groups)


def _check_origin(optimizer: Optimizer) -> None:
    """Refuse a state that was assigned in the place of a moved one. A load would have replaced ``param_groups`` too."""
    last = _hooked.get(optimizer)
    if last is None or last.param_groups is not optimizer.param_groups:
        return
    moved = [layout for layout, order in last.orders.items() if order != layout.logical_order]
    if any(optimizer.state.get(parameter) for _, parameter, _ in _expert_parameters(optimizer, moved)):
        raise ValueError(
            f"The state of {type(optimizer).__name__} was replaced after its experts had moved, so its order is not "
            "known. Change the entries of optimizer.state in place, or use load_state_dict()."
        )


def _holds(optimizer: Optimizer, layouts: Iterable[Sharded]) -> bool:
    """Whether ``optimizer`` has parameters of ``layouts``, and is more than a wrapper of the one that steps them."""
    return any(_expert_parameters(optimizer, layouts)) and _wrappers.takes_hooks(optimizer)


def _expert_parameters(optimizer: Optimizer, layouts: Iterable[Sharded]) -> Iterator[tuple[int, DTensor, Sharded]]:
    """The parameters of ``optimizer`` that belong to ``layouts``, each with its index in the ``state_dict``."""
    by_id = {id(parameter): (parameter, layout) for layout in layouts for parameter in layout.parameters().values()}
    return ((index, *by_id[id(p)]) for index, p in enumerate(writes.parameters_of(optimizer)) if id(p) in by_id)


def _entries(optimizer: Optimizer, layouts: Iterable[Sharded]) -> Iterator[_Entry]:
    orders = _track(optimizer).by_layout
    for index, parameter, layout in _expert_parameters(optimizer, layouts):
        for key, value in optimizer.state.get(parameter, {}).items():
            if value is not parameter and not _is_common(value):
                yield _Entry(optimizer, parameter, key, value, layout, index, orders.get(layout))


def _is_common(value: object) -> bool:
    """Whether a piece of state is about all the experts at once, as a step count is."""
    if isinstance(value, Tensor):
        return value.numel() == 1 or (isinstance(value, DTensor) and value.shape[0] == 1)
    return value is None or isinstance(value, (int, float, str))


@torch.no_grad()
def _is_new_clone(entry: _Entry) -> bool:
    """Whether ``entry`` has no recorded order, and on this rank equals its parameter."""
    value, parameter = entry.value, entry.parameter
    if entry.recorded is not None or not isinstance(value, DTensor):
        return False
    if value.shape != parameter.shape or value.is_meta or parameter.is_meta:
        return False
    local = value.to_local()
    return type(local) is Tensor and torch.equal(local, parameter.to_local().to(local))


def _order(entry: _Entry) -> Order:
    """State with no recorded order was either made with the optimizer, as Adagrad's is, or loaded."""
    made = isinstance(entry.value, Tensor) and entry.value.shape[0] == entry.layout.num_slots
    return entry.recorded or (entry.layout.first_order if made else entry.layout.logical_order)


def _checked(entry: _Entry, order: Order) -> DTensor:
    name = f"The state {entry.key!r} of {type(entry.optimizer).__name__}"
    return check_movable(name, entry.value, order, entry.layout.mesh)


# The second release's pickles look these names up here.
Watched = _Record = types.SimpleNamespace
_rebuild = functools.partial(_migrations.rebuild_optimizer, _track)
