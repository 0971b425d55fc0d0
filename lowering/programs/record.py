"""Fuses a callable in an eager call. It is called once, on a stand-in whose ops are noted and not run.

A cache keyed on the callable would miss a changed attribute, so the key is what it does: each op is one step down a
tree of those seen before, and the program hangs at the end. At the first op that no program could hold, the noted ones
run after all, the stand-ins turn into their results, and the callable goes on as written. A function whose
:mod:`inputs` decide what it does is not called while they stay the same.

A callable is called a second time, on real tensors, if it raises; with ``recompute`` or under ``make_fx``, if it is not
fused; and once if it uses an ``autograd.Function``, a checkpoint, ``vmap``, TorchScript or ``torch.compile``. A module
first gets its :mod:`state` back. A float that has had 8 values becomes a captured one, so that a schedule compiles no
more programs.
"""

import collections
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ep_ops.lowering.programs.derive import fusable
from ep_ops.lowering.programs.inputs import inputs_of, same
from ep_ops.lowering.programs.state import saved_state
from ep_ops.lowering.programs.translate import ROWS, Spec, Translation, call_named, captured_rows, results_of
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.torch_private.compat import pytree
from ep_ops.meta.program import Unfusable

Function = Callable[[Tensor], Tensor]

# Each program is compiled, so a float that has had this many values becomes a captured one. Nothing else can.
_FLOAT_VALUES, _VALUES = 8, 64
_SIZED = {Tensor.view, Tensor.reshape, torch.reshape, Tensor.expand, Tensor.new_zeros, Tensor.new_ones}
_AS_THEY_ARE = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}


class Outcome(NamedTuple):
    """A program with its captured values, or why there is none. ``hidden`` is the callable's result, if it ran."""

    program: str | None = None
    captured: Tensor | None = None
    obstacle: str = ""
    hidden: Tensor | None = None


class _Abandon(BaseException):
    """Ends a call that cannot go on, through any ``except Exception`` of the callable's."""


class _Slot:
    """In a noted call, the place of a value: the n-th stand-in, or the n-th captured tensor."""

    def __init__(self, number: int, spec: Spec, *, captured: bool = False) -> None:
        self.number, self.spec, self.captured = number, spec, captured


class _StandIn(Tensor):
    slot: _Slot

    @staticmethod
    def __new__(cls, slot: _Slot) -> "_StandIn":
        # With no rows, so that an extension that takes its pointer reads nothing.
        with torch.inference_mode(False):
            stand_in: _StandIn = compat.without_storage(cls, (0, *slot.spec.shape[1:]), dtype=slot.spec.dtype)
        stand_in.slot = slot
        return stand_in

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _current().call(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _current().abandon("it runs ops from outside Python, or under a transform")

    def size(self, dim: int | None = None) -> Any:
        shape = torch.Size((_current().rows, *self.slot.spec.shape[1:]))
        return shape if dim is None else shape[dim]

    def dim(self) -> int:
        return len(self.slot.spec.shape)

    shape, ndim = property(size), property(dim)
    dtype = property(lambda self: self.slot.spec.dtype)
    device = property(lambda self: _current().like.device)


def _direct(function: Any) -> Any:
    return lambda *args, **kwargs: _current().call(function, args, kwargs)


# The way through __torch_function__ takes as long again, which a one-token layer would notice.
for _name in "__add__ __radd__ __sub__ __mul__ __rmul__ __truediv__ __getitem__ chunk clamp".split():  # noqa: SIM905
    setattr(_StandIn, _name, _direct(getattr(Tensor, _name)))


class _Step:
    """One call, after all those on the way to it. Its stand-ins serve every recording that comes by."""

    def __init__(self, call: Any = None, slots: Sequence[_Slot] = (), kind: Any = None, obstacle: str = "") -> None:
        self.call, self.obstacle = call, obstacle
        self.stand_ins, self.kind = [_StandIn(slot) for slot in slots], kind  # kind: tuple or list, if it returns one
        self.next: dict[Any, _Step] = {}
        self.variants: collections.Counter[Any] = collections.Counter()  # how many of those call each function
        self.ends: dict[_Slot, Translation | str] = {}


class _Tree:
    """The calls of one code object for one width and dtype, and the last outcome that its inputs decided."""

    def __init__(self, function: Function, spec: Spec) -> None:
        self.root, self.inputs = _Step(slots=[_Slot(0, spec)]), inputs_of(function)
        self.last: tuple[Any, list[Any], Outcome] = (None, [], Outcome())  # for these rows and device, and values


class _Local(threading.local):
    def __init__(self) -> None:
        self.recording: _Recording | None = None
        self.trees: weakref.WeakKeyDictionary[Any, dict[Any, _Tree]] = weakref.WeakKeyDictionary()
        self.hopeless: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # so as to call them only once


_local = _Local()


def _current() -> "_Recording":
    if _local.recording is None:
        raise RuntimeError("This tensor stood in for an activation's input, and has no values outside that call.")
    return _local.recording


@compat.hidden_from_dynamo
def record(
    function: Function, like: Tensor, shape: tuple[int, int, int], pre: Callable[[], Tensor], *, resume: bool
) -> Outcome:
    """Call ``function`` for a pre-activation with the dtype and device of ``like``. ``shape`` is ``(R, 2F, F)``.

    ``pre`` computes it, if its values are needed. Without ``resume``, the callable is then not run to its end.
    """
    owner = getattr(function, "__self__", function)
    code = getattr(function.func if isinstance(function, functools.partial) else function, "__code__", type(function))
    name = owner if isinstance(owner, torch.nn.Module) and type(owner).__hash__ is not None else code
    if _local.recording is not None:
        return Outcome(obstacle="it is called from another activation")
    if _local.hopeless and name in _local.hopeless:
        return Outcome(obstacle=_local.hopeless[name])
    # By the type's name: for a module, the type is also the weak key, which its value must not keep alive.
    trees, key = _local.trees.setdefault(code, {}), (type(function).__name__, shape[1], shape[2], like.dtype)
    tree = trees.get(key) or trees.setdefault(key, _Tree(function, Spec((ROWS, shape[1]), like.dtype)))
    values = None
    if tree.inputs and type(shape[0]) is int and not has_torch_function_unary(like):  # a mode could change its ops
        values, (place, known, outcome) = tree.inputs.values(function), tree.last
        if values and place == (shape[0], like.device) and same(values, known):
            return outcome
    restore = saved_state(function) if isinstance(function, torch.nn.Module) else None
    recording = _local.recording = _Recording(tree.root, like, shape, pre, resume)
    tracer = None if resume else getattr(compat.get_proxy_mode(), "tracer", None)
    entered = getattr(tracer, "module_stack", {})
    depth = len(entered)
    try:
        outcome = recording.run(function)
    finally:
        _local.recording = None
        while len(entered) > depth:  # torch.export does not notice that an exception has left a module
            entered.popitem()
    if restore is not None and outcome.program is None and outcome.hidden is None:  # it will be called again
        restore()
    if recording.hopeless:
        _local.hopeless[name] = outcome.obstacle
    if tree.inputs and values and outcome.program and outcome.captured is None:
        if tree.inputs.decide(values, [step.call[:2] for step in recording.path[1:]]):
            tree.last = ((shape[0], like.device), values, outcome)
        else:
            tree.inputs = None
    return outcome


def _references(steps: Sequence[_Step]) -> list[int]:
    return [sys.getrefcount(stand_in) for step in steps for stand_in in step.stand_ins]


@functools.cache
def _unshared() -> int:
    """What :func:`_references` counts for a stand-in that only its step holds."""
    return _references([_Step(slots=[_Slot(0, Spec((ROWS, 1), torch.float32))])])[0]


class _Recording:
    def __init__(
        self, root: _Step, like: Tensor, shape: tuple[int, int, int], pre: Callable[[], Tensor], resume: bool
    ) -> None:
        self.like: Tensor = like
        (self.rows, self.width, self.features), self.pre, self.resume = shape, pre, resume
        self.path, self.grad_mode, self.context = [root], torch.is_grad_enabled(), compat.autograd_context()
        self.captured: list[Tensor | float] = []
        self.values: list[Tensor] = []  # by slot, once they have been computed
        self.obstacle, self.hopeless = "", False

    def run(self, function: Function) -> Outcome:
        hidden = None
        try:
            hidden = function(self.path[0].stand_ins[0])
        except _Abandon:
            pass
        except Exception as error:
            if self.values:
                raise
            # If the fault is its own, it raises again on real tensors.
            self.obstacle = self.obstacle or f"it raises {type(error).__name__} for a stand-in"
        if self.values and not self.hopeless:
            return Outcome(obstacle=self.obstacle, hidden=hidden)
        slot = hidden.slot if type(hidden) is _StandIn and not self.obstacle else None
        del hidden
        kept = max(_references(self.path)) > _unshared()
        if slot is None:
            if kept and not self.values:
                with contextlib.suppress(_Abandon):
                    self._compute()
            self.hopeless |= not self.obstacle
            return Outcome(obstacle=self.obstacle or "its result does not come from torch's ops on its input")
        end = "it keeps one of its tensors" if kept else self.path[-1].ends.get(slot) or self._translate(slot)
        if not isinstance(end, str):
            rows = captured_rows(end.captured, self.like, self.features, *self.captured) if end.captured else None
            return Outcome(end.text, rows)
        if kept or self.resume:
            with contextlib.suppress(_Abandon):
                self._compute()
                return Outcome(obstacle=end, hidden=self.values[slot.number] if self.resume else None)
        return Outcome(obstacle=end)

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.obstacle:
            raise _Abandon
        step, count = self.path[-1], len(self.captured)
        given = self._with_rows(args, self.rows, ROWS) if function in _SIZED else args
        try:
            if torch.is_grad_enabled() != self.grad_mode or compat.autograd_context() != self.context:
                raise Unfusable("it changes the grad mode")
            key = (function, self._key(given), self._key(kwargs.items()) if kwargs else None)
            step = step.next.get(key) or self._branch(key, function, given, kwargs or {}, count)
            if step.obstacle:
                raise Unfusable(step.obstacle)
        except Unfusable as obstacle:
            self.obstacle = str(obstacle)
        else:
            self.path.append(step)
            return step.stand_ins[0] if step.kind is None else step.kind(step.stand_ins)
        if compat.autograd_context() != self.context:  # it has taken the stand-in for its input already
            self.abandon("it calls an autograd.Function or a checkpoint")
        if not self.resume:
            raise _Abandon
        self._compute()
        return function(*args, **(kwargs or {}))

    def abandon(self, obstacle: str) -> None:
        self.obstacle, self.hopeless = obstacle, True
        raise _Abandon

    def _key(self, args: Any, capture_floats: bool = False) -> tuple[Any, ...]:
        """All that a program may depend on. The values of tensors are captured."""
        key: list[Any] = []
        for arg in args:
            kind = type(arg)
            if kind is _StandIn:
                key.append(arg.slot)
            elif kind in _AS_THEY_ARE:
                key.append(arg)
            elif isinstance(arg, float) and capture_floats:
                self.captured.append(arg)  # as a float, which the call takes in full if it runs as written after all
                key.append(_spec(arg))
            elif isinstance(arg, float):
                key.append(arg.hex())  # which tells the two zeros apart, and is equal for NaN
            elif isinstance(arg, (tuple, list)):
                key.append(self._key(arg, capture_floats))
            elif kind is slice:
                key.append((slice, *self._key((arg.start, arg.stop, arg.step))))
            elif isinstance(arg, Tensor):
                if not compat.is_plain(arg) or not 0 < arg.numel() <= self.width:
                    raise Unfusable(f"it takes a {kind.__name__} {list(arg.shape)}, and not one of [] or [F]")
                self.captured.append(arg.clone())  # the callable may yet write to it
                key.append(_spec(arg))
            else:
                raise Unfusable(f"it takes a {kind.__name__}")
        return tuple(key)

    def _branch(self, key: Any, function: Any, args: Any, kwargs: Any, count: int) -> _Step:
        last, name = self.path[-1], getattr(function, "__name__", str(function))
        capture_floats = last.variants[function] >= _FLOAT_VALUES
        if capture_floats:
            del self.captured[count:]
            key = (function, self._key(args, True), self._key(kwargs.items(), True) if kwargs else None)
            if key in last.next:
                return last.next[key]
        if last.variants[function] >= _VALUES:
            raise Unfusable(f"{name}: its arguments keep changing")
        last.variants[function] += 1
        numbers = iter(range(count, len(self.captured)))

        def slot_of(arg: Tensor | float) -> _Slot:
            return arg.slot if type(arg) is _StandIn else _Slot(next(numbers, -1), _spec(arg), captured=True)

        kinds: Any = (Tensor, float) if capture_floats else Tensor
        call = (name, function, *pytree.tree_map_only(kinds, slot_of, (args, kwargs)))
        slots = [each for each in pytree.tree_leaves(call) if isinstance(each, _Slot)]
        try:
            if sum(slot.captured for slot in slots) != len(self.captured) - count:
                raise Unfusable(f"{name}: it slices by a tensor")
            run = lambda *inputs: _run(call, dict(zip(slots, inputs, strict=True)).__getitem__)  # noqa: E731
            specs, kind = results_of(run, [slot.spec for slot in slots], self.like.dtype)
            first = sum(len(step.stand_ins) for step in self.path)
            last.next[key] = _Step(call, [_Slot(first + index, spec) for index, spec in enumerate(specs)], kind)
        except Unfusable as obstacle:
            last.next[key] = _Step(obstacle=str(obstacle))
        return last.next[key]

    def _replay(self, values: list[Tensor], captured: Sequence[Tensor | float], rows: int) -> Iterator[_Step]:
        """Extend ``values``, which holds the pre-activation, by the results of each step that is yielded."""
        yield self.path[0]
        for step in self.path[1:]:
            name, function, args, kwargs = step.call
            call = (name, function, self._with_rows(args, ROWS, rows) if function in _SIZED else args, kwargs)
            result = _run(call, lambda slot: (captured if slot.captured else values)[slot.number])
            values.extend([result] if step.kind is None else result)
            yield step

    def _translate(self, result: _Slot) -> Translation | str:
        def function(pre: Tensor, *captured: Tensor) -> Tensor:
            collections.deque(self._replay(values := [pre], captured, ROWS), 0)
            return values[result.number]

        end: Translation | str
        try:
            specs = list(map(_spec, self.captured))
            end = fusable(function, Spec((ROWS, self.width), self.like.dtype), self.features, specs)
        except Unfusable as obstacle:
            end = str(obstacle)
        self.path[-1].ends[result] = end
        return end

    def _compute(self) -> None:
        """Run the noted calls. Each stand-in that the callable still holds becomes its value, graph and all."""
        held = iter([count > _unshared() for count in _references(self.path)])
        values = self.values
        with torch.set_grad_enabled(self.grad_mode):
            values.append(self.pre())
            for step in self._replay(values, self.captured, self.rows):
                for index, stand_in in enumerate(step.stand_ins):
                    if next(held):
                        number, step.stand_ins[index] = stand_in.slot.number, _StandIn(stand_in.slot)
                        value = values[number]
                        if any(value is earlier for earlier in values[:number]) or not compat.is_swappable(value):
                            value = value.view_as(value)
                        if not compat.is_swappable(value):  # a tracer watches every tensor, but only for now
                            raise _Abandon
                        if not compat.is_swappable(stand_in):
                            self.abandon("it gives one of its tensors to code that watches it")
                        compat.swap(stand_in, value)
                        values[number] = stand_in

    @staticmethod
    def _with_rows(args: Any, old: int, new: int) -> Any:
        """The arguments of a function of ``_SIZED``, with another first size if that is ``old``."""
        sizes = args[1] if len(args) == 2 and isinstance(args[1], (tuple, list)) else args[1:]
        if sizes and (sizes[0] is old or (type(sizes[0]) is type(old) is int and sizes[0] == old)):
            return args[0], (new, *sizes[1:])
        return args


def _spec(captured: Tensor | float) -> Spec:
    return Spec(tuple(captured.shape), captured.dtype) if isinstance(captured, Tensor) else Spec((), torch.float32)


def _run(call: Any, value_of: Callable[[_Slot], Tensor | float]) -> Any:
    name, function, *arguments = call
    args, kwargs = pytree.tree_map_only(_Slot, value_of, arguments)
    return call_named(name, function, args, kwargs)
