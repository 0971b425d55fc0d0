"""Traces a call into its forward and backward graphs, without running it or touching the compiler's caches."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch.fx.node import Argument

from ep_ops._explain import trace
from ep_ops.lowering.torch_private.compat import Op, named_arguments


@dataclasses.dataclass(frozen=True)
class Call:
    fn: Callable[..., object]
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function or a module, but it is a {type(self.fn).__name__}.")


def with_dynamo(call: Call, visit: Callable[[GraphModule, Sequence[object]], object], *, dynamic: bool = False) -> None:
    """Hand the call's one Dynamo graph, and its inputs, to ``visit``."""
    from torch._functorch import config

    with config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True):
        trace(call.fn, call.args, call.kwargs, visit, dynamic)


class Traced(NamedTuple):
    graph: GraphModule  # Dynamo's
    inputs: list[object]  # of that graph
    parts: list[GraphModule]  # the forward graph and, if a gradient is needed, the backward one


def aot_graphs(call: Call, *, dynamic: bool = False) -> Traced:
    """The call's graphs, in which nothing is decomposed."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    found: list[Traced] = []

    def keep(part: GraphModule, _: Sequence[object]) -> Callable[..., None]:
        found[-1].parts.append(part)
        return placeholder()

    def visit(graph: GraphModule, inputs: Sequence[object]) -> None:
        found.append(Traced(graph, list(inputs), []))
        aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)(graph, inputs)

    with_dynamo(call, visit, dynamic=dynamic)
    return found[-1]  # Dynamo may have started again


def placeholder() -> Callable[..., None]:
    """What a compiler that only looks at a graph returns for it."""

    def never_run(args: list[object]) -> None:
        raise AssertionError("a captured graph was run")

    never_run._boxed_call = True  # type: ignore[attr-defined]
    return never_run


def operation(node: torch.fx.Node) -> tuple[Any, tuple[Argument, ...]]:
    """A node's op and arguments, without the wrapper and the token that keep an exchange in order."""
    if node.target is torch.ops.higher_order.with_effects:
        _token, op, *args = node.args
        return op, tuple(args)
    return node.target, node.args


def own_arguments(node: torch.fx.Node) -> dict[str, Argument]:
    """The arguments of an ep_ops op, by name; nothing for any other node."""
    op, args = operation(node)
    if not isinstance(op, Op) or op.namespace != "ep_ops":
        return {}
    return named_arguments(op, args)
