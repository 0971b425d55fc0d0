"""Ops that compute nothing. They tell ``lowering/fusion`` what Dynamo's graph cannot show, and it takes them out."""

import torch

from ep_ops._ops.library import LIBRARY, declare
from ep_ops.lowering.fusion import hook
from ep_ops.lowering.torch_private.compat import Op
from ep_ops.meta.operands import LAYER_SCHEMA


def _note(schema: str) -> Op:
    op = declare(f"{schema} -> ()")
    LIBRARY.impl(op, hook.warn_unfused, "CompositeExplicitAutograd")
    LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, lambda *_: hook.on_trace(), lib=LIBRARY)
    torch.library.register_vmap(op, lambda *_: (None, None), lib=LIBRARY)
    return op


# These belong to one plan, wherever it was made.
note_plan = _note("note_plan(Tensor counts, Tensor offsets, Tensor row_of_route, Tensor route_of_row)")
# y is this layer, whose activation turns pre into hidden.
note_layer = _note(
    "note_layer(Tensor pre, Tensor hidden, Tensor y, {}, bool recompute, str backend, {})".format(*LAYER_SCHEMA)
)
