"""The expert layer on one rank: one op forward, and one backward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_ops._ops import gemm
from ep_ops._ops.library import Gradients, Saved, define, differentiate, run_now, skips_dispatcher
from ep_ops._ops.unfused import project_in, project_out
from ep_ops.lowering.padding import fill_padding
from ep_ops.lowering.reference.activation import activate
from ep_ops.lowering.reference.rows import widen
from ep_ops.lowering.registry import Call
from ep_ops.lowering.steps import row_major
from ep_ops.lowering.torch_private import compat
from ep_ops.lowering.torch_private.versions import version
from ep_ops.meta import fakes, formats, operands
from ep_ops.meta.operands import FACTORS, LAYER_SCHEMA, Arguments, Layer, Needs, Operand, Routes, SavedRows
from ep_ops.meta.rules import Rule


def _forward_call(layer: Layer, keep_pre: bool, backend: str) -> Call:
    x, w_in, w_out = layer.x.format, layer.w_in.format, layer.w_out.format
    sides = ((x, w_in), (x, w_out)) if x and w_in and w_out else ()
    return Call((layer, keep_pre), backend, sides, layer.activation, gemm.packed_of(layer.x, layer.w_in, layer.w_out))


def _bind_rows(args: Arguments) -> Call:
    # The dtype in which moe_backward holds these rows on the same backend, so that both give the same bits.
    on_triton = args.backend == "triton" or (args.backend == "auto" and args.dy.device.type != "cpu")
    return _bind_backward(args, args.dy.dtype if on_triton else torch.promote_types(args.dy.dtype, torch.float32))


def _bind_backward(args: Arguments, rows_dtype: torch.dtype | None = None) -> Call:
    """The kernel of ``moe_backward_rows`` takes ``rows_dtype`` where that of ``moe_backward`` takes ``transposed``."""
    layer = operands.read_layer(args)
    x, grad = layer.x.format, layer.grad_format
    w_in, w_out = layer.w_in.for_backward().format, layer.w_out.for_backward().format
    sides = ((grad, w_out.transposed()), (grad, w_in.transposed()), (grad, x)) if x and grad and w_in and w_out else ()
    bound = (layer, args.dy, args.pre, Needs(*args.needs), rows_dtype or args.transposed)
    return Call(bound, args.backend, sides, layer.activation, gemm.packed_of(layer.x, layer.w_in, layer.w_out))


def _bind_weight(args: Arguments, *settings: object) -> Call:
    tokens, routes = operands.read(args, "tokens"), operands.read_fields(Routes, args)
    rows = SavedRows(args.rows, args.rows_scale, formats.decode(args.rows_format) if args.rows_format else None)
    sides = ((tokens.format, rows.format),) if tokens.format and rows.format else ()
    return Call((tokens, rows, routes, *settings), args.backend, sides)


moe_forward = define(
    "moe_forward({}, bool keep_pre, str backend, {}) -> (Tensor, Tensor)".format(*LAYER_SCHEMA),
    fakes.moe_forward,
    lambda args: _forward_call(operands.read_layer(args), args.keep_pre, args.backend),
)
_FORWARD_RULE = Rule("moe_forward", operands.LAYER_PARTS)
_BACKWARD = "(Tensor dy, Tensor? pre, {}, bool[] needs, bool[] transposed, str backend, {})".format(*LAYER_SCHEMA)
# Exported programs store an op's number of results, so a layer with more gradients takes another overload.
_BACKWARDS = {
    results: define(f"{name}{_BACKWARD} -> ({', '.join(['Tensor'] * results)})", fakes.moe_backward, _bind_backward)
    for name, results in (("moe_backward", 6), ("moe_backward.captured", 7), ("moe_backward.lora", 11))
}
moe_backward = _BACKWARDS[6]
# moe_backward in two steps: all but the gradients of w_in and w_out, and then either of those.
moe_backward_rows = define(
    f"moe_backward_rows{_BACKWARD} -> ({', '.join(['Tensor'] * (len(Needs._fields) + 4))})",
    fakes.moe_backward_rows,
    _bind_rows,
)
_WEIGHT = (
    f"(Tensor tokens, Tensor rows, {operands.ROUTES_SCHEMA}, {{}}, str backend, {operands.schema('tokens')}, "
    'str rows_format="", Tensor? rows_scale=None)'
)
moe_backward_weight = define(
    f"moe_backward_weight{_WEIGHT.format('ScalarType out_dtype, bool rows_first, bool transposed')} -> Tensor",
    fakes.moe_backward_weight,
    lambda args: _bind_weight(args, args.out_dtype, args.rows_first, args.transposed),
)
add_weight_gradient = define(
    f"add_weight_gradient{_WEIGHT.format('Tensor(a!) out, float scale, bool rows_first')} -> ()",
    lambda *_: None,
    lambda args: _bind_weight(args, args.out, args.scale, args.rows_first),
)

_TRAINED = ("x", "weights", "w_in", "w_out", "b_in", "b_out", "captured", *FACTORS)  # in the order of Needs
_OPERANDS = ("x", "w_in", "w_out")
_SETTINGS = ("activation", "backend", "x_format", "grad_format", "lora_scale", "scale_tensor")
_ALWAYS_SAVED = ("weights", "b_in", "b_out", "captured", *FACTORS, *Routes._fields, *_SETTINGS)


def fused(layer: Layer, keep_pre: bool, backend: str) -> tuple[Tensor, Tensor]:
    if not keep_pre:
        parts, settings = layer.parts()
        if skips_dispatcher(tensors := tuple([part for part in parts if part is not None])):
            y, pre = run_now(_FORWARD_RULE, parts + settings, tensors, _forward_call(layer, keep_pre, backend))
            return y, pre
    required, optional = operands.flatten_layer(layer)
    y, pre = moe_forward(*required, keep_pre, backend, **optional)
    return y, pre


def fused_backward(
    layer: Layer, dy: Tensor, pre: Tensor | None, needs: list[bool], transposed: list[bool], backend: str
) -> list[Tensor]:
    required, optional = operands.flatten_layer(layer)
    results = len(layer.differentiable())
    return list(_BACKWARDS[results](dy, pre, *required, needs[:results], transposed, backend, **optional))


class DelayedGradient(NamedTuple):
    """The operands of the GEMM that gives the gradient of w_in or of w_out."""

    name: str
    tokens: Operand
    rows: SavedRows
    routes: Routes
    dtype: torch.dtype
    transposed: bool
    backend: str
    buffer: tuple[Tensor, float] | None  # as in ``Saved.buffers``

    def compute(self, offsets: Tensor) -> Tensor | None:
        """``offsets`` has the layer's values. The GEMM reads it, so a compiler cannot run that before it exists."""
        rows, rows_first = self.rows, self.name == "w_in"
        inputs = self.tokens.tensor, rows.values, *self.routes._replace(offsets=offsets)
        optional = operands.flatten("tokens", self.tokens)
        if rows.format is not None:
            optional |= {"rows_format": formats.encode(rows.format), "rows_scale": rows.scale}
        if self.buffer is None:
            return moe_backward_weight(*inputs, self.dtype, rows_first, self.transposed, self.backend, **optional)
        # Not a transposed view: if the buffer is a slice of another, torch 2.11 writes that at a wrong offset.
        return add_weight_gradient(*inputs, *self.buffer, rows_first, self.backend, **optional)


def split_backward(
    layer: Layer,
    dy: Tensor,
    pre: Tensor | None,
    needs: list[bool],
    transposed: list[bool],
    backend: str,
    buffers: dict[str, tuple[Tensor, float]],
) -> tuple[list[Tensor], list[DelayedGradient]]:
    """:func:`fused_backward`, but the entries of w_in and w_out are empty, and can be computed later."""
    wanted, results = Needs(*needs), len(layer.differentiable())
    if not (wanted.w_in or wanted.w_out):
        return fused_backward(layer, dy, pre, needs, transposed, backend), []
    (required, optional), dy = operands.flatten_layer(layer), row_major(dy)  # both steps read dy
    *grads, d_pre, d_pre_scale, hidden, hidden_scale = moe_backward_rows(
        dy, pre, *required, needs[:results], transposed, backend, **optional
    )
    sides = (
        ("w_out", Operand(dy, layer.grad_format), SavedRows(hidden, hidden_scale, layer.x.format), transposed[1]),
        ("w_in", layer.x, SavedRows(d_pre, d_pre_scale, layer.grad_format), transposed[0]),
    )
    return grads[:results], [
        DelayedGradient(
            name, tokens, rows, layer.routes, getattr(layer, name).tensor.dtype, flip, backend, buffers.get(name)
        )
        for name, tokens, rows, flip in sides
        if getattr(wanted, name)
    ]


def _decomposed(args: Arguments) -> tuple[Tensor, Tensor]:
    """``moe_forward`` as the separate ops, which have tangents, and gradients of any order."""
    layer = operands.read_layer(args)
    pre = project_in(layer, args.backend)
    hidden = activate(fill_padding(widen(pre), layer.routes.route_of_row >= 0), layer.activation, layer.captured)
    y = project_out(layer, hidden, args.backend)
    return y, pre.detach() if args.keep_pre else args.x.new_empty(0)


def _save(args: Arguments, result: tuple[Tensor, Tensor]) -> dict[str, object]:
    saved: dict[str, object] = {"pre": result[1] if args.keep_pre else None}
    for name in _OPERANDS:
        operand = operands.read(args, name)
        if operand.backward_data is not None and (args.keep_pre or name == "w_out"):  # only recomputing reads these
            operand = operand._replace(data=None, scale=None)
        saved |= gemm.save_operand(name, operand)
    saved |= {name: getattr(args, name) for name in _ALWAYS_SAVED}
    # After a graph break, the tensor's node is that of a compiled graph, and then nothing is delayed.
    node = None if args.delay is None else args.delay.grad_fn
    saved |= {"delay": None, "delay_node": node if "delayed" in getattr(node, "values", ()) else None, "left": []}
    return saved | {"transposed": [gemm.is_transposed(args.w_in), gemm.is_transposed(args.w_out)]}


class _Left(NamedTuple):
    """What a pass has computed or prepared, but did not want. A pipeline's pass for the weights then takes it."""

    read: list[Tensor]  # dy, and the tokens
    versions: list[int]
    grads: Gradients
    delayed: list[DelayedGradient]

    def serves(self, dy: Tensor, needs: set[str]) -> bool:
        has_all = needs - {"delay"} <= {*self.grads, *(each.name for each in self.delayed)}
        return has_all and dy is self.read[0] and list(map(version, self.read)) == self.versions


def _backward(saved: Saved, dy: Tensor | None) -> Gradients:
    node, needs, left = saved.delay_node, saved.needs, saved.left.pop() if saved.left else None
    if node is not None:
        node.values["delayed"].clear()  # of an earlier pass that failed halfway
    if dy is None:
        return {}
    if saved.x_format:
        gemm.check_quantized_backward(saved.grad_format)
    if torch.is_grad_enabled():
        return _differentiable_backward(saved, dy)
    _, _, grads, delayed = left if left is not None and left.serves(dy, needs) else _first_step(saved, dy)
    grads = {name: grad for name, grad in grads.items() if name in needs}
    delayed = [each for each in delayed if each.name in needs]
    if node is None or not delayed:
        return grads | {each.name: each.compute(each.routes.offsets) for each in delayed}
    node.values["delayed"].extend(delayed)
    return grads | {"delay": dy.new_empty(0, dtype=torch.float32)}


def _first_step(saved: Saved, dy: Tensor) -> _Left:
    """The gradients, but for those of the weights that are better computed later, or in a buffer."""
    for name in _OPERANDS:
        gemm.restore_operand(saved, name)
    # A pipeline first asks for the inputs' gradients, and keeps the graph. The parameters' have most of that work too.
    for_later = saved.trained - saved.needs - {"x", "weights", "delay"}
    if not for_later or compat.in_joint_graph(dy) or not compat.keeps_graph():
        for_later = set()
    layer, names = operands.read_layer(saved), saved.needs | for_later
    arguments = layer, dy, saved.pre, [name in names for name in _TRAINED], saved.transposed, saved.backend
    if for_later or saved.buffers or saved.delay_node is not None:
        results, delayed = split_backward(*arguments, saved.buffers)
        names -= {"w_in", "w_out"}
    else:
        results, delayed = fused_backward(*arguments), []
    read = [dy, layer.x.tensor]
    grads: Gradients = {name: grad for name, grad in zip(_TRAINED, results, strict=False) if name in names}
    step = _Left(read, list(map(version, read)), grads, delayed)
    if for_later:
        saved.left.append(step._replace(grads={name: grads[name] for name in for_later & names}))
    return step


def _differentiable_backward(saved: Saved, dy: Tensor) -> Gradients:
    """Under ``create_graph=True``, go through the separate ops, whose gradients have gradients."""
    for name in _OPERANDS:
        gemm.restore_operand(saved, name)
    # Fresh views, so that an input computed from another (routing weights from x) gets only its own gradient.
    inputs = {name: getattr(saved, name).view_as(getattr(saved, name)) for name in _TRAINED if name in saved.needs}
    vars(saved).update(inputs, keep_pre=False)
    y, _ = _decomposed(saved)
    grads = torch.autograd.grad(y, list(inputs.values()), dy, create_graph=True, materialize_grads=True)
    return dict(zip(inputs, grads, strict=True))


def _no_gradient(*_: object) -> Gradients:  # with no formula at all, torch would give zeros and a warning
    raise RuntimeError("A traced backward pass of fused_moe has no gradient. Trace it with create_graph=True.")


differentiate(
    moe_forward, _save, _backward, leading=1, in_forward=lambda args: args._replace(delay=None), decomposed=_decomposed
)
for _op in _BACKWARDS.values():
    differentiate(_op, lambda *_: {}, _no_gradient, linear_in=[{"dy"}])
differentiate(moe_backward_rows, lambda *_: {}, _no_gradient)
differentiate(moe_backward_weight, lambda *_: {}, _no_gradient)


def _flops(args: Arguments, first: int, second: int, factors: Sequence[int]) -> int:
    """Of that many GEMMs by each weight and by each of LoRA's factors, over the real rows."""
    weights = zip((first, second, *factors), (args.w_in, args.w_out, *(getattr(args, n) for n in FACTORS)), strict=True)
    return 2 * gemm.real_rows(args) * sum(n * w.shape[1] * w.shape[2] for n, w in weights if w is not None)


def _backward_flops(args: Arguments, weights: bool = True) -> int:
    n, again = Needs(*args.needs), args.pre is None
    a_in, b_in = n.x + n.lora_a_in + (n.lora_b_in or again), (n.x or n.lora_a_in) + n.lora_b_in + again
    factors = (a_in, b_in, 1 + n.lora_a_out + n.lora_b_out, 1 + n.lora_b_out)
    return _flops(args, n.x + (weights and n.w_in) + again, 1 + (weights and n.w_out), factors)


gemm.count_flops(moe_forward, lambda args: _flops(args, 1, 1, (1, 1, 1, 1)))
gemm.count_flops(moe_backward, _backward_flops)
gemm.count_flops(moe_backward_rows, lambda args: _backward_flops(args, weights=False))
for _op in (moe_backward_weight, add_weight_gradient):
    gemm.count_flops(_op, lambda args: 2 * gemm.real_rows(args) * args.tokens.shape[1] * args.rows.shape[1])
