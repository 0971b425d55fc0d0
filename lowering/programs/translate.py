"""Finds out whether a function of the pre-activation is pointwise, and writes it as a program.

The function runs on tensors whose elements are labels: which value of the program each is, and of which feature. Views
and copies need no rules, because they move the labels as they would move numbers.
"""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.torch_private.compat import pytree
from ep_ops.meta import activation as named
from ep_ops.meta import program
from ep_ops.meta.program import Captured, Program, Unfusable, Value, Writer

Result = TypeVar("Result")

ROWS = 1_000_003  # the height that a function sees: a prime that it cannot have meant as anything else
_SPAN = 1 << 32  # a label is value * _SPAN + place, where place is 1 + the feature, or 0 for a constant

# Ops that only move elements, and the places of their arguments that name a dimension.
_MOVES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("alias", "clone", "view", "_unsafe_view", "expand", "permute"), ()),
    **dict.fromkeys(("slice", "select", "unbind", "cat", "stack", "squeeze", "unsqueeze", "flip"), (1,)),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), (2,)),
    "transpose": (1, 2),
}
_FILLS = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1, "new_ones": 1, "full_like": None, "new_full": None}
# Pointwise, though some torch that we support does not tag them so.
_UNTAGGED = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward masked_fill
    mish _prelu_kernel rsub softplus softshrink threshold where""".split()  # noqa: SIM905


class Spec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Translation(NamedTuple):
    text: str
    captured: list[Captured]


def in_fresh_thread(function: Callable[..., Result], *args: Any) -> Result:
    """A new thread has none of the caller's modes: no grad mode, autocast, fake tensors, hooks or default device."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(compat.dispatched_directly, function, *args).result()


@functools.cache
def program_of(activation: str) -> Program:
    """Of an op's ``activation`` argument, which is a name or a program."""
    if not program.is_program(activation):
        options = named.decode(activation)
        function, width = functools.partial(named.apply, options), 8 if options.gated else 4
        activation = translate(function, Spec((ROWS, width), torch.float32), 4, ()).text
    return program.parse(activation)


def translate(function: Callable[..., Any], pre: Spec, features: int, captured: Sequence[Spec]) -> Translation:
    """The program of ``function(pre, *captured)``, which makes its calls through :func:`call_named`."""
    if pre.dtype == torch.float64:
        raise Unfusable("the kernels do not compute in float64")
    if features == 0 or pre.shape[1] not in (features, 2 * features):
        raise Unfusable(f"it turns {pre.shape[1]} columns into {features}, and a program reads one or two for each")
    failures: list[tuple[int, Unfusable]] = []
    for layout in ("none",) if pre.shape[1] == features else ("stacked", "interleaved"):
        tracer = _Tracer(layout, features, pre.dtype)
        try:
            return in_fresh_thread(tracer.translate, function, captured)
        except Unfusable as failure:
            failures.append((tracer.ops, failure))
    raise max(failures, key=lambda failure: failure[0])[1]  # of the layout that the function was written for


def results_of(function: Callable[..., Any], inputs: Sequence[Spec], dtype: torch.dtype) -> tuple[list[Spec], Any]:
    """If a program could hold this one call: its results, and their container's type if there is one."""

    def run() -> tuple[list[Spec], Any]:
        tracer = _Tracer(None, 1, dtype)
        labels = [tracer.blank(spec) if spec.shape[:1] == (ROWS,) else tracer.captured(0, spec) for spec in inputs]
        result = function(*labels)
        kind = type(result) if type(result) in (tuple, list) else None
        return [Spec(tuple(each.shape), each.dtype) for each in (result if kind else [result])], kind

    return in_fresh_thread(run)


def call_named(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """One call of a function that is being translated. If no program can hold it, the reason names it."""
    if not any(isinstance(each, _Labels) for each in pytree.tree_leaves((args, kwargs))):
        return function(*args, **kwargs)
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", name)
    try:
        if name in ("detach_", "requires_grad_"):  # no op would show that they ran
            raise Unfusable("it changes a tensor's graph in place")
        result = function(*args, **kwargs)
        results = result if type(result) in (tuple, list) else [result]
        if not all(isinstance(each, _Labels) and each.has_rows for each in results):
            raise Unfusable("its result is not a tensor of rows")
        return result
    except Unfusable as obstacle:
        raise Unfusable(f"{name}: {obstacle}") from None
    except Exception as error:  # it runs as written then, and raises again if the fault is its own
        raise Unfusable(f"{name}: it raises {type(error).__name__} when it is traced") from error


def captured_rows(rows: Sequence[Captured], like: Tensor, features: int, *sources: Tensor | float) -> Tensor:
    """``[n, F]`` in fp32, on the device of ``like``. Autograd carries its gradient on to ``sources``."""
    parts = []
    for index, start, step, detached in rows:
        part = sources[index]
        if isinstance(part, Tensor):
            flat = (part.detach() if detached else part).reshape(-1).float()
            part = flat[start : start + step * features : step] if step else flat[start]
        if isinstance(part, Tensor) and part.device == like.device:
            parts.append(part.expand(features))
        else:  # a product takes a number from the host with no copy, which a CUDA graph could not hold
            parts.append(like.new_ones(features, dtype=torch.float32) * part)
    return torch.stack(parts)


class _Labels(Tensor):
    """With rows, ``labels`` holds two equal ones. Without, it holds ``-1 - (tensor * _SPAN + element)``."""

    labels: Tensor
    has_rows: bool
    tracer: "_Tracer"
    is_narrowed = False  # by a cast, just now

    @staticmethod
    def __new__(cls, tracer: "_Tracer", labels: Tensor, dtype: torch.dtype, has_rows: bool = True) -> "_Labels":
        shape = (ROWS, *labels.shape[1:]) if has_rows else labels.shape
        tensor: _Labels = compat.without_storage(cls, shape, strides=labels.stride(), dtype=dtype)
        tensor.tracer, tensor.labels, tensor.has_rows = tracer, labels, has_rows
        return tensor

    __torch_function__ = compat.no_torch_function

    def __repr__(self) -> str:  # type: ignore[override]
        return "labels"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tracer = next(each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls)).tracer
        return tracer.dispatch(op, args, kwargs or {})


class _Tracer:
    """Without a layout, it checks only which ops are called, and that they leave the rows apart."""

    def __init__(self, layout: str | None, features: int, dtype: torch.dtype) -> None:
        self.layout, self.features, self.dtype = layout, features, dtype
        self.writer, self.ops, self.detached = Writer(layout or "none"), 0, False

    def blank(self, spec: Spec) -> _Labels:
        return _Labels(self, torch.zeros(2, *spec.shape[1:], dtype=torch.int64), spec.dtype)

    def captured(self, index: int, spec: Spec) -> _Labels:
        elements = torch.arange(torch.Size(spec.shape).numel()).view(spec.shape)
        return _Labels(self, -1 - (index * _SPAN + elements), spec.dtype, has_rows=False)

    def translate(self, function: Callable[..., Any], captured: Sequence[Spec]) -> Translation:
        place = torch.arange(1, self.features + 1).repeat(2, 1)
        pair = [place] if self.layout == "none" else [place, _SPAN + place]
        pre = _Labels(self, torch.stack(pair, 2 if self.layout == "interleaved" else 1).flatten(1), self.dtype)
        hidden = function(pre, *(self.captured(*each) for each in enumerate(captured)))
        if not isinstance(hidden, _Labels) or hidden.shape != (ROWS, self.features) or not hidden.is_floating_point():
            raise Unfusable(f"its result is not a floating tensor [R, {self.features}]")
        values, places = (hidden.labels // _SPAN).unique(), hidden.labels % _SPAN
        if ((places != place) & (places != 0)).any():
            raise Unfusable("it changes the order of the features")
        if len(values) != 1:
            raise Unfusable("it does not compute the same function for every feature")
        return Translation(*self.writer.finish(Value(int(values))))

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = compat.op_name(op)
        self.ops += 1
        if any(isinstance(each, Tensor) and not isinstance(each, _Labels) and each.dim() for each in args):
            raise Unfusable("it reads a tensor that was made inside an op")
        if name in _MOVES:
            return self._move(op, name, args, kwargs)
        if name in _FILLS:
            return self._fill(name, args, kwargs.get("dtype") or args[0].dtype)
        if name == "_to_copy":
            return self._cast(args[0], kwargs.get("dtype") or args[0].dtype)
        if name == "glu":
            first, second = args[0].split(args[0].shape[dim := args[1] if len(args) > 1 else -1] // 2, dim)
            return first * second.sigmoid()
        if name == "detach":
            return self._detach(op, args[0])
        in_place, name = name.endswith("_"), name.removesuffix("_")
        if "out" in kwargs or not (torch.Tag.pointwise in op.tags or name in _UNTAGGED):
            raise Unfusable("it is not a pointwise op")
        if not in_place:
            return self._pointwise(op, name, args, kwargs)
        if not args[0].has_rows or self.detached:  # a detached tensor shares its source's memory, but not its labels
            raise Unfusable("it writes to a tensor that is captured, or may be detached")
        result = self._pointwise(getattr(torch.ops.aten, name), name, args, kwargs)
        args[0].labels.copy_(self._cast(result, args[0].dtype).labels)
        return args[0]

    def _detach(self, op: Any, source: _Labels) -> _Labels:
        self.detached = True
        result: _Labels = self._pointwise(op, "detach", (source,), {})
        return result

    def _move(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = args[0] if name in ("cat", "stack") else [args[0]]
        has_rows = any(getattr(each, "has_rows", False) for each in tensors)
        if not all(isinstance(each, _Labels) and each.has_rows == has_rows for each in tensors):
            raise Unfusable("it joins the rows with another tensor")
        if has_rows:
            args = self._leaving_rows(name, list(args), tensors[0].dim())
        dtype = functools.reduce(torch.promote_types, [each.dtype for each in tensors])
        moved = op(*pytree.tree_map_only(_Labels, lambda each: each.labels, args), **kwargs)
        if has_rows and any(each.shape[:1] != (2,) for each in pytree.tree_leaves(moved)):
            raise Unfusable("it mixes rows")
        return pytree.tree_map_only(Tensor, lambda labels: _Labels(self, labels, dtype, has_rows), moved)

    def _leaving_rows(self, name: str, args: list[Any], dims: int) -> list[Any]:
        """A move's arguments for two rows. It must do the same for any number."""
        if name in ("view", "_unsafe_view", "expand"):
            if not isinstance(args[1], list) or args[1][:1] not in ([ROWS], [-1]) or ROWS in args[1][1:]:
                raise Unfusable("it mixes rows")
            return [args[0], [2 if args[1][0] == ROWS else -1, *args[1][1:]]]
        dims += name in ("stack", "unsqueeze")
        named_dims = pytree.tree_leaves([args[place] if place < len(args) else 0 for place in _MOVES[name]])
        if name == "permute":
            named_dims = args[1][1:]
        whole = name == "slice" and args[2:] in ([], [0, 2**63 - 1])
        if not whole and any(dim % dims == 0 for dim in named_dims):
            raise Unfusable("it mixes rows")
        return args

    def _fill(self, name: str, args: Any, dtype: torch.dtype) -> Tensor:
        shape = tuple(args[1] if name.startswith("new_") else args[0].shape)
        number: Any = args[-1] if _FILLS[name] is None else _FILLS[name]
        if shape[:1] != (ROWS,):
            if torch.Size(shape).numel() != 1:
                raise Unfusable("it makes a tensor that has no rows")
            return torch.full((), number, dtype=dtype)
        self._check_dtype(dtype)
        value = self.writer.add("tensor", bool(number) if dtype == torch.bool else float(number))
        return _Labels(self, torch.full((2, *shape[1:]), value.number * _SPAN), dtype)

    def _cast(self, source: _Labels, dtype: torch.dtype) -> _Labels:
        """A kernel computes in fp32, so a cast between the layer's dtype and fp32 only drops a rounding."""
        self._check_dtype(dtype)
        if source.is_narrowed and dtype == torch.float32:
            raise Unfusable("it rounds to a narrower dtype and back")
        if (dtype == torch.bool) == (source.dtype == torch.bool):
            result = _Labels(self, source.labels.clone(), dtype, source.has_rows)
            result.is_narrowed = dtype.itemsize < source.dtype.itemsize
            return result
        if dtype == torch.bool:
            return self._pointwise(torch.ne, "ne", (source, 0), {})
        return self._pointwise(lambda mask: mask.to(dtype), "float", (source,), {})

    def _check_dtype(self, dtype: torch.dtype) -> None:
        if dtype not in (self.dtype, torch.float32, torch.bool):
            raise Unfusable(f"it computes in {str(dtype).removeprefix('torch.')}")

    def _pointwise(self, op: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves, tree = pytree.tree_flatten((args, kwargs))
        operands = [each for each in leaves if isinstance(each, _Labels)]
        dims = max(each.dim() for each in operands)
        if not any(each.has_rows for each in operands):
            raise Unfusable("it computes on a captured tensor inside an op")
        if any(each.dim() < dims if each.has_rows else each.dim() == dims and len(each) != 1 for each in operands):
            raise Unfusable("it takes a tensor that differs from row to row")
        ones = [
            torch.ones((1,) * each.dim(), dtype=each.dtype) if isinstance(each, _Labels) else each for each in leaves
        ]
        sample_args, sample_kwargs = pytree.tree_unflatten(ones, tree)
        dtype = pytree.tree_leaves(op(*sample_args, **sample_kwargs))[0].dtype
        self._check_dtype(dtype)
        if any(isinstance(each, complex) or (isinstance(each, Tensor) and each.is_complex()) for each in leaves):
            raise Unfusable("it takes a complex number")

        labels = torch.stack(torch.broadcast_tensors(*(each.labels for each in operands)))[:, 0]
        shape, labels = labels.shape[1:], labels.reshape(len(operands), -1)
        places = torch.where(labels < 0, 0, labels % _SPAN)
        place = places.amax(0)
        if ((places != 0) & (places != place)).any():
            raise Unfusable("it mixes different features")
        # The gates' columns and the ups' are different values, so one op may stand for several.
        kinds, kind_of = labels.clamp(min=-1).div(_SPAN, rounding_mode="floor").unique(dim=1, return_inverse=True)
        values = []
        for index, kind in enumerate(kinds.T.tolist()):
            own = kind_of == index
            given = iter(
                Value(value) if value >= 0 else self._capture(row[own], place[own], operand.dtype)
                for value, row, operand in zip(kind, labels, operands, strict=True)
            )
            spelled = [next(given) if isinstance(each, _Labels) else self._constant(each) for each in leaves]
            values.append(self._write(name, dtype, *pytree.tree_unflatten(spelled, tree)).number)
        result = torch.tensor(values, dtype=torch.int64)[kind_of] * _SPAN + place
        labelled = _Labels(self, result.view(shape).expand(2, *shape).clone(), dtype)
        return (labelled, labelled) if name == "log_sigmoid_forward" else labelled  # the second is only for backward

    def _write(self, name: str, dtype: torch.dtype, args: Any, kwargs: dict[str, Any]) -> Value:
        if name == "nan_to_num":  # its defaults follow the dtype
            defaults = (0.0, torch.finfo(dtype).max, torch.finfo(dtype).min)
            given = (*args[1:], None, None, None)
            args = (args[0], *(d if g is None else g for g, d in zip(given, defaults, strict=False)))
        return self.writer.add(name.removesuffix("_forward"), *args, **kwargs)

    def _constant(self, arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        return self.writer.add("tensor", arg.item() if arg.dtype == torch.bool else float(arg))

    def _capture(self, labels: Tensor, place: Tensor, dtype: torch.dtype) -> Value:
        """The row of captured values that the features at ``place`` read."""
        source = Captured(0, 0, 0)
        if self.layout is not None:
            index, element, feature = (-1 - labels) // _SPAN, (-1 - labels) % _SPAN, place - 1
            step = int(element.max() - element.min()) // max(self.features - 1, 1)
            source = Captured(int(index[0]), int(element.min()), step)
            if (element != source.start + feature * step).any() or (step and feature.min() < 0):
                raise Unfusable("it reads a captured tensor in another order than the features'")
        value = self.writer.add("captured", source)
        return self.writer.add("ne", value, 0) if dtype == torch.bool else value
