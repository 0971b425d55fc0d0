"""Traces a callable activation in an eager call, to find its program.

The callable is called on a proxy: a tensor with no values, whose ops are recorded and not run. That happens in every
call of the layer, because a cache keyed on the callable would miss a changed attribute. What is cached is keyed on what
the callable does. Each op is one step down a tree of the ops seen before, and the program hangs at the last step.

Eager mode is deliberately plain. Tracing stops at the first op that no program could hold, and the layer then calls the
callable a second time, on real tensors. Its :mod:`state` is put back first, so that the result is that of one call.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from ep_ops.lowering.programs.derive import fusable
from ep_ops.lowering.programs.state import saved_random_state, saved_state
from ep_ops.lowering.programs.translate import (
    ROWS,
    TAKE_SIZES,
    Spec,
    Translation,
    call_named,
    captured_rows,
    results_of,
    with_height,
)
from ep_ops.lowering.torch_private import compat, functorch
from ep_ops.lowering.torch_private.compat import Args, Kwargs, pytree
from ep_ops.meta.program import Unfusable

Activation = Callable[[Tensor], Tensor]
TorchFunction = Callable[..., object]

# Each program is compiled, so an op's arguments may not change without end. Once an op has had _FLOAT_VALUES sets of
# them, as under a schedule, its floats become captured values. After _VALUES sets it is not fused.
_FLOAT_VALUES, _VALUES = 8, 64
_TAKE_SIZES = {torch.reshape, *(getattr(Tensor, name) for name in TAKE_SIZES)}
_CONSTANT_TYPES = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}


def record(activation: Activation, like: Tensor, rows: int, width: int, features: int) -> tuple[str, Tensor | None]:
    """The program of ``activation`` and its captured values. Raises :class:`Unfusable` if it has none.

    It is traced from ``[rows, width]`` to ``[rows, features]``, with the dtype and device of ``like``.
    """
    if _local.recording is not None:
        raise Unfusable("it is called from another activation")
    restores = [saved_random_state(like)]
    code: object = type(activation)
    owner: object = activation
    if isinstance(activation, nn.Module):
        if compat.has_forward_hooks(activation):  # a hook is there to see real tensors, once in each call
            raise Unfusable("it has forward hooks")
        restores.append(saved_state(activation))
    else:
        code = getattr(activation.func if isinstance(activation, functools.partial) else activation, "__code__", code)
        owner = getattr(activation, "__self__", None)
    identity = owner if isinstance(owner, nn.Module) and type(owner).__hash__ is not None else code
    if identity in _local.untraceable:
        raise Unfusable(_local.untraceable[identity])

    trees, key = _local.trees.get(code) or _local.trees.setdefault(code, {}), (width, features, like.dtype)
    root = trees.get(key) or trees.setdefault(key, _Step([Spec((ROWS, width), like.dtype)]))
    recording = _Recording(root, like, rows, width, features)
    try:
        return recording.run(activation)
    except Unfusable:
        if recording.is_untraceable:
            _local.untraceable[identity] = recording.obstacle
        for restore in restores:
            restore()
        raise


class _Variable:
    """A tensor in a recorded call, which the callable has either computed or captured."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.row_shape = spec, spec.shape[1:]
        self.proxy_shape = (0, *self.row_shape)  # no rows, so that a C++ extension that takes its pointer reads nothing


class _Step:
    """A node of the tree: one call, after all those on the path to it. The root's result is the callable's input."""

    inputs: Sequence[_Variable]
    run: Callable[..., object]  # makes the call, given a tensor for each of the inputs

    def __init__(self, results: Sequence[Spec], container: type | None = None) -> None:
        self.results = list(map(_Variable, results))
        self.container = container  # tuple or list, if the call returns one
        self.next: dict[object, _Step | str] = {}  # by the next call. A string says why that cannot be fused.
        self.variants: collections.Counter[TorchFunction] = collections.Counter()  # how many of those call a function
        self.programs: dict[_Variable, Translation | str] = {}  # by what the callable returns, if it ends here


class _Local(threading.local):
    def __init__(self) -> None:
        self.recording: _Recording | None = None
        # For each code object or class, the root for each width and dtype.
        self.trees: weakref.WeakKeyDictionary[object, dict[object, _Step]] = weakref.WeakKeyDictionary()
        # The callables that proxies do not suit, with the reason. These are never traced again.
        self.untraceable: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


_local = _Local()


def _current() -> "_Recording":
    if _local.recording is None:
        raise RuntimeError(
            "This tensor has no values: an activation kept it while ep_ops was tracing that. The activation was then "
            "called again on real tensors, so use what it kept last. Or make it an nn.Module with a forward hook, "
            "which sees only real tensors."
        )
    return _local.recording


class _Abandon(BaseException):
    """Ends the tracing. It is no ``Exception``, so that the callable's own handlers let it pass."""


class _Proxy(Tensor):
    """What the callable gets in place of a tensor. It has no storage, and reports the true shape only to Python."""

    __slots__ = ("recording", "variable")
    variable: _Variable
    recording: "_Recording"

    @classmethod
    def __torch_function__(
        cls, function: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return _current().call(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> NoReturn:
        _current().abandon("it runs ops from outside Python, or under a transform", for_good=True)

    def size(self, dim: int | None = None) -> torch.Size | int:  # type: ignore[override]
        shape = torch.Size((self.recording.rows, *self.variable.row_shape))
        return shape if dim is None else shape[dim]

    def dim(self) -> int:
        return len(self.variable.spec.shape)

    shape, ndim = property(size), property(dim)
    dtype = property(lambda self: self.variable.spec.dtype)
    device = property(lambda self: self.recording.like.device)


def _recorded_directly(function: TorchFunction) -> TorchFunction:
    return lambda *args, **kwargs: _current().call(function, args, kwargs)


# The commonest methods skip __torch_function__, which would double their time. A one-token layer notices that.
for _name in "__add__ __radd__ __sub__ __mul__ __rmul__ __truediv__ __getitem__ chunk clamp".split():  # noqa: SIM905
    setattr(_Proxy, _name, _recorded_directly(getattr(Tensor, _name)))


class _Recording:
    """One call of a callable on proxies: its path down the tree, and the values that it captures on the way."""

    def __init__(self, root: _Step, like: Tensor, rows: int, width: int, features: int) -> None:
        self.like, self.rows, self.width, self.features = like, rows, width, features
        self.path, self.autograd_modes = [root], functorch.autograd_modes()
        self.captured: list[Tensor | float] = []
        self.proxies: list[weakref.ref[_Proxy]] = []
        self.obstacle, self.is_untraceable = "", False

    def run(self, activation: Activation) -> tuple[str, Tensor | None]:
        result = self._trace(activation)
        for proxy in self.proxies:
            if proxy() is not None:  # it needs real tensors to keep, and each further trace would leave it more proxies
                self.obstacle, self.is_untraceable = self.obstacle or "it keeps one of its tensors", True
        if result is None or self.obstacle:
            raise Unfusable(self.obstacle)
        programs = self.path[-1].programs
        program = programs.get(result) or programs.setdefault(result, self._translate(result))
        if isinstance(program, str):
            raise Unfusable(program)
        text, rows = program
        return text, captured_rows(rows, self.like, self.features, *self.captured) if rows else None

    def _trace(self, activation: Activation) -> _Variable | None:
        """Call it, and return the variable of its result. If there is none, ``obstacle`` says why."""
        (pre,) = self.path[0].results
        exported_modules = compat.modules_being_exported()
        depth, _local.recording = len(exported_modules), self
        try:
            hidden = activation(self._proxy(pre))
            if type(hidden) is _Proxy and hidden.recording is self:
                return hidden.variable
            self.abandon("its result does not come from torch's ops on its input", for_good=True)
        except _Abandon:
            pass
        except Exception as error:  # if the fault is the callable's own, it raises again on real tensors
            self.obstacle = self.obstacle or f"it raises {type(error).__name__} when it is traced"
        finally:
            _local.recording = None
            while len(exported_modules) > depth:  # torch.export does not notice that an exception has left a module
                exported_modules.popitem()
        return None

    def abandon(self, obstacle: str, *, for_good: bool = False) -> NoReturn:
        if not self.obstacle:
            self.obstacle, self.is_untraceable = obstacle, for_good
        raise _Abandon

    def _proxy(self, variable: _Variable) -> _Proxy:
        proxy = compat.without_storage(_Proxy, variable.proxy_shape, dtype=variable.spec.dtype)
        proxy.variable, proxy.recording = variable, self
        self.proxies.append(weakref.ref(proxy))
        return proxy

    def call(self, function: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        """Record one op, and return proxies of its results."""
        if self.obstacle:  # the callable has caught _Abandon after all
            raise _Abandon
        if functorch.autograd_modes() != self.autograd_modes:
            (_, forward_mode), (_, before) = functorch.autograd_modes(), self.autograd_modes
            if forward_mode != before:
                self.abandon("it calls an autograd.Function or a checkpoint", for_good=True)
            self.abandon("it changes the grad mode")
        if function in _TAKE_SIZES:
            args = with_height(args, self._is_height)
        captured_before = len(self.captured)
        key = self._key((*args, *kwargs.values()), False), function, *kwargs
        step = self.path[-1].next.get(key) or self._branch(key, function, args, kwargs, captured_before)
        if isinstance(step, str):
            self.abandon(step)
        self.path.append(step)
        return self._proxy(*step.results) if step.container is None else step.container(map(self._proxy, step.results))

    def _is_height(self, size: object) -> bool:
        return size is self.rows or (type(size) is type(self.rows) is int and size == self.rows)

    def _key(self, args: Iterable[object], capture_floats: bool) -> tuple[object, ...]:
        """All of ``args`` that a program may depend on. It does not depend on a tensor's values, which are captured."""
        key: list[object] = []
        for arg in args:
            if type(arg) is _Proxy:
                if arg.recording is not self:
                    self.abandon("it takes a tensor that an earlier trace has left")
                key.append(arg.variable)
            elif type(arg) in _CONSTANT_TYPES:
                key.append(arg)
            elif isinstance(arg, float) and capture_floats:
                self.captured.append(arg)
                key.append(_spec(arg))
            elif isinstance(arg, float):
                key.append(arg.hex())  # which tells the two zeros apart, and is equal for NaN
            elif isinstance(arg, (tuple, list)):
                key.append(self._key(arg, capture_floats))
            elif isinstance(arg, slice):
                key.append((slice, *self._key((arg.start, arg.stop, arg.step), False)))
            elif isinstance(arg, Tensor):
                if not compat.is_plain(arg) or not 0 < arg.numel() <= self.width:
                    self.abandon(f"it takes a {type(arg).__name__} {list(arg.shape)}, and not one of [] or [F]")
                self.captured.append(arg.clone())  # the callable may yet write to it
                key.append(_spec(arg))
            else:
                self.abandon(f"it takes a {type(arg).__name__}")
        return tuple(key)

    def _branch(
        self, key: object, function: TorchFunction, args: Args, kwargs: Kwargs, captured_before: int
    ) -> _Step | str:
        """Add a call to the tree, where it has not been made at this point before."""
        last, name = self.path[-1], getattr(function, "__name__", str(function))
        capture_floats = last.variants[function] >= _FLOAT_VALUES
        if capture_floats:
            del self.captured[captured_before:]
            key = self._key((*args, *kwargs.values()), True), function, *kwargs
            if key in last.next:
                return last.next[key]
        if last.variants[function] >= _VALUES:
            return f"{name}: its arguments keep changing"
        last.variants[function] += 1

        def variable_of(arg: object) -> object:
            if isinstance(arg, Tensor) or (capture_floats and isinstance(arg, float)):
                return arg.variable if type(arg) is _Proxy else _Variable(_spec(arg))
            return arg

        arguments = pytree.tree_map(variable_of, (args, kwargs))
        inputs = [each for each in pytree.tree_leaves(arguments) if isinstance(each, _Variable)]

        def run(*tensors: Tensor) -> object:
            given = dict(zip(inputs, tensors, strict=True))
            return call_named(name, function, *pytree.tree_map_only(_Variable, given.__getitem__, arguments))

        try:
            # The key reaches into slices, and the pytree does not.
            if sum(ROWS not in each.spec.shape for each in inputs) < len(self.captured) - captured_before:
                raise Unfusable(f"{name}: it slices by a tensor")
            step = last.next[key] = _Step(*results_of(run, [each.spec for each in inputs], self.like.dtype))
            step.inputs, step.run = inputs, run
        except Unfusable as obstacle:
            last.next[key] = str(obstacle)
        return last.next[key]

    def _translate(self, result: _Variable) -> Translation | str:
        root, *steps = self.path

        def replay(pre: Tensor, *captured: Tensor) -> Tensor:
            # A tensor is captured anew each time that it is read, so the steps read them in this order.
            values, unread = dict.fromkeys(root.results, pre), iter(captured)
            for step in steps:
                made = step.run(*(values[each] if each in values else next(unread) for each in step.inputs))
                values.update(zip(step.results, pytree.tree_leaves(made), strict=True))
            return values[result]

        try:
            pre = Spec((ROWS, self.width), self.like.dtype)
            return fusable(replay, pre, self.features, list(map(_spec, self.captured)))
        except Unfusable as obstacle:
            return str(obstacle)


def _spec(captured: Tensor | float) -> Spec:
    return Spec(tuple(captured.shape), captured.dtype) if isinstance(captured, Tensor) else Spec((), torch.float32)
