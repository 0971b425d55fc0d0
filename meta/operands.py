"""What the GEMM ops work on, by name. An op's schema is flat, so each tuple here flattens to arguments and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_ops.meta import formats
from ep_ops.meta.formats import Format


class Operand(NamedTuple):
    """One side of a GEMM. All its parts describe the same logical shape.

    Attributes:
        tensor: gets the gradient. Given ``data``, its values are not multiplied; a frozen weight repeats ``data`` here.
        format: None multiplies ``tensor`` as it is. Given a format but no ``data``, the op quantizes it, so that a
            compiler cannot move that work, or its result, from backward into forward.
        data: the quantized bytes, with their ``scale``.
        backward_data: of a cached weight, the bytes of :meth:`for_backward`, with their ``backward_scale``.
    """

    tensor: Tensor
    format: Format | None = None
    data: Tensor | None = None
    scale: Tensor | None = None
    backward_data: Tensor | None = None
    backward_scale: Tensor | None = None

    def transposed(self) -> "Operand":
        """A view with the last two dimensions swapped."""
        if self.format is None:
            return Operand(self.tensor.mT)
        parts = (self.data, self.scale, self.backward_data, self.backward_scale)
        return Operand(self.tensor.mT, self.format.transposed(), *[None if p is None else p.mT for p in parts])

    def for_backward(self) -> "Operand":
        """A weight for the GEMM that sums over its other dimension. Its blocks turn with it, unless it is frozen."""
        if self.format is None or (self.data is not None and self.backward_data is None):
            return self
        return Operand(self.tensor, self.format.transposed(), self.backward_data, self.backward_scale)


_PARTS = ("data", "scale", "backward_data", "backward_scale")


def schema(name: str, *, weight: bool = False) -> str:
    """The optional arguments that quantize the operand ``name``."""
    parts = _PARTS if weight else ("data", "scale")
    return ", ".join([f'str {name}_format=""', *(f"Tensor? {name}_{part}=None" for part in parts)])


def flatten(name: str, operand: Operand) -> dict[str, Any]:
    """The arguments of :func:`schema` that ``operand`` needs."""
    if operand.format is None:
        return {}
    parts = {f"{name}_{part}": getattr(operand, part) for part in _PARTS if getattr(operand, part) is not None}
    return {f"{name}_format": formats.encode(operand.format), **parts}


def read(args: Any, name: str) -> Operand:
    """The operand ``name`` among an op's named arguments."""
    text = getattr(args, name + "_format", "")
    if not text:
        return Operand(getattr(args, name))
    return Operand(getattr(args, name), formats.decode(text), *(getattr(args, f"{name}_{p}", None) for p in _PARTS))


class Routes(NamedTuple):
    """A plan on one rank. -1 is no row, and no route."""

    counts: Tensor  # [e]
    offsets: Tensor  # [e]
    row_of_route: Tensor  # [T, K]
    route_of_row: Tensor  # [R]


ROUTES_SCHEMA = ", ".join(f"Tensor {name}" for name in Routes._fields)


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


def term_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a route's term of a token's sum. A term can pass fp16's range, though the weighted sum does not."""
    return torch.float32 if dtype == torch.float16 else dtype


# The first part is the released one, whose names exported programs store. An op's own arguments come between the two.
LAYER_SCHEMA = (
    "Tensor x, Tensor weights, Tensor w_in, Tensor w_out, Tensor? b_in, Tensor? b_out, "
    f"{ROUTES_SCHEMA}, str activation",
    f'{schema("x")}, {schema("w_in", weight=True)}, {schema("w_out", weight=True)}, str grad_format="", '
    "Tensor? captured=None",
)


def flatten_layer(layer: Layer) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The two parts of ``LAYER_SCHEMA``."""
    x, w_in, w_out = layer.x, layer.w_in, layer.w_out
    tensors = (x.tensor, layer.topk_weights, w_in.tensor, w_out.tensor, layer.b_in, layer.b_out, *layer.routes)
    optional = {} if x.format is None else {**flatten("x", x), **flatten("w_in", w_in), **flatten("w_out", w_out)}
    if layer.grad_format is not None:
        optional["grad_format"] = formats.encode(layer.grad_format)
    if layer.captured is not None:
        optional["captured"] = layer.captured
    return (*tensors, layer.activation), optional


def read_layer(args: Any) -> Layer:
    routes = Routes(args.counts, args.offsets, args.row_of_route, args.route_of_row)
    tensors = (read(args, "x"), args.weights, read(args, "w_in"), read(args, "w_out"), args.b_in, args.b_out)
    grad_format = formats.decode(args.grad_format) if args.grad_format else None
    return Layer(*tensors, routes, args.activation, grad_format, args.captured)


class Needs(NamedTuple):
    """Which of a layer's gradients are wanted, in the order that ``moe_backward`` returns them."""

    x: bool
    topk_weights: bool
    w_in: bool
    w_out: bool
    b_in: bool
    b_out: bool
    captured: bool = False
