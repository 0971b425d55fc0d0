"""Activations as users write them, and the layer by the separate ops around any of them."""

import torch
import torch.nn.functional as F

import ep_ops


def soft_capped(pre):
    gate, up = pre.chunk(2, dim=-1)
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (25 * torch.tanh(up / 25))


def swiglu(pre):
    gate, up = pre.chunk(2, dim=-1)
    return F.silu(gate) * up


def normed(pre):
    hidden = swiglu(pre)
    return F.rms_norm(hidden, hidden.shape[1:], eps=1e-3)


def unfused(function):
    """``function``, behind an op that changes no value and is not pointwise."""
    return lambda pre: function(pre.roll(0, 1))


def separate(ids, x, weights, w_in, w_out, b_in=None, b_out=None, activation=swiglu, *, plan=None, fp8=None):
    if not isinstance(plan, ep_ops.Plan):
        plan = ep_ops.make_plan(ids, w_in.shape[0], **(plan or {}))
    pre = ep_ops.grouped_mm(ep_ops.dispatch(x, plan), w_in.mT, plan.offsets, bias=b_in, fp8=fp8)
    out = ep_ops.grouped_mm(activation(pre), w_out.mT, plan.offsets, bias=b_out, fp8=fp8)
    return ep_ops.combine(out, plan, weights)


def fusions(fn, *args, **kwargs):
    """The result of a call, and what it reports of fusion: ``(what, outcome, why)``."""
    choices = []
    with ep_ops.lowering.select.observe(choices.append, fusions=True):
        result = fn(*args, **kwargs)
    return result, [choice[:3] for choice in choices if choice.kernel is None]
