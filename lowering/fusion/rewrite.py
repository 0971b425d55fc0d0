"""Applies the table of patterns to a graph and to the graphs inside it, and tells ``explain`` what came of each."""

from torch.fx import Graph, GraphModule

from ep_ops.lowering import select
from ep_ops.lowering.fusion.context import Context
from ep_ops.lowering.fusion.patterns import PATTERNS, Pattern
from ep_ops.meta.program import Unfusable


def rewrite(root: GraphModule, recompiled: bool) -> None:
    """``recompiled`` says that Dynamo has compiled this frame before."""
    for module in root.modules():  # a checkpointed region is a submodule
        if isinstance(module, GraphModule):
            # At the first compile, a float is symbolic only because of dynamic=True. Later, it is because it changed.
            context = Context(floats_change=recompiled)
            for pattern in PATTERNS:
                _apply(pattern, context, module.graph)
            module.recompile()


def _apply(pattern: Pattern, context: Context, graph: Graph) -> None:
    for node in graph.nodes:  # this skips the nodes that are erased on the way
        if node.op.startswith("call") and node.target in pattern.anchors and pattern.matches(context, node):
            try:
                if (result := pattern.replace(context, node)) is not None:
                    select.announce_fusion(pattern.name, "fused", result)
            except Unfusable as obstacle:
                select.announce_fusion(pattern.name, "unfused", str(obstacle))
