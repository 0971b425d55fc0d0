"""Reading and editing Dynamo's graph, whose nodes are Python calls, and may write to their arguments."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from ep_ops.lowering.torch_private import compat, functorch
from ep_ops.lowering.torch_private.compat import pytree
from ep_ops.meta.program import Unfusable

OPS = torch.ops.ep_ops
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def value(node: Any) -> Any:
    """A node's fake result. Any other argument is its own value."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_op(node: Any, op: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target is op.default


def has_tensor(node: Node) -> bool:
    return any(isinstance(each, Tensor) for each in pytree.tree_leaves(value(node)))


def is_number(node: Node) -> bool:
    """Whether it gives a size or a scalar, or several."""
    return value(node) is not None and all(isinstance(each, _SYMBOLIC) for each in _flat(value(node)))


def _flat(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def is_plain(*nodes: Any) -> bool:
    """Whether their tensors are neither of a subclass nor inside a ``torch.func`` transform."""
    tensors = [each for each in map(value, pytree.tree_leaves(nodes)) if isinstance(each, Tensor)]
    return all(isinstance(each, compat.FakeTensor) and not functorch.is_transformed(each) for each in tensors)


def arguments(node: Node) -> Any:
    """Those of an op, by name, defaults included."""
    assert isinstance(node.target, compat.Op)
    schema = compat.schema_arguments(node.target)
    named = {each.name: each.default_value for each in schema if each.has_default_value()}
    named |= dict(zip((each.name for each in schema), node.args, strict=False))
    return types.SimpleNamespace(**named | dict(node.kwargs))


def name_of(node: Node) -> str:
    if node.op == "placeholder":
        return "an input of the graph"
    if node.target is getattr:
        return str(node.args[1])
    return "the graph's output" if node.op == "output" else getattr(node.target, "__name__", str(node.target))


def function_of(node: Node) -> Callable[..., Any]:
    if node.op == "call_method":
        return lambda receiver, *args, **kwargs: getattr(receiver, str(node.target))(*args, **kwargs)
    if node.op != "call_function" or isinstance(node.target, compat.HigherOrderOp):
        raise Unfusable(f"{name_of(node)}: it is a graph of its own")
    assert callable(node.target)
    return node.target


def add(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new node. ``target`` must be an op or one of torch's functions, or AOTAutograd would not cache the graph."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {key: before.meta[key] for key in ("stack_trace", "nn_module_stack", "custom") if key in before.meta}
    fake_args, fake_kwargs = torch.fx.node.map_arg((args, kwargs), value)
    with _fake_mode(node):
        node.meta["example_value"] = target(*fake_args, **fake_kwargs)
    return node


def _fake_mode(node: Node) -> Any:
    fakes = [each for each in pytree.tree_leaves(list(map(value, node.all_input_nodes))) if isinstance(each, Tensor)]
    return getattr(fakes[0], "fake_mode", contextlib.nullcontext()) if fakes else contextlib.nullcontext()


def between(first: Node, last: Node) -> list[Node]:
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes


def check_movable(nodes: Iterable[Node], inputs: Iterable[Any]) -> None:
    """Raise unless ops that read ``inputs`` give the same result behind ``nodes`` as before them."""
    memory = compat.storages(list(map(value, inputs)))
    for node in nodes:
        if node.op in ("placeholder", "get_attr", "output") or getattr(node.target, "namespace", None) == "ep_ops":
            continue
        if not has_tensor(node) and not any(map(has_tensor, node.all_input_nodes)):
            if "grad" in name_of(node) or "inference" in name_of(node):
                raise Unfusable("the grad mode changes on the way")
        elif _writes(node, memory):
            raise Unfusable(f"{name_of(node)}: it may write to an input of the layer on the way")


def _writes(node: Node, memory: set[int] | None) -> bool:
    """Whether ``node`` may write to ``memory``; or, given None, to any of its arguments."""
    reachable = compat.storages(list(map(value, node.all_input_nodes)))
    watched = reachable if memory is None else reachable & memory
    if (
        not watched
        or not node.op.startswith("call")
        or is_number(node)
        or getattr(node.target, "namespace", None) == "ep_ops"
    ):
        return False
    if name_of(node) in ("detach_", "requires_grad_"):  # no op would show that they ran
        return True
    if node.op == "call_module" or isinstance(node.target, compat.HigherOrderOp):
        owner = node.graph.owning_module
        bodies = [getattr(owner, str(each.target)) for each in node.all_input_nodes if each.op == "get_attr"]
        graphs = [body.graph for body in bodies if isinstance(body, GraphModule)]
        calls = [each for graph in graphs for each in graph.nodes if each.op.startswith("call")]
        return not graphs or any(_writes(each, None) for each in calls)
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
    with _fake_mode(node):
        return compat.writes_to(watched, function_of(node), args, kwargs)


def is_written(tensors: Iterable[Any], nodes: Iterable[Node]) -> bool:
    """Whether any of ``nodes`` may write to any of ``tensors``."""
    memory = compat.storages(list(map(value, tensors)))
    return any(_writes(node, memory) for node in nodes)


def unchanging(tokens: Any, reader: Node) -> Any:
    """``tokens``, as ``reader`` sees them. If a later node writes to them, a copy, which backward can keep."""
    later = between(reader, reader.graph.output_node())
    return add(reader, torch.clone, tokens) if is_written([tokens], later) else tokens


def same_shape(a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() and all(statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def without_cast(node: Any) -> Any:
    """The input of ``node`` if that only changes a floating dtype, as autocast does; otherwise ``node``."""
    if (
        node.op != "call_method"
        or node.target not in ("to", "float", "bfloat16", "half")
        or len(node.all_input_nodes) > 1
    ):
        return node
    source, result = value(node.args[0]), value(node)
    floats = source.is_floating_point() and result.is_floating_point() and result.itemsize > 1
    return node.args[0] if floats and source.device == result.device else node


def widest(*nodes: Any) -> torch.dtype:
    """The dtype that holds the values of all ``nodes``."""
    return functools.reduce(torch.promote_types, [value(node).dtype for node in nodes])


def cast(before: Node, node: Any, dtype: torch.dtype) -> Any:
    return node if value(node).dtype == dtype else add(before, compat.to_copy, node, dtype=dtype)


def is_idle(node: Node) -> bool:
    """Whether it is an unused part of a split, or an unused size."""
    return (node.target is operator.getitem or is_number(node)) and all(map(is_idle, node.users))


def erase(node: Node) -> None:
    """With whatever idle nodes still read it."""
    while node.users:
        erase(next(iter(node.users)))
    node.graph.erase_node(node)


def detach_sizes(nodes: Iterable[Node], route_of_row: Any) -> None:
    """Have whatever reads the shapes of ``nodes`` get them elsewhere: each is a number, or ``route_of_row``'s."""
    rows = value(route_of_row).shape[0]
    for node in nodes:
        for user in [each for each in node.users if is_number(each) and name_of(each).split(".")[0] in _SIZES]:
            sizes = [_size(size, rows, route_of_row, user) for size in _flat(value(user))]
            if None not in sizes:
                new = tuple(sizes) if isinstance(value(user), tuple) else sizes[0]
                for reader in list(user.users):
                    swapped = lambda each, user=user, new=new: new if each is user else each  # noqa: E731
                    reader.args, reader.kwargs = torch.fx.node.map_arg((reader.args, reader.kwargs), swapped)
                user.graph.erase_node(user)


_SIZES = ("size", "sym_size")


def _size(size: Any, rows: Any, route_of_row: Node, before: Node) -> Any:
    if is_concrete_int(size):
        return int(size)
    return add(before, torch.ops.aten.sym_size.int, route_of_row, 0) if statically_known_true(size == rows) else None
