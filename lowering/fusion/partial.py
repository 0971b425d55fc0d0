"""Where the whole layer does not fuse, its ends still do: ``dispatch`` and ``combine`` each move into their GEMMs."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from ep_ops.lowering.fusion import graph
from ep_ops.lowering.fusion.graph import OPS, add, arguments, is_op, name_of, value
from ep_ops.lowering.fusion.layer import combine_arguments, sent_back
from ep_ops.meta import operands
from ep_ops.meta.operands import Routes
from ep_ops.meta.program import Unfusable


def fuse_gather(gather: Node, routes: Routes) -> str:
    """Each ``grouped_mm`` of the gathered rows gathers them itself."""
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
        parts = {name: options[name] for name in ("rows_data", "rows_scale") if name in options}
        options |= {name: part.args[0] for name, part in parts.items()}  # a callable's layer has gathered those too
        with torch.set_grad_enabled(value(gemm).requires_grad):
            inputs = (x, args.weight, args.bias, *routes, args.out_dtype, args.backend)
            gemm.replace_all_uses_with(add(gemm, OPS.gather_mm.default, *inputs, **options))
        for node in (gemm, *parts.values()):
            graph.erase(node)
    graph.erase(gather)
    return f"into {len(gemms)} grouped_mm"


def fuse_combine(last: Node, routes: Routes) -> str:
    """Each ``grouped_mm`` of a sum, as LoRA has, combines its own result."""
    combine, inner = combine_arguments(last), list[Node]()

    def check(node: Any, reader: Node) -> None:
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
    if not graph.is_plain(combine.weights):
        raise Unfusable("it is called under a torch.func transform")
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
        return add(
            last, graph.function_of(node), *(combined(arg) if isinstance(arg, Node) else arg for arg in node.args)
        )

    with torch.set_grad_enabled(value(last).requires_grad):
        total = graph.cast(last, combined(combine.rows), value(combine.rows).dtype)
        last.replace_all_uses_with(sent_back(last, total))
    for node in sorted([last, *inner], reverse=True):
        graph.erase(node)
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
    if not graph.is_plain(node, node.all_input_nodes):
        raise Unfusable("it is called under a torch.func transform")


def _formats(args: Any) -> dict[str, Any]:
    """The optional arguments of a ``grouped_mm``."""
    options = operands.flatten("rows", operands.read(args, "rows"))
    options |= operands.flatten("weight", operands.read(args, "weight"))
    return options | ({"grad_format": args.grad_format} if args.grad_format else {})
