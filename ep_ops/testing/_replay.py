"""Replays a call, forward and backward, on fake GPU tensors, with each ep_ops op running its real eager code.

That shows what an eager step on a GPU would launch, and where it would wait for the device.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._higher_order_ops import auto_functionalize
from torch._subclasses import fake_tensor
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ep_ops.lowering.target import Target
from ep_ops.lowering.transport import groups
from ep_ops.meta.sizes import MIN_ROUTED_SIZE
from ep_ops.testing._fake_gpu import GPU, fake_gpu, retarget
from ep_ops.testing._tracing import Call, aot_graphs, operation

_Keywords = dict[str, object] | None
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


@dataclasses.dataclass
class HostUse:
    """The ops that involve the host, each as ``"op in forward"`` or ``"op in backward"``. No CUDA graph holds one."""

    reads: list[str] = dataclasses.field(default_factory=list)  # wait for a device value
    inputs: list[str] = dataclasses.field(default_factory=list)  # take a host tensor, or copy one to the device


def trace(call: Call) -> tuple[list[GraphModule], list[str]]:
    """The call's graphs, and the caller's own reads, which may leave no trace in them when traced on the CPU."""
    traced, copies = aot_graphs(call), []
    for node in traced.graph.graph.nodes:
        to_host = node.target == "to" and any(arg == "cpu" for arg in (*node.args, *node.kwargs.values()))
        if node.op == "call_method" and (node.target in ("cpu", "item") or to_host):
            copies.append(f"Tensor.{node.target} in forward")
    return traced.parts, copies


def replay(graphs: list[GraphModule], gpu: Target) -> HostUse:
    """Run the graphs' eager code as on ``gpu``. The caller decides what a Triton launch does."""
    use = HostUse()
    with (
        fake_gpu(gpu),
        mock.patch.object(groups, "moves_data", lambda group: False),  # so that a real group hears nothing of this
        torch.no_grad(),
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True),
        _HostIsReal(),
        _Device() as device,
    ):
        for graph, direction in zip(graphs, ("forward", "backward"), strict=False):
            moved, devices = retarget(graph, GPU)
            nodes = moved.graph.find_nodes(op="placeholder")
            inputs = [_stand_in(node.meta["val"], where) for node, where in zip(nodes, devices, strict=True)]
            _Runner(moved, device, use, direction).run(*inputs)
    return use


def without_launches() -> contextlib.AbstractContextManager[object]:
    """Make every Triton launch do nothing."""
    from triton.runtime.jit import JITFunction

    return mock.patch.object(JITFunction, "run", lambda *args, **options: None)


def host_reads(call: Call, gpu: Target) -> list[str]:
    """Each op of ``call`` that would make the host wait for ``gpu``, as ``"op in forward"`` or ``"op in backward"``."""
    graphs, copies = trace(call)
    with without_launches():
        return copies + replay(graphs, gpu).reads


class _Runner(torch.fx.Interpreter):
    def __init__(self, graph: GraphModule, device: "_Device", use: HostUse, direction: str) -> None:
        super().__init__(graph)
        self.device, self.use, self.direction = device, use, direction

    def run_node(self, node: Node) -> object:
        if node.op != "call_function":
            return super().run_node(node)
        op, args = operation(node)
        if op is torch.ops.aten._assert_scalar.default:  # a stand-in size need not meet what is assumed of a real one
            return None
        args, kwargs = torch.fx.node.map_arg((args, node.kwargs), self.env.__getitem__)
        if op is torch.ops.higher_order.auto_functionalized_v2:
            op, args, kwargs = _writing_call(args[0], dict(kwargs))
        own, device = getattr(op, "namespace", None) == "ep_ops", self.device
        device.read = device.uploaded = False
        try:
            result = _kernel_of(op)(*args) if own else op(*args, **kwargs)
        except Exception:
            # After a read, an op works from made-up values, which its own checks may reject.
            if not device.read:
                raise
            result = None
        name = f"{str(op).removesuffix('.default')} in {self.direction}"
        if device.uploaded or (own and any(isinstance(arg, Tensor) and not arg.is_cuda for arg in args)):
            self.use.inputs.append(name)
        if device.read:
            self.use.reads.append(name)
            if not own:
                return pytree.tree_map(lambda value: _stand_in(value, GPU), node.meta["val"])
            result = pytree.tree_map_only(Tensor, lambda value: _stand_in(value, value.device), op(*args))
        if op is node.target:
            return result
        if "_all_bases" in node.kwargs:
            return result, *pytree.tree_leaves(self.map_nodes_to_values(node.kwargs["_all_bases"], node))
        return (None, *result) if isinstance(result, tuple) else (None, result)


def _writing_call(op: Any, named: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """An op that writes to an argument, and its arguments, from the keywords of the functional node that wraps it."""
    bases = named.pop("_all_bases")
    views = auto_functionalize.read_view_information_from_args(*auto_functionalize.get_mutable_args(op), named, bases)
    named |= {name: view.regenerate_view(bases) for name, view in views.items()}
    return op, tuple(named[each.name] for each in op._schema.arguments), {}


def _kernel_of(op: torch._ops.OpOverload) -> Callable[..., object]:
    """The function that the dispatcher calls for real tensors."""
    kernel = torch.library.get_kernel(op, "CPU")
    return functools.partial(kernel.call_boxed, torch.DispatchKeySet(torch.DispatchKey.CPU))


def _least_size(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, MIN_ROUTED_SIZE)))


def _stand_in(value: object, device: torch.device | None) -> object:
    """A value like ``value``, as on a rank that nothing is routed to: a host tensor holds zeros."""
    if isinstance(value, torch.SymInt):
        return _least_size(value)
    if isinstance(value, (torch.SymFloat, torch.SymBool)):
        return value.node.pytype(1)
    if not isinstance(value, Tensor) or device is None:
        return value
    shape, strides = ([_least_size(size) for size in sizes] for sizes in (value.shape, value.stride()))
    if device.type == "cpu":
        with fake_tensor.unset_fake_temporarily():
            return torch.zeros(shape, dtype=value.dtype)
    return torch.empty_strided(shape, strides, dtype=value.dtype, device=device)


class _HostIsReal(TorchFunctionMode):
    """Host tensors keep their values, since reading those waits for nothing."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: _Keywords = None
    ) -> object:
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        on_host = tensors and all(type(tensor) is Tensor for tensor in tensors)
        leaving = any(isinstance(leaf, torch.device) and leaf.type != "cpu" for leaf in leaves)
        with fake_tensor.unset_fake_temporarily() if on_host and not leaving else contextlib.nullcontext():
            return func(*args, **(kwargs or {}))


class _Device(TorchDispatchMode):
    """Notes what crosses to or from the host. A read gives zeros, so that code goes on."""

    read = uploaded = False

    def __torch_dispatch__(
        self, func: torch._ops.OpOverload, types: object, args: Sequence[object] = (), kwargs: _Keywords = None
    ) -> object:
        try:
            result = func(*args, **(kwargs or {}))
        except _NEEDS_VALUES:
            self.read = True
            if func is torch.ops.aten._local_scalar_dense.default:
                return 0
            raise
        copied = {torch.ops.aten._to_copy.default: 0, torch.ops.aten.copy_.default: 1}.get(func)
        source = None if copied is None else args[copied]
        if not isinstance(source, Tensor) or source.is_cuda == result.is_cuda:
            return result
        if result.is_cuda:
            self.uploaded = True
            return result
        self.read = True
        return _stand_in(result, result.device) if func is torch.ops.aten._to_copy.default else result
