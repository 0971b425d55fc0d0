"""The table of graph patterns. Each row is tried on the whole graph before the next, so the order matters."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Target

from ep_ops.lowering import select
from ep_ops.lowering.fusion import context, layer, partial, weights
from ep_ops.lowering.fusion.context import Context
from ep_ops.lowering.fusion.graph import OPS
from ep_ops.meta.program import Unfusable


class Pattern(NamedTuple):
    """One rewrite.

    Attributes:
        name: what ``explain`` calls it.
        anchors: the targets of the nodes at which it is tried: ops, torch's functions, or the names of tensor methods.
        replace: rewrites the graph at such a node, and returns what ``explain`` says of that. It returns None if there
            is nothing to say, as of a node that is no candidate. Or it raises ``Unfusable`` with the reason, and must
            then leave a graph that computes what it did before.
    """

    name: str
    anchors: tuple[Target, ...]
    replace: Callable[[Context, Node], str | None]


_COMBINES = (OPS.gather_sum.default, OPS.start_exchange.default)
_TAKE_BUFFERS = tuple(
    op.default for op in (OPS.moe_forward, OPS.grouped_mm, OPS.gather_mm, OPS.combine_mm, OPS.note_buffer)
)

PATTERNS = (
    Pattern("separate ops", (OPS.note_plan.default,), context.learn_plan),
    Pattern("activation", (OPS.note_layer.default,), layer.fuse_callable),
    Pattern("separate ops", _COMBINES, layer.fuse_separate),
    Pattern("combine", _COMBINES, partial.fuse_combine),
    Pattern("dispatch", (OPS.gather.default,), partial.fuse_gather),
    Pattern("cast", ("to", "bfloat16", "half"), weights.drop_cast),
    Pattern("grad_into", _TAKE_BUFFERS, weights.keep_buffers_in_place),
)


def rewrite(root: GraphModule, recompiled: bool) -> None:
    """Apply the table to a graph and to those inside it. ``recompiled``: Dynamo has compiled this frame before."""
    for module in root.modules():  # a checkpointed region is a submodule
        if isinstance(module, GraphModule):
            # At the first compile, a float is symbolic only because of dynamic=True. Later, it is because it changed.
            context = Context(root.graph, floats_change=recompiled)
            for pattern in PATTERNS:
                _apply(pattern, context, module.graph)
            module.recompile()


def _apply(pattern: Pattern, context: Context, graph: Graph) -> None:
    """Try one row at each node, and tell ``explain`` what came of it."""
    for node in graph.nodes:  # this skips the nodes that are erased on the way
        if node.op.startswith("call") and node.target in pattern.anchors:
            try:
                if (result := pattern.replace(context, node)) is not None:
                    select.announce_fusion(pattern.name, "fused", result)
            except Unfusable as obstacle:
                select.announce_fusion(pattern.name, "unfused", str(obstacle))
