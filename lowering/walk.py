"""The one walk over a graph: Dynamo's, autograd's, or that of a program's scalar code."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from torch.autograd import graph

Node = TypeVar("Node")


def with_ancestors(nodes: Iterable[Node], sources: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """``nodes`` and all that they are computed from, each after its ``sources``."""
    found, seen = [], set()
    waiting = [(node, False) for node in nodes]  # a model's graph is too deep for recursion
    while waiting:
        node, has_its_sources = waiting.pop()
        if has_its_sources:
            found.append(node)
        elif node not in seen:
            seen.add(node)
            waiting += [(node, True), *((source, False) for source in reversed(sources(node)))]
    return found


def autograd_sources(node: graph.Node) -> list[graph.Node]:
    return [source for source, _ in node.next_functions if source is not None]
