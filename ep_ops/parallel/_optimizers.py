"""Keeps an optimizer's live state in the order of its parameters' slots, and its ``state_dict`` in expert order.

A move takes along the optimizers that it is given and those that have stepped. Any other catches up before its next
step. That works because each ``optimizer.state`` carries a :class:`StateOrder`, which says what order it is in, and a
state without one is in expert order, as it was loaded.

torch has a global hook for steps, but none for ``state_dict``. So an optimizer that merely shares the state of another
is unknown until it steps or is passed to a move, and until then its ``state_dict`` is in the state's own order.
"""

import collections
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, StateDict
from torch.utils.weak import WeakIdKeyDictionary

from ep_ops._weights import writes
from ep_ops.lowering.placement import Order
from ep_ops.parallel import _master_weights, _shards
from ep_ops.parallel._layout import Sharded, layouts_by_parameter
from ep_ops.parallel._move import Move, moves_of, reordered, reserve
from ep_ops.parallel._together import Ranks
from ep_ops.parallel._wrappers import takes_hooks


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

    def optimizers(self) -> list[Optimizer]:
        """The known optimizers that own this state."""
        return [each for each in _alive(_hooked) if getattr(vars(each).get("state"), "default_factory", None) is self]

    def __getstate__(self) -> tuple[dict[str, object], list[Optimizer]]:
        return vars(self), self.optimizers()

    def __setstate__(self, stored: tuple[dict[str, object], list[Optimizer]]) -> None:
        """torch leaves an optimizer's hooks out of its copies, so this gives them ours again."""
        attributes, optimizers = stored
        vars(self).update(attributes)
        for optimizer in optimizers:
            if "defaults" not in vars(optimizer):  # it is still being rebuilt, and so far has no tables of hooks
                Optimizer.__setstate__(optimizer, {"defaults": {}})
            _add_hooks(optimizer, self)


class _LastSeen(NamedTuple):
    """What an optimizer had when its state was last put in order."""

    order: StateOrder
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


_hooked: "weakref.WeakKeyDictionary[Optimizer, _LastSeen]" = weakref.WeakKeyDictionary()
# The optimizers of DTensors that have stepped, with the ids of their state and parameters at the last step that checked
# them. While those stay the same, a step has nothing to do here.
_stepped = WeakIdKeyDictionary()


def optimizers_to_move(passed: Iterable[Optimizer], layouts: Iterable[Sharded]) -> list[Optimizer]:
    """Of the optimizers that have stepped or were ``passed``, those with parameters of ``layouts``.

    One whose state was loaded through an unknown wrapper waits for its next step. Until that step shows the wrapper to
    us, its ``state_dict`` is right only if the state stays in expert order.
    """
    layouts, distinct = list(layouts), {id(each): each for each in (*_alive(_stepped), *passed)}
    ours = [each for each in distinct.values() if any(_expert_parameters(each, layouts)) and takes_hooks(each)]
    return [each for each in ours if not _has_new_state(each)]


def release_state(optimizers: Iterable[Optimizer], orders: Mapping[Sharded, Order]) -> list[tuple[Sharded, Tensor]]:
    """Replace the state tensors that are about to leave expert order by aliases, and return the originals.

    torch's ``state_dict`` holds the very dicts and tensors of the state. After this, an original stays alive only if
    the user holds such a ``state_dict``.
    """
    aliases: dict[int, Tensor] = {}
    originals: list[tuple[Sharded, Tensor]] = []
    for entry in [entry for optimizer in optimizers for entry in _entries(optimizer, orders)]:
        value, layout, state = entry.value, entry.layout, entry.optimizer.state
        stays = layout.is_logical and orders[layout] == layout.logical_order
        if isinstance(value, DTensor) and not stays and entry.recorded in (None, layout.logical_order):
            with torch.inference_mode(value.is_inference()):
                alias = aliases.setdefault(id(value), value.detach())
            state[entry.parameter] = state[entry.parameter] | {entry.key: alias}
            originals.append((layout, value))
    return originals


class StateMoves:
    """Brings the state of ``optimizers`` into the order that ``orders`` gives for each layout.

    Gather ``clones`` over the ranks, ``plan``, make the planned moves, and ``finish``. No method communicates.
    """

    def __init__(self, optimizers: Iterable[Optimizer], orders: Mapping[Sharded, Order]) -> None:
        self._records, self._orders = [(each, _track(each)) for each in optimizers], orders
        self.entries = [entry for optimizer, _ in self._records for entry in _entries(optimizer, orders)]
        self._planned: list[tuple[_Entry, Move]] = []
        self._waiting: set[int] = set()  # the ids of the states that stay as they are
        # State that was cloned from the weights, as Lookahead's is, has their present order.
        self.clones = frozenset(i for i, entry in enumerate(self.entries) if _is_new_clone(entry))

    def plan(self, clones: Iterable[frozenset[int]], *, copy: bool = False, may_wait: bool = False) -> list[Move]:
        """Check the state, and say how it moves: in place, or with ``copy`` into new tensors.

        With ``may_wait``, loaded state that has never been stepped stays in expert order until its first step. An
        unknown wrapper may share it, whose ``state_dict`` would otherwise be wrong.
        """
        cloned = frozenset.intersection(*clones)
        orders = [each.layout.placement.slots if i in cloned else _order(each) for i, each in enumerate(self.entries)]
        in_use = {
            id(entry.optimizer.state)
            for entry, order in zip(self.entries, orders, strict=True)
            if not may_wait or entry.optimizer in _stepped or entry.recorded or order != entry.layout.logical_order
        }
        self._waiting = {id(entry.optimizer.state) for entry in self.entries} - in_use
        moves: dict[int, Move] = {}  # by tensor, so that state that optimizers share moves once
        for entry, before in zip(self.entries, orders, strict=True):
            value, after = _checked(entry, before), self._orders[entry.layout]
            if (before != after or copy) and id(entry.optimizer.state) in in_use:
                if id(value) not in moves:
                    (moves[id(value)],) = moves_of(value, before, after, entry.layout.mesh, copy=copy)
                self._planned.append((entry, moves[id(value)]))
        return list(moves.values())

    def finish(self) -> None:
        for entry, move in self._planned:
            entry.optimizer.state[entry.parameter][entry.key] = move.result
        for optimizer, record in self._records:
            if id(optimizer.state) not in self._waiting:
                for _, _, layout in _expert_parameters(optimizer, self._orders):
                    record.by_layout[layout] = self._orders[layout]


def check_again() -> None:
    """Have the next step of every optimizer check it afresh."""
    for optimizer in _alive(_stepped):
        _stepped[optimizer] = None


def _before_step(optimizer: Optimizer) -> None:
    contents = id(optimizer.state), *map(id, writes.parameters_of(optimizer))
    if _stepped.get(optimizer) != contents or _has_new_state(optimizer):
        _master_weights.check_up_to_date(optimizer)
        _catch_up(optimizer)
        _stepped[optimizer] = contents


# The global hook that calls this is installed with the first ep_ops module, not by an import.
writes.before_sharded_step = _before_step


def _catch_up(optimizer: Optimizer, *, copy: bool = False) -> None:
    """Move ``optimizer``'s state to where its experts are now."""
    parameters = list(_expert_parameters(optimizer, _reordered_layouts(optimizer)))
    if optimizer not in _hooked and not (parameters and takes_hooks(optimizer)):
        return
    recorded = _track(optimizer).by_layout
    stale = [(p, layout) for _, p, layout in parameters if recorded.get(layout) != layout.placement.slots]
    has_state = any(optimizer.state.get(parameter) for parameter, _ in stale)
    ranks = Ranks(parameter.device_mesh for parameter, _ in stale if has_state)
    with ranks.all_or_none():
        state = StateMoves([optimizer], {layout: layout.placement.slots for _, layout in stale})
    clones = ranks.gather(state.clones)
    with ranks.all_or_none():
        moves = state.plan(clones, copy=copy)
        reserve(moves)
    ranks.apply(moves)
    state.finish()


def _save(optimizer: Optimizer, state_dict: StateDict) -> None:
    saved, alike = state_dict["state"], dict[tuple[Sharded, Order], list[_Entry]]()
    for entry in _entries(optimizer, _reordered_layouts(optimizer)):
        # A wrapper that forwards its attributes adds this hook a second time, which then finds copies here.
        if saved[entry.position][entry.key] is entry.value:
            alike.setdefault((entry.layout, _order(entry)), []).append(entry)
    for (layout, order), entries in alike.items():
        values = [_checked(entry, order) for entry in entries]
        if order != layout.logical_order:
            for entry, value in zip(entries, reordered(values, order, layout.logical_order, layout.mesh), strict=True):
                saved[entry.position] = saved[entry.position] | {entry.key: value}  # the old dict is the live one


def _load(optimizer: Optimizer) -> None:
    if _has_new_state(optimizer):  # otherwise this hook has run already
        _catch_up(optimizer, copy=True)  # the state still shares memory with the caller's state_dict


def _record_of(optimizer: Optimizer) -> StateOrder | None:
    record = getattr(optimizer.state, "default_factory", None)
    return record if isinstance(record, StateOrder) else None


def _has_new_state(optimizer: Optimizer) -> bool:
    """Whether the state that we last put in order has been replaced, as ``load_state_dict`` does."""
    return optimizer in _hooked and _record_of(optimizer) is None


def _track(optimizer: Optimizer) -> StateOrder:
    """The record of ``optimizer``'s state. From now on its ``state_dict``, pickles and deep copies are right."""
    state, record = optimizer.state, _record_of(optimizer)
    if record is None:
        _check_origin(optimizer)
        if not isinstance(state, collections.defaultdict):
            raise TypeError(
                f"The state of {type(optimizer).__name__} is a {type(state).__name__}; to follow its experts it must "
                "be a defaultdict, as torch makes it."
            )
        record = state.default_factory = StateOrder(state.default_factory)
    _add_hooks(optimizer, record)
    for other in record.optimizers():
        other.state = state  # a deep copy can give optimizers that shared the state two dicts of the same entries
    return record


def _add_hooks(optimizer: Optimizer, record: StateOrder) -> None:
    if optimizer not in _hooked:
        writes.watch_optimizers()
        Optimizer.register_state_dict_post_hook(optimizer, _save, prepend=True)
        Optimizer.register_load_state_dict_post_hook(optimizer, _load, prepend=True)
    _hooked[optimizer] = _LastSeen(record, vars(optimizer).get("param_groups"))


def _check_origin(optimizer: Optimizer) -> None:
    """Refuse a state that was assigned in the place of a moved one. A load would have replaced ``param_groups`` too."""
    last = _hooked.get(optimizer)
    if last is None or last.param_groups is not optimizer.param_groups or not _has_new_state(optimizer):
        return
    moved = [layout for layout, order in last.order.by_layout.items() if order != layout.logical_order]
    if any(optimizer.state.get(parameter) for _, parameter, _ in _expert_parameters(optimizer, moved)):
        raise ValueError(
            f"The state of {type(optimizer).__name__} was replaced after its experts had moved, so its order is not "
            "known. Change the entries of optimizer.state in place, or use load_state_dict()."
        )


def _alive(table: "weakref.WeakKeyDictionary[Optimizer, _LastSeen] | WeakIdKeyDictionary") -> list[Optimizer]:
    """The keys, oldest first. This reads a snapshot, because another thread may add one."""
    return [optimizer for each in table.keyrefs() if (optimizer := each()) is not None]


def _reordered_layouts(optimizer: Optimizer) -> set[Sharded]:
    """The layouts for which ``optimizer``'s state may be out of expert order."""
    record = _record_of(optimizer)
    return {*layouts_by_parameter().values(), *(record.by_layout if record else ())}


def _expert_parameters(optimizer: Optimizer, layouts: Iterable[Sharded]) -> Iterator[tuple[int, DTensor, Sharded]]:
    """The parameters of ``optimizer`` that belong to ``layouts``, each with its index in the ``state_dict``."""
    by_id = {id(parameter): (parameter, layout) for layout in layouts for parameter in layout.parameters().values()}
    return ((index, *by_id[id(p)]) for index, p in enumerate(writes.parameters_of(optimizer)) if id(p) in by_id)


def _entries(optimizer: Optimizer, layouts: Iterable[Sharded]) -> Iterator[_Entry]:
    _check_origin(optimizer)
    record = _record_of(optimizer)
    for index, parameter, layout in _expert_parameters(optimizer, layouts):
        recorded = record.by_layout.get(layout) if record else None
        for key, value in optimizer.state.get(parameter, {}).items():
            if value is not parameter and not _is_common(value):
                yield _Entry(optimizer, parameter, key, value, layout, index, recorded)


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
    return _shards.check_movable(name, entry.value, order, entry.layout.mesh)


# Only pickles of earlier releases name these three.


class Watched:
    def __setstate__(self, state: object) -> None:
        pass


class _Record:
    orders: dict[Sharded, Order]


def _rebuild(kind: type[Optimizer], attributes: dict[str, object], record: _Record) -> Optimizer:
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(attributes)
    _track(optimizer).by_layout.update(record.orders)
    return optimizer
