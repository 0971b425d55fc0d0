"""Where the whole layer does not fuse, its ends still do: ``dispatch`` and ``combine`` each move into their GEMMs."""

import math
import operator
from types import SimpleNamespace

import torch
from torch.fx import Node

from ep_ops.lowering.fusion import graph
from ep_ops.lowering.fusion.context import Context
from ep_ops.lowering.fusion.graph import OPS, add, arguments, is_op, name_of, value
from ep_ops.lowering.fusion.layer import combine_arguments, in_place_of_combine
from ep_ops.meta import operands
from ep_ops.meta.operands import Routes
from ep_ops.meta.program import Unfusable


def fuse_gather(context: Context, gather: Node) -> str | None:
    """Have each ``grouped_mm`` of the dispatched rows gather them itself."""
    routes = context.plan_of(gather)
    only_scales = all(is_op(user, OPS.grouped_mm) and arguments(user).rows_scale is gather for user in gather.users)
    if routes is None or only_scales or not value(gather).is_floating_point():
        return None  # FP8 bytes and scales go together with their tokens
    casts = [user for user in gather.users if graph.without_cast(user) is gather]
    graph.detach_sizes([gather, *casts], routes.route_of_row)
    gemms = [user for rows in (gather, *casts) for user in rows.users if user not in casts and not graph.is_idle(user)]
    for gemm in gemms:
        _check_gemm(gemm, routes, "takes the dispatched rows")
        if graph.without_cast(arguments(gemm).rows) is not gather:
            raise Unfusable("grouped_mm: it takes the dispatched rows as another operand")
    graph.check_movable(graph.between(gather, max(gemms, default=gather.next)), [])
    tokens = graph.unchanging(gather.args[0], gather)
    for gemm in sorted(gemms):
        args = arguments(gemm)
        x = graph.cast(gemm, tokens, value(args.rows).dtype)
        options = _formats(args)
        # A fused_moe with a callable has quantized the tokens first, and gathered their bytes and scales too.
        parts = {name: getattr(args, name) for name in ("rows_data", "rows_scale") if name in options}
        options |= {name: part.args[0] for name, part in parts.items()}
        with torch.set_grad_enabled(value(gemm).requires_grad):
            inputs = (x, args.weight, args.bias, *routes, args.out_dtype, args.backend)
            graph.replace(gemm, add(gemm, OPS.gather_mm.default, *inputs, **options), parts.values())
    graph.erase(gather)
    return f"into {len(gemms)} grouped_mm"


def fuse_combine(context: Context, last: Node) -> str | None:
    """Have the ``grouped_mm`` before a combine, or each one of a sum as with LoRA, combine its own result."""
    routes, combine, inner = context.plan_of(last), combine_arguments(last), list[Node]()
    if routes is None:
        return None

    def check(node: Node, reader: Node) -> None:
        graph.detach_sizes([node], routes.route_of_row)
        if others := [user for user in node.users if user is not reader and not graph.is_idle(user)]:
            raise Unfusable(f"{name_of(others[0])}: it also takes the result of {name_of(node)}, or writes to it")
        inner.append(node)
        terms = _terms(node)
        for term in terms:
            check(term, node)
        if not terms:
            _check_gemm(node, routes, "comes between grouped_mm and combine")

    check(combine.rows, last)
    gemms = [node for node in inner if is_op(node, OPS.grouped_mm)]
    graph.check_plain(combine.weights)
    inputs = [source for gemm in gemms for source in gemm.all_input_nodes]
    graph.check_movable([node for node in graph.between(min(gemms), last) if node not in inner], inputs)
    # The sums now come first, so they take the widest dtype on the way. In float16 they could overflow unscaled.
    dtype = value(combine.rows).dtype if inner == gemms else operands.term_dtype(graph.widest(*inner))

    def combined(node: Node) -> Node:
        if is_op(node, OPS.grouped_mm):
            args = arguments(node)
            inputs = (args.rows, args.weight, args.bias, *routes, dtype, combine.weights, args.backend)
            return add(last, OPS.combine_mm.default, *inputs, **_formats(args))
        if graph.without_cast(node) is not node:
            return combined(_terms(node)[0])
        return add(last, graph.function_of(node), *torch.fx.node.map_arg(node.args, combined))

    with torch.set_grad_enabled(value(last).requires_grad):
        total = graph.cast(last, combined(combine.rows), value(combine.rows).dtype)
        graph.replace(last, in_place_of_combine(last, total), inner)
    return f"into {len(gemms)} grouped_mm"


def _terms(node: Node) -> list[Node]:
    """The operands of a sum, a cast or a product with a finite number. A combine passes through those."""
    if (source := graph.without_cast(node)) is not node:
        return [source]
    tensors = [arg for arg in node.args if isinstance(arg, Node)]
    if node.op != "call_function" or node.kwargs or len(node.args) != 2 or not all(map(graph.has_tensor, tensors)):
        return []
    if node.target in (operator.add, torch.add) and len(set(tensors)) == 2:
        return tensors if all(graph.same_shape(value(each), value(node)) for each in tensors) else []
    finite = [arg for arg in node.args if isinstance(arg, (int, float)) and math.isfinite(arg)]
    return tensors if node.target in (operator.mul, torch.mul) and len(finite) == 1 else []


def _check_gemm(node: Node, routes: Routes, otherwise: str) -> None:
    if not is_op(node, OPS.grouped_mm):
        raise Unfusable(f"{name_of(node)}: it {otherwise}")
    if arguments(node).offsets is not routes.offsets:
        raise Unfusable("grouped_mm: its offsets are not the plan's")
    graph.check_plain(node, node.all_input_nodes)


def _formats(args: SimpleNamespace) -> dict[str, object]:
    """The arguments of a ``grouped_mm`` that describe its quantized operands."""
    options = operands.flatten("rows", operands.read(args, "rows"))
    options |= operands.flatten("weight", operands.read(args, "weight", with_buffer=True))
    return options | ({"grad_format": args.grad_format} if args.grad_format else {})
