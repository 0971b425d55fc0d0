"""The arguments that the fused layer's backward pass gets, and that pass in two steps."""

from unittest import mock

import torch
from torch.utils import _pytree as pytree

from ep_ops._ops import moe
from ep_ops.meta.operands import Needs
from ep_ops.testing._tracing import Call
from tests.support.oracle import fused


def backward_arguments(case, **options):
    """Those of ``fused_backward``, with no tensor that requires a gradient."""
    with mock.patch.object(moe, "fused_backward", wraps=moe.fused_backward) as spy:
        case.run(fused, **options)
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, spy.call_args.args)


def in_two_steps(layer, *rest, offsets=None):
    """What ``fused_backward`` returns, by ``split_backward``."""
    grads, later = moe.split_backward(layer, *rest, {})
    offsets = layer.routes.offsets.clone() if offsets is None else offsets
    found = {each.name: each.compute(offsets) for each in later}
    assert found.keys() == {name for name in ("w_in", "w_out") if getattr(Needs(*rest[2]), name)}
    return [found.get(name, grad) for name, grad in zip(Needs._fields, grads, strict=False)]


def as_call(function, args):
    """``function(*args)`` as a call on tensors, which AOTAutograd traces and Dynamo does not, as in a backward pass."""
    leaves, tree = pytree.tree_flatten(args)

    @torch.compiler.allow_in_graph
    def traced(*tensors):
        given = iter(tensors)
        return function(*tree.unflatten([next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]))

    return Call(lambda *tensors: traced(*tensors), tuple(filter(torch.is_tensor, leaves)), {})
