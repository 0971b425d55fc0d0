"""Prints AOT graphs for people: one op a line, with its result's type, and no name that depends on the process."""

import collections
import operator
import re

import torch
from torch.fx import GraphModule, Node

from ep_ops.lowering.torch_private.compat import Op, pytree
from ep_ops.testing._tracing import operation, own_arguments

_NOISE = ("device", "layout", "pin_memory")
_SIZE_CHECKS = (torch.ops.aten._assert_scalar.default, torch.ops.aten.sym_constrain_range_for_size.default)


def graph_lines(graphs: list[GraphModule]) -> list[list[str]]:
    """The lines of each graph. A saved value has the same name in the backward graph as in the forward one."""
    printer = _Printer()
    return [printer.lines(graph) for graph in graphs]


def renumber_symbols(texts: list[str]) -> list[str]:
    """Number the symbolic sizes in order of appearance; torch derives their names from a hash."""
    numbers: dict[str, dict[str, int]] = {"s": {}, "u": {}}

    def rename(match: re.Match[str]) -> str:
        seen = numbers[match[1]]
        return f"{match[1]}{seen.setdefault(match[2], len(seen))}"

    return [re.sub(r"\b([su])(\d+)\b", rename, text) for text in texts]


class _Printer:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._uses: collections.Counter[str] = collections.Counter()

    def lines(self, graph: GraphModule) -> list[str]:
        lines = []
        for node in graph.graph.nodes:
            op, args = operation(node)
            value = node.meta.get("val")
            is_symbolic = isinstance(value, (torch.SymInt, torch.SymBool))
            if node.op == "output":
                lines.append(f"return {', '.join(self._results(node))}")
            elif _is_token(node) or node.target in _SIZE_CHECKS:
                continue
            elif op is torch.ops.aten.sym_size.int or (is_symbolic and not hasattr(op, "_schema")):
                self._names[node.name] = str(value)
            elif node.op == "placeholder":
                stem = "grad" if node.name.startswith("tangents") else "input"
                name = self._names.get(node.name) or self._name(node, stem)
                lines.append(f"{name}: {_type(value)}")
            elif node.op == "get_attr":
                self._name(node, "constant")
            elif op is operator.getitem:
                source, index = args
                assert isinstance(source, Node) and isinstance(index, int)
                self._names[node.name] = self._element(source, index)
            else:
                lines.append(self._call(node))
        return lines

    def _results(self, output: Node) -> list[str]:
        shown: list[str] = []
        for result in pytree.tree_leaves(output.args):
            # Whether torch saves a size once or twice depends on what it has traced before.
            is_size = isinstance(result, Node) and isinstance(result.meta.get("val"), torch.SymInt)
            if result is not None and not _is_token(result) and not (is_size and self._show(result) in shown):
                shown.append(self._show(result))
        return shown

    def _call(self, node: Node) -> str:
        op, args = operation(node)
        title = str(op).removesuffix(".default") if isinstance(op, Op) else getattr(op, "__name__", str(op))
        named = own_arguments(node)
        schema = op._schema.arguments if named and isinstance(op, Op) else ()
        optional = {each.name: each.default_value for each in schema if each.has_default_value()}
        shown = [self._argument(name, arg) for name, arg in named.items() if name not in optional]
        shown += [
            f"{name}={self._argument(name, named[name])}"
            for name, default in optional.items()
            if named.get(name, default) != default
        ]
        shown = shown or [self._show(arg) for arg in args]
        shown += [f"{key}={self._show(arg)}" for key, arg in node.kwargs.items() if key not in _NOISE]
        value = node.meta.get("val")
        if op is not node.target and isinstance(value, tuple):
            _token, *results = value
            value = results[0] if len(results) == 1 else results
        call = f"{title}({', '.join(shown)})"
        if value is None:
            return call
        return f"{self._name(node, title.split('.')[1] if '.' in title else title)}: {_type(value)} = {call}"

    def _element(self, source: Node, index: int) -> str:
        name = self._names.get(source.name, "None")
        if operation(source)[0] is source.target:
            return f"{name}[{index}]"
        return name if len(source.meta["val"]) == 2 else f"{name}[{index - 1}]"

    def _name(self, node: Node, stem: str) -> str:
        count = self._uses[stem]
        self._uses[stem] += 1
        self._names[node.name] = f"{stem}_{count}" if count or stem in ("input", "grad") else stem
        return self._names[node.name]

    def _argument(self, name: str, value: object) -> str:
        # A group's name depends on how many came before it, and the header only repeats the other arguments.
        return name if name in ("group", "header") else self._show(value)

    def _show(self, value: object) -> str:
        if isinstance(value, Node):
            return self._names[value.name]
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self._show, value))}]"
        if isinstance(value, (torch.dtype, torch.memory_format)):
            return str(value).removeprefix("torch.")
        return str(value) if isinstance(value, torch._ops.OpOverload) else repr(value)


def _is_token(node: object) -> bool:
    """Whether ``node`` only threads the order of the exchanges through the graph."""
    if not isinstance(node, Node):
        return False
    effects = torch.ops.higher_order.with_effects
    if node.target is operator.getitem:
        return bool(node.args[1] == 0) and getattr(node.args[0], "target", None) is effects
    return any(user.target is effects and user.args[0] is node for user in node.users)


def _type(value: object) -> str:
    from torch.utils._dtype_abbrs import dtype_abbrs

    if isinstance(value, torch.Tensor):
        return f"{dtype_abbrs[value.dtype]}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, (list, tuple)):
        return f"({', '.join(map(_type, value))})"
    return str(value) if value is None or isinstance(value, (int, torch.SymInt)) else type(value).__name__
