"""Marker ops, which compute nothing.

They tell ``lowering/fusion`` what Dynamo's graph would not show. It takes them out again, except ``note_buffer``.
"""

import torch

from ep_ops._ops.library import LIBRARY, declare, rewrite_this_graph
from ep_ops.lowering.torch_private import compat, dynamo
from ep_ops.lowering.torch_private.compat import Op
from ep_ops.meta.operands import LAYER_SCHEMA


def _marker(schema: str) -> Op:
    op = declare(f"{schema} -> ()")
    LIBRARY.impl(op, dynamo.warn_unfused, "CompositeExplicitAutograd")  # it runs only if no rewrite has taken it out
    LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, rewrite_this_graph, lib=LIBRARY)
    torch.library.register_vmap(op, lambda *_: (None, None), lib=LIBRARY)
    return op


# Says that these four tensors are one plan, wherever it was made.
note_plan = _marker("note_plan(Tensor counts, Tensor offsets, Tensor row_of_route, Tensor route_of_row)")
# Says that y is the result of a fused_moe with these arguments, whose callable activation turned pre into hidden.
note_layer = _marker(
    "note_layer(Tensor pre, Tensor hidden, Tensor y, {}, bool recompute, str backend, {})".format(*LAYER_SCHEMA)
)


def _note_buffer(buffer: torch.Tensor) -> None:
    if dynamo.is_tracing():
        rewrite_this_graph()
    compat.keep_on_context(buffer)


# Says that an autograd.Function's backward will add to this tensor. It stays until AOTAutograd decomposes it.
note_buffer = declare("note_buffer(Tensor weight_grad_into) -> ()")
LIBRARY.impl(note_buffer, compat.hidden_from_dynamo(_note_buffer), "CompositeImplicitAutograd")
