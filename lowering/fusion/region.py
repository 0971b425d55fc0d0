"""The nodes between two GEMMs, as an activation program."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from ep_ops.lowering.fusion import graph
from ep_ops.lowering.fusion.graph import add, between, function_of, has_tensor, is_number, is_plain, name_of, value
from ep_ops.lowering.programs.derive import fusable
from ep_ops.lowering.programs.translate import ROWS, TAKE_SIZES, Spec, Translation, call_named, with_height
from ep_ops.lowering.torch_private import compat
from ep_ops.meta.program import Unfusable


def _nodes_between(pre: Node, hidden: Node) -> list[Node]:
    """The tensors that depend on ``pre`` and that ``hidden`` depends on, in order."""
    after = {pre}
    for node in between(pre, hidden.next) if pre < hidden else ():
        if has_tensor(node) and not after.isdisjoint(node.all_input_nodes):
            after.add(node)
    if hidden not in after:
        raise Unfusable("its result does not depend on its input")
    return [node for node in graph.made_from(hidden, after.__contains__) if node is not pre]


class Region:
    """The nodes from ``pre`` to ``hidden`` as a program: its ``text``, and the nodes that it has ``captured``.

    The constructor raises :class:`Unfusable` if they are no program. It changes nothing in the graph.
    """

    def __init__(self, pre: Node, hidden: Node, features: int, floats_change: bool) -> None:
        nodes = _nodes_between(pre, hidden)
        self._pre, self._nodes, self._hidden, self._features = pre, nodes, hidden, features
        inner = {pre, *nodes}
        outer = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inner)
        floats = [node for node in outer if isinstance(value(node), torch.SymFloat)]
        tensors = [node for node in outer if not is_number(node)]
        try:
            self.captured = tensors + floats * floats_change
            self._translation = self._translate(outer)
        except Unfusable:
            if len(self.captured) == len(tensors):
                raise
            self.captured = tensors  # some op cannot take a tensor for its float, so torch would fix that value too
            self._translation = self._translate(outer)
        self.text = self._translation.text

    def _translate(self, outer: Collection[Node]) -> Translation:
        pre = value(self._pre)
        specs = [self._spec(node) for node in self.captured]
        calls = [self._call(node, outer) for node in self._nodes]  # on Dynamo's thread, which can add guards

        def function(*inputs: Tensor) -> object:
            known: dict[Node, Any] = dict(zip((self._pre, *self.captured), inputs, strict=True))
            for node, arguments in zip(self._nodes, calls, strict=True):
                args, kwargs = torch.fx.node.map_arg(arguments, known.__getitem__)
                known[node] = call_named(name_of(node), function_of(node), args, kwargs)
            return known[self._hidden]

        return fusable(function, Spec((ROWS, int(pre.shape[1])), pre.dtype), self._features, specs)

    def _spec(self, node: Node) -> Spec:
        tensor, reader = value(node), name_of(next(user for user in node.users if user in self._nodes))
        if isinstance(tensor, torch.SymFloat):
            return Spec((), torch.float32)
        if not isinstance(tensor, Tensor) or not is_plain(node):
            raise Unfusable(f"{reader}: it takes a {type(tensor).__name__}")
        rows, width = value(self._pre).shape
        per_row = (
            tensor.dim() > 1 and statically_known_true(tensor.shape[0] == rows) and not statically_known_true(rows == 1)
        )
        if per_row or (not statically_known_true(tensor.numel() <= width) and not _fits(tensor, int(width))):
            raise Unfusable(f"{reader}: it takes a tensor {list(tensor.shape)}, and not one of [] or [F]")
        return Spec(tuple(map(int, tensor.shape)), tensor.dtype)

    def _call(self, node: Node, outer: Collection[Node]) -> Any:
        """A node's arguments, with a number in place of each symbolic one that is not captured."""
        rows = value(self._pre).shape[0]

        def is_height(size: object) -> bool:
            return isinstance(value(size), (int, torch.SymInt)) and statically_known_true(value(size) == rows)

        def constant(source: Node) -> Node | int | float:
            if source not in outer or source in self.captured:
                return source
            number = value(source)
            if isinstance(number, torch.SymFloat) and number.node.has_hint():
                return guard_scalar(number)
            if not isinstance(number, (int, float)) and not _is_fixed(number, rows):
                raise Unfusable(f"{name_of(node)}: it takes a number that depends on the batch")
            return guard_scalar(number)

        args: Any = with_height(node.args, is_height) if name_of(node).split(".")[0] in TAKE_SIZES else node.args
        return torch.fx.node.map_arg((args, node.kwargs), constant)

    def captured_rows(self, before: Node, like: object) -> Any:
        """``translate.captured_rows``, as nodes."""
        if not self._translation.captured:
            return None
        unit, rows = add(before, torch.ops.aten.new_ones.default, like, [self._features], dtype=torch.float32), []
        for index, start, step, detached in self._translation.captured:
            part = self.captured[index]
            if isinstance(value(part), Tensor):
                part = add(before, torch.reshape, add(before, torch.detach, part) if detached else part, (-1,))
                if step:
                    part = add(before, torch.ops.aten.slice.Tensor, part, 0, start, start + step * self._features, step)
                else:
                    part = add(before, torch.select, part, 0, start)
                part = add(before, compat.to_copy, part, dtype=torch.float32)
            rows.append(add(before, torch.mul, unit, part))
        return add(before, torch.stack, rows)


def _fits(tensor: Tensor, width: int) -> bool:
    """Whether a tensor of symbolic size, as a parameter is under ``dynamic=True``, fits a row. This adds a guard."""
    count: int | torch.SymInt = tensor.numel()
    return isinstance(count, torch.SymInt) and count.node.has_hint() and bool(count <= width)


def _is_fixed(number: object, rows: int | torch.SymInt) -> bool:
    """Whether making ``number`` a constant leaves the number of rows free."""
    if not isinstance(number, (torch.SymInt, torch.SymBool)) or not number.node.has_hint():
        return False
    return not isinstance(rows, torch.SymInt) or number.node.expr.free_symbols.isdisjoint(rows.node.expr.free_symbols)
