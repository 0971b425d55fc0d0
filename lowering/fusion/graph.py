"""Helpers that read and edit Dynamo's graph. Its nodes are calls of Python, which may write to their arguments.

Our named tuples, such as ``Layer``, hold nodes here where they would hold tensors. So the helpers whose results go into
those have no static type.
"""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from ep_ops.lowering.torch_private import compat, functorch
from ep_ops.lowering.torch_private.compat import Result, pytree
from ep_ops.lowering.walk import with_ancestors
from ep_ops.meta.program import Unfusable

OPS = torch.ops.ep_ops
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_SIZES = ("size", "sym_size")


def value(node: object) -> Any:
    """A node's fake result. Any other argument is its own value."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_op(node: object, op: compat.OpPacket) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target is op.default


def is_ours(node: Node) -> bool:
    return isinstance(node.target, compat.Op) and node.target.namespace == "ep_ops"


def has_tensor(node: Node) -> bool:
    return any(isinstance(each, Tensor) for each in pytree.tree_leaves(value(node)))


def is_number(node: Node) -> bool:
    """Whether it gives a size or a scalar, or several."""
    return value(node) is not None and all(isinstance(each, _SYMBOLIC) for each in _flat(value(node)))


def _flat(result: Result | tuple[Result, ...] | list[Result]) -> Sequence[Result]:
    return result if isinstance(result, (tuple, list)) else [result]


def is_plain(*nodes: object) -> bool:
    """Whether their tensors are neither of a subclass nor inside a ``torch.func`` transform."""
    tensors = [each for each in map(value, pytree.tree_leaves(nodes)) if isinstance(each, Tensor)]
    return all(isinstance(each, compat.FakeTensor) and not functorch.is_transformed(each) for each in tensors)


def check_plain(*nodes: object) -> None:
    if not is_plain(*nodes):
        raise Unfusable("it is called under a torch.func transform")


def arguments(node: Node) -> Any:
    """The arguments of an op's node, as attributes with the names of its schema, defaults included."""
    assert isinstance(node.target, compat.Op)
    schema = compat.schema_arguments(node.target)
    defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
    return types.SimpleNamespace(**defaults | compat.named_arguments(node.target, node.args, node.kwargs))


def name_of(node: Node) -> str:
    if node.op == "placeholder":
        return "an input of the graph"
    if node.target is getattr:
        return str(node.args[1])
    return "the graph's output" if node.op == "output" else getattr(node.target, "__name__", str(node.target))


def function_of(node: Node) -> Callable[..., object]:
    if node.op == "call_method":
        return lambda receiver, *args, **kwargs: getattr(receiver, str(node.target))(*args, **kwargs)
    if node.op != "call_function" or isinstance(node.target, compat.HigherOrderOp):
        raise Unfusable(f"{name_of(node)}: it is a graph of its own")
    assert callable(node.target)
    return node.target


def add(before: Node, target: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
    """Insert a call before the node ``before``, compute its fake result, and return its node.

    ``target`` must be an op or one of torch's functions, or AOTAutograd would not cache the graph.
    """
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {key: before.meta[key] for key in ("stack_trace", "nn_module_stack", "custom") if key in before.meta}
    evaluate(node)
    return node


def evaluate(node: Node) -> None:
    """Compute the fake result of a call from those of its arguments."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
    with _fake_mode(node):
        node.meta["example_value"] = function_of(node)(*args, **kwargs)


def _fake_mode(node: Node) -> contextlib.AbstractContextManager[object]:
    fakes = [each for each in pytree.tree_leaves(list(map(value, node.all_input_nodes))) if isinstance(each, Tensor)]
    return getattr(fakes[0], "fake_mode", contextlib.nullcontext()) if fakes else contextlib.nullcontext()


def between(first: Node, last: Node) -> list[Node]:
    """The nodes after ``first`` and before ``last``."""
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes


def made_from(last: Node, includes: Callable[[Node], bool]) -> list[Node]:
    """In order, ``last`` and the tensors that lead to it. The search ends at a node that ``includes`` rejects."""
    return sorted(
        with_ancestors([last], lambda node: [n for n in node.all_input_nodes if has_tensor(n) and includes(n)])
    )


def check_movable(nodes: Iterable[Node], inputs: Iterable[object]) -> None:
    """Raise unless an op that reads ``inputs`` gives the same result after ``nodes`` as it does before them."""
    memory = compat.storages(list(map(value, inputs)))
    for node in nodes:
        if node.op in ("placeholder", "get_attr", "output") or is_ours(node):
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
    if not watched or not node.op.startswith("call") or is_number(node) or is_ours(node):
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


def is_written(tensors: Iterable[object], nodes: Iterable[Node]) -> bool:
    """Whether any of ``nodes`` may write to any of ``tensors``."""
    memory = compat.storages(list(map(value, tensors)))
    return any(_writes(node, memory) for node in nodes)


def unchanging(tokens: object, reader: Node) -> Any:
    """``tokens`` or, if a node after ``reader`` writes to them, a copy that backward can keep."""
    later = between(reader, reader.graph.output_node())
    return add(reader, torch.clone, tokens) if is_written([tokens], later) else tokens


def same_shape(a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() and all(statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def without_cast(node: Node) -> Node:
    """The input of ``node`` if that only changes a floating dtype, as autocast does; otherwise ``node``."""
    is_cast = node.op == "call_method" and node.target in ("to", "float", "bfloat16", "half")
    if not is_cast or len(node.all_input_nodes) > 1:
        return node
    (source,) = node.all_input_nodes
    before, after = value(source), value(node)
    floats = before.is_floating_point() and after.is_floating_point() and after.itemsize > 1
    return source if floats and before.device == after.device else node


def widest(*nodes: object) -> torch.dtype:
    """The dtype that holds the values of all ``nodes``."""
    return functools.reduce(torch.promote_types, [value(node).dtype for node in nodes])


def cast(before: Node, node: object, dtype: torch.dtype) -> Any:
    return node if value(node).dtype == dtype else add(before, compat.to_copy, node, dtype=dtype)


def is_idle(node: Node) -> bool:
    """Whether it is an unused part of a split, or an unused size."""
    return (node.target is operator.getitem or is_number(node)) and all(map(is_idle, node.users))


def erase(node: Node) -> None:
    """Remove ``node``, and the nodes that still read it. The caller has checked that those are idle."""
    while node.users:
        erase(next(iter(node.users)))
    node.graph.erase_node(node)


def replace(old: Node, new: Node, needless: Iterable[Node] = ()) -> None:
    """Have the users of ``old`` read ``new``. Then erase ``old``, and the ``needless`` nodes that led to it."""
    old.replace_all_uses_with(new)
    for node in sorted({old, *needless}, reverse=True):
        erase(node)


def detach_sizes(nodes: Iterable[Node], route_of_row: object) -> None:
    """Have whatever reads the shapes of ``nodes`` get them elsewhere, so that the nodes can be erased.

    That works for a size that is a constant, or that is the number of rows, which ``route_of_row`` has too.
    """
    for node in nodes:
        for user in [each for each in node.users if is_number(each) and name_of(each).split(".")[0] in _SIZES]:
            sizes = [_size(size, route_of_row, user) for size in _flat(value(user))]
            if None not in sizes:
                new = tuple(sizes) if isinstance(value(user), tuple) else sizes[0]
                for reader in list(user.users):
                    swapped = lambda each, user=user, new=new: new if each is user else each  # noqa: E731
                    reader.args, reader.kwargs = torch.fx.node.map_arg((reader.args, reader.kwargs), swapped)
                user.graph.erase_node(user)


def _size(size: int | torch.SymInt, route_of_row: object, before: Node) -> int | Node | None:
    if is_concrete_int(size):
        return int(size)
    is_rows = statically_known_true(size == value(route_of_row).shape[0])
    return add(before, torch.ops.aten.sym_size.int, route_of_row, 0) if is_rows else None
