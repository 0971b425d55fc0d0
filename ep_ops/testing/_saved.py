"""How many bytes a forward graph leaves for its backward graph."""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from ep_ops.lowering.torch_private.compat import storages
from ep_ops.testing._tracing import own_arguments

_PARAMETERS = ("weight", "bias", "w_in", "w_out", "b_in", "b_out")  # also with _data, _scale and so on


def saved_bytes(graphs: Sequence[GraphModule], inputs: Sequence[object]) -> int | None:
    """At the traced call's sizes, or None if a size depends on the data. ``inputs`` are those of the Dynamo graph."""
    if len(graphs) < 2:
        return 0
    forward, backward = graphs
    read = {node.name for node in backward.graph.find_nodes(op="placeholder")}
    saved = [node for node in forward.graph.output_node().all_input_nodes if node.name in read]
    parameters = _parameters(forward, inputs)
    memory = {key: each.untyped_storage().nbytes() for each in _tensors(saved) for key in storages(each) - parameters}
    numbers = [size.node.hint if isinstance(size, torch.SymInt) else size for size in memory.values()]
    return None if None in numbers else sum(numbers)


def _tensors(nodes: Sequence[object]) -> list[torch.Tensor]:
    values = [node.meta.get("val") for node in nodes if isinstance(node, Node)]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _parameters(forward: GraphModule, inputs: Sequence[object]) -> set[int]:
    """The memory of each input that is an ``nn.Parameter``, or an op's weight or bias. A cast copy is not that."""
    placeholders, declared = forward.graph.find_nodes(op="placeholder"), []
    for node in placeholders:
        origin = node.meta.get("desc")
        while hasattr(origin, "base"):  # a part of a tensor subclass
            origin = origin.base
        if type(origin).__name__ == "PlainAOTInput" and isinstance(inputs[origin.idx], torch.nn.Parameter):
            declared.append(node)
    operands = [
        argument
        for node in forward.graph.nodes
        for name, argument in own_arguments(node).items()
        if any(name == kind or name.startswith(f"{kind}_") for kind in _PARAMETERS)
    ]
    return storages(_tensors(declared + operands)) & storages(_tensors(placeholders))
