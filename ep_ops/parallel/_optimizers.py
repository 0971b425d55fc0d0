"""Keeps an optimizer's live state in its parameters' order, and its ``state_dict`` in logical expert order.

State is in logical order until this module first meets it, and the order that it is left in is recorded. So an
optimizer may be made, loaded or stepped at any time. A move takes along those that have stepped, and any other catches
up before its first step.

Two cases stay in slot order. An optimizer that shares another's ``state``, and is made after a move or hidden by
``gc.freeze()``, does until it steps or is passed. So does a wrapper's ``state_dict`` that reads the state without
calling a torch optimizer's, and it loads only at the same placement.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ep_ops._weights import writes
from ep_ops.lowering.placement import Order
from ep_ops.parallel import _shards
from ep_ops.parallel._layout import Sharded, layouts_by_parameter
from ep_ops.parallel._move import Move, moves_of, reordered, reserve
from ep_ops.parallel._together import Ranks
from ep_ops.parallel._wrappers import holders, takes_hooks


@dataclasses.dataclass(eq=False)
class _Record:
    """The orders that one ``optimizer.state`` is in. Optimizers that share the state share this, so it moves once."""

    state: Any
    orders: dict[Sharded, Order]


class _Entry(NamedTuple):
    """``optimizer.state[parameter][key]``, which has a part for each expert."""

    optimizer: Optimizer
    parameter: Any
    key: str
    value: Any
    layout: Sharded
    position: int  # the parameter's index in the state_dict


_RECORDS: "weakref.WeakKeyDictionary[Optimizer, _Record]" = weakref.WeakKeyDictionary()
_BY_STATE: "weakref.WeakValueDictionary[int, _Record]" = weakref.WeakValueDictionary()
_STEPPED = WeakIdKeyDictionary()  # optimizers of DTensors, with the ids of their state and parameters at the last step


class Watched:
    """Kept on a module, so that unpickling it in another process has optimizers watched there."""

    def __reduce__(self) -> tuple[type, tuple[()], bool]:
        return Watched, (), True  # without a state, pickle would not call __setstate__

    def __setstate__(self, state: object) -> None:
        watch_optimizers()


def stepped_optimizers(layouts: Iterable[Sharded]) -> list[Optimizer]:
    """Those that have stepped with parameters of ``layouts``, in the order of their first steps."""
    layouts, alive = list(layouts), [optimizer for each in _STEPPED.keyrefs() if (optimizer := each()) is not None]
    return [each for each in alive if any(_placed(each, layouts)) and takes_hooks(each)]


def renew_state(optimizers: Iterable[Optimizer], orders: Mapping[Sharded, Order]) -> list[tuple[Sharded, Tensor]]:
    """Put aliases in the place of state that is about to leave logical order. Returns the tensors that were there.

    torch's ``state_dict`` holds the very dicts and tensors of the state. Now nothing else keeps those alive.
    """
    aliases: dict[int, Tensor] = {}
    old: list[tuple[Sharded, Tensor]] = []
    for entry in [entry for optimizer in optimizers for entry in _entries(optimizer, orders)]:
        value, layout, state = entry.value, entry.layout, entry.optimizer.state
        stays = layout.is_logical and orders[layout] == layout.logical_order
        if isinstance(value, DTensor) and not stays and _recorded(entry) in (None, layout.logical_order):
            with torch.inference_mode(value.is_inference()):
                alias = aliases.setdefault(id(value), value.detach())
            state[entry.parameter] = state[entry.parameter] | {entry.key: alias}
            old.append((layout, value))
    return old


class StateMoves:
    """Brings the state of ``optimizers`` into the order that ``orders`` gives for each layout.

    Call ``survey``, ``plan`` and, once the planned moves have been made, ``finish``. None of them communicates.
    """

    def __init__(self, optimizers: Iterable[Optimizer], orders: Mapping[Sharded, Order]) -> None:
        self._optimizers, self._orders = list(optimizers), orders
        self._entries = [entry for optimizer in self._optimizers for entry in _entries(optimizer, orders)]
        self._planned: list[tuple[_Entry, Move]] = []

    def survey(self) -> frozenset[int]:
        """Which entries are in no recorded order, and on this rank equal their parameter."""
        return frozenset(i for i, entry in enumerate(self._entries) if _recorded(entry) is None and _is_clone(entry))

    def plan(self, surveys: Iterable[frozenset[int]], *, copy: bool = False) -> list[Move]:
        """Check the state, and say how it moves. ``surveys`` are those of all ranks."""
        clones = frozenset.intersection(*surveys)
        moves: dict[int, Move] = {}
        for i, entry in enumerate(self._entries):
            before, after = _order(entry, is_clone=i in clones), self._orders[entry.layout]
            if before != after or copy:
                if id(entry.value) not in moves:
                    (moves[id(entry.value)],) = moves_of(entry.value, before, after, entry.layout.mesh, copy=copy)
                self._planned.append((entry, moves[id(entry.value)]))
        return list(moves.values())

    def finish(self) -> None:
        for entry, move in self._planned:
            entry.optimizer.state[entry.parameter][entry.key] = move.result
        for optimizer in self._optimizers:
            held = {layout: self._orders[layout] for _, _, layout in _placed(optimizer, self._orders)}
            if held:
                _meet(optimizer).orders.update(held)
            if any(order != layout.logical_order for layout, order in held.items()):
                for other in holders(optimizer.state):  # each has a state_dict of its own
                    _meet(other)


def watch_optimizers() -> None:
    """From now on, bring an optimizer's state into order before it steps. Others' state is never touched."""
    writes.before_sharded_step = _before_step
    writes.watch_optimizers()


def _before_step(optimizer: Optimizer) -> None:
    contents = id(optimizer.state), *map(id, writes.parameters_of(optimizer))
    if _STEPPED.get(optimizer) != contents:
        _follow(optimizer)
        _STEPPED[optimizer] = contents


def _follow(optimizer: Optimizer, *, copy: bool = False) -> None:
    """Move ``optimizer``'s state to where its experts are now."""
    placed = list(_placed(optimizer, _layouts(optimizer)))
    if not placed or not takes_hooks(optimizer):
        return
    orders = _meet(optimizer).orders
    stale = {layout: layout.placement.slots for _, _, layout in placed if orders.get(layout) != layout.placement.slots}
    if not stale:
        return
    state = StateMoves([optimizer], stale)
    moves: list[Move] = []

    def prepare() -> None:
        moves.extend(state.plan(surveys, copy=copy))
        reserve(moves)

    if any(optimizer.state.get(parameter) for _, parameter, _ in placed):
        ranks = Ranks(parameter.device_mesh for _, parameter, layout in placed if layout in stale)
        surveys = ranks.gather(state.survey)
        ranks.gather(prepare)
        ranks.apply(moves)
    state.finish()


def _find_record(optimizer: Optimizer) -> _Record | None:
    own, state = _RECORDS.get(optimizer), optimizer.state
    if own is not None and own.state is state:
        return own
    record = _BY_STATE.get(id(state))
    if record is None and own is not None:  # the state was replaced, and by no load that was seen
        loaded = any(other not in _RECORDS for other in holders(state))
        _attach(optimizer, record := _Record(state, {} if loaded else dict(own.orders)))
    return record


def _meet(optimizer: Optimizer) -> _Record:
    """The record of ``optimizer``, whose ``state_dict`` and copies are right from now on."""
    record = _find_record(optimizer) or _Record(optimizer.state, {})
    _attach(optimizer, record)
    return record


def _attach(optimizer: Optimizer, record: _Record) -> None:
    if optimizer not in _RECORDS:
        watch_optimizers()
        Optimizer.register_state_dict_post_hook(optimizer, _save, prepend=True)
        Optimizer.register_load_state_dict_post_hook(optimizer, _load, prepend=True)
        if "state" in vars(optimizer):
            # torch leaves an optimizer's hooks and other attributes out of its copies, and offers no hook for that.
            vars(optimizer)["__reduce_ex__"] = functools.partial(_reduce, weakref.ref(optimizer))
    _RECORDS[optimizer] = _BY_STATE[id(record.state)] = record


def _reduce(reference: Any, protocol: int) -> tuple[Any, ...]:
    optimizer = reference()
    attributes = {name: value for name, value in optimizer.__getstate__().items() if name != "__reduce_ex__"}
    return _rebuild, (type(optimizer), attributes, _meet(optimizer))


def _rebuild(kind: Any, attributes: dict[str, Any], record: _Record) -> Any:
    """Makes a copied or unpickled optimizer. Pickles store this function's name."""
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(attributes)
    _attach(optimizer, record)
    return optimizer


def _layouts(optimizer: Optimizer) -> set[Sharded]:
    """The layouts that ``optimizer``'s state may be out of logical order for."""
    record = _RECORDS.get(optimizer)
    return {*layouts_by_parameter().values(), *(() if record is None else record.orders)}


def _placed(optimizer: Optimizer, layouts: Iterable[Sharded]) -> Iterator[tuple[int, Any, Sharded]]:
    """The parameters of ``optimizer`` that belong to ``layouts``, each with its index in the ``state_dict``."""
    by_id = {id(parameter): layout for layout in layouts for parameter in layout.parameters().values()}
    parameters = writes.parameters_of(optimizer) if by_id else ()
    return ((index, p, by_id[id(p)]) for index, p in enumerate(parameters) if id(p) in by_id)


def _entries(optimizer: Optimizer, layouts: Iterable[Sharded]) -> Iterator[_Entry]:
    for index, parameter, layout in _placed(optimizer, layouts):
        for key, value in optimizer.state.get(parameter, {}).items():
            if value is not parameter and not _is_common(value):
                yield _Entry(optimizer, parameter, key, value, layout, index)


def _is_common(value: object) -> bool:
    """Whether a piece of state is about all the experts at once, as a step count is."""
    if isinstance(value, Tensor):
        return value.numel() == 1 or (isinstance(value, DTensor) and value.shape[0] == 1)
    return value is None or isinstance(value, (int, float, str))


def _recorded(entry: _Entry) -> Order | None:
    record = _find_record(entry.optimizer)
    return None if record is None else record.orders.get(entry.layout)


@torch.no_grad()
def _is_clone(entry: _Entry) -> bool:
    value, parameter = entry.value, entry.parameter
    if not isinstance(value, DTensor) or value.shape != parameter.shape or value.is_meta or parameter.is_meta:
        return False
    local = value.to_local()
    return type(local) is Tensor and torch.equal(local, parameter.to_local().to(local))


def _order(entry: _Entry, *, is_clone: bool = False) -> Order:
    """The order that ``entry`` is in. Raises unless it can move."""
    order, value, layout = _recorded(entry), entry.value, entry.layout
    if order is None and is_clone:  # made from the weights as they are now, as Lookahead's slow ones are
        order = layout.placement.slots
    elif order is None:  # either loaded, or made with the optimizer, as Adagrad's is
        made = isinstance(value, Tensor) and value.shape[0] == layout.num_slots
        order = layout.first_order if made else layout.logical_order
    _shards.check_movable(f"The state {entry.key!r} of {type(entry.optimizer).__name__}", value, order, layout.mesh)
    return order


def _save(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    saved, alike = state_dict["state"], dict[tuple[Sharded, Order], list[_Entry]]()
    for entry in _entries(optimizer, _layouts(optimizer)):
        # A wrapper that forwards its attributes has put this hook on the optimizer a second time.
        if saved[entry.position][entry.key] is entry.value and (order := _order(entry)) != entry.layout.logical_order:
            alike.setdefault((entry.layout, order), []).append(entry)
    for (layout, order), entries in alike.items():
        copies = reordered([entry.value for entry in entries], order, layout.logical_order, layout.mesh)
        for entry, logical in zip(entries, copies, strict=True):
            saved[entry.position] = saved[entry.position] | {entry.key: logical}  # the old dict is the live one


def _load(optimizer: Optimizer) -> None:
    record = _RECORDS.get(optimizer)
    if record is not None and record.state is not optimizer.state:  # or else this hook has run already
        _attach(optimizer, _Record(optimizer.state, {}))
        _follow(optimizer, copy=True)  # the state still shares memory with the caller's state_dict
