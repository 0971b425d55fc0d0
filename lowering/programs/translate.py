"""Finds out whether a function of the pre-activation is pointwise, and writes it as a program.

The function runs on symbolic tensors. In place of a number, each element has an integer id that says which value of the
program it is, and of which feature. Views and copies then need no rules, because they move ids as they move numbers.
"""

import concurrent.futures
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.torch_private.compat import Args, Kwargs, Op, Result, pytree
from ep_ops.meta import activation as named
from ep_ops.meta import program
from ep_ops.meta.program import Captured, Program, Unfusable, Value, Writer

ROWS = 1_000_003  # the height that a function sees: a prime that it cannot have meant as anything else
TAKE_SIZES = ("view", "reshape", "expand", "new_zeros", "new_ones")  # tensor methods that may be given that height
_SPAN = 1 << 32  # an id is value * _SPAN + place, where place is 1 + the feature, or 0 for a constant

# Ops that only move elements, and the positions of their arguments that name a dimension.
_MOVES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("alias", "clone", "view", "_unsafe_view", "expand", "permute"), ()),
    **dict.fromkeys(("slice", "select", "unbind", "cat", "stack", "squeeze", "unsqueeze", "flip"), (1,)),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), (2,)),
    "transpose": (1, 2),
}
# Ops that fill a new tensor, and the number that they fill it with. None: their last argument.
FILLS = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1, "new_ones": 1, "full_like": None, "new_full": None}
# Pointwise, though some torch that we support does not tag them so.
_UNTAGGED = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu masked_fill mish
    _prelu_kernel rsub softplus softshrink threshold where""".split()  # noqa: SIM905


class Spec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Translation(NamedTuple):
    """A program, and where each of its captured rows comes from."""

    text: str
    captured: list[Captured]


def in_fresh_thread(function: Callable[..., Result], *args: object) -> Result:
    """Call ``function`` free of the caller's grad mode, autocast, fake tensors, hooks and default device."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(compat.dispatched_directly, function, *args).result()


@functools.cache
def program_of(activation: str) -> Program:
    """The program of an op's ``activation`` argument, which is a name or a program's text."""
    if not program.is_program(activation):
        options = named.decode(activation)
        function, width = functools.partial(named.apply, options), 8 if options.gated else 4
        activation = translate(function, Spec((ROWS, width), torch.float32), 4, ()).text
    return program.parse(activation)


def translate(function: Callable[..., object], pre: Spec, features: int, captured: Sequence[Spec]) -> Translation:
    """The program of ``function(pre, *captured)``, which makes its calls through :func:`call_named`."""
    if pre.dtype == torch.float64:
        raise Unfusable("the kernels do not compute in float64")
    if features == 0 or pre.shape[1] not in (features, 2 * features):
        raise Unfusable(f"it turns {pre.shape[1]} columns into {features}, and a program reads one or two for each")
    failures: dict[Unfusable, int] = {}  # with the number of ops that ran before each
    for layout in ("none",) if pre.shape[1] == features else ("stacked", "interleaved"):
        tracer = _Tracer(layout, features, pre.dtype)
        try:
            return in_fresh_thread(tracer.translate, function, captured)
        except Unfusable as failure:
            failures[failure] = tracer.ops
    raise max(failures, key=failures.__getitem__)  # the function was written for the layout in which it got furthest


def results_of(
    function: Callable[..., object], inputs: Sequence[Spec], dtype: torch.dtype
) -> tuple[list[Spec], type | None]:
    """The results of one call, and ``tuple`` or ``list`` if it returns one. Raises unless a program could hold it."""

    def run() -> tuple[list[Spec], type | None]:
        tracer = _Tracer(None, 1, dtype)
        tensors = [tracer.blank(spec) if spec.shape[:1] == (ROWS,) else tracer.captured(0, spec) for spec in inputs]
        result = function(*tensors)
        specs = [Spec(tuple(each.shape), each.dtype) for each in pytree.tree_leaves(result)]
        return specs, None if isinstance(result, Tensor) else type(result)

    return in_fresh_thread(run)


def with_height(args: Args, is_height: Callable[[object], bool]) -> Args:
    """The arguments of a method of ``TAKE_SIZES``, with ``ROWS`` as the first size if that is the true height."""
    match args:
        case [tensor, [height, *others]] | [tensor, height, *others] if is_height(height):
            return tensor, (ROWS, *others)
    return args


def call_named(name: str, function: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result:
    """One call inside a function that is being translated. If no program can hold it, the error gives its ``name``."""
    if not any(isinstance(each, _Symbolic) for each in pytree.tree_leaves((args, kwargs))):
        return function(*args, **kwargs)
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", name)
    try:
        if name in ("detach_", "requires_grad_"):  # no op would show that they ran
            raise Unfusable("it changes a tensor's graph in place")
        result = function(*args, **kwargs)
        results = result if isinstance(result, (tuple, list)) else [result]
        if not all(isinstance(each, _Symbolic) and each.has_rows for each in results):
            raise Unfusable("its result is not a tensor of rows")
        return result
    except Unfusable as obstacle:
        raise Unfusable(f"{name}: {obstacle}") from None
    except Exception as error:  # the function then runs unfused, and raises again if the fault is its own
        raise Unfusable(f"{name}: it raises {type(error).__name__} when it is traced") from error


def captured_rows(rows: Sequence[Captured], like: Tensor, features: int, *sources: Tensor | float) -> Tensor:
    """The captured values as one fp32 tensor ``[n, F]`` on the device of ``like``. Its gradient reaches ``sources``."""
    parts = []
    for index, start, step, detached in rows:
        part = sources[index]
        if isinstance(part, Tensor):
            flat = (part.detach() if detached else part).reshape(-1).float()
            part = flat[start : start + step * features : step] if step else flat[start]
        if isinstance(part, Tensor) and part.device == like.device:
            parts.append(part.expand(features))
        else:  # a CUDA graph could not hold a copy from the host, and a product with a number needs none
            parts.append(like.new_ones(features, dtype=torch.float32) * part)
    return torch.stack(parts)


class Valueless(Tensor):
    """A tensor without storage. Each op goes to the ``dispatch`` of its first such argument."""

    __torch_function__ = compat.no_torch_function

    def __repr__(self) -> str:  # type: ignore[override]
        return "a symbolic tensor"  # torch prints its arguments for each overload that does not fit

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        first = next(each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls))
        return first.dispatch(op, args, kwargs or {})

    def dispatch(self, op: Op, args: Args, kwargs: Kwargs) -> object:
        raise NotImplementedError


class _Symbolic(Valueless):
    """A tensor of ids. One that ``has_rows`` seems to have ``ROWS`` of them, and ``ids`` holds two equal ones.

    The others come from captured tensors, and their ids are ``-1 - (tensor * _SPAN + element)``.
    """

    ids: Tensor
    has_rows: bool
    tracer: "_Tracer"
    is_narrowed = False  # whether it is the result of a cast to a narrower dtype

    @staticmethod
    def __new__(cls, tracer: "_Tracer", ids: Tensor, dtype: torch.dtype, has_rows: bool = True) -> "_Symbolic":
        shape = (ROWS, *ids.shape[1:]) if has_rows else ids.shape
        tensor: _Symbolic = compat.without_storage(cls, shape, strides=ids.stride(), dtype=dtype)
        tensor.tracer, tensor.ids, tensor.has_rows = tracer, ids, has_rows
        return tensor

    def dispatch(self, op: Op, args: Args, kwargs: Kwargs) -> object:
        return self.tracer.dispatch(op, args, kwargs)


class _Tracer:
    """Writes the ops on symbolic tensors as a program. Without a layout, it only checks that each op is allowed."""

    def __init__(self, layout: str | None, features: int, dtype: torch.dtype) -> None:
        self.layout, self.features, self.dtype = layout, features, dtype
        self.writer, self.ops, self.detached = Writer(layout or "none"), 0, False

    def blank(self, spec: Spec) -> _Symbolic:
        return _Symbolic(self, torch.zeros(2, *spec.shape[1:], dtype=torch.int64), spec.dtype)

    def captured(self, index: int, spec: Spec) -> _Symbolic:
        elements = torch.arange(torch.Size(spec.shape).numel()).view(spec.shape)
        return _Symbolic(self, -1 - (index * _SPAN + elements), spec.dtype, has_rows=False)

    def translate(self, function: Callable[..., object], captured: Sequence[Spec]) -> Translation:
        place = torch.arange(1, self.features + 1).repeat(2, 1)
        pair = [place] if self.layout == "none" else [place, _SPAN + place]
        pre = _Symbolic(self, torch.stack(pair, 2 if self.layout == "interleaved" else 1).flatten(1), self.dtype)
        hidden = function(pre, *(self.captured(*each) for each in enumerate(captured)))
        if not isinstance(hidden, _Symbolic) or hidden.shape != (ROWS, self.features) or not hidden.is_floating_point():
            raise Unfusable(f"its result is not a floating tensor [R, {self.features}]")
        values, places = (hidden.ids // _SPAN).unique(), hidden.ids % _SPAN
        if ((places != place) & (places != 0)).any():
            raise Unfusable("it changes the order of the features")
        if len(values) != 1:
            raise Unfusable("it does not compute the same function for every feature")
        return Translation(*self.writer.finish(Value(int(values))))

    def dispatch(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        name = compat.op_name(op)
        self.ops += 1
        if any(isinstance(each, Tensor) and not isinstance(each, _Symbolic) and each.dim() for each in args):
            raise Unfusable("it reads a tensor that was made inside an op")
        if name in _MOVES:
            return self._move(op, name, args, kwargs)
        if name in FILLS:
            shape = args[1] if name.startswith("new_") else args[0].shape
            number = args[-1] if (fixed := FILLS[name]) is None else fixed
            return self._fill(tuple(shape), number, kwargs.get("dtype") or args[0].dtype)
        if name == "_to_copy":
            return self._cast(args[0], kwargs.get("dtype") or args[0].dtype)
        if name == "glu":
            first, second = args[0].split(args[0].shape[dim := args[1] if len(args) > 1 else -1] // 2, dim)
            return first * second.sigmoid()
        if name == "detach":
            self.detached = True
            return self._pointwise(op, name, args, {})
        if name == "log_sigmoid_forward":  # its second result is only for backward
            return (self._pointwise(op, "log_sigmoid", args, kwargs),) * 2
        in_place, name = name.endswith("_"), name.removesuffix("_")
        if "out" in kwargs or not (torch.Tag.pointwise in op.tags or name in _UNTAGGED):
            raise Unfusable("it is not a pointwise op")
        if not in_place:
            return self._pointwise(op, name, args, kwargs)
        if not args[0].has_rows or self.detached:  # a detached tensor shares its source's memory, but not its ids
            raise Unfusable("it writes to a tensor that is captured, or may be detached")
        result = self._pointwise(getattr(torch.ops.aten, name), name, args, kwargs)
        args[0].ids.copy_(self._cast(result, args[0].dtype).ids)
        return args[0]

    def _move(self, op: Op, name: str, args: Sequence[Any], kwargs: Kwargs) -> object:
        tensors = args[0] if name in ("cat", "stack") else [args[0]]
        has_rows = any(getattr(each, "has_rows", False) for each in tensors)
        if not all(isinstance(each, _Symbolic) and each.has_rows == has_rows for each in tensors):
            raise Unfusable("it joins the rows with another tensor")
        if has_rows:
            args = self._for_two_rows(name, args, tensors[0].dim())
        dtype = functools.reduce(torch.promote_types, [each.dtype for each in tensors])
        moved = op(*pytree.tree_map_only(_Symbolic, lambda each: each.ids, args), **kwargs)
        if has_rows and any(each.shape[:1] != (2,) for each in pytree.tree_leaves(moved)):
            raise Unfusable("it mixes rows")
        return pytree.tree_map_only(Tensor, lambda ids: _Symbolic(self, ids, dtype, has_rows), moved)

    def _for_two_rows(self, name: str, args: Sequence[Any], dims: int) -> Args:
        """The arguments of a move, for the two rows of ``ids``. Raises unless it treats any number of rows alike."""
        if name in ("view", "_unsafe_view", "expand"):
            match args:
                case [tensor, [height, *others]] if height in (ROWS, -1) and ROWS not in others:
                    return tensor, [2 if height == ROWS else -1, *others]
            raise Unfusable("it mixes rows")
        match name, args:
            case "slice", [_] | [_, _] | [_, _, 0, sys.maxsize]:  # it takes the whole dimension
                return args
            case "permute", [_, [_, *others]]:
                named_dims = others
            case _:
                named_dims = pytree.tree_leaves([args[place] if place < len(args) else 0 for place in _MOVES[name]])
        dims += name in ("stack", "unsqueeze")
        if any(dim % dims == 0 for dim in named_dims):
            raise Unfusable("it mixes rows")
        return args

    def _fill(self, shape: tuple[int, ...], number: float, dtype: torch.dtype) -> Tensor:
        if shape[:1] != (ROWS,):
            if torch.Size(shape).numel() != 1:
                raise Unfusable("it makes a tensor that has no rows")
            return torch.full((), number, dtype=dtype)
        self._check_dtype(dtype)
        value = self.writer.add("tensor", bool(number) if dtype == torch.bool else float(number))
        return _Symbolic(self, torch.full((2, *shape[1:]), value.number * _SPAN), dtype)

    def _cast(self, source: _Symbolic, dtype: torch.dtype) -> _Symbolic:
        """A kernel computes in fp32, so a cast between the layer's dtype and fp32 only drops a rounding."""
        self._check_dtype(dtype)
        if source.is_narrowed and dtype == torch.float32:
            raise Unfusable("it rounds to a narrower dtype and back")
        if (dtype == torch.bool) == (source.dtype == torch.bool):
            result = _Symbolic(self, source.ids.clone(), dtype, source.has_rows)
            result.is_narrowed = dtype.itemsize < source.dtype.itemsize
            return result
        if dtype == torch.bool:
            return self._pointwise(torch.ne, "ne", (source, 0), {})
        return self._pointwise(lambda mask: mask.to(dtype), "float", (source,), {})

    def _check_dtype(self, dtype: torch.dtype) -> None:
        if dtype not in (self.dtype, torch.float32, torch.bool):
            raise Unfusable(f"it computes in {str(dtype).removeprefix('torch.')}")

    def _pointwise(self, op: Callable[..., object], name: str, args: Args, kwargs: Kwargs) -> _Symbolic:
        leaves, tree = pytree.tree_flatten((args, kwargs))
        operands = [each for each in leaves if isinstance(each, _Symbolic)]
        dims = max(each.dim() for each in operands)
        if not any(each.has_rows for each in operands):
            raise Unfusable("it computes on a captured tensor inside an op")
        if any(each.dim() < dims if each.has_rows else each.dim() == dims and len(each) != 1 for each in operands):
            raise Unfusable("it takes a tensor that differs from row to row")
        # torch itself gives the dtype of the result, for a sample of one element.
        ones = [
            torch.ones((1,) * each.dim(), dtype=each.dtype) if isinstance(each, _Symbolic) else each for each in leaves
        ]
        sample_args, sample_kwargs = pytree.tree_unflatten(ones, tree)
        dtype = pytree.tree_leaves(op(*sample_args, **sample_kwargs))[0].dtype
        self._check_dtype(dtype)
        if any(isinstance(each, complex) or (isinstance(each, Tensor) and each.is_complex()) for each in leaves):
            raise Unfusable("it takes a complex number")

        ids = torch.stack(torch.broadcast_tensors(*(each.ids for each in operands)))[:, 0]
        shape, ids = ids.shape[1:], ids.reshape(len(operands), -1)
        places = torch.where(ids < 0, 0, ids % _SPAN)
        place = places.amax(0)
        if ((places != 0) & (places != place)).any():
            raise Unfusable("it mixes different features")
        # The gates' columns and the ups' are different values, so one op may stand for several.
        kinds, kind_of = ids.clamp(min=-1).div(_SPAN, rounding_mode="floor").unique(dim=1, return_inverse=True)
        values = []
        for index, kind in enumerate(kinds.T.tolist()):
            own = kind_of == index
            given = iter(
                Value(value) if value >= 0 else self._capture(row[own], place[own], operand.dtype)
                for value, row, operand in zip(kind, ids, operands, strict=True)
            )
            spelled = [next(given) if isinstance(each, _Symbolic) else self._constant(each) for each in leaves]
            values.append(self._write(name, dtype, *pytree.tree_unflatten(spelled, tree)).number)
        result = torch.tensor(values, dtype=torch.int64)[kind_of] * _SPAN + place
        return _Symbolic(self, result.view(shape).expand(2, *shape).clone(), dtype)

    def _write(self, name: str, dtype: torch.dtype, args: Args, kwargs: Kwargs) -> Value:
        if name == "nan_to_num":  # its defaults depend on the dtype, and a program always runs in fp32
            source, *given = args
            defaults = (0.0, torch.finfo(dtype).max, torch.finfo(dtype).min)
            args = (source, *(default if each is None else each for each, default in zip_longest(given, defaults)))
        return self.writer.add(name, *args, **kwargs)

    def _constant(self, arg: object) -> object:
        if not isinstance(arg, Tensor):
            return arg
        return self.writer.add("tensor", arg.item() if arg.dtype == torch.bool else float(arg))

    def _capture(self, ids: Tensor, place: Tensor, dtype: torch.dtype) -> Value:
        """The row of captured values that the features at ``place`` read."""
        source = Captured(0, 0, 0)
        if self.layout is not None:
            index, element, feature = (-1 - ids) // _SPAN, (-1 - ids) % _SPAN, place - 1
            step = int(element.max() - element.min()) // max(self.features - 1, 1)
            source = Captured(int(index[0]), int(element.min()), step)
            if (element != source.start + feature * step).any() or (step and feature.min() < 0):
                raise Unfusable("it reads a captured tensor in another order than the features'")
        value = self.writer.add("captured", source)
        return self.writer.add("ne", value, 0) if dtype == torch.bool else value
