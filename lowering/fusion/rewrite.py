"""Applies the rewrites to a graph and to those inside it, and tells ``explain`` what came of each."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ep_ops.lowering import select
from ep_ops.lowering.fusion import layer, partial
from ep_ops.lowering.fusion.graph import OPS, arguments, is_op, is_written, value
from ep_ops.meta.operands import Routes
from ep_ops.meta.program import Unfusable


def rewrite(root: GraphModule, *, floats_change: bool) -> None:
    """``floats_change`` makes an activation's symbolic floats captured values, and not constants with a guard."""
    for module in root.modules():  # a checkpointed region is a submodule
        if isinstance(module, GraphModule) and _rewrite(module.graph, floats_change):
            module.recompile()


def _rewrite(graph: Graph, floats_change: bool) -> bool:
    notes = [node for node in graph.nodes if is_op(node, OPS.note_plan) or is_op(node, OPS.note_layer)]
    layers = [arguments(note) for note in notes if is_op(note, OPS.note_layer)]
    plans: dict[tuple[Any, ...], Routes] = {}  # by row_of_route and route_of_row
    by_hand: dict[tuple[Any, ...], Routes] = {}  # those of the separate ops
    for note in notes:
        routes = Routes(*(getattr(arguments(note), name) for name in Routes._fields))
        plans[routes[2:]] = routes
        if is_op(note, OPS.note_plan):
            by_hand[routes[2:]] = routes
        graph.erase_node(note)
    for key, routes in by_hand.items():
        if obstacle := _obstacle(graph, routes):
            select.announce_fusion("separate ops", "unfused", obstacle)
            del plans[key]

    def planned(*ops: Any) -> list[tuple[Node, Routes]]:
        found = [node for node in graph.nodes if any(is_op(node, op) for op in ops)]
        keys = [(arguments(node).row_of_route, arguments(node).route_of_row) for node in found]
        return [(node, plans[key]) for node, key in zip(found, keys, strict=True) if key in plans]

    noted = {node for args in layers for node in (args.y, *args.y.all_input_nodes)}
    for args in reversed(layers):  # from the last, whose tokens may be the result of the one before
        _report("activation", layer.fuse_callable, args, floats_change)
    for last, routes in planned(OPS.gather_sum, OPS.start_exchange):
        if last in noted or not _report("separate ops", layer.fuse_separate, last, routes, floats_change):
            _report("combine", partial.fuse_combine, last, routes)
    for gather, routes in planned(OPS.gather):
        if value(gather).is_floating_point() and not _is_a_scale(gather):
            _report("dispatch", partial.fuse_gather, gather, routes)
    return bool(notes)


def _obstacle(graph: Graph, routes: Routes) -> str | None:
    """Why none of the separate ops on a plan may be fused."""
    if is_written(routes, graph.nodes):
        return "a tensor of the plan is written to"
    # The fused backward pass applies the routing weights to the other operand of each GEMM, and sums in another order.
    # Only float16 is so narrow that a value could then overflow, or vanish, where the written code's does not.
    for node in graph.nodes:
        gathers = is_op(node, OPS.gather) and arguments(node).route_of_row is routes.route_of_row
        multiplies = is_op(node, OPS.grouped_mm) and arguments(node).offsets is routes.offsets
        if (gathers or multiplies) and value(node).requires_grad and value(node.args[0]).dtype == torch.float16:
            return "in float16, the fused backward pass has another range than these ops"
    return None


def _is_a_scale(gather: Node) -> bool:
    """Or has nothing left that reads it."""
    return all(is_op(user, OPS.grouped_mm) and arguments(user).rows_scale is gather for user in gather.users)


def _report(what: str, fuse: Callable[..., str], *args: object) -> bool:
    try:
        select.announce_fusion(what, "fused", fuse(*args))
    except Unfusable as obstacle:
        select.announce_fusion(what, "unfused", str(obstacle))
        return False
    return True
