"""Replaces ``gather``, ``grouped_mm``, pointwise code, ``grouped_mm`` and ``gather_sum`` by ``moe_forward``."""

import operator
from types import SimpleNamespace

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ep_ops.lowering.fusion import graph
from ep_ops.lowering.fusion.context import Context
from ep_ops.lowering.fusion.graph import OPS, add, arguments, is_op, name_of, value
from ep_ops.lowering.fusion.region import Region
from ep_ops.lowering.torch_private.compat import pytree
from ep_ops.lowering.walk import with_ancestors
from ep_ops.meta import formats, operands
from ep_ops.meta.exchange import Exchange
from ep_ops.meta.operands import Layer, Operand, Routes
from ep_ops.meta.program import Unfusable


def fuse_callable(context: Context, marker: Node) -> str:
    """Fuse a ``fused_moe`` with a callable activation, which its ``note_layer`` describes. Returns the program."""
    args = arguments(marker)
    marker.graph.erase_node(marker)
    layer = operands.read_layer(args, with_buffers=True)
    # If it does not fuse whole, its ends still may.
    context.plans.setdefault((args.row_of_route, args.route_of_row), layer.routes)
    context.tried.update([args.y, *args.y.all_input_nodes])
    graph.check_plain(args.pre, args.y, layer)
    region = Region(args.pre, args.hidden, int(value(args.w_out).shape[2]), context.floats_change)
    inner = _replaced(args.y, [*pytree.tree_leaves(layer), *region.captured], layer.routes)
    if layer.x.format is None:
        layer = layer._replace(x=Operand(graph.unchanging(args.x, args.y)))
    graph.replace(args.y, _fused(args.y, layer, region, not args.recompute, args.backend), inner)
    return region.text


def fuse_separate(context: Context, last: Node) -> str | None:
    """Fuse the layer that ends in a ``gather_sum``, or in a ``start_exchange`` that sums. Returns the program."""
    routes, combine = context.plan_of(last), combine_arguments(last)
    if routes is None or last in context.tried:  # the combine inside a fused_moe is not one that the user wrote
        return None
    out = graph.without_cast(combine.rows)
    if not is_op(out, OPS.grouped_mm):
        raise Unfusable(f"{name_of(out)}: it comes between the last grouped_mm and combine")
    if graph.widest(out, combine.rows) != value(out).dtype:
        raise Unfusable(f"{name_of(combine.rows)}: it asks for a sum in another dtype than the layer's")
    down = arguments(out)
    pre = _first_gemm(down.rows)
    up = arguments(pre)
    rows, dtype = graph.without_cast(up.rows), value(up.rows).dtype
    if not is_op(rows, OPS.gather) or context.plan_of(rows) is not routes:
        raise Unfusable(f"{name_of(rows)}: it comes between dispatch and the first grouped_mm")
    x = rows.args[0]
    if up.offsets is not routes.offsets or down.offsets is not routes.offsets:
        raise Unfusable("grouped_mm: its offsets are not the plan's")
    if not dtype == up.out_dtype == value(down.rows).dtype == down.out_dtype:
        raise Unfusable("grouped_mm: it does not keep the dtype of the tokens")
    if (up.rows_format, up.grad_format) != (down.rows_format, down.grad_format):
        raise Unfusable("grouped_mm: the two have different FP8 recipes")
    if len({up.backend, down.backend, combine.backend}) != 1:
        raise Unfusable("grouped_mm: the backend changes on the way")
    if not statically_known_true(value(down.weight).shape[2] == value(x).shape[1]):
        raise Unfusable("grouped_mm: the result is not as wide as the tokens")
    w_up, w_down = (operands.read(each, "weight", with_buffer=True) for each in (up, down))
    inputs = [x, combine.weights, *w_up, *w_down, up.bias, down.bias, *routes]
    graph.check_plain(pre, last, inputs)
    region = Region(pre, down.rows, int(value(down.weight).shape[1]), context.floats_change)
    inner = _replaced(last, [*inputs, *region.captured], routes)

    x = graph.cast(last, graph.unchanging(x, last), dtype)
    tokens, topk_weights = Operand(x), combine.weights
    if up.rows_format:
        quantized = add(last, OPS.quantize.default, x, up.rows_format, up.backend)
        data, scale = (add(last, operator.getitem, quantized, index) for index in (0, 1))
        tokens = Operand(x, formats.decode(up.rows_format), data, scale)
    if topk_weights is None:
        topk_weights = add(last, torch.ones_like, routes.row_of_route, dtype=torch.float32)
    w_in, w_out = _transposed(last, w_up), _transposed(last, w_down)
    grad_format = formats.decode(up.grad_format) if up.grad_format else None
    layer = Layer(tokens, topk_weights, w_in, w_out, up.bias, down.bias, routes, "", grad_format)
    y = graph.cast(last, _fused(last, layer, region, True, up.backend), value(combine.rows).dtype)
    graph.replace(last, in_place_of_combine(last, y), inner)
    return region.text


def _transposed(before: Node, weight: Operand) -> Operand:
    """``Operand.transposed``, as nodes."""
    parts = [
        None if part is None else add(before, torch.transpose, part, 1, 2)
        for part in (*weight.parts(), weight.grad_into)
    ]
    tensor = add(before, torch.transpose, weight.tensor, 1, 2)
    return Operand(tensor, weight.format and weight.format.transposed(), *parts, weight.grad_scale)  # type: ignore[arg-type, call-arg]


def combine_arguments(last: Node) -> SimpleNamespace:
    """The arguments of a ``gather_sum``, or those of a ``start_exchange`` that sums, under the same names."""
    args = arguments(last)
    if is_op(last, OPS.start_exchange):
        args.rows, args.weights = args.x, args.topk_weights
    return args


def in_place_of_combine(last: Node, y: Node) -> Node:
    """What replaces a combine, given its sums ``y`` on this rank: they themselves, or their return exchange."""
    if not is_op(last, OPS.start_exchange):
        return y
    args = arguments(last)
    return add(last, OPS.start_exchange.default, y, args.header, True, *operands.read_fields(Exchange, args))


def _first_gemm(hidden: Node) -> Node:
    """The one ``grouped_mm`` whose result ``hidden`` is made from."""

    def sources(node: Node) -> list[Node]:
        return node.all_input_nodes if graph.has_tensor(node) and not graph.is_ours(node) else []

    found = [node for node in with_ancestors([hidden], sources) if is_op(node, OPS.grouped_mm)]
    if len(found) != 1:
        raise Unfusable(f"grouped_mm: {len(found)} of them feed the last one, and the fused layer has one")
    return found[0]


def _replaced(last: Node, inputs: list[object], routes: Routes) -> list[Node]:
    """The nodes up to ``last`` that a fused op which reads ``inputs`` would replace. Raises unless that is safe."""
    staying = {each for each in inputs if isinstance(each, Node)}
    if is_op(last, OPS.start_exchange):  # the new return exchange reads all that this one does, but its rows
        staying |= set(last.all_input_nodes) - {arguments(last).x}
    inner = graph.made_from(last, lambda node: node not in staying and node.op.startswith("call"))
    graph.detach_sizes([node for node in inner if node is not last], routes.route_of_row)
    inner = [node for node in inner if node.users or node is last]
    for node in inner:
        for user in node.users if node is not last else ():
            if user not in inner and not graph.is_idle(user):
                raise Unfusable(f"{name_of(user)}: it also takes the result of {name_of(node)}, or writes to it")
    graph.check_movable([node for node in graph.between(inner[0], last) if node not in inner], inputs)
    return inner


def _fused(last: Node, layer: Layer, region: Region, keep_pre: bool, backend: str) -> Node:
    """Add a ``moe_forward`` before ``last``, and return the node of its result."""
    captured = region.captured_rows(last, layer.x.tensor)
    required, optional = operands.flatten_layer(layer._replace(activation=region.text, captured=captured))
    keep_pre = keep_pre and value(last).requires_grad
    with torch.set_grad_enabled(value(last).requires_grad):
        results = add(last, OPS.moe_forward.default, *required, keep_pre, backend, **optional)
        return add(last, operator.getitem, results, 0)
