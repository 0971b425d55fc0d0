"""What the GEMM ops work on, by name. An op's schema is flat, so each tuple here flattens to arguments and back."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from ep_ops.meta import formats, packing
from ep_ops.meta.formats import Format

Fields = TypeVar("Fields", bound=NamedTuple)


class Arguments(Protocol):
    """An op's arguments, by their names in its schema. Which it has depends on the op; these are the common ones."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    w_in: Tensor
    w_out: Tensor
    offsets: Tensor
    out_dtype: torch.dtype
    backend: str

    def __getattr__(self, name: str) -> Any: ...
    def __iter__(self) -> Iterator[Any]: ...
    def _asdict(self) -> dict[str, Any]: ...
    def _replace(self, **changes: object) -> Self: ...


def read_fields(kind: type[Fields], args: object) -> Fields:
    """The named tuple ``kind``, from the arguments that have its fields' names."""
    return kind._make([getattr(args, name) for name in kind._fields])


class Operand(NamedTuple):
    """One side of a GEMM. All its parts describe the same logical shape.

    Attributes:
        tensor: gets the gradient. Given ``data``, its values are not multiplied; of a frozen weight, it is a stand-in.
        format: None multiplies ``tensor`` as it is. Given a format but no ``data``, the op quantizes it, so that a
            compiler cannot move that work, or its result, from backward into forward.
        data: the quantized bytes, with their ``scale``.
        backward_data: of a cached weight, the bytes of :meth:`for_backward`, with their ``backward_scale``.
        zero_point: of a packed weight, as in ``packing.py``. If its element has an offset, this is that.
        expert_scale: of a packed weight, ``[e, 1, 1]`` or one for each output feature.
        grad_into: of a weight, the buffer to which backward adds ``grad_scale`` times its gradient.
    """

    tensor: Tensor
    format: Format | None = None
    data: Tensor | None = None
    scale: Tensor | None = None
    backward_data: Tensor | None = None
    backward_scale: Tensor | None = None
    zero_point: Tensor | None = None
    expert_scale: Tensor | None = None
    grad_into: Tensor | None = None
    grad_scale: float = 1.0

    def parts(self) -> tuple[Tensor | None, ...]:
        """The tensors that hold the quantized values, in the order of the fields."""
        return self.data, self.scale, self.backward_data, self.backward_scale, self.zero_point, self.expert_scale

    def transposed(self) -> "Operand":
        """A view with the last two dimensions swapped."""
        views = [None if part is None else part.mT for part in (*self.parts(), self.grad_into)]
        return Operand(self.tensor.mT, self.format and self.format.transposed(), *views, self.grad_scale)  # type: ignore[arg-type, call-arg]

    def for_backward(self) -> "Operand":
        """A weight for the GEMM that sums over its other dimension, with blocks along that one unless it is frozen."""
        if self.format is None or (self.data is not None and self.backward_data is None):
            return self
        return Operand(self.tensor, self.format.transposed(), self.backward_data, self.backward_scale)


_BYTES = ("data", "scale")
_BACKWARD_BYTES = ("backward_data", "backward_scale")
_PACKING = ("zero_point", "expert_scale")
_PARTS = (*_BYTES, *_BACKWARD_BYTES, *_PACKING)
_NO_PARTS = (None,) * (2 * len(_PARTS))  # of two plain weights
# By operand, the names of the arguments that hold its format and its parts.
_OPERANDS = ("x", "w_in", "w_out", "rows", "weight", "tokens", "a", "b")
_FORMAT_NAME = {name: sys.intern(f"{name}_format") for name in _OPERANDS}
_PART_NAMES = {name: tuple(sys.intern(f"{name}_{part}") for part in _PARTS) for name in _OPERANDS}
BUFFER_NAMES = {name: (f"{name}_grad_into", f"{name}_grad_scale") for name in ("w_in", "w_out", "weight")}


def stand_in(data: Tensor, fmt: Format, dtype: torch.dtype) -> Tensor:
    """A tensor with the shape of the values in ``data``, which takes no memory of its own."""
    if dtype == data.dtype and packing.per_byte(fmt) == 1:
        return data
    return data.new_empty((), dtype=dtype).expand(packing.values_shape(data.shape, fmt))


def packed(
    fmt: Format, data: Tensor, scale: Tensor, zero_point: Tensor | None = None, expert_scale: Tensor | None = None
) -> Operand:
    """A frozen weight. It is *packed* if the other side of its GEMM has no format."""
    return Operand(stand_in(data, fmt, data.dtype), fmt, data, scale, None, None, zero_point, expert_scale)


def schema(name: str, *, weight: bool = False) -> str:
    """The optional arguments that quantize the operand ``name``."""
    parts = (*_BYTES, *_BACKWARD_BYTES) if weight else _BYTES
    return f'str {name}_format="", {_optional(parts, f"{name}_")}'


def packing_schema(name: str) -> str:
    """Those that only a packed weight has. They come after the arguments of earlier releases."""
    return _optional(_PACKING, f"{name}_")


def buffer_schema(name: str) -> str:
    """Those of a weight whose gradient goes into a buffer. They come after all others."""
    return "Tensor? {}=None, float {}=1.0".format(*BUFFER_NAMES[name])


def _optional(names: tuple[str, ...], prefix: str = "") -> str:
    return ", ".join(f"Tensor? {prefix}{name}=None" for name in names)


def flatten(name: str, operand: Operand) -> dict[str, object]:
    """The arguments of :func:`schema` that ``operand`` needs."""
    optional: dict[str, object] = {}
    if operand.format is not None:
        parts = {key: part for key, part in zip(_PART_NAMES[name], operand.parts(), strict=True) if part is not None}
        optional = {_FORMAT_NAME[name]: formats.encode(operand.format), **parts}
    if operand.grad_into is not None:
        optional |= dict(zip(BUFFER_NAMES[name], (operand.grad_into, operand.grad_scale), strict=True))
    return optional


def read(args: object, name: str, *, with_buffer: bool = False) -> Operand:
    """The operand ``name`` among an op's named arguments. Kernels and formulas take it without its ``grad_into``."""
    if with_buffer:
        buffer, scale = BUFFER_NAMES[name]
        return read(args, name)._replace(grad_into=getattr(args, buffer), grad_scale=getattr(args, scale))
    text = getattr(args, _FORMAT_NAME[name], "")
    if not text:
        return Operand(getattr(args, name))
    parts: list[Any] = [getattr(args, key, None) for key in _PART_NAMES[name]]
    return Operand(getattr(args, name), formats.decode(text), *parts)


class SavedRows(NamedTuple):
    """An operand of a delayed weight gradient: ``values [R, C]``, or with a format as in ``fakes.column_form``."""

    values: Tensor
    scale: Tensor | None = None
    format: Format | None = None  # of the transpose, within a group


class Routes(NamedTuple):
    """A plan on one rank. -1 is no row, and no route."""

    counts: Tensor  # [e]
    offsets: Tensor  # [e]
    row_of_route: Tensor  # [T, K]
    route_of_row: Tensor  # [R]


ROUTES_SCHEMA = ", ".join(f"Tensor {name}" for name in Routes._fields)


class LoRA(NamedTuple):
    """Low-rank updates: ``w_in`` acts as ``w_in + scale * b_in @ a_in``, and ``w_out`` likewise.

    The factors are ``a_in [e, r, D]``, ``b_in [e, 2F, r]``, ``a_out [e, r, F]`` and ``b_out [e, D, r]``, in the tokens'
    dtype. Either pair may be None, and their ranks may differ.
    """

    a_in: Tensor | None
    b_in: Tensor | None
    a_out: Tensor | None
    b_out: Tensor | None
    scale: float = 1.0


NO_LORA = LoRA(None, None, None, None)
FACTORS = ("lora_a_in", "lora_b_in", "lora_a_out", "lora_b_out")  # as arguments of ops, and as parameters of modules


def factors_of(lora: LoRA) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    return lora.a_in, lora.b_in, lora.a_out, lora.b_out


class Layer(NamedTuple):
    """The expert layer on one rank. Its hidden rows take the format of ``x``."""

    x: Operand  # [T, D]
    topk_weights: Tensor  # [T, K]
    w_in: Operand  # [e, 2F, D]
    w_out: Operand  # [e, D, F]
    b_in: Tensor | None
    b_out: Tensor | None
    routes: Routes
    activation: str  # a name with its options, or a program
    grad_format: Format | None
    captured: Tensor | None = None  # [n, F] in fp32, which a program reads
    lora: LoRA = NO_LORA
    scale_tensor: Tensor | None = None  # [], which takes the place of lora.scale: a module's is in its state_dict
    delay: Tensor | None = None  # its autograd node computes the gradients of w_in and w_out, later in backward

    def lora_scale(self) -> Tensor | float:
        return self.lora.scale if self.scale_tensor is None else self.scale_tensor

    def has_lora(self) -> bool:
        return self.lora.a_in is not None or self.lora.a_out is not None

    def parts(self) -> tuple[tuple[Tensor | None, ...], tuple[object, ...]]:
        """The tensors and then the settings that ``LAYER_PARTS`` names. :func:`flatten_layer` takes much longer."""
        x, w_in, w_out = self.x, self.w_in, self.w_out
        plain = x.tensor, self.topk_weights, w_in.tensor, w_out.tensor, self.b_in, self.b_out, self.captured
        tensors = (*plain, self.scale_tensor, *factors_of(self.lora), *self.routes, x.data, x.scale)
        quantized = (*w_in.parts(), *w_out.parts()) if w_in.format or w_out.format else _NO_PARTS
        return (*tensors, *quantized), (x.format, w_in.format, w_out.format, self.activation)

    def differentiable(self) -> tuple[Tensor | None, ...]:
        """The tensors that :class:`Needs` is about, as many as ``moe_backward`` has results."""
        tensors = (self.x.tensor, self.topk_weights, self.w_in.tensor, self.w_out.tensor, self.b_in, self.b_out)
        if self.has_lora():
            return *tensors, self.captured, *factors_of(self.lora)
        return tensors if self.captured is None else (*tensors, self.captured)


LAYER_PARTS: tuple[str, ...] = ("x", "weights", "w_in", "w_out", "b_in", "b_out", "captured", "scale_tensor", *FACTORS)
LAYER_PARTS += (*Routes._fields, "x_data", "x_scale", *_PART_NAMES["w_in"], *_PART_NAMES["w_out"])
LAYER_PARTS += ("x_format", "w_in_format", "w_out_format", "activation")


def term_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a route's term of a token's sum. A term can pass fp16's range, though the weighted sum does not."""
    return torch.float32 if dtype == torch.float16 else dtype


# The first part is the released one, whose names exported programs store. An op's own arguments come between the two.
LAYER_SCHEMA = (
    "Tensor x, Tensor weights, Tensor w_in, Tensor w_out, Tensor? b_in, Tensor? b_out, "
    f"{ROUTES_SCHEMA}, str activation",
    f'{schema("x")}, {schema("w_in", weight=True)}, {schema("w_out", weight=True)}, str grad_format="", '
    f"Tensor? captured=None, {packing_schema('w_in')}, {packing_schema('w_out')}, "
    f"{_optional(FACTORS)}, float lora_scale=1.0, Tensor? scale_tensor=None, Tensor? delay=None, "
    f"{buffer_schema('w_in')}, {buffer_schema('w_out')}",
)


def flatten_layer(layer: Layer) -> tuple[tuple[object, ...], dict[str, object]]:
    """The two parts of ``LAYER_SCHEMA``."""
    x, w_in, w_out = layer.x, layer.w_in, layer.w_out
    tensors = (x.tensor, layer.topk_weights, w_in.tensor, w_out.tensor, layer.b_in, layer.b_out, *layer.routes)
    optional = {**flatten("x", x), **flatten("w_in", w_in), **flatten("w_out", w_out)}
    if layer.grad_format is not None:
        optional["grad_format"] = formats.encode(layer.grad_format)
    if layer.captured is not None:
        optional["captured"] = layer.captured
    if layer.has_lora():
        optional |= dict(zip((*FACTORS, "lora_scale"), layer.lora, strict=True))
    if layer.scale_tensor is not None:
        optional["scale_tensor"] = layer.scale_tensor
    if layer.delay is not None:
        optional["delay"] = layer.delay
    return (*tensors, layer.activation), optional


def read_layer(args: Arguments, *, with_buffers: bool = False) -> Layer:
    routes = Routes(args.counts, args.offsets, args.row_of_route, args.route_of_row)
    w_in, w_out = read(args, "w_in", with_buffer=with_buffers), read(args, "w_out", with_buffer=with_buffers)
    tensors = (read(args, "x"), args.weights, w_in, w_out, args.b_in, args.b_out)
    grad_format = formats.decode(args.grad_format) if args.grad_format else None
    lora = LoRA(args.lora_a_in, args.lora_b_in, args.lora_a_out, args.lora_b_out, args.lora_scale)
    return Layer(*tensors, routes, args.activation, grad_format, args.captured, lora, args.scale_tensor, args.delay)


class Needs(NamedTuple):
    """Which of a layer's gradients are wanted, in the order that ``moe_backward`` returns them."""

    x: bool
    topk_weights: bool
    w_in: bool
    w_out: bool
    b_in: bool
    b_out: bool
    captured: bool = False
    lora_a_in: bool = False
    lora_b_in: bool = False
    lora_a_out: bool = False
    lora_b_out: bool = False

    def weighted_hidden(self) -> bool:
        """Whether any of them takes the activation times the routing weights."""
        return self.w_out or self.lora_a_out or self.lora_b_out
