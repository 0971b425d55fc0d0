"""The table of graph patterns. Each row is tried on the whole graph before the next, so the order matters."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node
from torch.fx.node import Target

from ep_ops.lowering.fusion import context, layer, partial
from ep_ops.lowering.fusion.context import Context
from ep_ops.lowering.fusion.graph import OPS


class Pattern(NamedTuple):
    """One rewrite.

    Attributes:
        name: what ``explain`` calls it.
        anchors: the targets of the nodes at which it is tried: ops, torch's functions, or the names of tensor methods.
        matches: whether such a node is a candidate. ``explain`` says nothing of the others.
        replace: rewrites the graph at a candidate, and returns what ``explain`` says of that, if anything. Or it raises
            ``Unfusable`` with the reason, and must then leave a graph that computes what it did before.
    """

    name: str
    anchors: tuple[Target, ...]
    matches: Callable[[Context, Node], bool]
    replace: Callable[[Context, Node], str | None]


def _always(context: Context, node: Node) -> bool:
    return True


_COMBINES = (OPS.gather_sum.default, OPS.start_exchange.default)

PATTERNS = (
    Pattern("separate ops", (OPS.note_plan.default,), _always, context.learn_plan),
    Pattern("activation", (OPS.note_layer.default,), _always, layer.fuse_callable),
    Pattern("separate ops", _COMBINES, layer.ends_separate_ops, layer.fuse_separate),
    Pattern("combine", _COMBINES, Context.has_plan, partial.fuse_combine),
    Pattern("dispatch", (OPS.gather.default,), partial.gathers_tokens, partial.fuse_gather),
)
