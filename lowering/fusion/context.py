"""What the patterns know of a graph beside its nodes: above all, which of its tensors make up a plan."""

import dataclasses

import torch
from torch.fx import Graph, Node

from ep_ops.lowering.fusion.graph import OPS, arguments, is_op, is_written, value
from ep_ops.meta.operands import Routes, read_fields
from ep_ops.meta.program import Unfusable


@dataclasses.dataclass
class Context:
    """The state of one graph's rewriting. A ``Routes`` here holds the graph's nodes in place of tensors."""

    root: Graph  # the outermost graph, which may hold this one
    floats_change: bool  # whether an activation's symbolic floats become captured values, and not guarded constants
    # By row_of_route and route_of_row. None stands for a plan whose ops must stay as they are.
    plans: dict[tuple[object, object], Routes | None] = dataclasses.field(default_factory=dict)
    tried: set[Node] = dataclasses.field(default_factory=set)  # the last ops of layers that a pattern has tried whole

    def plan_of(self, node: Node) -> Routes | None:
        """The plan by which an op such as ``gather`` moves rows. None if that plan's ops may not be fused."""
        args = arguments(node)
        return self.plans.get((args.row_of_route, args.route_of_row))


def learn_plan(context: Context, marker: Node) -> None:
    """Take a ``note_plan`` out of the graph and into ``context``. Raises if no op on that plan may be fused."""
    graph, routes = marker.graph, read_fields(Routes, arguments(marker))
    graph.erase_node(marker)
    if (key := (routes.row_of_route, routes.route_of_row)) not in context.plans:
        obstacle = _obstacle(graph, routes)
        context.plans[key] = None if obstacle else routes
        if obstacle:
            raise Unfusable(obstacle)


def _obstacle(graph: Graph, routes: Routes) -> str | None:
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
