"""Applies the rewrites to a graph and to those inside it, and tells ``explain`` what came of each."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node

from ep_ops.lowering import select
from ep_ops.lowering.fusion import layer, partial
from ep_ops.lowering.fusion.graph import OPS, arguments, is_op, value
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
    for note in notes:
        routes = Routes(*(getattr(arguments(note), name) for name in Routes._fields))
        plans[routes[2:]] = routes
        graph.erase_node(note)

    def planned(place: int, *ops: Any) -> list[tuple[Node, Routes]]:
        found = [node for node in graph.nodes if any(is_op(node, op) for op in ops)]
        return [(node, plans[key]) for node in found if (key := tuple(node.args[place : place + 2])) in plans]

    noted = {node for args in layers for node in (args.y, *args.y.all_input_nodes)}
    for args in reversed(layers):  # from the last, whose tokens may be the result of the one before
        _report("activation", layer.fuse_callable, args, floats_change)
    for last, routes in planned(2, OPS.gather_sum, OPS.start_combine):
        if last in noted or not _report("separate ops", layer.fuse_separate, last, routes, floats_change):
            _report("combine", partial.fuse_combine, last, routes)
    for gather, routes in planned(1, OPS.gather):
        if value(gather).is_floating_point() and not _is_a_scale(gather):
            _report("dispatch", partial.fuse_gather, gather, routes)
    return bool(notes)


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
