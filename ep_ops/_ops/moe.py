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


def _bind_weight(args: Arguments) -> Call:
    tokens, routes = operands.read(args, "tokens"), operands.read_fields(Routes, args)
    rows = SavedRows(args.rows, args.rows_scale, formats.decode(args.rows_format) if args.rows_format else None)
    sides = ((tokens.format, rows.format),) if tokens.format and rows.format else ()
    return Call((tokens, rows, routes, args.out_dtype, args.rows_first, args.transposed), args.backend, sides)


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
moe_backward_weight = define(
    f"moe_backward_weight(Tensor tokens, Tensor rows, {operands.ROUTES_SCHEMA}, ScalarType out_dtype, bool rows_first, "
    f'bool transposed, str backend, {operands.schema("tokens")}, str rows_format="", '
    "Tensor? rows_scale=None) -> Tensor",
    fakes.moe_backward_weight,
    _bind_weight,
)

_TRAINED = ("x", "weights", "w_in", "w_out", "b_in", "b_out", "captured", *FACTORS)  # in the order of Needs
_OPERANDS = ("x", "w_in", "w_out")
_SETTINGS = ("activation", "backend", "x_format", "grad_format", "lora_scale", "scale_tensor")
_ALWAYS_SAVED = ("weights", "b_in", "b_out", "captured", *FACTORS, *Routes._fields, *_SETTINGS)


def fused(layer: Layer, keep_pre: bool, backend: str) -> tuple[Tensor, Tensor]:
    if not keep_pre and not torch.compiler.is_compiling():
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


class DelayedGradients(NamedTuple):
    """The operands of the GEMMs that give the gradients of w_in and w_out."""

    layer: Layer
    dy: Tensor
    d_pre: SavedRows | None  # None if w_in needs no gradient
    hidden: SavedRows | None  # likewise for w_out
    transposed: list[bool]
    backend: str

    def compute(self, offsets: Tensor) -> Gradients:
        """``offsets`` has the layer's values. The GEMMs read it, so a compiler cannot run them before it exists."""
        layer, (in_transposed, out_transposed) = self.layer, self.transposed
        routes, found = layer.routes._replace(offsets=offsets), Gradients()

        def product(tokens: Operand, rows: SavedRows, weight: Operand, rows_first: bool, transposed: bool) -> Tensor:
            optional = operands.flatten("tokens", tokens)
            if rows.format is not None:
                optional |= {"rows_format": formats.encode(rows.format), "rows_scale": rows.scale}
            settings = (weight.tensor.dtype, rows_first, transposed, self.backend)
            return moe_backward_weight(tokens.tensor, rows.values, *routes, *settings, **optional)

        if self.hidden is not None:
            dy = Operand(self.dy, layer.grad_format)
            found["w_out"] = product(dy, self.hidden, layer.w_out, rows_first=False, transposed=out_transposed)
        if self.d_pre is not None:
            found["w_in"] = product(layer.x, self.d_pre, layer.w_in, rows_first=True, transposed=in_transposed)
        return found


def split_backward(
    layer: Layer, dy: Tensor, pre: Tensor | None, needs: list[bool], transposed: list[bool], backend: str
) -> tuple[list[Tensor], DelayedGradients]:
    """:func:`fused_backward`, but the entries of w_in and w_out are empty, and can be computed later."""
    wanted, results = Needs(*needs), len(layer.differentiable())
    if not (wanted.w_in or wanted.w_out):
        grads = fused_backward(layer, dy, pre, needs, transposed, backend)
        return grads, DelayedGradients(layer, dy, None, None, transposed, backend)
    (required, optional), dy = operands.flatten_layer(layer), row_major(dy)  # both steps read dy
    *grads, d_pre, d_pre_scale, hidden, hidden_scale = moe_backward_rows(
        dy, pre, *required, needs[:results], transposed, backend, **optional
    )
    of_w_in = SavedRows(d_pre, d_pre_scale, layer.grad_format) if wanted.w_in else None
    of_w_out = SavedRows(hidden, hidden_scale, layer.x.format) if wanted.w_out else None
    return grads[:results], DelayedGradients(layer, dy, of_w_in, of_w_out, transposed, backend)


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
    saved |= {"delay": None, "delay_node": node if "delayed" in getattr(node, "values", ()) else None}
    return saved | {"transposed": [gemm.is_transposed(args.w_in), gemm.is_transposed(args.w_out)]}


def _backward(saved: Saved, dy: Tensor | None) -> Gradients:
    node = saved.delay_node
    if node is not None:
        node.values["delayed"].clear()  # of an earlier pass that failed halfway
    if dy is None:
        return {}
    if saved.x_format:
        gemm.check_quantized_backward(saved.grad_format)
    for name in _OPERANDS:
        gemm.restore_operand(saved, name)
    if torch.is_grad_enabled():
        return _differentiable_backward(saved, dy)
    layer, needs = operands.read_layer(saved), [name in saved.needs for name in _TRAINED]
    if node is None:
        grads = fused_backward(layer, dy, saved.pre, needs, saved.transposed, saved.backend)
        return dict(zip(_TRAINED, grads, strict=False))
    if not compat.will_run(node):  # this pass wants neither weight's gradient
        needs = list(Needs(*needs)._replace(w_in=False, w_out=False))
    grads, delayed = split_backward(layer, dy, saved.pre, needs, saved.transposed, saved.backend)
    if delayed.d_pre is not None or delayed.hidden is not None:
        node.values["delayed"].append(delayed)
    later = {"w_in": None, "w_out": None, "delay": dy.new_empty(0, dtype=torch.float32)}
    return dict(zip(_TRAINED, grads, strict=False)) | later


def _differentiable_backward(saved: Saved, dy: Tensor) -> Gradients:
    """Under ``create_graph=True``, go through the separate ops, whose gradients have gradients."""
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
gemm.count_flops(moe_backward_weight, lambda args: 2 * gemm.real_rows(args) * args.tokens.shape[1] * args.rows.shape[1])
