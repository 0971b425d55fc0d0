"""Traces a call into its forward and backward graphs, without running it or touching the compiler's caches."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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


def aot_graphs(graph: GraphModule, inputs: Sequence[object]) -> list[GraphModule]:
    """The forward graph of a Dynamo graph and, if a gradient is needed, the backward one. Nothing is decomposed."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    graphs: list[GraphModule] = []

    def keep(part: GraphModule, _: Sequence[object]) -> Callable[..., None]:
        graphs.append(part)
        return _placeholder()

    aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)(graph, inputs)
    return graphs


def inductor_graphs(graph: GraphModule, inputs: Sequence[Any], visit: Callable[..., None]) -> None:
    """Call ``visit(graph, is_backward=, is_inference=)`` wherever Inductor would start to lower a graph."""
    from torch._inductor.compile_fx import compile_fx

    failures: list[Exception] = []

    def inner(part: GraphModule, _: Sequence[object], **options: object) -> Any:
        try:
            visit(part, **{name: options.get(name, False) for name in ("is_backward", "is_inference")})
        except Exception as failure:  # AOTAutograd would only log one that comes from the backward graph
            failures.append(failure)
        return _placeholder()

    compile_fx(graph, inputs, inner_compile=inner)
    if failures:
        raise failures[0]


def _placeholder() -> Callable[..., None]:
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
