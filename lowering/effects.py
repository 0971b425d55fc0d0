"""Keeps the compiler from dropping, merging, reordering or repeating an op that communicates.

An ordered effect covers the first three. But a checkpoint marks every op inside it for recomputation, and an ordered
op cannot be repeated in the backward graph. So while a graph is traced, these ops are marked to be saved instead.
torch has private names for all of this; they are confined to this module.
"""

import warnings
from typing import Any

import torch
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy


def keep_in_order(library: torch.library.Library, op: torch._ops.OpOverload) -> None:
    # No fallback for this one: without the effect, Inductor deletes collectives and gradients are silently wrong.
    library._register_effectful_op(op.name(), torch.library.EffectType.ORDERED)
    never_recompute(library, op)


def never_recompute(library: torch.library.Library, op: torch._ops.OpOverload) -> None:
    """Have a compiled checkpoint save ``op``'s result, whatever its policy says."""
    try:
        from torch._subclasses.functional_tensor import FunctionalTensorMode
        from torch.utils.checkpoint import _CachingTorchDispatchMode
    except ImportError as error:
        warnings.warn(f"ep_ops: compiled checkpoints cannot span {op.name()} in this torch ({error}).", stacklevel=1)
        return
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, _tag_as_saved, lib=library)
    torch.library.register_torch_dispatch(op, _CachingTorchDispatchMode, _overrule_policy, lib=library)


def _tag_as_saved(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """In torch 2.11, a node takes its mark from the tracer's current metadata."""
    mark = traceback.current_meta.get("recompute")
    if mark is None:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    traceback.current_meta["recompute"] = CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    finally:
        traceback.current_meta["recompute"] = mark


def _overrule_policy(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """In torch 2.13, the checkpoint's policy marks a node after it is made. An eager one keeps its own policy."""
    policy = mode.policy_fn
    if get_proxy_mode() is not None:
        mode.policy_fn = lambda *_, **__: CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    finally:
        mode.policy_fn = policy
