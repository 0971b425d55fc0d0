"""Rewrites for mixed precision: of a weight's cast, and for the buffer that takes its gradient."""

import torch
from torch.fx import Node

from ep_ops.lowering.fusion import graph
from ep_ops.lowering.fusion.context import Context
from ep_ops.lowering.fusion.graph import arguments, name_of, value
from ep_ops.lowering.torch_private import compat
from ep_ops.meta.operands import BUFFER_NAMES
from ep_ops.meta.program import Unfusable

_VIEWS = ("mT", "transpose", "permute", "to_local", "prim_to_local")  # torch 2.11 has the last name


def drop_cast(context: Context, cast: Node) -> str | None:
    """Hand the GEMMs that multiply by ``w.bfloat16()`` the fp32 ``w`` itself, as autocast does."""
    weight = graph.without_cast(cast)
    if weight is cast or value(weight).dtype != torch.float32 or value(cast).dtype.itemsize != 2:
        return None
    views = [cast]
    gemms: list[Node] = []
    others: list[Node] = []
    for view in views:  # it grows
        for user in view.users:
            if name_of(user) in _VIEWS:
                views.append(user)
            elif not graph.is_number(user):
                (gemms if _rounds(user, view) else others).append(user)
    if not gemms:
        return None
    if others:
        raise Unfusable(f"{name_of(others[0])}: it also takes the cast weight")
    if not _inputs_holding(context, weight):
        raise Unfusable("the weight is computed, and its cast takes less memory until backward")
    if value(weight).requires_grad != value(cast).requires_grad:
        raise Unfusable("the grad mode changes on the way")
    if graph.is_written([weight], graph.between(cast, cast.graph.output_node())):
        raise Unfusable("the weight is written to after its cast")
    graph.replace(cast, weight)
    for view in views[1:]:
        graph.evaluate(view)
    return "the GEMM rounds the weight"


def _rounds(node: Node, weight: Node) -> bool:
    """Whether ``node`` is an op that takes ``weight`` only as a plain weight."""
    args = vars(arguments(node)) if graph.is_ours(node) else {}
    names = [name for name, arg in args.items() if arg is weight]
    return bool(names) and all(name in BUFFER_NAMES and not args.get(f"{name}_format") for name in names)


def keep_buffers_in_place(context: Context, op: Node) -> None:
    """On a GPU, Inductor may run on a copy of an input, for a CUDA graph or to align it. Backward would add to that."""
    for name, _ in BUFFER_NAMES.values():
        buffer = getattr(arguments(op), name, None)
        inputs = _inputs_holding(context, buffer)
        if buffer is not None and not inputs:
            raise ValueError("A buffer of grad_into is made inside the compiled function. Make it before the call.")
        for node in inputs:
            compat.mark_static(node)


def _inputs_holding(context: Context, tensor: object) -> list[Node]:
    """The inputs of the whole graph that share memory with ``tensor``."""
    memory = compat.storages(value(tensor))
    inputs = context.root.find_nodes(op="placeholder") if memory else ()
    return [node for node in inputs if compat.storages(value(node)) & memory]
